"""Finds out which ranks share a host and how its GPUs are joined, and shares memory there."""

import contextlib
import ctypes
import functools
import itertools
import json
import os
import socket
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import torch.distributed as dist

from .. import _C
from .rendezvous import first_problem

_T = TypeVar("_T")
# Address space only. Memory is taken as plans need it.
_MOST_BYTES_PER_RANK = 1 << 30
_NVML_NVLINK, _NVML_OK = 2, 0


def host_identity() -> str:
    """Containers with networks of their own count as hosts, since only a network may join them."""
    parts = [socket.gethostname()]
    with contextlib.suppress(OSError):
        parts.append(Path("/proc/sys/kernel/random/boot_id").read_text().strip())
    with contextlib.suppress(OSError):
        parts.append(os.readlink("/proc/self/ns/net"))
    return " ".join(parts)


def _identity_of(path: str) -> list[object]:
    status = os.stat(path)
    return [host_identity(), status.st_dev, status.st_ino]


def share_file(
    store: dist.Store, create: Callable[[], int] | None, attach: Callable[[int], _T]
) -> _T | None:
    """Collective over a host's ranks, on a store of their own. One has `create`, which opens a file
    without a name, and each passes its descriptor to `attach`. If that one raises, others get None.
    """
    if create:
        offer = ""
        try:
            result = attach(descriptor := create())
            path = f"/proc/{os.getpid()}/fd/{descriptor}"
            offer = json.dumps([path, *_identity_of(path)])
            return result
        finally:
            store.set("offer", offer)
    if not (offer := store.get("offer").decode()):
        return None
    path, *identity = json.loads(offer)
    if identity != _identity_of(path):
        raise OSError("they are on different machines or in different containers")
    return attach(os.open(path, os.O_RDWR))


def share_memory(
    store: dist.Store, rank: int, neighbours: list[int], scratch_cap: int
) -> tuple[_C.SharedMemory | None, str]:
    """Collective over `neighbours`. If any of them cannot attach, all get None and the reason."""
    store, place = dist.PrefixStore(f"host of {neighbours[0]}", store), neighbours.index(rank)
    capacity = len(neighbours) * min(scratch_cap, _MOST_BYTES_PER_RANK)
    # The file never has a name, so it ends with its last user, however that ends.
    create = functools.partial(os.open, "/dev/shm", os.O_TMPFILE | os.O_EXCL | os.O_RDWR, 0o600)
    memory, problem = None, ""
    try:
        memory = share_file(
            store,
            None if place else create,
            lambda descriptor: _C.SharedMemory(descriptor, neighbours, place, capacity),
        )
    except dist.DistError:
        raise
    except (OSError, RuntimeError) as error:
        problem = f"rank {rank}: {error}"
    problem = first_problem(store, "attached", place, len(neighbours), problem)
    return None if problem else memory, problem


def has_nvlink() -> bool:
    """Whether NCCL can use NVLink between any two of this machine's GPUs.

    Timing the link would tell more, but then the same job could round differently from run to run.
    """
    return os.environ.get("NCCL_P2P_DISABLE", "").strip() in ("", "0") and _nvlink_joins_all()


@functools.cache
def _nvlink_joins_all() -> bool:
    try:
        nvml = ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        return False
    if nvml.nvmlInit_v2() != _NVML_OK:
        return False

    def are_joined(one: ctypes.c_void_p, other: ctypes.c_void_p) -> bool:
        status = ctypes.c_int()
        error = nvml.nvmlDeviceGetP2PStatus(one, other, _NVML_NVLINK, ctypes.byref(status))
        return bool(error == status.value == _NVML_OK)

    count = ctypes.c_uint()
    nvml.nvmlDeviceGetCount_v2(ctypes.byref(count))
    gpus = [ctypes.c_void_p() for _ in range(count.value)]
    for index, gpu in enumerate(gpus):
        nvml.nvmlDeviceGetHandleByIndex_v2(index, ctypes.byref(gpu))
    joined = len(gpus) > 1 and all(itertools.starmap(are_joined, itertools.combinations(gpus, 2)))
    nvml.nvmlShutdown()
    return joined
