"""Groups in which most ranks have no connection between their monitors."""

import os
import signal
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import cgx_py
from tests.support import sockets
from tests.support.ranks import random_values, raw, run_ranks, squared_error

SIZES = [11, 16, pytest.param(64, marks=pytest.mark.long)]
PATIENT = {"timeout": 300, "group_timeout": 200}


def far_faults(rank, world):
    """Rank 0 has no connection to ranks 5 and 6."""
    assert not {5, 6} & set(cgx_py._C.Monitor.neighbours_of(0, world))
    groups = [dist.new_group() for _ in range(2)]
    with pytest.raises(RuntimeError, match="BAND"):  # on all ranks, which leaves the group usable
        dist.all_reduce(torch.ones(3), dist.ReduceOp.BAND)
    with pytest.raises(RuntimeError, match=rf"ranks 0-4, 6-{world - 1} called .* 3 .*rank 5 on 4"):
        dist.all_reduce(torch.ones(3 + (rank == 5)), group=groups[0])
    splits = [1 + (rank == 5 and peer == 0) for peer in range(world)]
    with pytest.raises(RuntimeError, match="rank 5 sends 2 values to rank 0, which expects 1"):
        dist.all_to_all_single(torch.ones(world), torch.ones(sum(splits)), None, splits, groups[1])
    dist.barrier()
    store = dist.group.WORLD.get_group_store()
    store.set(f"passed {rank}", "")
    if rank == 6:
        store.wait([f"passed {peer}" for peer in range(world)])
        os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(dist.DistBackendError, match=r"lost the connection to rank 6\."):
        dist.barrier()


@pytest.mark.parametrize("world", SIZES)
def test_every_rank_names_faults_of_ranks_that_are_not_its_neighbours(world):
    run_ranks(
        far_faults, world, victim=6, hosts=[str(rank // 4) for rank in range(world)], **PATIENT
    )


def one_freezes(rank, world):
    dist.barrier()
    dist.group.WORLD.set_timeout(timedelta(seconds=5))
    if rank == 1:
        os.kill(os.getpid(), signal.SIGSTOP)
    with pytest.raises(dist.DistBackendError, match=r"no answer from rank 1\."):
        dist.barrier()


@pytest.mark.long
@pytest.mark.parametrize("world", [11, 16, 64])
def test_answers_get_around_a_frozen_rank(world):
    run_ranks(one_freezes, world, victim=1, **PATIENT)


def answers_trickle_in(rank, world, log):
    """Rank 0 waits alone. When it asks its peers they are frozen, and thaw over the next 3 s."""
    pids = [None] * world
    dist.all_gather_object(pids, os.getpid())
    if rank > 0:
        time.sleep(9)
        return

    def thaw():
        time.sleep(2)
        for pid in pids[1:]:
            time.sleep(0.3)
            os.kill(pid, signal.SIGCONT)

    time.sleep(1)
    for pid in pids[1:]:
        os.kill(pid, signal.SIGSTOP)
    dist.group.WORLD.set_timeout(timedelta(seconds=4))  # it asks after half of that
    os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT), 2)
    threading.Thread(target=thaw).start()
    with pytest.raises(dist.DistBackendError, match="not all ranks called it"):
        dist.barrier()


@pytest.mark.long
def test_ranks_that_answer_late_are_not_blamed(tmp_path):
    run_ranks(answers_trickle_in, 11, tmp_path / "log", group_fails=True, **PATIENT)
    assert "ranks 1-10: running" in (tmp_path / "log").read_text()


def pauses_in_a_refused_call(rank, world):
    pids = [None] * world
    dist.all_gather_object(pids, os.getpid())
    if rank == 0:
        time.sleep(0.5)  # until rank 1 has announced its call
        os.kill(pids[1], signal.SIGSTOP)
        threading.Timer(2.5, os.kill, (pids[1], signal.SIGCONT)).start()
    with pytest.raises(RuntimeError, match=r"Cannot use ReduceOp\.BAND"):
        dist.all_reduce(torch.ones(3), dist.ReduceOp.BAND)
    dist.all_reduce(tensor := torch.ones(3, dtype=torch.long))
    assert (tensor == world).all()


def test_a_slow_rank_is_not_blamed_for_a_bad_argument():
    run_ranks(pauses_in_a_refused_call, 2, hosts="ab")


def costs(rank, world):
    cgx_py.all_reduce(tensor := random_values(1 << 19, seed=rank))
    truth = random_values(1 << 19, seed=rank)
    dist.all_reduce(truth)
    assert 1e-3 < squared_error(tensor, truth / world) < 0.05
    before = sockets.bytes_written()
    for _ in range(10):
        dist.all_reduce(torch.ones(1))
    return raw(tensor), len(sockets.descriptors()), (sockets.bytes_written() - before) / 10


@pytest.mark.long
@pytest.mark.parametrize("backend", ["cgx", "gloo"])
@pytest.mark.parametrize("per_host", [1, 8])
def test_64_ranks_stay_within_their_sockets_and_bytes(backend, per_host):
    hosts = [str(rank // per_host) for rank in range(64)]
    results, counts, sent = zip(
        *run_ranks(costs, 64, backend=backend, hosts=hosts, **PATIENT), strict=True
    )
    assert len(set(results)) == 1 and max(counts) <= 64 + 24 and max(sent) <= 5000


def beside_the_programs_own_calls(rank, world):
    pending = cgx_py.all_reduce(
        tensor := torch.ones(1 << 18), op=dist.ReduceOp.SUM, async_op=True, codec="maxmin"
    )
    dist.all_reduce(exact := torch.ones(1 << 18))
    pending.wait()
    assert (tensor == world).all() and (exact == world).all()
    assert len(sockets.descriptors()) < 2 * world
    with pytest.raises(dist.DistBackendError, match="rank 5 on 100"):
        cgx_py.all_reduce(torch.ones(99 + (rank == 5)))


def test_a_large_stock_group_lends_its_connections_and_outlives_a_mismatch():
    run_ranks(beside_the_programs_own_calls, 11, backend="gloo", hosts="abcdefghijk")
