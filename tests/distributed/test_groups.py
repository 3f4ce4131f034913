"""Groups that torch.distributed does not list: constructed directly, or destroyed."""

from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import cgx_py
from cgx_py import _config
from cgx_py._parallel.summary.models import route_of
from tests.support.ranks import random_values, raw, run_ranks, squared_error


def constructed_directly(rank, world, path):
    store = dist.FileStore(str(path), world)
    group, gloo = dist.ProcessGroup(store, rank, world), dist.ProcessGroup.BackendType.GLOO
    backend = dist.ProcessGroupGloo(store, rank, world, timedelta(seconds=60))
    group._register_backend(torch.device("cpu"), gloo, backend)
    group._set_default_backend(gloo)
    inputs = [random_values(5000, seed=peer) for peer in range(world)]
    cgx_py.all_reduce(tensor := inputs[rank].clone(), group=group)
    assert 1e-3 < squared_error(tensor, sum(inputs) / world) < 0.05
    group._register_backend(gpu := torch.device("cuda"), gloo, backend)
    route = route_of(group, gpu, _config.parse(_config.Use.hook, {}))
    assert route == "2 ranks on 1 host over shared memory"
    group.barrier().wait()
    return raw(tensor)


@pytest.mark.parametrize("default_group", [None, "gloo"])
def test_a_group_that_was_constructed_directly_compresses(default_group, tmp_path):
    first, second = run_ranks(constructed_directly, 2, tmp_path / "store", backend=default_group)
    assert first == second


def destroyed(rank, world):
    group = dist.new_group()
    dist.destroy_process_group(group)
    with pytest.raises(RuntimeError, match="this process group was destroyed"):
        cgx_py.all_reduce(torch.ones(99), group=group)


@pytest.mark.parametrize("backend", ["cgx", "gloo"])
def test_a_destroyed_group_is_refused(backend):
    run_ranks(destroyed, 1, backend=backend)
