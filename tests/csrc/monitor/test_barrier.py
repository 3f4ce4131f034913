"""A barrier behind calls that fail, or that have not ended."""

import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from tests.support.ranks import run_ranks

BAND = dist.ReduceOp.BAND
REFUSED_LATE = {
    "all_reduce": lambda: dist.all_reduce(torch.ones(3), BAND, async_op=True),
    "strided": lambda: dist.all_reduce(torch.ones(3, 2).t(), BAND, async_op=True),
    "reduce": lambda: dist.reduce(torch.ones(3), 0, BAND, async_op=True),
}


def start_before_the_peer(rank, start):
    """Rank 1's calls cannot end until it has made them all."""
    if rank == 0:
        dist.recv(torch.zeros(1), 1)
    started = start()
    if rank == 1:
        dist.send(torch.zeros(1), 0)
    return started


def after_an_error_that_was_seen(rank, world):
    for refused in REFUSED_LATE.values():
        seen = threading.Event()

        def keep_the_worker(_, seen=seen):
            seen.set()
            time.sleep(0.3 * rank)

        start_before_the_peer(rank, lambda f=refused: f().get_future().then(keep_the_worker))
        assert seen.wait(30)
        dist.barrier()


@pytest.mark.parametrize("hosts", ["aa", "ab"])
def test_an_error_that_was_seen_does_not_come_back_in_a_barrier(hosts):
    run_ranks(after_an_error_that_was_seen, 2, hosts=hosts)


def after_a_dropped_work(rank, world):
    wrong_root = dist.BroadcastOptions()
    wrong_root.rootRank = 7
    refused_at_launch = (lambda: dist.group.WORLD.broadcast([torch.ones(3)], wrong_root), "root")
    for refused, words in (*((call, "BAND") for call in REFUSED_LATE.values()), refused_at_launch):
        work = start_before_the_peer(
            rank, lambda f=refused: (f(), rank == 1 and dist.barrier(async_op=True))[rank]
        )
        with pytest.raises((RuntimeError, ValueError), match=words):
            work.wait()
        if rank == 0:
            dist.barrier()
        dist.all_reduce(tensor := torch.ones(3))
        assert (tensor == world).all()


@pytest.mark.parametrize("hosts", ["aa", "ab"])
def test_a_barrier_raises_for_a_call_that_it_waited_for_and_leaves_no_rank_behind(hosts):
    run_ranks(after_a_dropped_work, 2, hosts=hosts, group_timeout=20)


def held_call(rank, group, until):
    """Its callback keeps it from ending on rank 1."""

    def start():
        work = dist.all_reduce(torch.ones(3), group=group, async_op=True)
        return work.get_future().then(lambda _: rank and until())

    return start_before_the_peer(rank, start)


def behind_a_slow_call(rank, world):
    group = dist.new_group()
    future = held_call(rank, group, lambda: time.sleep(0.3))
    work = dist.barrier(group, async_op=True)
    dist.destroy_process_group(group)
    assert work.get_future().wait() == [] and (rank == 0 or future.done())

    group, released = dist.new_group(), threading.Event()
    held_call(rank, group, lambda: released.wait(60))
    options = dist.BarrierOptions()
    options.timeout = timedelta(seconds=1 if rank else 60)
    with pytest.raises(dist.DistBackendError, match="within the timeout of 1 s"):
        group.barrier(options).wait()
    released.set()


def test_a_barrier_behind_a_slow_call_outlasts_it_or_times_out():
    run_ranks(behind_a_slow_call, 2, hosts="ab")
