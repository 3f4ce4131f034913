"""Killed, stopped and mistaken ranks, on every path. benchmarks/faults.py has the times."""

import os
import random
import re
import signal
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import cgx_py
from tests.support import sockets
from tests.support.call_paths import PATHS
from tests.support.ranks import run_ranks
from tests.support.routes import CROSS, INNER, ROUTES

BITS = {"CGX_COMPRESSION_QUANTIZATION_BITS": "4"}


def strike(fault, mark, progress, amount):
    """Signals this process once `progress()` has grown by so much."""
    start = progress()
    while progress() - start < amount:
        time.sleep(0)
    mark.touch()
    os.kill(os.getpid(), signal.SIGKILL if fault == "kill" else signal.SIGSTOP)


def suffer(rank, world, path, fault, moment, victim, folder):
    call = PATHS[path][0]()
    for _ in range(3):  # connects, and rebuilds DDP's buckets
        written, start = sockets.bytes_written(), time.monotonic()
        call(False)
    progress, size = sockets.bytes_written, sockets.bytes_written() - written
    if size < 100_000:  # shared memory or MPI
        progress, size = time.monotonic, time.monotonic() - start
    dist.barrier()
    if fault == "stop":
        for group in dist.distributed_c10d._world.pg_map:
            group.set_timeout(timedelta(seconds=2))
    if rank == victim and fault != "mismatch":
        striking = threading.Thread(
            target=strike, args=(fault, folder / "struck", progress, moment * size)
        )
        striking.start()
        if moment == 0:
            striking.join()
    with pytest.raises(RuntimeError) as first:
        for step in range(5000):
            call(fault == "mismatch" and rank == victim and step == round(moment))
    assert fault == "mismatch" or (folder / "struck").exists()
    group = cgx_py.side_group() if path == "side_group" else None
    with pytest.raises(dist.DistBackendError, match="cannot be used any more"):
        cgx_py.all_reduce(torch.ones(99), group=group)

    dist.destroy_process_group()
    for level in (INNER, CROSS) if fault != "mismatch" else ():
        os.environ.pop(level, None)  # MPI does not outlive a process
    survivors = [peer for peer in range(world) if fault == "mismatch" or peer != victim]
    place = {"rank": survivors.index(rank), "world_size": len(survivors)}
    dist.init_process_group("cgx", f"file://{folder}/again", **place)
    cgx_py.all_reduce(tensor := torch.ones(99), op=dist.ReduceOp.SUM, codec="maxmin")
    assert (tensor == len(survivors)).all()
    return str(first.value)


def matrix():
    """`moment` is how many calls' worth the victim sends first."""
    choose = random.Random(0)
    for path in PATHS:
        during = [round(choose.uniform(low, low + 0.4), 2) for low in (0.05, 1.5)]
        stop = choose.choice([0, *during])
        faults = [
            ("kill", 0),
            ("kill", choose.choice(during)),
            ("stop", stop),
            ("mismatch", during[1]),
        ]
        for fault, moment in faults:
            world = choose.choice([2, 3, 4])
            yield path, None, fault, moment, world, choose.randrange(world)
    for route, (hosts, _) in ROUTES.items():
        for fault in ("kill", "stop", "mismatch"):
            moment = round(choose.uniform(0.05, 1.9), 2)
            yield "one_call", route, fault, moment, len(hosts), choose.randrange(len(hosts))


def half_of(cases):
    """Every path, route and fault is in each half. The other half is left to the long run."""
    return [
        pytest.param(*case, marks=[pytest.mark.long] * ((index + index // 4) % 2))
        for index, case in enumerate(cases)
    ]


@pytest.mark.parametrize(("path", "route", "fault", "moment", "world", "victim"), half_of(matrix()))
def test_every_survivor_names_the_rank_and_the_call(
    path, route, fault, moment, world, victim, tmp_path
):
    _, backend, call = PATHS[path]
    hosts, env = ROUTES[route] if route else (None, {})
    options = {"backend": backend, "env": BITS | env, "hosts": hosts}
    options["victim"] = None if fault == "mismatch" else victim
    # Only a stopped rank is left to the group's timeout, which is longer than the test's.
    arguments = path, fault, moment, victim, tmp_path
    for message in run_ranks(suffer, world, *arguments, timeout=120, group_timeout=240, **options):
        assert re.search(r"collective #\d+", message) and re.search(call, message), message
        expected = {
            "kill": f"lost the connection to rank {victim}.",
            "stop": f"no answer from rank {victim}.",
            "mismatch": f"rank {victim} ",
        }
        assert expected[fault] in message, message
        assert ("Likely causes" in message) == (fault == "mismatch"), message


@pytest.mark.long
def test_a_job_under_mpirun_ends_although_a_rank_froze_between_calls(tmp_path):
    options = {"env": {INNER: "MPI"}, "victim": 1, "timeout": 50}
    [message] = run_ranks(suffer, 2, "one_call", "stop", 0, 1, tmp_path, **options)
    assert "no answer from rank 1." in message


def killed_behind_a_slow_rank(rank, world, folder):
    dist.barrier()
    if rank == 2:
        dist.recv(torch.zeros(1), 0)
        os.kill(os.getpid(), signal.SIGKILL)
    while rank == 1 and not (folder / "raised").exists():
        time.sleep(0.05)
    with pytest.raises(dist.DistBackendError, match="lost the connection to rank 2") as error:
        work = dist.all_reduce(torch.ones(5), async_op=True)
        dist.send(torch.zeros(1), 2)
        work.wait()
    assert "rank 1: running, or waiting in a call that CGX does not check" in str(error.value)
    (folder / "raised").touch()


def test_a_death_is_noticed_while_waiting_for_another_rank(tmp_path):
    run_ranks(killed_behind_a_slow_rank, 3, tmp_path, victim=2, timeout=30)


def leaves_when_done(rank, world):
    pair = dist.new_group([0, 1])
    dist.all_reduce(tensor := torch.ones(5))
    if rank == 2:
        os._exit(0)
    time.sleep(1.5)
    dist.all_reduce(tensor, group=pair)
    dist.send(tensor, 1) if rank == 0 else dist.recv(tensor, 0)
    assert (tensor == 6).all()


def test_a_rank_that_is_no_longer_needed_may_leave():
    run_ranks(leaves_when_done, 3, victim=2)


def killed_in_one_long_message(rank, world, root):
    tensor = torch.ones(1 << 26)
    dist.barrier()
    if rank == 1:
        first = tensor[0].fill_(1) if root == 1 else tensor[0].zero_()
        start = sockets.bytes_written()
        dist.broadcast(tensor, root, async_op=True)
        while not first or (root == 1 and sockets.bytes_written() - start < 1 << 20):
            time.sleep(0)
        os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(dist.DistBackendError, match=r"broadcast.*lost the connection to rank 1"):
        dist.broadcast(tensor, root)
    dist.destroy_process_group()


@pytest.mark.parametrize("root", [0, 1])
def test_a_message_that_is_half_sent_does_not_wait_for_the_timeout(root):
    """gloo itself never wakes that wait."""
    run_ranks(killed_in_one_long_message, 2, root, victim=1, timeout=30)
