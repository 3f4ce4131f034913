"""What `cgx run` does to the models that a script makes, in ranks that behave as if it had."""

import contextlib
import copy
import io
import os
import pickle

import pytest
import torch
import torch.distributed as dist
from torch.distributed._composable.replicate import replicate
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.nn.parallel import DistributedDataParallel

import cgx_py
from cgx_py._config import RUN_VARIABLE
from cgx_py._parallel import summary
from cgx_py._run.attach import attach
from tests.support.models import Net, exact_average, gradients, shard
from tests.support.ranks import raw, run_ranks, squared_error

FOUR_BITS = {"CGX_COMPRESSION_QUANTIZATION_BITS": "4"}


def error_of(model, rank, world):
    model.zero_grad()
    model(rank).backward()
    got = list(model.parameters())[3].grad
    got = got.full_tensor() if hasattr(got, "full_tensor") else got
    return squared_error(got, exact_average(Net(), world)[3])


def start():
    os.environ[RUN_VARIABLE] = "compress"
    attach()


def every_model(rank, world):
    twin = DistributedDataParallel(Net())
    cgx_py.register(twin)
    start()
    ddp = DistributedDataParallel(Net())
    assert list(map(raw, gradients(ddp, rank))) == list(map(raw, gradients(twin, rank)))
    assert b"cgx" not in pickle.dumps(ddp)
    for model in (copy.deepcopy(ddp), replicate(Net()), shard(Net(), (world,))):
        assert 1e-3 < error_of(model, rank, world) < 0.03
    for group in (None, dist.new_group()):
        dist.all_reduce(counts := torch.tensor([90000.0, 5000, 300, 40] * 8), group=group)
        assert counts[:4].tolist() == [180000, 10000, 600, 80]
    # No step ends because its log line cannot be made, or cannot be written.
    summary.models.engine_for = summary.tally.engine_for = None
    (closed := io.StringIO()).close()
    with contextlib.redirect_stderr(closed):
        assert 1e-3 < error_of(DistributedDataParallel(Net()), rank, world) < 0.03


@pytest.mark.parametrize("backend", ["gloo", "cgx"])
def test_gradients_are_compressed_and_nothing_else(backend):
    run_ranks(every_model, 2, backend=backend, env=FOUR_BITS)


def own_hooks(rank, world, log):
    os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
    start()
    for is_late in (False, True):
        hooked, built_in, registered = (DistributedDataParallel(Net()) for _ in range(3))
        sharded, replicated = shard(Net(), (world,)), replicate(Net())
        for model in (hooked, built_in, registered, sharded, replicated) if is_late else ():
            assert error_of(model, rank, world) > 1e-3
        hooked.register_comm_hook(None, default_hooks.allreduce_hook)
        built_in._register_builtin_comm_hook(dist.BuiltinCommHookType.FP16_COMPRESS)
        states = [cgx_py.register(each, bits=8) for each in (registered, sharded, replicated)]
        assert error_of(hooked, rank, world) < 1e-12 < error_of(built_in, rank, world) < 1e-6
        for model, state in zip((registered, sharded, replicated), states, strict=True):
            assert 1e-6 < error_of(model, rank, world) < 2e-4 and state.stats()["calls"]
        with pytest.raises(RuntimeError, match="only be called once"):
            hooked.register_comm_hook(None, default_hooks.allreduce_hook)

    class Own:
        def allocate(self, size, *, dtype, device):
            return torch.empty(*size, dtype=dtype, device=device)

        def __call__(self, output_tensor, input_tensor, group, op):
            dist.reduce_scatter_tensor(output_tensor, input_tensor, op, group)

    (model := shard(Net(), (world,))).set_custom_reduce_scatter(Own())
    assert error_of(model, rank, world) < 1e-12


def test_it_yields_to_the_script_and_says_so(tmp_path):
    run_ranks(own_hooks, 2, tmp_path / "log", backend="gloo")
    log = (tmp_path / "log").read_text()
    assert log.count("has its own hook for Net (DDP, 0.0559M parameters), allreduce_hook") == 2
    assert log.count("fp16_compress_hook, which is left alone") == 2
    assert log.count("itself, so its arguments beat these options") == 6
    assert log.count("has its own reduce-scatter for Net (FSDP2") == 1
    assert "nothing has been" not in log
