"""Starting, destroying, starting again and exiting."""

import contextlib
import functools
import gc
import os
import threading
import time
import warnings
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import cgx_py
from cgx_py._config import Use, read
from cgx_py._distributed.groups import engine_for
from cgx_py._distributed.rendezvous import meet
from tests.support.ranks import run_ranks, torchrun


def resources():
    gc.collect()
    return len(os.listdir("/proc/self/task")), len(os.listdir("/proc/self/fd"))


def again_and_again(rank, world, backend, path):
    store = dist.FileStore(path, world)
    seen = []
    for cycle in range(5):
        time.sleep(0.05 * ((rank + cycle) % world))  # an early rank finds the last cycle's keys
        # Stock gloo itself does not survive old keys.
        keys = store if backend == "cgx" else dist.PrefixStore(str(cycle), store)
        dist.init_process_group(backend, store=keys, rank=rank, world_size=world)
        tensor = torch.ones(500_000)
        work = cgx_py.all_reduce(tensor, op=dist.ReduceOp.SUM, async_op=True, codec="maxmin")
        if backend == "gloo":
            work.wait()
        old = dist.group.WORLD
        dist.destroy_process_group()
        assert work.is_completed() and (tensor == world).all()
        with pytest.raises(RuntimeError, match="was destroyed"):
            cgx_py.all_reduce(tensor, group=old)
        del old, work
        seen.append(resources())
    assert seen[-1] <= seen[1], seen


@pytest.mark.parametrize("backend", ["cgx", "gloo"])
def test_destroy_and_init_again_leak_nothing(backend, tmp_path):
    run_ranks(again_and_again, 3, backend, str(tmp_path / "store"), backend=None)


def gloo_workers(count):
    """Waits for that many: a thread names itself, and /proc lists it a moment after its join."""
    while True:
        with contextlib.suppress(OSError):  # one has ended
            names = [path.read_text() for path in Path("/proc/self/task").glob("*/comm")]
            if names.count("pt_gloo_runloop\n") == count:
                return
        time.sleep(0.01)


def outlived_by_its_monitor(rank, world):
    group = dist.new_group()
    dist.broadcast(torch.ones(1), 0, group=group)
    # It keeps the monitor, as a thread of gloo does for a moment after each call.
    engine = engine_for(group, torch.device("cpu"), read(Use.backend, {}))
    gloo_workers(4)
    dist.destroy_process_group(group)
    del group
    gloo_workers(2)
    del engine


def test_gloo_ends_with_its_group_and_not_with_the_monitor():
    """Else one of its own threads could let go of it last, and abort in joining itself."""
    run_ranks(outlived_by_its_monitor, 2, timeout=60)


def ends_under_a_callback(rank, world, last_owner):
    started, dropped, ended = threading.Event(), threading.Event(), threading.Event()

    def callback(owned, future):
        started.set()
        dropped.wait()
        time.sleep(0.2)  # and then needs the GIL
        ended.set()

    group = dist.new_group()
    model = DistributedDataParallel(torch.nn.Linear(2, 2), process_group=group)
    reducer = model.reducer
    if rank == 0:
        work = dist.broadcast(torch.ones(1), 1, group=group, async_op=True)
        work.get_future().then(functools.partial(callback, last_owner == "callback" and group))
        del work
    dist.barrier()
    if rank == 0:
        started.wait()
    else:
        dist.broadcast(torch.ones(1), 1, group=group)
    dist.destroy_process_group(group)
    del group, model
    gc.collect()
    if last_owner == "reducer":
        dropped.set()
    del reducer
    dropped.set()
    gloo_workers(2)
    assert rank == 1 or ended.wait(30)


@pytest.mark.parametrize("last_owner", ["reducer", "callback"])
def test_a_group_can_end_while_gloo_runs_a_callback(last_owner):
    """Stock gloo hangs under DDP's reducer, which holds the GIL, and aborts under the callback."""
    run_ranks(ends_under_a_callback, 2, last_owner, timeout=60)


@pytest.mark.parametrize(
    ("rank", "message"), [(0, r"ranks \[1, 2\] .* did not join"), (2, "rank 0 .* did not answer")]
)
def test_a_rank_that_never_comes_is_named(rank, message):
    with pytest.raises(dist.DistStoreError, match=message):
        meet(dist.HashStore(), rank, 3, timedelta(seconds=0.2), {})


def bad_variable_at_start(rank, world, path):
    options = {"init_method": f"file://{path}", "rank": rank, "world_size": world}
    os.environ["CGX_FUSION_BUFFER_SIZE_MB"] = "lots"
    with pytest.raises(ValueError, match='CGX_FUSION_BUFFER_SIZE_MB="lots": expected 1 to'):
        dist.init_process_group("cgx", **options)
    assert not dist.is_initialized()


def test_a_bad_variable_stops_the_start(tmp_path):
    run_ranks(bad_variable_at_start, 1, tmp_path / "store", backend=None)


EXITS = """
import os, sys, time, torch, torch.distributed as dist, cgx_py
dist.init_process_group(sys.argv[1])
tensor = torch.ones(100_000)
cgx_py.all_reduce(tensor, op=dist.ReduceOp.SUM, codec="maxmin")
print("sum", tensor.unique().item(), flush=True)
if dist.get_rank() == 0:
    # Rank 1 never answers this call, and stays until rank 0 is gone.
    cgx_py.all_reduce(tensor, async_op=True).get_future().then(lambda done: None)
else:
    try:
        dist.recv(tensor, 0)
    except RuntimeError:
        print("rank 0 left")
"""


@pytest.mark.parametrize("backend", ["cgx", "gloo"])
def test_exit_under_torchrun_with_a_call_pending(backend, tmp_path):
    (tmp_path / "exits.py").write_text(EXITS)
    out = torchrun(tmp_path / "exits.py", backend, timeout=60).stdout
    assert out.count("2.0") == 2 and "rank 0 left" in out


def shorter_timeout(rank, world):
    group = dist.new_group()
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        dist.distributed_c10d._set_pg_timeout(timedelta(seconds=0.5), group)
    if rank == 0:
        with pytest.raises(dist.DistBackendError, match=r"within the timeout of 0\.5 s"):
            dist.all_reduce(torch.ones(1), group=group)


def test_torchs_function_changes_the_timeout():
    run_ranks(shorter_timeout, 2, timeout=30)


def reconfigurable(rank, world):
    options = {"store": dist.HashStore(), "rank": rank, "world_size": world}
    with pytest.raises(ValueError, match=r"enable_reconfigure=True: .*make a new one"):
        dist.init_process_group("cgx", enable_reconfigure=True, **options)


@pytest.mark.skipif(not hasattr(dist, "_reconfigure"), reason="needs torch 2.14")
def test_reconfiguring_is_refused():
    run_ranks(reconfigurable, 1, backend=None)
