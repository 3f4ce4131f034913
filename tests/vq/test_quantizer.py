"""VectorQuantizer, SyncedCodebook and their parts, in one process."""

import copy
import io
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.checkpoint import checkpoint

import cgx_py
from cgx_py._vq.codes import kmeans
from cgx_py._vq.statistics import CodebookStatistics
from tests.support.devices import here, kind
from tests.support.ranks import random_values, raw
from tests.support.vq.models import as_bytes, buffers


def plain(**options):
    torch.manual_seed(0)
    return here(cgx_py.VectorQuantizer(8, 5, kmeans_init=False, dead_code_ratio=0, **options))


def vectors(seed, *shape):
    return here(random_values(*(shape or (3, 20)), 8, seed=seed))


@pytest.mark.any_device
def test_values_gradient_loss_and_averages():
    layer = plain(decay=0.9, commitment_weight=0.5)
    counts, sums = 0, 0
    for step in range(3):
        codes, x = layer.codes.clone(), vectors(step).requires_grad_()
        mask = x[..., 0] > -1
        values, indices, loss = layer(x.masked_fill(~mask[..., None], math.nan), mask)
        nearest = torch.cdist(x[mask], codes).argmin(1)
        assert torch.equal(indices[mask], nearest) and (indices[~mask] == -1).all()
        assert torch.equal(values[mask], codes[nearest]) and not values[~mask].any()
        expected = 0.5 * (x[mask] - codes[nearest]).square().mean()
        torch.testing.assert_close(loss, expected)
        gradients = [torch.autograd.grad(3 * y, x)[0] for y in (values.sum() + loss, expected)]
        torch.testing.assert_close(gradients[0], gradients[1] + 3 * mask[..., None])

        one_hot = torch.nn.functional.one_hot(nearest, 5).float()
        counts, sums = 0.9 * counts + one_hot.sum(0), 0.9 * sums + one_hot.T @ x[mask].detach()
        averages = torch.where(counts[:, None] > 0, sums / counts[:, None], codes)
        torch.testing.assert_close(layer.codes, averages)


@pytest.mark.parametrize("shape", [(0,), (2, 0), (1,), ()])
def test_empty_masked_and_single_inputs(shape):
    layer = cgx_py.VectorQuantizer(8, 5)
    x = random_values(*shape, 8, seed=0)
    assert layer(x, torch.zeros(shape, dtype=torch.bool)).loss == 0 and not layer.initialized
    values, indices, loss = layer(x)
    assert (values.shape, indices.shape) == (x.shape, shape) and loss < 1e-9
    assert layer.initialized == (x.numel() > 0)


@pytest.mark.any_device
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_distances_are_fp32_and_values_keep_their_dtype(dtype):
    layer = plain().eval().to(dtype)
    layer.codes += 300  # 16 bits cannot square this, or tell the codes apart
    x = (300 + 2 * vectors(0)).to(dtype)
    with torch.autocast(kind(), dtype):
        values, indices, loss = layer(x)
    assert (values.dtype, loss.dtype, layer.codes.dtype) == (dtype, torch.float32, torch.float32)
    assert torch.equal(indices, layer(x.float()).indices) and len(indices.unique()) == 5


@pytest.mark.parametrize("bad", [math.nan, -math.inf, 1e30])
def test_a_bad_vector_shows_in_the_loss_and_not_in_the_codebook(bad):
    layer, twin = cgx_py.VectorQuantizer(8, 5), cgx_py.VectorQuantizer(8, 5)
    for step in range(3):
        x = vectors(step)
        x[1, 2, 3] = bad
        assert not layer(x).loss.isfinite()
        twin(x, x.abs().amax(-1) < 100)
        assert as_bytes(buffers(layer)) == as_bytes(buffers(twin))


@pytest.mark.any_device
def test_dead_codes_follow_the_data():
    layer = here(cgx_py.VectorQuantizer(8, 300, decay=0.5, dead_code_ratio=0.2))
    layer(vectors(0, 1000))
    for step in range(1, 12):
        indices = layer(50 + vectors(step, 2000)).indices
    assert len(indices.unique()) > 280


def test_an_unused_code_outlives_its_count():
    layer = plain(decay=0.01)
    layer(vectors(0))
    codes = layer.codes.clone()
    for _ in range(40):
        layer(codes[:1])
    assert not layer.counts[1:].any() and torch.equal(layer.codes[1:], codes[1:])


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_a_layer_that_updates_itself(reentrant):
    def train(call):
        layer, gradients = cgx_py.VectorQuantizer(8, 5, decay=0.5), []

        def loss(x):
            values, _, commitment = layer(x)
            return values.square().sum() + commitment

        for step in range(3):
            x = vectors(step).requires_grad_()
            call(loss, x).backward()
            gradients.append(raw(x.grad))
        return gradients, as_bytes(buffers(layer))

    def checkpointed(function, x):
        return checkpoint(function, x, use_reentrant=reentrant)

    assert train(checkpointed) == train(lambda function, x: function(x))
    with pytest.raises(RuntimeError, match=r"several forwards.*codebooks\.step"):
        train(lambda function, x: checkpointed(function, x) + checkpointed(function, 2 * x))


def test_a_resumed_copied_or_pickled_layer_goes_on_alike():
    layer = cgx_py.VectorQuantizer(8, 40, dead_code_ratio=0.4)
    with torch.inference_mode():
        layer(vectors(0))
    layer(vectors(1))
    assert list(layer.state_dict()) == ["codes", "counts", "sums", "initialized"]
    resumed, file = cgx_py.VectorQuantizer(8, 40, dead_code_ratio=0.4), io.BytesIO()
    resumed.load_state_dict(layer.state_dict())
    torch.save(layer, file)
    file.seek(0)
    layers = [layer, resumed, copy.deepcopy(layer), torch.load(file, weights_only=False)]
    for each in layers:
        for step in range(2, 6):
            each(3 + vectors(step))
    assert all(as_bytes(buffers(each)) == as_bytes(buffers(layer)) for each in layers)

    layer.load_state_dict(cgx_py.VectorQuantizer(8, 40).state_dict())
    layer(9 + vectors(0))
    assert layer.initialized and layer.codes.min() > 4


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: cgx_py.VectorQuantizer(8, 0), "codebook_size=0: expected a whole number from 1"),
        (lambda: cgx_py.VectorQuantizer(8.0, 4), r"dim=8\.0"),
        (lambda: plain(decay=1), "decay=1: expected a number from 0 and under 1"),
        (lambda: plain(commitment_weight=math.nan), "commitment_weight=nan"),
        (lambda: cgx_py.VectorQuantizer(8, 4, kmeans_init="no"), "expected True or False"),
        (lambda: plain()(torch.zeros(2, 8, 3)), r"\(2, 8, 3\).*movedim"),
        (lambda: plain()(torch.zeros(2, 8), torch.ones(2)), "expected torch.bool of shape"),
        (lambda: plain().accumulate(torch.zeros(2, 8), torch.zeros(2)), "expected integers"),
        (lambda: cgx_py.sync_codebooks(plain(), when="forward"), "this model has none"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@settings(max_examples=40)
@given(
    st.lists(st.lists(st.integers(0, 9), max_size=3), min_size=1, max_size=5), st.integers(0, 12)
)
def test_the_ranks_parts_add_up_to_totals_and_a_sample_without_repeats(batches, samples):
    """Each vector is a number of its own, and the odd ones are masked."""
    world, total, numbers = len(batches), 0, iter(range(2, 1000))
    kept = [[] for _ in batches]
    for rank, lengths in enumerate(batches):
        statistics = CodebookStatistics(1, 3, 1)
        for length in lengths:
            x = torch.tensor([next(numbers) for _ in range(length)], dtype=torch.long)[None]
            statistics.add(x[..., None].float(), x % 3, x % 2 == 0)
            statistics.offer(x[..., None].float(), x % 2 == 0, samples)
            kept[rank] += x[x % 2 == 0].tolist()
        part = torch.zeros(statistics.length(samples))
        statistics.write(part, rank, world)
        total = total + part
    counts, sums, drawn, weights = (each.flatten().tolist() for each in statistics.read(total))
    by_code = [[x for own in kept for x in own if x % 3 == code] for code in range(3)]
    assert (counts, sums) == (list(map(len, by_code)), list(map(sum, by_code)))
    found = 0
    for rank, own in enumerate(kept):
        taken = [weight for x, weight in zip(drawn, weights, strict=True) if x in own]
        assert len(taken) == min(len(own), len(range(rank, samples, world)))
        assert not taken or sum(taken) == pytest.approx(len(own))
        found += len(taken)
    assert len(set(drawn[:found])) == found and not any(drawn[found:] + weights[found:])


def test_the_sample_is_uniform_even_for_equal_vectors():
    statistics = CodebookStatistics(1, 1, 2)
    x = torch.stack([torch.arange(4000.0), -torch.arange(4000.0)], 1)  # every sum is 0
    statistics.offer(x[None], torch.ones(1, 4000, dtype=torch.bool), 400)
    drawn = statistics.read(statistics.local_part(400, x.device)).samples[0, :, 0]
    assert drawn.histc(4, 0, 4000).min() > 75


@pytest.mark.any_device
@pytest.mark.parametrize("cosine", [False, True])
@pytest.mark.parametrize("scale", [1e-20, 1, 1e15])
def test_kmeans_finds_clusters_with_the_same_bits_in_any_order_of_sums(cosine, scale):
    centres = random_values(6, 50, seed=0)
    x = scale * (centres.repeat(100, 1) + 0.1 * random_values(600, 50, seed=1))
    if cosine:
        x, centres, scale = *(torch.nn.functional.normalize(y / y.max()) for y in (x, centres)), 1
    weights = 1 + torch.arange(600.0) % 6
    means, counts = kmeans(x, weights, 6, 5, cosine)
    torch.testing.assert_close(means / scale, centres, atol=0.04, rtol=0)
    assert counts.tolist() == [100, 200, 300, 400, 500, 600]
    rows = torch.cat([torch.arange(6), torch.arange(599, 5, -1)])
    again = kmeans(here(x[rows].flip(1)), here(weights[rows]), 6, 5, cosine)[0]
    assert raw(again.flip(1)) == raw(means)


@pytest.mark.gpu
def test_the_host_never_waits_for_the_gpu():
    layer = here(cgx_py.VectorQuantizer(8, 5))
    x = vectors(0).requires_grad_()
    for mode in ("default", "default", "error"):
        torch.cuda.set_sync_debug_mode(mode)
        try:
            layer(x, x[..., 0] > 0).loss.backward()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert layer.counts.sum() > 0
