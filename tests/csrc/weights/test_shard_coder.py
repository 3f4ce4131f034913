"""The messages that update a cached shard."""

import contextlib

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from cgx_py import _C
from tests.support.ranks import random_values, raw

INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def coder_for(like, **options):
    return _C.ShardCoder([_C.ShardLayer(like.numel(), like.dtype)], **options)


def bits_to_update(new, old):
    """Per value."""
    before = raw(old)
    message = coder_for(new).encode(new, old, {0})
    assert raw(old) == before
    for isa in _C.supported_isas():
        coder = coder_for(new, isa=isa)
        assert raw(coder.encode(new, old, {0})) == raw(message)
        for source in (None, new):
            coder.apply(message, cached := old.clone(), source)
            assert raw(cached) == raw(new)
    return 8 * len(message) / new.numel()


@st.composite
def changed_layers(draw):
    """Any bits, NaN among them, with any share of changes of any size."""
    dtype = draw(st.sampled_from([torch.uint8, torch.bfloat16, torch.float32, torch.float64]))
    length = draw(st.sampled_from([0, 1, 63, 64, 65, 1001, 70_001]))
    generator = torch.Generator().manual_seed(draw(st.integers(0, 1000)))
    old = torch.randint(256, (length * dtype.itemsize,), generator=generator, dtype=torch.uint8)
    old = old.view(INTEGERS[dtype.itemsize])
    reach = 2 ** draw(st.integers(0, min(8 * dtype.itemsize, 62)))
    steps = torch.randint(-reach, reach + 1, (length,), generator=generator)
    steps[::97] = -(2 ** (8 * dtype.itemsize - 1))  # the largest step, and the sign alone
    share = draw(st.sampled_from([0, 1e-4, 0.02, 0.3, 1]))
    steps *= torch.rand(length, generator=generator) < share
    return old.view(dtype), (old + steps.to(old.dtype)).view(dtype)


def joined(tensors):
    return torch.cat([torch.zeros(0, dtype=torch.uint8), *(x.view(torch.uint8) for x in tensors)])


@settings(max_examples=150)
@given(st.lists(changed_layers(), min_size=1, max_size=3), st.data())
def test_lossless_updates_keep_every_bit_and_never_cost_more(layers, data):
    described = [_C.ShardLayer(old.numel(), old.dtype) for old, _ in layers]
    isas = st.sampled_from(_C.supported_isas())
    coder, receiver = (_C.ShardCoder(described, data.draw(isas)) for _ in range(2))
    cached, shard = (joined(side) for side in zip(*layers, strict=True))
    assert coder.differing_layers(shard, cached) == [raw(old) != raw(new) for old, new in layers]
    is_same = torch.equal(cached, shard)
    message = coder.encode(shard, cached, set(range(len(layers))))
    receiver.apply(message, cached, None)
    assert torch.equal(cached, shard)
    assert len(message) <= len(shard) + 3 * len(layers) and (len(message) == 0) == is_same


@pytest.mark.parametrize(("share", "entropy"), [(0.003, 0.032), (0.04, 0.282), (0.3, 1.18)])
def test_steps_of_one_unit_take_about_their_entropy(share, entropy):
    old = random_values(200_000, seed=0, dtype=torch.bfloat16)
    steps = random_values(200_000, seed=1).sign().short()
    steps *= torch.rand(200_000, generator=torch.Generator().manual_seed(2)) < share
    bits = bits_to_update((old.view(torch.int16) + steps).view(torch.bfloat16), old)
    assert 0.9 * entropy < bits < entropy + 0.6 * entropy**0.5


def test_only_the_given_layers_are_updated():
    coder = _C.ShardCoder([_C.ShardLayer(100, torch.float32)] * 3)
    shard, cached = torch.ones(3, 100), torch.zeros(3, 100)
    coder.apply(coder.encode(shard, cached, {0, 2}), cached, None)
    assert cached.sum(1).tolist() == [100, 0, 100]


@given(st.data())
def test_a_damaged_message_is_refused_or_stays_within_the_shard(data):
    old = random_values(3000, seed=0, dtype=torch.bfloat16)
    coder, buffer = coder_for(old), torch.cat([old, old])
    message = coder.encode(old + 0.002, old, {0}).clone()
    with pytest.raises(ValueError, match="weight"):
        coder.apply(message[: data.draw(st.integers(1, len(message) - 1))], buffer[:3000], None)
    message[data.draw(st.integers(0, 40))] ^= data.draw(st.integers(1, 255))
    with contextlib.suppress(ValueError):
        coder.apply(message, buffer[:3000], None)
    assert raw(buffer[3000:]) == raw(old)
