"""`register` on whatever the user holds, and how CGX shows that it is on, or off."""

import os
import re

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed._composable.replicate import replicate
from torch.nn.parallel import DistributedDataParallel

import cgx_py
from cgx_py._parallel.plain_calls import follow_the_rule
from tests.support.layouts import values
from tests.support.models import Net, exact_average, gradients, shard
from tests.support.ranks import raw, run_ranks, squared_error

FOUR_BITS = {"CGX_COMPRESSION_QUANTIZATION_BITS": "4"}


class Holder(nn.Module):
    """As PEFT's model holds the sharded one."""

    def __init__(self, *models):
        super().__init__()
        self.models = nn.ModuleList(models)

    def forward(self, seed):
        return sum(model(seed) for model in self.models)


def after_a_forward(model):
    model(0).backward()
    return model


def each_kind(rank, world):
    truth = exact_average(Net(), world)[3]
    for index, model in enumerate(
        [
            torch.compile(DistributedDataParallel(Net()), backend="eager"),
            torch.compile(shard(Net(), (world,)), backend="eager"),
            replicate(Net()),
            after_a_forward(replicate(Net())),
            after_a_forward(shard(Net(), (world,))),
            Holder(shard(Net(), (world,))),
            Holder(DistributedDataParallel(Net()), DistributedDataParallel(Net())),
        ]
    ):
        state = cgx_py.register(model, layers={"*body.1.weight": 2})
        assert cgx_py.register(model, layers={"*body.1.weight": 2}) is state
        with pytest.raises(RuntimeError, match="registered already"):
            cgx_py.register(model, bits=3)
        model.zero_grad()
        getattr(model, "_orig_mod", model)(rank).backward()
        got = list(model.parameters())[3].grad
        assert 0.03 < squared_error(getattr(got, "full_tensor", got.clone)(), truth) < 0.3, index
        state.load_state_dict(state.state_dict())
        assert re.fullmatch(
            r"<CGXState of \w+ \((DDP|FSDP2), .*4 bits; sent .*fewer.*>", repr(state)
        )

    for model, problem in [
        (Net(), "this job's 2 ranks: wrap the model in DistributedDataParallel first"),
        (Holder(DistributedDataParallel(Net()), shard(Net(), (world,))), "parts under DDP and"),
        ("model", "got a str"),
    ]:
        with pytest.raises(TypeError, match=problem):
            cgx_py.register(model)


def test_register_takes_each_kind_of_model():
    run_ranks(each_kind, 2, backend="gloo")


def test_with_one_process_it_does_nothing_and_the_state_works(monkeypatch):
    model = Net()
    state = cgx_py.register(model, bits=2, error_feedback=True, precondition=True)
    assert list(map(raw, gradients(model, 0))) == list(map(raw, gradients(Net(), 0)))
    state.set_bits(3, {"embed.*": 8})
    cgx_py.register(Net(), error_feedback=True, precondition=True).load_state_dict(
        state.state_dict()
    )
    assert state.stats()["ratio"] == 1 and "3 bits" in repr(state)
    with pytest.raises(ValueError, match='bits="9"'):
        cgx_py.register(model, bits=9)
    monkeypatch.setenv("RANK", "0"), monkeypatch.setenv("WORLD_SIZE", "4")
    with pytest.raises(TypeError, match="this job's 4 ranks"):
        cgx_py.register(model)


def disabled(rank, world):
    truth = list(map(raw, exact_average(Net(), world)))
    for options in ({"bits": 2, "error_feedback": True, "precondition": True}, {"max_error": 0.5}):
        state = cgx_py.register(
            ddp := DistributedDataParallel(Net()), layers={"embed.*": 1}, **options
        )
        state.set_bits("auto")
        assert list(map(raw, gradients(ddp, rank))) == truth and "CGX_DISABLE" in repr(state)
    model = shard(Net(), (world,))
    state = cgx_py.compress_fsdp(model, weight_cache=True, weight_bits=2)
    model(rank).backward()
    assert [raw(each.grad.full_tensor()) for each in model.parameters()] == truth
    assert state.stats()["step_ratio"] <= 1
    averager, weights = cgx_py.ModelAverager(1, bits=1), nn.Parameter(values(0, (40, 40)))
    for step in (1, 2):
        weights.data += 2 * rank * values(step, (40, 40))
        averager.average_parameters([weights])
    assert torch.equal(weights, sum(values(step, (40, 40)) for step in range(3)))
    for reduce in (
        lambda x: cgx_py.all_reduce(x, 1, dist.ReduceOp.SUM),
        dist.new_group().allreduce,
    ):
        if work := reduce(tensor := values(0)):
            work.wait()
        assert torch.equal(tensor, 2 * values(0))


def test_disable_makes_everything_exact():
    run_ranks(disabled, 2, hosts="ab", env={"CGX_DISABLE": " On", **FOUR_BITS})


def logged(rank, world, log, job):
    os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
    follow_the_rule()  # as the import does, which came before this rank had its variables
    model = shard(Net(), (world,)) if "fsdp" in job else DistributedDataParallel(Net())
    if "registered" in job:
        cgx_py.register(model)
    for step in range(2):
        model(10 * step + rank).backward()


@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_rank_0_says_one_line_at_the_start_and_one_at_the_end(kind, tmp_path):
    env = {"CGX_LOG_LEVEL": "info", **FOUR_BITS}
    run_ranks(logged, 4, tmp_path / "log", f"registered {kind}", hosts="aabb", env=env)
    first, last = [line for line in (tmp_path / "log").read_text().splitlines() if "Net (" in line]
    assert first.endswith("gradients at 4 bits; 4 ranks on 2 hosts over shared memory and gloo")
    assert re.search(
        r"sent .* instead of .* kB \([\d.]+x fewer\), .* s; the worst layer's error, 0\.", last
    )


@pytest.mark.parametrize(
    ("job", "backend", "warns"), [("fsdp", "cgx", 1), ("ddp", "gloo", 1), ("ddp", "cgx", 0)]
)
def test_bits_that_compressed_nothing_draw_a_warning(job, backend, warns, tmp_path):
    run_ranks(logged, 2, tmp_path / "log", job, backend=backend, env=FOUR_BITS)
    log = (tmp_path / "log").read_text()
    assert log.count("has been compressed, since CGX_COMPRESSION_QUANTIZATION_BITS=4") == warns
    assert ("does not compress reduce_scatter" in log) == (job == "fsdp")
