"""Trains on real ranks at 2 bits, by a script that says what each rank does in each step."""

import contextlib
import copy

import pytest
import torch
from torch.distributed.algorithms.join import Join
from torch.nn.parallel import DistributedDataParallel

import cgx_py
from tests.support.devices import kind as device_kind
from tests.support.ranks import run_ranks
from tests.support.vq.models import AutoEncoder, as_bytes, assert_close, batch, buffers

BITS = {"CGX_COMPRESSION_QUANTIZATION_BITS": "2"}


def _setups(*usual):
    """The others are `long`."""
    marked = [
        pytest.param(*each, marks=() if each in usual else pytest.mark.long)
        for each in ((2, "hook"), (3, "backend"), (3, "hook"), (2, "backend"))
    ]
    return pytest.mark.parametrize(("world", "way"), marked)


every_setup = _setups((2, "hook"), (3, "backend"))
# For what depends on neither the number of ranks nor on who has registered the hook.
any_setup = _setups((2, "hook"))


def on_ranks(function, world, way, *args):
    """The hook runs on a stock group with 3 ranks. Everything else runs on "cgx"."""
    backend = "stock" if (world, way) == (3, "hook") else "cgx"
    return run_ranks(function, world, way, *args, backend=backend, env=BITS, group_timeout=30)


def wrap(model, way, **ddp_options):
    """Returns the wrapper, the codebooks, and what to call after a synced backward."""
    sync_group = cgx_py.sync_codebooks(model)
    ddp = DistributedDataParallel(model, bucket_cap_mb=0.004, **ddp_options)
    if way == "hook":
        cgx_py.register(ddp)
    return ddp, sync_group, sync_group.step if way == "backend" else lambda: None


def even(rank, world):
    return [[{}]] * 4


def _forward(ddp, seed, length=40, shift=0, masked=0, poison=None, autocast=None, **options):
    x = (batch(seed, length) + shift).to(ddp.module.encoder.weight.dtype)
    if poison is not None:
        x[0, 3, 5] = poison
    if masked:
        options["mask"] = torch.arange(length, device=x.device)[None] >= masked
    with torch.autocast(device_kind(), autocast, enabled=autocast is not None):
        return ddp(x, **options)


def _train_one(rank, world, way, kind, script, sampled, join, evaluate, cast, ddp_options):
    # Rank 0's start must reach the others.
    model = AutoEncoder(kind, seed=rank, sampled=sampled).to(cast or torch.float32)
    ddp, sync_group, after_backward = wrap(model, way, **ddp_options)
    start = copy.deepcopy(model.quantizer.state_dict())
    optimizer = torch.optim.SGD(ddp.parameters(), lr=0.05)
    vectors, states, indices, gradients = [], [], [], []
    joins = {None: contextlib.nullcontext, "ddp": ddp.join, "both": lambda: Join([ddp, sync_group])}
    with joins[join]():
        for step, forwards in enumerate(script(rank, world)):
            if evaluate and rank == 0:
                with torch.no_grad():
                    (ddp if step > 1 else model).eval()(batch(999))
                ddp.train()
            for number, options in enumerate(forwards, 1):
                with contextlib.nullcontext() if number == len(forwards) else ddp.no_sync():
                    _forward(ddp, 100 * step + 10 * number + rank, **options).backward()
            after_backward()
            found = [each.grad for each in ddp.parameters() if each.grad is not None]
            gradients.append(torch.cat([each.flatten() for each in found]).float().cpu())
            if gradients[-1].isfinite().all():
                optimizer.step()
            optimizer.zero_grad()
            vectors.append(model.quantized)
            model.quantized = []
            states.append(buffers(model.quantizer))
            indices.append(None if model.indices is None else model.indices.cpu())
    start = {name: value.cpu() for name, value in start.items()}
    return {
        "start": start,
        "vectors": vectors,
        "states": states,
        "end": buffers(model.quantizer),
        "indices": indices,
        "gradients": gradients,
    }


def _train_all(rank, world, way, runs):
    return [_train_one(rank, world, way, *run) for run in runs]


def run(kind, script=even, sampled=False, join=None, evaluate=False, cast=None, **ddp_options):
    return kind, script, sampled, join, evaluate, cast, ddp_options


def train(world, way, runs):
    """Returns each run's results by rank, once it has checked that the ranks agree bit for bit."""
    results = list(zip(*on_ranks(_train_all, world, way, runs), strict=True))
    for settings, ranks in zip(runs, results, strict=True):
        longest = max(ranks, key=lambda rank: len(rank["states"]))
        for rank in ranks:
            assert as_bytes(rank["end"]) == as_bytes(longest["end"]), settings
            for got, expected in zip(rank["states"], longest["states"], strict=False):
                assert as_bytes(got) == as_bytes(expected), settings
        assert all(value.isfinite().all() for value in longest["end"].values()), settings
    return results


def assert_matches_one_process(kind, ranks):
    """Feeds each step's vectors of all ranks, as one batch, to the stock layer on the CPU."""
    twin = AutoEncoder(kind).quantizer.cpu()
    twin.load_state_dict(ranks[0]["start"])
    # Stock dropout draws other depths. test_library.py compares it at equal depths.
    sync_group = cgx_py.sync_codebooks(twin) if kind in ("dropout", "grouped") else None
    for step in range(max(len(rank["vectors"]) for rank in ranks)):
        parts = [part for rank in ranks for seen in rank["vectors"][step:][:1] for part in seen]
        if any(map(len, parts)):
            twin(torch.cat(parts)[None])
        if sync_group:
            sync_group.step()
    assert_close(ranks[0]["end"], buffers(twin))
    assert as_bytes(twin.state_dict()) != as_bytes(ranks[0]["start"])
