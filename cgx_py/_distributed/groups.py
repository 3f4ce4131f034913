"""One context for each process group, with its engines: the native objects that run its calls."""

import dataclasses
import warnings
import weakref
from collections import Counter
from collections.abc import Iterable
from datetime import timedelta

import torch
import torch.distributed as dist

from .. import _C, _config
from .._config import Settings
from .._torch_compat.groups import (
    Backend,
    backends_of,
    is_coalescing,
    is_destroyed,
    replace_backends,
    timeout_in,
)
from .connection import Connection, GroupInfo
from .rendezvous import first_problem, meet

# Up to here, a stock gloo group gets connections beside its own, whose threads CGX can schedule.
_MOST_RANKS_TO_CONNECT_TWICE = 8


@dataclasses.dataclass
class GroupContext:
    """What CGX keeps for a group, and for no longer than the group exists."""

    # Of a stock group, by the name of its backend. A "cgx" backend has its own.
    engines: dict[str, _C.Engine] = dataclasses.field(default_factory=dict)
    side_group: dist.ProcessGroup | None = None
    # How often its ranks have agreed on the numbers of the parameters at some places.
    numberings: Counter[int] = dataclasses.field(default_factory=Counter)


_contexts: weakref.WeakKeyDictionary[dist.ProcessGroup, GroupContext] = weakref.WeakKeyDictionary()


def context_of(group: dist.ProcessGroup) -> GroupContext:
    return _contexts.get(group) or _contexts.setdefault(group, GroupContext())


def is_alone() -> bool:
    return not dist.is_initialized() or dist.get_world_size() == 1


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


def engine_for(group: dist.ProcessGroup, device: torch.device, settings: Settings) -> _C.Engine:
    """A stock group's first call is collective. Its `settings` give the scratch cap."""
    backend = _usable_backend(group, device)
    if isinstance(backend, _C.Backend):
        return backend.engine(device)
    engines = context_of(group).engines
    if backend.name() not in engines:
        engines[backend.name()] = _connect(group, backend, settings)
    engine = engines[backend.name()]
    engine.set_timeout(timeout_of(group))  # a stock group does not tell when it changes
    return engine


def cgx_backend(group: dist.ProcessGroup) -> _C.Backend | None:
    return next(
        (each for each in backends_of(group).values() if isinstance(each, _C.Backend)), None
    )


def timeout_of(group: dist.ProcessGroup) -> timedelta:
    timeouts = (timeout_in(getattr(each, "options", None)) for each in backends_of(group).values())
    return next(filter(None, timeouts), dist.default_pg_timeout)


def fresh_store(group: dist.ProcessGroup, **facts: str) -> dist.Store:
    """Collective. As `meet`."""
    return meet(group.get_group_store(), group.rank(), group.size(), timeout_of(group), facts)[0]


def share_problem(groups: Iterable[dist.ProcessGroup], problem: str) -> str:
    """Collective. Returns the first rank's `problem` that is not empty.

    Each group passes on what the one before has learnt, which reaches all of a mesh.
    """
    for group in groups:
        problem = first_problem(fresh_store(group), "problem", group.rank(), group.size(), problem)
    return problem


def check_calls_of(group: dist.ProcessGroup, title: str) -> None:
    """Collective. Puts an exact "cgx" backend in front of those of a stock group that has gloo."""
    # No codec is used, so this settles any conflict between their variables.
    settings = _config.parse(_config.Use.backend, {"codec": "maxmin"})
    if not settings.check_collectives or group.size() == 1:
        return
    info = dataclasses.replace(_info_of(group), title=title)
    connection, stock = Connection(group.get_group_store(), info, settings), backends_of(group)
    front = connection.backend(stock["cpu"], next(filter(_is_nccl, stock.values()), None))
    front.leave_compression_to_hooks()
    replace_backends(group, front)


def _usable_backend(group: dist.ProcessGroup, device: torch.device) -> Backend:
    if is_destroyed(group):
        raise RuntimeError(
            "cgx: this process group was destroyed; make a new one, and a new CGXState for it"
        )
    if is_coalescing(group):
        raise RuntimeError("cgx: a compressed call cannot be coalesced; move it out of the batch")
    backends = backends_of(group)
    if device.type not in backends:
        raise ValueError(
            f"cgx: this group carries {' and '.join(sorted(backends)) or 'no'} tensors, and got a "
            f"tensor on {device}: move the tensor, or use a group with a backend for it"
        )
    return backends[device.type]


def _info_of(group: dist.ProcessGroup) -> GroupInfo:
    info = GroupInfo(group.group_name, group.rank(), group.size(), [], timeout_of(group))
    if group is dist.group.WORLD:
        return info
    try:
        return dataclasses.replace(info, global_ranks=dist.get_process_group_ranks(group))
    except KeyError:
        return dataclasses.replace(info, title="a group that was constructed directly")


def _is_nccl(backend: Backend) -> bool:
    return backend.name().startswith("nccl")  # newer torch has "nccl2" behind that name


def _connect(group: dist.ProcessGroup, backend: Backend, settings: Settings) -> _C.Engine:
    _config.apply(settings)
    shared = None
    place = group.get_group_store(), _info_of(group), settings
    if _is_nccl(backend):
        return Connection(*place, needs_gloo=False).engine_beside(backend)
    if isinstance(backend, dist.ProcessGroupGloo):
        # A dead peer fails this at once. In the store it would only be late.
        backend.barrier().wait()  # type: ignore[attr-defined]
        # torch's own checks compare a count that gloo also advances for each send and receive.
        is_debugged = dist.get_debug_level() == dist.DebugLevel.DETAIL
        if group.size() > _MOST_RANKS_TO_CONNECT_TWICE and not is_debugged:
            shared = backend
    else:
        warnings.warn(
            f'cgx cannot use the backend "{backend.name()}", so compressed calls on this group go '
            'over gloo: for GPUs, a group on "nccl" or "cgx" is faster',
            stacklevel=1,
        )
    return Connection(*place).engine_through_host(shared)
