"""`cgx run --measure` on the simulated device, where its trials cannot all run."""

import json
import os
from datetime import timedelta

import pytest
import torch.distributed as dist

from cgx_py._config import RUN_VARIABLE
from cgx_py._distributed import connection
from cgx_py._run.attach import attach
from tests.support.native.simulation import STOCK_NCCL, upload
from tests.support.native.training import backward, break_compiler, capture, ddp, sharded
from tests.support.ranks import random_values, raw

pytestmark = pytest.mark.slow


def gradients(model, steps):
    found = []
    for step in range(steps):
        backward(model, dist.get_rank(), step)
        local = (getattr(each.grad, "to_local", each.grad.detach)() for each in model.parameters())
        found += map(raw, local)
    return found


def start(path):
    os.environ[RUN_VARIABLE] = json.dumps({"rounds": 1, "json": str(path), "command": [[], []]})
    return attach()


def measuring(fake, rank, world, make, without_compiler, has_gloo, path):
    stock = gradients(make(), 19)
    for each in without_compiler:
        break_compiler(each)
    start(path)
    model = make()
    if not has_gloo:
        os.environ["GLOO_SOCKET_IFNAME"] = "missing"
        connection._TIME_TO_CONNECT = timedelta(seconds=1)
    assert gradients(model, 19) == stock
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"


@pytest.mark.parametrize(
    ("make", "without_compiler", "has_gloo", "counts", "reason"),
    [
        (ddp, [1], True, (0, 3), "rank 1 on"),
        (sharded, [0, 1], True, (0, 4), "has no kernels: install a compiler"),
        (sharded, [], False, (3, 1), "set GLOO_SOCKET_IFNAME"),
    ],
)
def test_trials_without_kernels_or_gloo_are_left_out(
    run, make, without_compiler, has_gloo, counts, reason, tmp_path
):
    path = tmp_path / "out"
    run(measuring, make, without_compiler, has_gloo, path, backend=STOCK_NCCL, hosts="ab")
    report = json.loads(path.read_text())
    assert (len(report["expected"]), len(report["left_out"])) == counts
    assert all(reason in each["reason"] for each in report["left_out"])


def captured(fake, rank, world, path):
    def replayed():
        model, inputs = ddp(), upload(random_values(16, 128, seed=rank))
        for _ in range(11):  # as DDP asks, which ends in a compressed trial
            model(inputs).sum().backward()
        capture(fake, lambda: model(inputs).sum().backward())()
        return [raw(each.grad) for each in model.parameters()]

    stock, measurement = replayed(), start(path)
    assert replayed() == stock
    return [clock.why_it_gave_up for clock in measurement._clocks.values()]


def test_it_gives_up_on_a_job_that_captures_its_step(run, tmp_path):
    found = run(captured, tmp_path / "out", backend=STOCK_NCCL, hosts="ab")
    assert found == [["the job captures its steps in a CUDA graph"]] * 2
