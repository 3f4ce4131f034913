"""Gives each process group its engine: the native object that runs its compressed calls."""

import atexit
import os
import weakref
from datetime import timedelta

import torch
import torch.distributed as dist

from . import _C
from ._rendezvous import fresh_store
from ._settings import logger, read

# More threads than this gain nothing, because memory bandwidth is the limit by then.
_MOST_THREADS = 4

_of_stock_groups: weakref.WeakKeyDictionary[dist.ProcessGroup, _C.Engine]
_of_stock_groups = weakref.WeakKeyDictionary()


def coding_threads(world: int) -> int:
    """Half of this rank's share of the host's cores; the rest is for training and the network."""
    local = os.environ.get("LOCAL_WORLD_SIZE", "")
    ranks_on_host = max(1, int(local) if local.isdecimal() else world)
    cores = os.cpu_count() or 1
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else cores
    return max(1, min(min(allowed, cores // ranks_on_host) // 2, _MOST_THREADS))


def make_engine(
    store: dist.Store, rank: int, size: int, timeout: timedelta, settings: _C.Settings
) -> _C.Engine:
    """Collective. `store` must be fresh."""
    # Connections of its own, so that its messages never meet the user's.
    gloo = dist.ProcessGroupGloo(dist.PrefixStore("compressed", store), rank, size, timeout)
    threads = coding_threads(dist.get_world_size() if dist.is_initialized() else size)
    logger.info(
        "rank %d of %d: %s kernels, %d threads", rank, size, _C.supported_isas()[0], threads
    )
    return _C.Engine(gloo, settings, threads)


def resolve_group(group: dist.ProcessGroup | None) -> dist.ProcessGroup:
    if group is None:
        if dist.group.WORLD is None:
            raise RuntimeError(
                "cgx_py needs a process group: call torch.distributed.init_process_group() first"
            )
        return dist.group.WORLD
    if not isinstance(group, dist.ProcessGroup):
        raise TypeError(
            f"expected a ProcessGroup that this rank belongs to, or None, and got {group!r}"
        )
    return group


def _backends(group: dist.ProcessGroup) -> list[torch._C._distributed_c10d.Backend]:
    backends = [group._get_backend(device) for device in group._device_types]
    # TORCH_DISTRIBUTED_DEBUG=DETAIL wraps them.
    return [getattr(backend, "wrapped_pg", backend) for backend in backends]


def cgx_backend(group: dist.ProcessGroup) -> _C.Backend | None:
    return next((backend for backend in _backends(group) if isinstance(backend, _C.Backend)), None)


def timeout_of(group: dist.ProcessGroup) -> timedelta:
    for backend in _backends(group):
        if timeout := getattr(getattr(backend, "options", None), "_timeout", None):
            assert isinstance(timeout, timedelta)
            return timeout
    return dist.default_pg_timeout


def engine_for(group: dist.ProcessGroup) -> _C.Engine:
    """On a stock group the first call is collective, and returns once all ranks have connected."""
    if group not in dist.distributed_c10d._world.pg_map:
        raise RuntimeError(
            "cgx: this process group was destroyed; make a new one, and a new CGXState for it"
        )
    if backend := cgx_backend(group):
        return backend.engine
    if group not in _of_stock_groups:
        settings = read(_C.Use.call, {})
        rank, size, timeout = group.rank(), group.size(), timeout_of(group)
        store = fresh_store(group.get_group_store(), rank, size, timeout)
        _of_stock_groups[group] = make_engine(store, rank, size, timeout, settings)
    return _of_stock_groups[group]


# A background thread that takes the GIL while Python shuts down crashes the process.
atexit.register(_C.Engine.abort_all)
