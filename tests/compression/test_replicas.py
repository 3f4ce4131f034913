"""On a mesh, a parameter that several data-parallel groups hold stays the same in all."""

import math
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import cgx_py
from cgx_py._compression.adaptive.timing import StepClock, Timing
from tests.support.ranks import random_values, raw, run_ranks


class Split(nn.Module):
    """Its gradients are its inputs. Tensor-parallel peers have `shared`, and differ in `own`."""

    def __init__(self, column):
        super().__init__()
        if column:  # which moves the others to other places
            self.extra = nn.Parameter(torch.zeros(4))
        self.shared = nn.Parameter(torch.zeros(64, 128))
        self.own = nn.Parameter(torch.zeros(64 + column, 128))

    def forward(self, shared, own):
        return (
            (self.shared * shared).sum() + (self.own * own).sum() + sum(getattr(self, "extra", ()))
        )


def train(mesh, steps, in_step=True, overflows=False, **options):
    row, column = mesh.get_coordinate()
    ddp = DistributedDataParallel(Split(column), process_group=mesh.get_group(0))
    state, gradients = cgx_py.register(ddp, **options), []
    for step in range(steps):
        if in_step:
            dist.all_reduce(torch.ones(1), group=mesh.get_group(1))
        own = random_values(64 + column, 128, seed=1000 * column + step + row) ** (1 + 2 * column)
        if overflows and (step, row, column) == (2, 0, 1):
            own[0, 0] = math.inf
        ddp.zero_grad()
        ddp(random_values(64, 128, seed=2 * step + row), own).backward()
        gradients.append(raw(ddp.module.shared.grad))
    return gradients, state.stats()


def pretend_link(is_slow):
    measured, service = StepClock.take_median, 0.9 if is_slow else 0.001
    timing = Timing(1.0, 0.05, service, service, 0.001, 1.0)
    StepClock.take_median = lambda clock: measured(clock) and timing


def on_a_mesh(rank, world):
    mesh = init_device_mesh("cpu", (2, 2))
    runs = {
        "max_error": train(mesh, 20, overflows=True, max_error=0.1),
        "error_feedback": train(mesh, 5, overflows=True, bits=2, error_feedback=True),
        "precondition": train(mesh, 5, overflows=True, bits=2, precondition=True),
    }
    pretend_link(is_slow=rank % 2 == 1)
    runs["auto"] = train(mesh, 20, bits="auto")
    return {name: gradients for name, (gradients, _) in runs.items()}, runs["auto"][1]["auto"]


def test_groups_with_other_links_errors_and_overflows_agree_on_what_they_share():
    gradients, autos = zip(*run_ranks(on_a_mesh, 4), strict=True)
    assert [
        name for name in gradients[0] if len({tuple(each[name]) for each in gradients}) > 1
    ] == []
    assert [each["bits"] for each in autos] == [4] * 4, "the slow link decides"


def alone(rank, world):
    mesh = init_device_mesh("cpu", (2, 2))
    pretend_link(is_slow=False)
    return train(mesh, 11 if rank % 2 else 2, in_step=False, bits="auto")[1]["auto"]["bits"]


def test_a_group_that_shares_nothing_waits_for_no_other_and_still_adapts():
    assert run_ranks(alone, 4) == [4, 32, 4, 32]


def placed(rank, world):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        gradients, stats = train(init_device_mesh("cpu", (world // 2, 2)), 2)
    warned = sum("takes the other's routes" in str(each.message) for each in caught)
    return gradients[-1], warned, stats["bytes_across_hosts"]


@pytest.mark.parametrize(("hosts", "warnings"), [("aaabbb", 1), ("aaab", 1), ("aabb", 0)])
def test_groups_that_lie_differently_on_the_hosts_round_alike(hosts, warnings):
    gradients, warned, across = zip(*run_ranks(placed, len(hosts), hosts=hosts), strict=True)
    assert len(set(gradients)) == 1 and sum(warned) == warnings
    assert any(across[1::2]) and any(across[::2]) == (hosts != "aaab"), "by the real hosts"


class Experts(nn.Module):
    def __init__(self, count):
        super().__init__()
        self.experts = nn.ModuleList(nn.Linear(64, 64) for _ in range(count))
        self.dense = nn.Linear(64, 64)

    def forward(self, inputs):
        return self.dense(inputs).square().sum() + sum(each(inputs).sum() for each in self.experts)


def with_own_experts(rank, world):
    def gradient(experts, wrap):
        model = Experts(experts)
        model.dense.weight.data, model.dense.bias.data = (
            random_values(64, 64, seed=9),
            torch.zeros(64),
        )
        wrapped = wrap(model)
        cgx_py.register(wrapped)
        wrapped(random_values(8, 64, seed=rank)).backward()
        found = model.dense.weight.grad
        return raw(found.full_tensor() if wrap is sharded else found)

    def replicated(model):
        ignored = [f"experts.{name}" for name, _ in model.experts.named_parameters()]
        DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, ignored)
        return DistributedDataParallel(model)

    def sharded(model):
        mesh = init_device_mesh("cpu", (world,))
        return fully_shard(model, mesh=mesh, ignored_params=set(model.experts.parameters()))

    for wrap in (replicated, sharded):
        assert gradient(2 - rank, wrap) == gradient(0, wrap)


def test_parameters_that_only_some_ranks_have_change_nothing_for_the_others():
    run_ranks(with_own_experts, 2)


def after_another_model(rank, world):
    """In one of the groups, that model had its parameters at the same places."""
    mesh = init_device_mesh("cpu", (2, 2))
    cgx_py.register(
        ddp := DistributedDataParallel(nn.Linear(8, 8), process_group=mesh.get_group(0))
    )
    ddp(torch.ones(8)).sum().backward()
    model, group = Split(mesh.get_coordinate()[1]), mesh.get_group(0)
    ddp = DistributedDataParallel(model, process_group=group, find_unused_parameters=True)
    cgx_py.register(ddp)
    ddp(random_values(64, 128, seed=group.rank()), 1).backward()
    return raw(model.shared.grad)


def test_an_earlier_model_on_the_group_changes_nothing():
    assert len(set(run_ranks(after_another_model, 4))) == 1


def twice(rank, world):
    mesh, measured, chosen = init_device_mesh("cpu", (2, 2)), StepClock.take_median, []
    for is_slow, steps in ((True, 20), (False, 11)):
        StepClock.take_median = measured
        pretend_link(is_slow)
        chosen.append(train(mesh, steps, bits="auto")[1]["auto"]["bits"])
    return chosen


def test_a_second_run_on_the_same_store_goes_by_its_own_link():
    assert run_ranks(twice, 4) == [[4, 32]] * 4
