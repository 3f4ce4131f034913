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

    os.environ[RUN_VARIABLE] = "compress"
    attach()
    for stage, calls_step in ((0, False), (2, False), (3, False), (2, True)):
        model = AutoEncoder("own")
        codebooks = calls_step and cgx_py.sync_codebooks(model)
        engine = initialize(stage, {}, model, still_optimizer(model), gradient_accumulation_steps=2)
        for number, each in enumerate(batches):
            engine.backward(engine(each))
            engine.step()
            if codebooks and number % 2:
                codebooks.step()
        assert_close(buffers(model.quantizer), expected)


@needs_deepspeed
@pytest.mark.long
def test_codebooks_follow_the_engines_steps():
    run_ranks(at_each_stage, 2, backend="gloo")
