"""Which calls NCCL gets, from which ranks, and with which options."""

import os
import re
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import cgx_py
from tests.support.native.simulation import (
    LENGTH,
    STOCK_NCCL,
    last_bucket,
    logged,
    on_the_cpu,
    upload,
)
from tests.support.ranks import random_values, raw, squared_error
from tests.support.routes import RINGS

pytestmark = pytest.mark.slow

ONE_RAIL = {"CGX_INTRA_BROADCAST": "1"}


def peers(fake, rank, world):
    tensor = upload(torch.full((LENGTH,), float(rank)))
    cgx_py.all_reduce(tensor, codec="maxmin")
    assert (tensor.cpu() == (world - 1) / 2).all()
    assert "pair communicator" not in fake.made[0].calls
    return sorted(fake.made[0].peers)


@pytest.mark.parametrize(
    ("hosts", "env", "expected"),
    [
        pytest.param("abcd", RINGS, [[1, 3], [0, 2], [1, 3], [0, 2]], id="ring"),
        pytest.param("aabb", {}, [[1, 2], [0, 3], [0, 3], [1, 2]], id="each_takes_a_share"),
        pytest.param("aabb", ONE_RAIL, [[1, 2], [0], [0, 3], [2]], id="one_rail"),
        pytest.param("aab", {}, [[1, 2], [0], [0]], id="one_sits_out_the_first_exchange"),
    ],
)
def test_ranks_connect_only_to_those_that_they_exchange_with(run, hosts, env, expected):
    assert run(peers, world=len(hosts), hosts=hosts, env=env, timeout=30) == expected


def last_stage(fake, rank, world):
    [nccl], calls = fake.made, []
    for length in (3 * 8192, 3 * 8192 - 100, 8192 + 5000):
        values = random_values(length, seed=rank)
        cgx_py.all_reduce(tensor := upload(values), codec="maxmin")
        assert raw(tensor.cpu()) == on_the_cpu(values, codec="maxmin")
        calls.append(nccl.calls[-1])
    return calls


def test_the_last_stage_is_an_all_gather_where_that_needs_little_padding(run):
    first, *_ = run(last_stage, world=3, hosts="abc")
    assert first == ["allgather", "allgather", "batch of 3"]


def exact_bits(fake, rank, world):
    [nccl] = fake.made
    values = [random_values(300, 50, seed=peer) for peer in range(world)]
    for op, truth in ((dist.ReduceOp.SUM, sum(values)), (dist.ReduceOp.AVG, sum(values) / world)):
        cgx_py.all_reduce(tensor := upload(values[rank]).T, bits=32, op=op)
        assert torch.equal(tensor.cpu(), truth.T)

    weight = torch.empty(300, 50)
    params = {"bits": 4, "error_feedback": True}
    state = cgx_py.CGXState(
        None, 0, params, model=nn.ParameterList([weight := nn.Parameter(weight)])
    )
    assert nccl.calls == ["allreduce"] * 2
    for bits in (4, 32):
        state.set_bits(bits)
        nccl.calls = []
        cgx_py.cgx_hook(state, last_bucket(upload(values[rank]).view(-1), [weight])).wait()
        [residuals] = state.state_dict()["ranks"][str(rank)]["residuals"].values()
        assert residuals.cpu().any() == (bits == 4)
    assert nccl.calls == ["allreduce"]


@pytest.mark.parametrize("backend", ["cgx", STOCK_NCCL])
def test_32_bits_are_nccls_own_all_reduce(run, backend):
    run(exact_bits, backend=backend)


def with_nvlink(fake, rank, world, joined, env):
    values = [random_values(LENGTH, seed=peer) for peer in range(world)]
    with (
        mock.patch("cgx_py._distributed.hosts._nvlink_joins_all", lambda: joined[rank] == "y"),
        mock.patch.dict(os.environ, env),
    ):
        group = dist.new_group()
    cgx_py.all_reduce(tensor := upload(values[rank]), group=group, bits=4, codec="hadamard")
    # In units of one quantization's error: see docs/hosts.md.
    return squared_error(tensor, sum(values) / world) / 0.0113


@pytest.mark.parametrize(
    ("hosts", "joined", "env", "quantizations"),
    [
        ("aabb", "yyyy", {}, 1),
        ("aabb", "yynn", {}, 1.5),
        ("aab", "yyn", {}, 1),
        ("aabb", "yyyy", {"CGX_INTRA_COMPRESS": "1"}, 1.5),
        ("aabb", "yyyy", {"NCCL_P2P_DISABLE": "1"}, 1.5),
    ],
)
def test_hosts_sum_exactly_if_all_have_nvlink(run, hosts, joined, env, quantizations):
    errors = run(with_nvlink, joined, env, world=len(hosts), hosts=hosts)
    assert errors == pytest.approx([quantizations] * len(hosts), rel=0.05)


def one_host_with_nvlink(fake, rank, world):
    assert with_nvlink(fake, rank, world, "yy", {}) < 1e-9
    assert fake.made[-1].calls == ["allreduce"]


def test_one_host_with_nvlink_is_exact_and_says_so(run, tmp_path):
    run(logged, tmp_path / "log", one_host_with_nvlink)
    assert re.search(
        "compresses nothing.*NVLink.*CGX_INTRA_COMPRESS=1", (tmp_path / "log").read_text()
    )


def options(fake, rank, world):
    minutes = timedelta(minutes=1)
    dist.new_group(timeout=30 * minutes, pg_options=fake.Nccl.Options())
    found = [
        (each.options._timeout / minutes, each.options.is_high_priority_stream)
        for each in fake.made
    ]
    assert found == [(10, True), (30, False)]
    dist.distributed_c10d._set_pg_timeout(3 * minutes)
    assert [each.options._timeout / minutes for each in fake.made] == [3, 30]

    newer = mock.Mock(side_effect=dist.ProcessGroupNCCL)
    with mock.patch.object(dist.distributed_c10d, "ProcessGroupNCCL2", newer, create=True):
        for value, calls in (("0", 0), ("1", 1)):
            os.environ["TORCH_DIST_USE_NCCL2"] = value
            dist.new_group()
            assert newer.call_count == calls
    with (
        mock.patch.object(dist.distributed_c10d, "ProcessGroupNCCL2", None, create=True),
        pytest.warns(UserWarning, match="TORCH_DIST_USE_NCCL2=1 has no effect"),
    ):
        dist.new_group()


def test_nccl_gets_its_default_timeout_a_high_priority_and_the_users_choices(run):
    run(options)
