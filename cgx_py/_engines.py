"""Gives each process group its engine: the native object that runs its compressed calls."""

import atexit
import os
import warnings
import weakref
from datetime import timedelta

import torch
import torch.distributed as dist

from . import _C
from ._cuda import load_kernels
from ._rendezvous import fresh_store
from ._settings import apply, logger

# A piece has about 60 segments per peer, which is too little work to share among more.
_MOST_THREADS = 4

# By group, then by the name of its backend.
_of_stock_groups: weakref.WeakKeyDictionary[dist.ProcessGroup, dict[str, _C.Engine]]
_of_stock_groups = weakref.WeakKeyDictionary()


def coding_threads(world: int) -> int:
    """Half of this rank's share of the host's cores; the rest is for training and the network."""
    local = os.environ.get("LOCAL_WORLD_SIZE", "")
    ranks_on_host = max(1, int(local) if local.isdecimal() else world)
    cores = os.cpu_count() or 1
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else cores
    return max(1, min(min(allowed, cores // ranks_on_host) // 2, _MOST_THREADS))


def make_gloo_engine(
    store: dist.Store, rank: int, size: int, timeout: timedelta, settings: _C.Settings
) -> _C.Engine:
    """Collective. `store` must be fresh."""
    # Connections of its own, so that its messages never meet the user's.
    gloo = dist.ProcessGroupGloo(dist.PrefixStore("compressed", store), rank, size, timeout)
    threads = coding_threads(dist.get_world_size() if dist.is_initialized() else size)
    logger.info(
        "rank %d of %d: %s kernels, %d threads", rank, size, _C.supported_isas()[0], threads
    )
    return _C.Engine.over_gloo(gloo, settings, load_kernels, threads)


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


def _backend_for(
    group: dist.ProcessGroup, device: torch.device
) -> torch._C._distributed_c10d.Backend:
    backend = group._get_backend(device)
    return getattr(backend, "wrapped_pg", backend)  # TORCH_DISTRIBUTED_DEBUG=DETAIL wraps it


def _backends(group: dist.ProcessGroup) -> list[torch._C._distributed_c10d.Backend]:
    return [_backend_for(group, device) for device in group._device_types]


def cgx_backend(group: dist.ProcessGroup) -> _C.Backend | None:
    return next((backend for backend in _backends(group) if isinstance(backend, _C.Backend)), None)


def timeout_of(group: dist.ProcessGroup) -> timedelta:
    for backend in _backends(group):
        if timeout := getattr(getattr(backend, "options", None), "_timeout", None):
            assert isinstance(timeout, timedelta)
            return timeout
    return dist.default_pg_timeout


def _check_usable(group: dist.ProcessGroup, device: torch.device) -> None:
    world = dist.distributed_c10d._world
    if group not in world.pg_map:
        raise RuntimeError(
            "cgx: this process group was destroyed; make a new one, and a new CGXState for it"
        )
    if group in world.pg_coalesce_state:
        raise RuntimeError("cgx: a compressed call cannot be coalesced; move it out of the batch")
    served = sorted(each.type for each in group._device_types)
    if device.type not in served:
        raise ValueError(
            f"cgx: this group carries {' and '.join(served)} tensors, and got a tensor on "
            f"{device}: move the tensor, or use a group with a backend for it"
        )


def _connect(
    group: dist.ProcessGroup, backend: torch._C._distributed_c10d.Backend, settings: _C.Settings
) -> _C.Engine:
    apply(settings)
    if backend.name().startswith("nccl"):  # newer torch has "nccl2" behind that name
        return _C.Engine.over_nccl(backend, settings, load_kernels)
    if isinstance(backend, dist.ProcessGroupGloo):
        # A dead peer fails this at once. In the store it would only be late.
        backend.barrier().wait()  # type: ignore[attr-defined]
    else:
        warnings.warn(
            f'cgx cannot use the backend "{backend.name()}", so compressed calls on this group go '
            'over gloo: for GPUs, a group on "nccl" or "cgx" is faster',
            stacklevel=1,
        )
    place = (group.rank(), group.size(), timeout_of(group))
    return make_gloo_engine(fresh_store(group.get_group_store(), *place), *place, settings)


def engine_for(group: dist.ProcessGroup, device: torch.device, settings: _C.Settings) -> _C.Engine:
    """A stock gloo group's first call is collective. Its `settings` give the scratch cap."""
    _check_usable(group, device)
    backend = _backend_for(group, device)
    if isinstance(backend, _C.Backend):
        return backend.engine(device)
    engines = _of_stock_groups.setdefault(group, {})
    if backend.name() not in engines:
        engines[backend.name()] = _connect(group, backend, settings)
    engine = engines[backend.name()]
    engine.set_timeout(timeout_of(group))  # a stock group does not tell when it changes
    return engine


# A background thread that takes the GIL while Python shuts down crashes the process.
atexit.register(_C.Engine.abort_all)
