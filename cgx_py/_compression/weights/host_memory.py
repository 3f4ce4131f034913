"""Memory that the ranks of a host share, pinned for their GPUs."""

import contextlib
import mmap
import os
import re
import weakref
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..._distributed.channel import Channel
from ..._distributed.hosts import share_file
from ..._distributed.rendezvous import raise_together

ALIGNMENT = 16
# The rest is left to the job, which has not made its first step yet.
_MOST_OF_FREE = 0.9
# A container's limit, usage, and the part of that which is a cache of files: cgroup 2, then 1.
_CGROUPS = (
    ("/sys/fs/cgroup", "memory.max", "memory.current", "inactive_file"),
    ("/sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "inactive_file"),
)


def aligned(size: int) -> int:
    """So that what follows can be viewed as any dtype."""
    return size + -size % ALIGNMENT


def in_megabytes(size: int) -> str:
    return f"{size / 1e6:,.1f} MB"


def _field(path: Path, name: str) -> int:
    found = re.search(rf"^{name}:? +(\d+)", path.read_text(), re.MULTILINE)
    return int(found[1]) if found else 0


def free_bytes() -> int:
    """Beyond these, Linux would not refuse the memory, but end some process."""
    free = [1024 * _field(Path("/proc/meminfo"), "MemAvailable")]
    for folder, limit, usage, files in _CGROUPS:
        with contextlib.suppress(OSError, ValueError):  # another version, or the limit "max"
            most, used = (int(Path(folder, name).read_text()) for name in (limit, usage))
            free.append(most - used + _field(Path(folder, "memory.stat"), files))
    return min(free)


def _create(size: int, spare: int) -> int:
    """Unlike a file in /dev/shm, it does not count against a container's --shm-size."""
    if size > _MOST_OF_FREE * (free := free_bytes()) or spare > free:
        raise OSError(f"the host has {in_megabytes(free)} free")
    descriptor = os.memfd_create("cgx weight cache")
    try:
        os.posix_fallocate(descriptor, 0, size)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


def pin(memory: Tensor, device: torch.device) -> None:
    if device.type != "cuda":
        return
    runtime = torch.cuda.cudart()
    if status := int(runtime.cudaHostRegister(memory.data_ptr(), memory.nbytes, 0)):
        with contextlib.suppress(RuntimeError):  # CUDA keeps the error for the next launch
            torch.ones(1, device=device)
        raise OSError(f"CUDA cannot pin it (error {status})")
    unpin: Any = weakref.finalize(memory, _unpin, memory.data_ptr(), device)
    unpin.atexit = False


def _unpin(address: int, device: torch.device) -> None:
    torch.cuda.synchronize(device)  # which may still be fetching from it
    torch.cuda.cudart().cudaHostUnregister(address)


class HostMemory:
    """Hands out zeroed bytes, at the same places on all ranks of a host.

    If no size is `expected`, it grows only while it holds less than is left free.
    """

    def __init__(self, channel: Channel, device: torch.device, expected: int) -> None:
        self._channel, self._device, self._expected = channel, device, expected
        self.clear()

    def clear(self) -> None:
        """Its memory is freed once no rank holds any."""
        self._segments: list[Tensor] = []
        self._unused, self.nbytes = torch.empty(0, dtype=torch.uint8, device="cpu"), 0

    def take(self, size: int) -> Tensor:
        """Collective. Raises MemoryError on all ranks if any host has too little."""
        if size > len(self._unused):
            ahead = self.nbytes // 8 if len(self._segments) > 8 else 0  # each takes a descriptor
            self._unused = self._share(max(size, self._expected - self.nbytes, ahead))
            self._segments.append(self._unused)
            self.nbytes += len(self._unused)
        taken, self._unused = self._unused[:size], self._unused[aligned(size) :]
        return taken

    def _share(self, size: int) -> Tensor:
        channel, problem = self._channel, ""
        store, first = dist.PrefixStore("memory", channel.new_store()), channel.neighbours[0]
        spare = 0 if self._expected else self.nbytes
        create = (lambda: _create(size, spare)) if channel.rank == first else None
        with contextlib.ExitStack() as opened:

            def attach(descriptor: int) -> mmap.mmap:
                opened.callback(os.close, descriptor)
                return mmap.mmap(descriptor, size)

            try:
                if mapped := share_file(dist.PrefixStore(str(first), store), create, attach):
                    pin(memory := torch.frombuffer(mapped, dtype=torch.uint8), self._device)
            except OSError as error:
                problem = (
                    f"weight_cache needs {in_megabytes(size)} of memory that a host's ranks share, "
                    f"but {error}: free some, or go without the cache"
                )
            raise_together(store, "shared", channel.rank, channel.size, problem, MemoryError)
        return memory
