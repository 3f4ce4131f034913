"""Quantizers under DeepSpeed learn what they learn under DDP."""

import os

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import cgx_py
from cgx_py._config import RUN_VARIABLE
from cgx_py._run.attach import attach
from tests.support.deepspeed import initialize, needs_deepspeed
from tests.support.ranks import run_ranks
from tests.support.vq.models import AutoEncoder, assert_close, batch, buffers


def still_optimizer(model):
    """The weights stay as they are, so compression does not show."""
    groups = [{"params": each.parameters()} for each in (model.encoder, model.decoder)]
    return torch.optim.SGD(groups, lr=0)


def at_each_stage(rank, world):
    batches = [batch(10 * number + dist.get_rank()) for number in range(6)]
    ddp = DistributedDataParallel(model := AutoEncoder("own"))
    optimizer = still_optimizer(model)
    for number, each in enumerate(batches):
        ddp(each).backward()
        if number % 2:
            optimizer.step()
    expected = buffers(model.quantizer)
    assert not expected["codes"].equal(AutoEncoder("own").quantizer.codes)

    def train(engine, after_step=lambda: None):
        for number, each in enumerate(batches):
            engine.backward(engine(each))
            engine.step()
            if number % 2:
                after_step()
        assert_close(buffers(engine.module.quantizer), expected)

    def wrapped(model, stage=2):
        return initialize(stage, {}, model, still_optimizer(model), gradient_accumulation_steps=2)

    cgx_py.register(engine := wrapped(model := AutoEncoder("own")), model=model)
    train(engine)
    cgx_py.register(engine := wrapped(model := AutoEncoder("own")))
    cgx_py.sync_codebooks(model)
    train(engine)

    os.environ[RUN_VARIABLE] = "compress"
    attach()
    for stage in (0, 2, 3):
        train(wrapped(AutoEncoder("own"), stage))
    codebooks = cgx_py.sync_codebooks(model := AutoEncoder("own"))
    train(wrapped(model), codebooks.step)

    learnable = {"learnable_codebook": True, "ema_update": False, "sampled": True}
    for stage in (2, 3):
        cgx_py.sync_codebooks(model := AutoEncoder("euclidean", **learnable))
        engine = initialize(stage, {}, model, torch.optim.SGD(model.parameters(), lr=0.1))
        engine.backward(engine(batches[0]))
        with pytest.raises(ValueError, match="own copy of a learnable codebook"):
            engine.step()


@needs_deepspeed
@pytest.mark.long
def test_codebooks_follow_the_engines_steps():
    run_ranks(at_each_stage, 2, backend="gloo")
