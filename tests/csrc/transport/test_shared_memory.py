"""The segment that a host's ranks share: who can see it, how it ends, and doing without it."""

import os
import re
import signal
import stat
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import cgx_py
from tests.support import sockets
from tests.support.ranks import ROOT, run_command, run_ranks


def segments():
    links = [path for path in Path("/proc/self/fd").iterdir() if path.is_symlink()]
    return [path.stat() for path in links if str(path.readlink()).startswith("/dev/shm/#")]


def socket_bytes_of_a_call():
    before, tensor = sockets.bytes_written(), torch.ones(1 << 22)
    cgx_py.all_reduce(tensor, op=dist.ReduceOp.SUM, codec="maxmin")
    assert (tensor == dist.get_world_size()).all()
    return sockets.bytes_written() - before


def private_and_nameless(rank, world):
    segment, for_checks = sorted(segments(), key=lambda each: each.st_blocks)
    assert for_checks.st_blocks * 512 <= 1 << 17
    assert segment.st_blocks * 512 <= 1 << 16, "memory was taken before any call needed it"
    dist.barrier()
    assert socket_bytes_of_a_call() < 10_000
    assert {(stat.S_IMODE(each.st_mode), each.st_nlink) for each in segments()} == {(0o600, 0)}
    dist.barrier()
    dist.destroy_process_group()
    assert not segments() and "/dev/shm/#" not in Path("/proc/self/maps").read_text()
    return segment.st_ino


def test_a_segment_has_no_name_to_leave_behind_and_ends_with_its_group():
    assert len(set(run_ranks(private_and_nameless, 3))) == 1


def waits_for_a_late_peer(rank, world):
    socket_bytes_of_a_call()
    time.sleep(rank)
    before = time.process_time()
    cgx_py.all_reduce(torch.ones(1000))
    return time.process_time() - before


def test_waiting_sleeps():
    """Without the checks, the wait is in shared memory. Spinning would take a second of CPU."""
    assert run_ranks(waits_for_a_late_peer, 2, env={"CGX_CHECK_COLLECTIVES": "0"})[0] < 0.2


def killed_with_a_child(rank, world):
    socket_bytes_of_a_call()
    dist.barrier()
    if rank == 1:
        if os.fork() == 0:  # as a DataLoader's worker, which keeps the sockets open
            time.sleep(3)
            os._exit(0)
        os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(dist.DistBackendError, match="rank 1: it closed its shared memory"):
        cgx_py.all_reduce(torch.ones(1000))


def test_a_death_is_noticed_without_the_checks():
    run_ranks(killed_with_a_child, 2, victim=1, env={"CGX_CHECK_COLLECTIVES": "0"}, timeout=30)


def small_then_large(rank, world):
    cgx_py.all_reduce(torch.ones(1000))
    return socket_bytes_of_a_call(), socket_bytes_of_a_call()


def on_a_bad_dev_shm():
    """In a mount namespace of its own."""
    for options in ("size=512k", "ro"):
        run_command("mount", "-t", "tmpfs", "-o", options, "none", "/dev/shm")
        assert min(map(min, run_ranks(small_then_large, 2))) > 2e6


def test_a_small_or_unusable_dev_shm_falls_back_to_gloo():
    if subprocess.run("unshare -rm true", shell=True).returncode != 0:
        pytest.skip("needs user namespaces")
    program = f"from {__name__} import on_a_bad_dev_shm; on_a_bad_dev_shm()"
    command = ["unshare", "-rm", sys.executable, "-c", program]
    errors = run_command(*command, env={"PYTHONPATH": str(ROOT)}).stderr
    found = re.findall("(/dev/shm has no room for)|cannot share memory.*Read-only", errors)
    assert list(map(bool, found)) == [True, True, False, False]  # once on each rank
