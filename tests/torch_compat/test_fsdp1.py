"""What `_torch_compat/fsdp1.py` relies on, tried against the installed torch."""

import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import MixedPrecision, _runtime_utils
from torch.distributed.fsdp._flat_param import FlatParamHandle

from cgx_py._torch_compat import fsdp1 as compat
from tests.support.models import flatten
from tests.support.trials import tries


@tries("FlatUnit", "FlatReroute", "flat_units", "stock_reduce_scatter")
def test_units_and_their_reduction():
    """One rank does not shard. tests/parallel/test_fsdp1.py has the gathers."""
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
    model[1].weight = model[0].weight
    model[0].bias.requires_grad_(False)
    assert not compat.flat_units(model)
    policy = MixedPrecision(torch.half, torch.float)
    wrapper = flatten(model, wraps=(), use_orig_params=True, mixed_precision=policy)
    [unit] = compat.flat_units(wrapper)
    assert compat.flat_units(wrapper) == [unit] and unit.parameters[0] is model[0].weight
    assert (unit.shard_group, unit.replica_group) == (None, dist.group.WORLD)
    assert unit.stretches == [(9, 0), (7, None), (3, 1), (5, None), (3, 2)]
    assert unit.trained == (True, False, True) and unit.flat_shard == (27, torch.half)
    first = unit.describe()[0]
    assert first.parameter is unit.places[model[1], "weight"] and first.parameter.shape == (3, 3)
    assert first[-2:] == (torch.half, torch.float)

    seen, synced, hooks = [], [], []

    def reduce(run):
        run(None, lambda gradient, group: seen.append((gradient.dtype, len(gradient))))

    unit.reroute(compat.FlatReroute(reduce, None, False, lambda: hooks.append(unit.has_hook), None))
    unit.after_synced_gradient(synced.append)
    wrapper(torch.ones(3)).sum().backward()
    wrapper.register_comm_hook(None, lambda state, gradient: None)
    unit.reroute(None)
    wrapper(torch.ones(3)).sum().backward()
    with wrapper.no_sync():
        wrapper(torch.ones(3)).sum().backward()
    assert seen == [(torch.float, 27)] and len(synced) == 2 and hooks == [False] and unit.has_hook
    compat.stock_reduce_scatter(shard := torch.zeros(2), torch.ones(2), dist.group.WORLD)
    assert shard.all()

    with (
        mock.patch.object(_runtime_utils, "_reduce_grad", lambda state, handle: None),
        pytest.raises(RuntimeError, match=r"FSDP1 of torch 2.*_reduce_grad has changed: upgrade"),
    ):
        compat.flat_units(wrapper)
    del FlatParamHandle._all_gather_flat_param
    with pytest.raises(RuntimeError, match="FlatParamHandle has no _all_gather_flat_param"):
        compat.flat_units(flatten(nn.Linear(1, 1)))


@tries("FSDP1_MODULE", "before_fsdp1_starts", "without_fsdp1", "is_managed", "is_flattened")
def test_the_start_and_the_wrapped_modules():
    assert compat.FSDP1_MODULE in sys.modules
    compat.before_fsdp1_starts((roots := []).append)
    for use_orig_params in (False, True):
        model = nn.Sequential(layer := nn.Linear(3, 3), norm := nn.BatchNorm1d(3))
        assert not compat.is_managed(layer) and not compat.is_flattened(layer, "weight")
        wrapper = flatten(model, ignored_states=[norm.bias], use_orig_params=use_orig_params)
        assert compat.without_fsdp1(wrapper) is model is compat.without_fsdp1(model)
        for _ in range(2):
            wrapper(torch.ones(2, 3))
        assert roots.pop() is wrapper and not roots and compat.is_managed(layer)
        names = "weight", "bias", "running_mean"
        assert [compat.is_flattened(norm, name) for name in names] == [True, False, False]
