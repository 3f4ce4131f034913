"""What rank 0 tells the user, in ranks that behave as if `cgx run` had started them."""

import functools
import json
import os
import re
import sys
import threading

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import cgx_py
from cgx_py._config import RUN_VARIABLE
from cgx_py._parallel.register import ADAPTERS
from cgx_py._parallel.summary import job, models
from cgx_py._parallel.summary.board import Board, Figures
from cgx_py._parallel.summary.saving import line_for
from cgx_py._run.attach import attach
from tests.support import sockets
from tests.support.deepspeed import needs_deepspeed
from tests.support.parallel_jobs import WIDTH, block, by_hand, bytes_per_step, in_turn, stepper
from tests.support.ranks import run_ranks
from tests.support.two_hosts import run_on_two_hosts

SAVING = r"up to step (\d+), a step sends ([\d.,]+) (.B) between hosts .* \(([\d.]+)x fewer\)"
LAYER = WIDTH * WIDTH + WIDTH
NARROW = 256  # whose steps of about 200 kB are a tenth packet headers
NARROW_LAYER = NARROW * NARROW + NARROW


def start(log, mode="compress"):
    os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
    os.environ[RUN_VARIABLE] = mode
    attach()


def last_saving(log):
    *_, (_, amount, unit, ratio) = re.findall(SAVING, log)
    return float(amount.replace(",", "")) * {"kB": 1e3, "MB": 1e6}[unit], float(ratio)


def counted(rank, world, name, log, has_twin):
    stock = has_twin and bytes_per_step(name, sockets.bytes_written, 4)
    start(log)
    return stock, bytes_per_step(name, sockets.bytes_written)


@pytest.mark.parametrize(
    ("name", "hosts", "env", "stock", "advice"),
    [
        ("pipeline", "abcd", {}, None, "% of it is in other calls, which stay exact"),
        ("by hand", "abc", {}, None, "(7."),
        pytest.param(
            *("zero 2", "ab", {"CGX_WEIGHT_CACHE": "1"}, None, "up to step 10,"),
            marks=[pytest.mark.long, needs_deepspeed],
        ),
        # gloo's reduce-scatter sends twice what NCCL's does, so these have no twin.
        ("fsdp", "ab", {}, 2 * 2 * 4 * LAYER, "; --weight-cache could save most, up to 7"),
        pytest.param(
            "fsdp1", "ab", {}, 2 * 4 * 2 * LAYER, "--weight-cache", marks=pytest.mark.long
        ),
        pytest.param(
            *("fsdp", "abc", {"CGX_WEIGHT_CACHE": "1"}, 2 * 4 * 4 * LAYER, "; --bits 2, which can"),
            marks=pytest.mark.long,
        ),
    ],
)
def test_the_saving_is_that_at_the_sockets(name, hosts, env, stock, advice, tmp_path):
    options = {"hosts": hosts, "env": env, "backend": "gloo"}
    counts = run_ranks(counted, len(hosts), name, tmp_path / "log", not stock, **options)
    twin, sent = map(sum, zip(*counts, strict=True))
    log = (tmp_path / "log").read_text()
    assert last_saving(log) == pytest.approx((sent, (stock or twin) / sent), rel=0.1)
    assert f"the TCP traffic of all {len(hosts)} ranks" in log and advice in log
    assert name == "by hand" or ("is normal for 4 bits" in log and log.count("cgx: ") == 2), log


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "options", "stock"),
    [
        ("ddp", "", None),
        ("by hand", "", None),
        ("hsdp", "", None),
        ("pipeline", "", None),
        ("pipeline across", "", None),
        # NCCL's ring takes 3/4 of a bf16 model across each way, to gather and again to reduce.
        ("fsdp", "", 3 * 2 * 4 * NARROW_LAYER),
        ("fsdp", "--weight-cache", 3 * 2 * 4 * NARROW_LAYER),
        ("fsdp", "--weight-bits 8", 3 * 2 * 4 * NARROW_LAYER),
    ],
)
def test_the_saving_is_that_on_the_link_between_hosts(name, options, stock):
    program = "-m", "tests.support.parallel_jobs", name
    run = functools.partial(run_on_two_hosts, 2, sys.executable, env={"JOB_WIDTH": str(NARROW)})
    done = run("-m", "cgx_py", "run", *options.split(), *program)
    if name == "pipeline across":
        assert "nothing between the hosts is compressed" in done.stderr
        return
    sent = float(done.stdout)
    stock = stock or float(run(*program).stdout)
    assert last_saving(done.stderr) == pytest.approx((sent, stock / sent), rel=0.1)


def test_an_averagers_bytes_are_in_the_saving(tmp_path):
    counts = run_ranks(counted, 2, "averaged", tmp_path / "log", True, hosts="ab", backend="gloo")
    stock, sent = map(sum, zip(*counts, strict=True))
    log = (tmp_path / "log").read_text()
    assert last_saving(log) == pytest.approx((sent, stock / sent), rel=0.1), log
    assert "ModelAverager: changes at 4 bits" in log


def on_one_host():
    os.environ["CGX_INTRA_COMPRESS"] = "0"
    return in_turn(DistributedDataParallel(block(), process_group=dist.new_group()))


def with_doubles():
    model = DistributedDataParallel(block().double())
    return stepper([model], lambda x: model(x.double()).sum().backward())


def averaged_later():
    cgx_py.ModelAverager(period=100)
    return in_turn(block())


IDLE = [
    (lambda: in_turn(DistributedDataParallel(block())), None),
    (lambda: by_hand(cgx_py.all_reduce), None),
    (averaged_later, None),
    (lambda: by_hand(dist.all_reduce), f" or {ADAPTERS[-1].KIND}. If the script sends its gradi"),
    (lambda: in_turn(DistributedDataParallel(nn.LayerNorm(WIDTH))), "is 1-D, or has fewer than"),
    (lambda: in_turn(DistributedDataParallel(block()).module), "call the wrapped model and not"),
    (with_doubles, "are float64"),
    (
        lambda: in_turn(DistributedDataParallel(block(), process_group=dist.new_subgroups(1)[0])),
        "has no other rank in its group",
    ),
    (on_one_host, "are on one host, whose links are faster without"),
]


def said_by_step_3(make_step, log):
    job._job = job._Job(kinds=job._job.kinds)
    if dist.is_initialized():
        dist.group.WORLD.get_group_store().delete_key("cgx summary/1")
        dist.barrier()
    before, step = len(log.read_text()), make_step()
    for _ in range(3):
        step()
        job._job.board.finish()
    return re.findall("nothing has been .*", log.read_text()[before:])


def idle(rank, world, folder):
    start(log := folder / str(rank))
    for make_step, reason in IDLE:
        said = said_by_step_3(make_step, log)
        assert [reason in each for each in said] == [True] * bool(reason and rank == 0), said
    step = in_turn(block())
    dist.barrier()
    dist.destroy_process_group()
    for size, reason in (("1", "the job has one process"), ("2", "have no process group")):
        os.environ |= {"RANK": "0", "WORLD_SIZE": size}
        [said] = said_by_step_3(lambda: step, log)
        assert said.startswith("nothing has been compressed, since") and reason in said


def test_an_idle_job_hears_its_own_reason_by_the_third_step(tmp_path):
    run_ranks(idle, 2, tmp_path, backend="gloo")


def unmeasured(rank, world, folder):
    start(log := folder / str(rank), json.dumps({"rounds": 1, "json": None, "command": [[], []]}))
    said = said_by_step_3(lambda: in_turn(DistributedDataParallel(block()).module), log)
    assert rank or ("been measured, since Sequential" in said[0] and "call the wrapped" in said[0])


def test_so_does_one_that_cannot_be_measured(tmp_path):
    run_ranks(unmeasured, 2, tmp_path, backend="gloo")
    assert "let it run longer" not in (tmp_path / "0").read_text()


def without_optimizer(rank, world, log, mode, passes):
    os.environ |= {"RANK": str(rank), "WORLD_SIZE": str(world)}
    start(log, mode)
    model = DistributedDataParallel(block())
    for _ in range(passes):
        model.module(torch.ones(WIDTH)).sum().backward()


@pytest.mark.parametrize(
    ("mode", "passes"), [("compress", 2), ("compress", 0), ('{"rounds": 1, "json": null}', 0)]
)
def test_at_its_end_only_a_job_that_trained_gets_a_reason(mode, passes, tmp_path):
    run_ranks(without_optimizer, 2, tmp_path / "log", mode, passes, backend="gloo")
    assert (tmp_path / "log").read_text().count("nothing") == bool(passes)


def long_job(rank, world, log):
    """Rank 1's store does not answer, rank 0's answers late, and then the job is pre-empted."""
    start(log)
    answers = threading.Event()
    job._job.board._exchange = lambda *_: (rank or job._job.steps >= 10) and answers.wait()
    model = DistributedDataParallel(nn.Linear(WIDTH, 8))
    compiled = torch.compile(Plain([torch.zeros(1)], {}).step, backend="eager", fullgraph=True)
    step = in_turn(model)
    again = Plain([torch.zeros(1)], {})  # as DeepSpeed steps each group of parameters
    for done in range(170):
        if rank == 0 and done == 13:
            answers.set()
        if rank == 0 and done in (9, 13):
            job._job.board.finish()
        step()
        again.step()
        again.step()
    compiled()
    if rank == 0:
        job._job.board.finish()
    job._job.ending.cancel()


class Plain(torch.optim.Optimizer):
    def step(self):
        self.param_groups[0]["params"][0].add_(1)


def test_lines_come_at_growing_intervals_and_wait_for_nobody(tmp_path):
    run_ranks(long_job, 2, tmp_path / "log", hosts="ab", backend="gloo")
    log = (tmp_path / "log").read_text()
    assert [int(each[0]) for each in re.findall(SAVING, log)] == [10, 40, 160]
    assert log.count("gradients and weights on 1 of the 2 ranks") == 3


def test_a_store_that_has_gone_is_tried_once(monkeypatch):
    board, tries, lines = Board(), [], []

    def exchange(*_):
        tries.append(None)
        raise dist.DistNetworkError("Broken pipe")

    monkeypatch.setattr(board, "_exchange", exchange)
    monkeypatch.setattr(dist, "is_initialized", lambda: True)
    for _ in range(3):
        board.post(0, 2, None, lambda: lines.append(None))
        board.finish()
    assert (len(tries), len(lines)) == (1, 3)


def test_without_sockets_the_line_says_what_it_covers():
    counts = {"sent": 9e6, "stock": 2e7, "sent across": 1e6, "stock across": 4e6, "remote": 1e3}
    figures = [Figures(host, host, counts, None, True, False) for host in "ab"]
    assert line_for(figures, 2) == (
        "a step sends 2.0 MB between hosts instead of 8.0 MB (4.0x fewer), counting the models' "
        "gradients and weights on all 2 ranks"
    )


@pytest.mark.parametrize(("bits", "verdict"), [(4, "normal for 4"), (8, "high for 8")])
def test_an_error_is_judged_by_its_bits(bits, verdict):
    layers = {"a": {"codec": "hadamard", "bits": 2, "error": 0.4}}
    layers["b"] = {"codec": "hadamard", "bits": bits, "error": 0.15}
    found = models.worst_error(cgx_py.CGXState()._compressor, {"layers": layers})
    assert f"0.15 in b, is {verdict} bits" in found.text
