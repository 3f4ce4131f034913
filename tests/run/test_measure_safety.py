"""`cgx run --measure` leaves every job that works as it is, however its ranks differ."""

import contextlib
import json
import os
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import cgx_py
from cgx_py._config import RUN_VARIABLE
from cgx_py._distributed import connection
from cgx_py._run.attach import attach
from cgx_py._run.measure import clock, ddp, shadows
from tests.support.models import Net, shard
from tests.support.ranks import raw, run_ranks

ALL, NONE = [8, 4, 2], []


def weights_of(*models):
    parameters = (each for model in models for each in model.parameters())
    return [raw(getattr(each, "to_local", each.detach)()) for each in parameters]


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.05, foreach=False)


def step(model, optimizer, seed, passes=1, after_pass=lambda: None):
    optimizer.zero_grad()
    for part in range(passes):
        model(100 * seed + 10 * part + dist.get_rank()).backward()
        after_pass()
    optimizer.step()


def train(model, steps, **options):
    optimizer = sgd(model)
    for seed in range(steps):
        step(model, optimizer, seed, **options)
    return weights_of(model)


def small():
    return DistributedDataParallel(Net(1), bucket_cap_mb=0.01)


def probe(rank, steps=13):
    """Rank 0 alone steps another optimizer, after each of the passes that accumulate."""
    after_pass = sgd(nn.Linear(2, 2)).step if rank == 0 else lambda: None
    return train(small(), steps, passes=2, after_pass=after_pass)


def short_probe(rank):
    return probe(rank, 4)


def master_weights(rank):
    """No optimizer holds the model's parameters."""
    model, other = small(), sgd(nn.Linear(2, 2))
    masters = [each.detach() for each in model.parameters()]
    optimizer = torch.optim.SGD(masters, 0.05)
    for seed in range(26):
        model(10 * seed + rank).backward()
        if rank == 1:
            other.step()
        if seed % 2:
            for master, parameter in zip(masters, model.parameters(), strict=True):
                master.grad, parameter.grad = parameter.grad, None
            optimizer.step()
    return weights_of(model)


def idle_optimizer(rank):
    model = small()
    optimizer = sgd(model)
    with mock.patch.object(clock, "_MOST_PASSES_PER_STEP", 2):
        for seed in range(25):
            model(10 * seed + rank).backward()
    optimizer.step()
    return weights_of(model)


def uneven(rank):
    model = DistributedDataParallel(
        Net(1), find_unused_parameters=True, gradient_as_bucket_view=True, bucket_cap_mb=0.01
    )
    optimizer = sgd(model)
    with model.join(divide_by_initial_world_size=False):
        for seed in range([13, 2, 9, 15][rank]):
            optimizer.zero_grad(set_to_none=seed % 3 == 0)
            for part in range(2):
                model(100 * seed + 10 * part + rank).backward()
            optimizer.step()
    return weights_of(model)


def two_models_and_one_loss(rank):
    models = nn.ModuleList([small(), small()])
    optimizers = list(map(sgd, models))
    for seed in range(13):
        models.zero_grad()
        sum(model(10 * seed + rank) for model in models).backward()
        for optimizer in optimizers[: 1 + (seed % 2 == rank % 2)]:
            optimizer.step()
    return weights_of(models)


def model_of_some_ranks(rank):
    """It starts first, and sends more often. The larger model is measured all the same."""
    pair, main = dist.new_group([0, 1]), DistributedDataParallel(Net(2))
    models = [DistributedDataParallel(Net(1), process_group=pair)] if rank < 2 else []
    optimizer = sgd(main)
    for seed in range(14):
        for model in models:
            train(model, 5 if seed == 0 else 2)
        step(main, optimizer, seed)
    return weights_of(main, *models)


def own_experts(rank):
    model = nn.Sequential()
    model.experts = nn.ParameterList(torch.zeros(64, 64) for _ in range(1 + rank))
    model.net = Net(1)
    model.forward = model.net.forward
    ignored = [f"experts.{index}" for index in range(1 + rank)]
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, ignored)
    return train(DistributedDataParallel(model), 13)


def uneven_replicas(rank):
    """HSDP's replicas accumulate different numbers of passes between their all-reduces."""
    model = shard(Net(), (2, 2))
    optimizer = sgd(model)
    for seed in range(19):
        optimizer.zero_grad()
        for left in reversed(range(1 + rank // 2)):
            model.set_requires_all_reduce(left == 0)
            model(100 * seed + 10 * left + rank).backward()
        optimizer.step()
    return weights_of(model)


def fails_on_rank_1(target, name, error):
    return (
        mock.patch.object(target, name, side_effect=error)
        if dist.get_rank() == 1
        else (contextlib.nullcontext())
    )


def no_memory(rank):
    with fails_on_rank_1(ddp.torch, "zeros_like", torch.OutOfMemoryError("out of memory")):
        return train(small(), 13)


def no_compressor(rank):
    with fails_on_rank_1(shadows, "Compressor", ValueError("a bad setting")):
        return train(shard(Net(), (dist.get_world_size(),)), 13)


def unlike_settings(rank):
    model = DistributedDataParallel(Net(1), process_group=dist.new_group())
    with mock.patch.dict(os.environ, CGX_FUSION_BUFFER_SIZE_MB=str(8 + rank)):
        return train(model, 13)


@contextlib.contextmanager
def without_gloo_on_rank_1():
    """The groups that exist go on, as NCCL's would."""
    variables = {"GLOO_SOCKET_IFNAME": "missing"} if dist.get_rank() == 1 else {}
    with (
        mock.patch.dict(os.environ, variables),
        mock.patch.object(connection, "_TIME_TO_CONNECT", timedelta(seconds=0.5)),
    ):
        yield


def no_gloo_for_the_cache(rank):
    model = shard(Net(), (dist.get_world_size(),))
    found = train(model, 5)
    with without_gloo_on_rank_1():
        return found + train(model, 14)


def measured(rank, world, jobs, folder):
    os.dup2(os.open(folder / "log", os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
    stock, measurement = [job(rank) for job in jobs], None
    for job, expected in zip(jobs, stock, strict=True):
        rounds = 1 - (rank > 0)  # the greatest counts
        request = {"rounds": rounds, "json": str(folder / job.__name__), "command": [[], []]}
        os.environ[RUN_VARIABLE] = json.dumps(request)
        measurement = measurement or attach()
        measurement.__init__(os.environ[RUN_VARIABLE])
        assert job(rank) == expected, job.__name__
    return [each.steps for each in measurement._clocks.values()]


def reports_of(jobs, hosts, folder):
    run_ranks(measured, len(hosts), jobs, folder, hosts=hosts, backend="gloo", group_timeout=30)
    return [json.loads((folder / job.__name__).read_text()) for job in jobs]


def test_ranks_that_step_differently_agree_on_each_trial(tmp_path):
    jobs = probe, master_weights, idle_optimizer, two_models_and_one_loss, own_experts
    for report in reports_of(jobs, "ab", tmp_path):
        assert [each["bits"] for each in report["expected"]] == ALL and not report["left_out"]


def test_only_the_models_own_optimizer_ends_a_step(tmp_path):
    assert run_ranks(measured, 2, [short_probe], tmp_path, backend="gloo") == [[4], [4]]


def test_ranks_that_train_different_amounts_agree_on_each_trial(tmp_path):
    *reports, sharded = reports_of((uneven, model_of_some_ranks, uneven_replicas), "abab", tmp_path)
    assert all([each["bits"] for each in report["expected"]] == ALL for report in reports)
    assert [each["bits"] for each in sharded["expected"]] == [*ALL, 4]
    assert (tmp_path / "log").read_text().count("Models on other sets of ranks stayed exact") == 1


def test_a_trial_that_cannot_run_is_left_out(tmp_path):
    cases = {
        no_memory: (NONE, 3, "on rank 1, out of memory"),
        no_compressor: (NONE, 4, "on rank 1, a bad setting"),
        unlike_settings: (NONE, 3, "CGX_FUSION_BUFFER_SIZE_MB is 8 on rank 0, and 9 on rank 1"),
        no_gloo_for_the_cache: (ALL, 1, "the weight cache needs gloo, which did not connect"),
    }
    reports, log = reports_of(list(cases), "ab", tmp_path), (tmp_path / "log").read_text()
    for report, (bits, count, reason) in zip(reports, cases.values(), strict=True):
        assert [each["bits"] for each in report["expected"]] == bits
        assert [reason in each["reason"] for each in report["left_out"]] == [True] * count
        assert report["link_bits_per_second"] > 0 and (bits or report["command"] is None)
        assert log.count(reason) == 1
    assert log.count("Mend that and measure again") == 3


def cache_without_gloo(rank, world):
    model = shard(Net(), (world,))
    cgx_py.all_reduce(torch.ones(1))
    cgx_py.register(model, weight_cache=True)
    with without_gloo_on_rank_1(), pytest.raises(dist.DistNetworkError, match="set GLOO_SOCKET_IF"):
        model(rank)


def test_the_weight_cache_fails_on_all_ranks_where_gloo_cannot_connect():
    run_ranks(cache_without_gloo, 2, hosts="ab", backend="gloo")
