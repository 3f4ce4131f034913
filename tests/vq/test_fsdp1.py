"""Quantizers under FSDP1 learn what they learn under DDP."""

import os

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import MixedPrecision
from torch.nn.parallel import DistributedDataParallel

import cgx_py
from cgx_py._config import RUN_VARIABLE
from cgx_py._run.attach import attach
from tests.support.models import flatten
from tests.support.ranks import run_ranks, squared_error
from tests.support.vq.models import AutoEncoder, as_bytes, assert_close, batch, buffers, library

LEARNABLE = {"learnable_codebook": True, "ema_update": False}


def make(kind, **options):
    return AutoEncoder(kind, **options, **({} if kind == "own" else {"sync_codebook": False}))


def train(model, wrapped, has_optimizer=True):
    """The weights stay as they are, so compression does not show. Returns the codebooks."""
    optimizer = torch.optim.SGD(wrapped.parameters(), lr=0)
    for step in range(3):
        with wrapped.no_sync():
            wrapped(batch(100 + 10 * step + dist.get_rank())).backward()
        wrapped(batch(10 * step + dist.get_rank())).backward()
        if has_optimizer:
            optimizer.step()
        wrapped.zero_grad()
    with torch.no_grad():
        wrapped.eval()(batch(0))
    return buffers(model.quantizer)


def each_way(rank, world):
    results, expected = [], {}
    for kind in ("own", "euclidean"):
        cgx_py.sync_codebooks(model := make(kind))
        expected[kind] = train(model, DistributedDataParallel(model))

        cgx_py.sync_codebooks(model := make(kind))
        assert_close(train(model, flatten(model)), expected[kind])
        cgx_py.register(wrapped := flatten(model := make(kind), use_orig_params=True))
        assert_close(train(model, wrapped), expected[kind])

        policy = MixedPrecision(torch.bfloat16, buffer_dtype=torch.bfloat16)
        cgx_py.register(wrapped := flatten(model := make(kind), mixed_precision=policy))
        for name, got in (halved := train(model, wrapped)).items():
            assert got.dtype == expected[kind][name].dtype or name in ("zero", "_codebook.embed")
            assert not got.any() or squared_error(got, expected[kind][name]) < 0.02, name
        results.append(as_bytes(halved))

    cgx_py.sync_codebooks(model := make("euclidean", **LEARNABLE))
    with pytest.raises(ValueError, match="learnable codebook is a part of one of FSDP1's"):
        flatten(model)(batch(0))

    os.environ[RUN_VARIABLE] = "compress"
    attach()
    for options in ({}, {"use_orig_params": True}):
        model = make("euclidean")
        assert_close(train(model, flatten(model, **options), False), expected["euclidean"])
        model = make("euclidean", **LEARNABLE)
        with pytest.warns(UserWarning, match="CGX leaves .*quantizer as it is: a learnable"):
            train(model, flatten(model, **options))
        assert type(model.quantizer) is library().VectorQuantize
    return results


def test_codebooks_are_synced_or_else_refused():
    first, second = run_ranks(each_way, 2, backend="gloo")
    assert first == second
