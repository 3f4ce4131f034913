"""when="forward" on real ranks."""

import functools
import math

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import cgx_py
from tests.support.devices import here
from tests.support.ranks import random_values, raw, run_ranks
from tests.support.vq.models import (
    DIM,
    AutoEncoder,
    as_bytes,
    buffers,
    expiry,
    library,
    make_quantizer,
)
from tests.support.vq.training import BITS

library()
SGD = functools.partial(torch.optim.SGD, lr=0.5)
WORLDS = pytest.mark.parametrize("world", [pytest.param(2, marks=pytest.mark.long), 3])
SAMPLED = {"kmeans_init": True, **expiry()}
LAYERS = [
    ("euclidean", SAMPLED),
    ("cosine", SAMPLED),
    ("separate", expiry()),
    ("grouped", SAMPLED),
    ("euclidean", {"affine_param": True, "sync_affine_param": True}),
    (
        "euclidean",
        {"in_place_codebook_optimizer": SGD, "learnable_codebook": True, "ema_update": False},
    ),
    ("residual_fsq", {}),
]


def run_layers(rank, world, synced):
    results = []
    if not synced:  # a model, after which the backend leaves the script's calls exact
        DistributedDataParallel(here(torch.nn.Linear(1, 1)))
    for kind, options in LAYERS:
        torch.manual_seed(0)
        layer = here(make_quantizer(kind, **options))
        if synced:
            cgx_py.sync_codebooks(layer, when="forward")
        torch.manual_seed(rank)
        inputs = [random_values(1, 30 + 9 * rank, DIM, seed=9 * step + rank) for step in range(4)]
        outputs = [raw(layer(here(x))[0]) for x in inputs]
        results.append((outputs, as_bytes(layer.state_dict())))
    return results


@WORLDS
def test_it_has_the_bits_of_the_stock_library_on_an_exact_group(world):
    stock = run_ranks(run_layers, world, False, backend="gloo")
    assert run_ranks(run_layers, world, True, env=BITS) == stock
    assert run_ranks(run_layers, world, False, env=BITS) == stock


def bad_batches(rank, world):
    results = []
    for kind, options in [*LAYERS[:-1], ("separate", {**SAMPLED, "sync_codebook": False})]:
        torch.manual_seed(0 if "in_place_codebook_optimizer" in options else rank)
        # The library's commitment loss fails on a mask with several heads.
        layer = here(make_quantizer(kind, commitment_weight=0, **options))
        cgx_py.sync_codebooks(layer, when="forward")
        empty = 0 if "kmeans_init" in options else 2 * world  # the step that all ranks mask
        for step in range(2 * world + 1):
            x = here(random_values(1, 30, DIM, seed=9 * step + rank))
            mask = here(torch.full((1, 30), step not in (empty, rank + 1)))
            if step == world + 1 + rank:
                x[0, :2, 0] = torch.tensor([math.nan, math.inf])
            layer(x, mask=mask)
        assert all(value.isfinite().all() for value in layer.state_dict().values()), options
        results.append(as_bytes(layer.state_dict()))
    return results


@pytest.mark.any_device
@WORLDS
def test_masked_ranks_do_not_hang_and_nan_stays_out(world):
    first, *others = run_ranks(bad_batches, world, env=BITS, group_timeout=20)
    assert all(other == first for other in others)


def lfq_loss(x, mask, when):
    layer = here(library().LFQ(codebook_size=16))
    cgx_py.sync_codebooks(layer, when=when)
    x = here(x).requires_grad_()
    entropy = layer(x, mask=here(mask), return_loss_breakdown=True)[1].batch_entropy
    entropy.backward()
    return entropy.item(), x.grad.cpu()


def lfq_batch(rank):
    x = random_values(4, 3 + 5 * rank, 4, seed=rank) / 200 + 0.002 * rank
    return x, torch.arange(4) < (4, 0, 2)[rank]


def lfq_on_ranks(rank, world):
    return lfq_loss(*lfq_batch(rank), "forward")


@pytest.mark.any_device
def test_lfq_gets_the_entropy_of_all_ranks_tokens_and_its_gradient():
    batches = [lfq_batch(rank) for rank in range(3)]
    together = torch.cat([x[mask].view(-1, 4) for x, mask in batches])[None]
    entropy, gradient = lfq_loss(together, torch.tensor([True]), "step")
    results = run_ranks(lfq_on_ranks, 3, env=BITS)
    assert [value for value, _ in results] == pytest.approx([entropy] * 3, rel=1e-5)
    parts = [got[mask].view(-1, 4) for (_, got), (_, mask) in zip(results, batches, strict=True)]
    torch.testing.assert_close(torch.cat(parts) / 3, gradient[0], rtol=1e-3, atol=1e-5)


def under_ddp(rank, world):
    model = AutoEncoder("grouped", seed=rank, sampled=True)
    cgx_py.sync_codebooks(model, when="forward")
    ddp = DistributedDataParallel(model)
    state = cgx_py.register(ddp, bits=2)
    for step in range(3):
        ddp(here(random_values(1, 40, 64, seed=9 * step + rank))).backward()
    with pytest.raises(ValueError, match=r'Join cannot follow .*use when="step"'):
        ddp.join()
    dist.barrier()
    assert state.stats()["ratio"] > 5
    return as_bytes(buffers(model))


@pytest.mark.any_device
def test_it_trains_under_the_hook_and_refuses_join():
    first, second = run_ranks(under_ddp, 2)
    assert first == second
