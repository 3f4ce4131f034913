"""Local SGD, against torch's own averager."""

import copy
import functools
import math
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.algorithms.ddp_comm_hooks import post_localSGD_hook as post_local
from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import cgx_py
from tests.support import devices
from tests.support.layouts import ONE_BIT
from tests.support.models import Model, Net
from tests.support.ranks import random_values, raw, run_ranks, squared_error

NESTEROV = functools.partial(torch.optim.SGD, lr=0.7, momentum=0.9, nesterov=True)


def weights_of(model):
    local = (getattr(each, "to_local", each.detach)() for each in model.parameters())
    real = (torch.view_as_real(each) if each.is_complex() else each for each in local)
    return torch.cat([each.detach().double().flatten() for each in real])


def train(model, averager, steps, first=0):
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    for step in range(first, first + steps):
        model.zero_grad()
        model(100 * step + dist.get_rank()).backward()
        optimizer.step()
        averager.average_parameters(model.parameters())
    return weights_of(model)


def beside_torch(rank, world):
    results = []
    for make in (Net, functools.partial(Model, "tied", "frozen", "dtypes", "channels_last")):
        start = weights_of(make())
        with cgx_py.exact():
            truth = train(make(), cgx_py.ModelAverager(3, 1), 8) - start
            if make is Net:
                stock = train(make(), PeriodicModelAverager(3, 1), 8) - start
                assert squared_error(truth, stock) < 1e-9
        averager = cgx_py.ModelAverager(3, 1, bits=4)
        results.append(train(make(), averager, 8))
        assert 1e-4 < squared_error(results[-1] - start, truth) < 0.02
        assert averager.step == 8 and averager.stats()["ratio"] > 1.2
    unused = slice(100 * 50, 400 * 50)
    assert squared_error(results[0][unused], weights_of(Net())[unused]) < 1e-13
    return list(map(raw, results))


@pytest.mark.any_device
@pytest.mark.parametrize(("world", "backend"), [(2, "stock"), (3, "cgx")])
def test_replicas_agree_and_follow_exact_averaging(world, backend):
    env = ONE_BIT if backend == "cgx" else {}
    first, *others = run_ranks(beside_torch, world, backend=backend, env=env)
    assert all(other == first for other in others)


def diloco(rank, world):
    model, optimizer = Net(), None
    for step in range(7):  # by hand
        train(model, PeriodicModelAverager(99, 99), 1, step)
        if step % 2:
            continue
        with torch.no_grad():
            for each in model.parameters():
                dist.all_reduce(each.div_(world))
            if optimizer is None:
                outer = [each.clone() for each in model.parameters()]
                optimizer = NESTEROV(outer)
                continue
            for kept, each in zip(outer, model.parameters(), strict=True):
                kept.grad = kept - each
            optimizer.step()
            for kept, each in zip(outer, model.parameters(), strict=True):
                each.copy_(kept)
    start, averager = weights_of(Net()), cgx_py.ModelAverager(2, bits=32, outer_optimizer=NESTEROV)
    assert squared_error(train(Net(), averager, 7) - start, weights_of(model) - start) < 1e-8


def test_an_outer_optimizer_makes_it_diloco():
    run_ranks(diloco, 2, backend="gloo")


class Drifting:
    """A weight and a bias that take small random steps, with an average after each."""

    def __init__(self, dtype=torch.float32, **options):
        self.start = [random_values(*shape, seed=1, dtype=dtype) for shape in ((128, 64), (128,))]
        self.parameters = [torch.nn.Parameter(devices.here(each.clone())) for each in self.start]
        self.averager = cgx_py.ModelAverager(1, **options)
        for _ in range(3):
            self.step()

    @torch.no_grad()
    def step(self, edit=lambda values, start: None, rate=0.01):
        """Returns the parameters, their exact means, and whether the weight was compressed."""
        means, sent = [], self.averager.stats()["bytes_sent"]
        for each, start in zip(self.parameters, self.start, strict=True):
            seed = 10 * self.averager.step + dist.get_rank()
            each += rate * random_values(*each.shape, seed=seed).to(each)
            edit(each, start.to(each))
            with cgx_py.exact():
                dist.all_reduce(total := each.double())
            means.append((total / dist.get_world_size()).to(each))
        self.averager.average_parameters(self.parameters)
        return self.parameters, means, self.averager.stats()["bytes_sent"] - sent < 128 * 64 * 2

    def assert_exact(self, edit):
        got, means, _ = self.step(edit)
        torch.testing.assert_close(got, means, equal_nan=True)


def jumping(rank, world):
    def prune(stride):
        return lambda values, _: values.view(-1)[::stride].zero_()

    results = []
    for options in ({}, {"outer_optimizer": NESTEROV}, {"dtype": torch.bfloat16}, {"bits": 1}):
        run = Drifting(**options)
        for harm in (math.nan, math.inf, 1e30, 50.0):
            run.step(lambda values, _, harm=harm: rank or values[3].add_(harm))
            run.assert_exact(torch.Tensor.copy_)
            assert run.step()[2], options
            assert squared_error(run.parameters[0], run.start[0]) < 1e-3
        run.assert_exact(lambda values, _: values[5, ...].fill_(-math.inf))
        got, _, is_compressed = run.step()
        assert is_compressed and all(each[5].isneginf().all() for each in got)
        assert not any(each.isnan().any() for each in got)

        run = Drifting(**options)
        # A weight that is near zero already makes no jump.
        run.step(lambda values, _: values.view(-1)[0].fill_(0.001))
        for stride in (10**6, 2):
            for _ in range(3):
                got, _, is_compressed = run.step(prune(stride))
                assert not any(each.view(-1)[::stride].any() for each in got), options
            assert is_compressed == ("bits" not in options)  # 1 bit cannot keep zeros
        results.append(list(map(raw, got)))

    run = Drifting()
    assert 5 < run.averager.stats()["layers"]["0"]["wire_bits"] < 6  # from the environment
    run.step(lambda values, _: values.view(-1)[:world].fill_(0.001))
    assert run.step(lambda values, _: values.view(-1)[rank].zero_())[2]  # by chance
    run.assert_exact(lambda values, _: values[7].add_(0.2))
    assert [run.step(rate=0.1)[2] for _ in range(4)][::3] == [False, True]
    return results


@pytest.mark.any_device
def test_loaded_pruned_and_infinite_weights_get_their_exact_mean():
    env = {"CGX_COMPRESSION_QUANTIZATION_BITS": "5"}
    first, *others = run_ranks(jumping, 3, backend="stock", env=env)
    assert all(other == first for other in others)


def post_local_sgd(rank, world):
    from torch.distributed.optim import PostLocalSGDOptimizer

    alone, _ = dist.new_subgroups(1)
    ddp, local = DistributedDataParallel(Net()), post_local.PostLocalSGDState(None, alone, 3)
    state, averager = cgx_py.register(ddp, post_local_sgd=local), cgx_py.ModelAverager(2, 3, bits=2)
    optimizer = PostLocalSGDOptimizer(torch.optim.AdamW(ddp.parameters()), averager)
    history = []
    for step in range(8):
        optimizer.zero_grad()
        ddp(100 * step + rank).backward()
        optimizer.step()
        history.append(raw(weights_of(ddp)))
    assert state.stats()["calls"] == 3 and state.stats()["ratio"] > 5

    other = DistributedDataParallel(Net())
    other.register_comm_hook(local, post_local.post_localSGD_hook)
    with pytest.raises(RuntimeError, match=r"register\(ddp, post_local_sgd="):
        cgx_py.register(other)
    return history


def test_the_hook_compresses_the_steps_before():
    agree = [a == b for a, b in zip(*run_ranks(post_local_sgd, 2, backend="gloo"), strict=True)]
    assert agree == [True, True, True, True, False, True, False, True]


def resuming(rank, world, folder):
    mesh = init_device_mesh(devices.kind(), (2, 2), mesh_dim_names=("hosts", "shard"))

    def new():
        averager = cgx_py.ModelAverager(2, 0, mesh["hosts"].get_group(), outer_optimizer=NESTEROV)
        return fully_shard(Net(), mesh=mesh["shard"]), averager

    (model, averager), (resumed, its_averager) = new(), new()
    train(model, averager, 5)
    dcp.save({"model": model, "averager": averager}, checkpoint_id=folder)
    dcp.load({"model": resumed, "averager": its_averager}, checkpoint_id=folder)
    its_averager.step = 5  # as PostLocalSGDOptimizer does
    its_averager.load_state_dict(its_averager.state_dict())
    assert raw(train(resumed, its_averager, 4, 5)) == raw(train(model, averager, 4, 5))

    for given in (model.parameters, list(model.parameters()).copy):
        averager.step += averager.step % 2
        train(model, PeriodicModelAverager(99, 99), 1)
        with torch.no_grad():
            model(0)  # leaves the gathered copies in the model
            averager.average_parameters(given())
            losses = [None] * world
            dist.all_gather_object(losses, model(0).item())
        assert len(set(losses)) == 1
        model.reshard()

    averager.step = 2  # rolled back, without the averager's own state
    train(model, averager, 1)
    assert averager.stats()["ratio"] == 1
    return raw(weights_of(model))


def test_shards_resume_bit_for_bit(tmp_path):
    ranks = run_ranks(resuming, 4, tmp_path, hosts="aabb", backend="gloo")
    assert ranks[0] == ranks[2] != ranks[1] == ranks[3]


def loading_and_misuse(rank, world):
    for version in (1, 2):
        path = Path(__file__).with_name(f"averager_format_{version}.pt")
        check_loading(rank, torch.load(path, weights_only=True))


def check_loading(rank, saved):
    averager, layer = cgx_py.ModelAverager(1, outer_optimizer=NESTEROV), torch.nn.Linear(2, 1)
    averager.load_state_dict(saved)
    before = copy.deepcopy(averager.state_dict())
    for damaged in ({}, {**saved, "step": -1}, {**saved, "groups": {"0": (1, [2], None)}}):
        with pytest.raises(ValueError, match=r"expected what ModelAverager|damaged"):
            averager.load_state_dict(damaged)
    with pytest.raises(ValueError, match="format version 3"):
        averager.load_state_dict({**saved, "version": 3})
    assert repr(averager.state_dict()) == repr(before)
    assert repr(before["groups"]["0"][:3]) == repr(saved["groups"]["0"][:3])
    assert saved["version"] == 1 or repr(before) == repr(saved)
    # It was saved after the averages 0 and then 1, which the outer step took to 1.33.
    for each in layer.parameters():
        each.data.fill_(1.33)
    averager.average_parameters(layer.parameters())
    assert layer.bias.item() == pytest.approx(1.33 + 0.7 * 0.9**2)

    for is_foreign, problem in ((True, r"the shape \(1, 2\), not"), (False, "different states")):
        other = torch.nn.Linear(2 + is_foreign, 1)
        torch.nn.init.constant_(other.bias, rank)
        averager = cgx_py.ModelAverager(1, outer_optimizer=NESTEROV)
        if is_foreign or rank == 0:
            averager.load_state_dict(saved)
        with pytest.warns(UserWarning, match=problem):
            averager.average_parameters(other.parameters())
        assert other.bias.item() == 0.5

    with pytest.warns(UserWarning, match="saved by another group"):
        averager.load_state_dict({**saved, "groups": {"5": ()}})
    with pytest.warns(UserWarning, match="saved with an outer optimizer"):
        cgx_py.ModelAverager(1).load_state_dict(saved)
    with pytest.raises(TypeError, match=r"got a tuple: expected model.parameters\(\)"):
        averager.average_parameters(layer.named_parameters())
    for arguments, problem in [
        ({"period": 0}, "period=0"),
        ({"period": 2, "warmup_steps": -1}, "warmup_steps=-1"),
        ({"period": 2, "bits": "auto"}, "not for ModelAverager"),
        ({"period": 2, "error_feedback": True}, "not for ModelAverager"),
        ({"period": 2, "weight_bits": 8}, "a model that is registered"),
        ({"period": 2, "outer_optimizer": NESTEROV(layer.parameters())}, "expected a function"),
    ]:
        with pytest.raises((ValueError, TypeError), match=problem):
            cgx_py.ModelAverager(**arguments)


def test_stored_states_load_and_misuse_is_refused():
    run_ranks(loading_and_misuse, 2, backend="gloo")
