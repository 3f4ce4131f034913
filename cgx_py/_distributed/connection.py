"""Opens the connections that CGX needs beside a group's own. Collective."""

import dataclasses
import os
import warnings
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

import torch.distributed as dist

from .. import _C
from .._config import DECLARATIONS, Settings, Transport, logger
from .._native.cuda import can_use_nccl, load_kernels
from .._torch_compat.groups import Backend, gloo_on
from . import mpi
from .ending import end_engines_with
from .hosts import has_nvlink, host_identity, share_memory
from .rendezvous import all_ranks_say, first_problem, meet
from .threads import coding_threads, threads_that_do_not_preempt

_T = TypeVar("_T")
# All ranks have just met in the store, so only an unreachable one takes longer. A rank that
# listens for it waits five times as long.
_TIME_TO_CONNECT = timedelta(seconds=10)
_BYTES_FOR_CHECKS = 16  # per rank
# The two levels, by the settings that name their transports.
_INNER, _CROSS = "inner_communicator_type", "cross_communicator_type"
_MUST_AGREE = (
    "check_collectives",
    "fusion_buffer_size_mb",
    _INNER,
    _CROSS,
    "inner_reduction_type",
    "cross_reduction_type",
    "intra_broadcast",
    "intra_compress",
)


@dataclasses.dataclass(frozen=True)
class GroupInfo:
    name: Any  # torch's
    rank: int
    size: int
    global_ranks: list[int]  # empty for the default group
    timeout: timedelta
    title: str = ""  # for messages, if not the usual one


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or repr(error)


def try_gloo(
    store: dist.Store, rank: int, size: int, connect: Callable[[timedelta], _T]
) -> tuple[_T | None, str]:
    """Collective, on a fresh store. Returns what `connect` does, or on all ranks why one failed.

    Some rank would otherwise wait for the group's whole timeout. A job on NCCL may well lack the
    connections: gloo goes by the host's name, which Ubuntu resolves to 127.0.1.1.
    """
    try:
        result, problem = connect(_TIME_TO_CONNECT), ""
    except RuntimeError as error:
        problem = (
            f"needs gloo, which did not connect on rank {rank} ({first_line(error)}): set "
            "GLOO_SOCKET_IFNAME on all hosts to the interface that joins them"
        )
    problem = first_problem(store, "connected", rank, size, problem)
    return None if problem else result, problem


def gloo_in(store: dist.Store, rank: int, size: int, timeout: timedelta) -> dist.ProcessGroupGloo:
    """Connects to every rank."""
    with threads_that_do_not_preempt():
        return dist.ProcessGroupGloo(store, rank, size, timeout)


def _lazy_device() -> object:
    """The first that gloo would choose. With it, gloo connects to a peer at their first message."""
    lazy = os.environ.get("GLOO_DEVICE_TRANSPORT", "TCP") in ("", "TCP")  # the others cannot
    interface = os.environ.get("GLOO_SOCKET_IFNAME", "")
    if len(interface) > 1:  # as torch reads it
        return dist.ProcessGroupGloo.create_device(
            interface=interface.split(",")[0], lazy_init=lazy
        )
    return dist.ProcessGroupGloo.create_default_device(lazy_init=lazy)


class Connection:
    """Raises ValueError on all ranks if their versions or group settings differ.

    `needs_gloo=False` is for a stock NCCL group, which may run where gloo cannot connect.
    """

    def __init__(
        self, store: dist.Store, group: GroupInfo, settings: Settings, needs_gloo: bool = True
    ) -> None:
        self._group, self._settings = group, settings
        end_engines_with(os.getpid())
        facts = {"wire format": str(_C.wire_version)}
        facts |= {DECLARATIONS[name].variable: settings.spelling(name) for name in _MUST_AGREE}
        identity = settings.host_id or host_identity()
        self.store, said = meet(store, group.rank, group.size, group.timeout, facts, identity)
        numbers = {host: number for number, host in enumerate(dict.fromkeys(said))}
        self._hosts = [numbers[host] for host in said]
        self._neighbours = [rank for rank, theirs in enumerate(said) if theirs == identity]
        # The transport that is asked for, at each level that this group has.
        levels = {_INNER: len(numbers) < group.size, _CROSS: len(numbers) > 1}
        self._asked: dict[str, Transport | None] = {
            level: getattr(settings, level) for level in levels if levels[level]
        }
        self._through_host: _C.Engine | None = None
        is_checked = group.size > 1 and settings.check_collectives
        self._monitor = self._open_monitor(needs_gloo) if is_checked else None

    def gloo(self, purpose: str) -> dist.ProcessGroupGloo:
        """Each purpose has connections of its own."""
        group = self._group
        return gloo_in(dist.PrefixStore(purpose, self.store), group.rank, group.size, group.timeout)

    def engine_through_host(self, shared: Backend | None = None) -> _C.Engine:
        """For CPU tensors, and for a device's where NCCL does not carry them.

        Its messages use the connections of `shared`, a gloo backend of the group, or else new ones.
        """
        if self._through_host is None:
            group, threads = self._group, coding_threads(len(self._neighbours))
            logger.info(
                "rank %d of %d, on host %d of %d: %s kernels, %d threads",
                *(group.rank, group.size, self._hosts[group.rank], max(self._hosts) + 1),
                *(_C.supported_isas()[0], threads),
            )
            self._through_host = _C.Engine.through_host(
                *self._place(), self._host_links(shared), group.timeout, threads
            )
        return self._through_host

    def backend(
        self, gloo: Backend, nccl: Any, split: Callable[..., _C.Backend] | None = None
    ) -> _C.Backend:
        """A "cgx" backend in front of these, which the program must reach through it alone."""
        on_cpu, on_device = _C.Route(gloo, self.engine_through_host(gloo)), None
        if nccl:
            communicator = _C.Communicator(nccl, self._monitor, sees_all_calls=True)
            on_device = _C.Route(communicator, self._engine_for_devices(communicator))
        return _C.Backend(on_cpu, on_device, self._settings.native, split)

    def engine_beside(self, nccl: Any) -> _C.Engine:
        """For a stock group's NCCL backend."""
        return self._engine_for_devices(_C.Communicator(nccl, self._monitor, sees_all_calls=False))

    def _engine_for_devices(self, nccl: _C.Communicator) -> _C.Engine:
        on_host = (Transport.GLOO, Transport.MPI)
        staged = [level for level, transport in self._asked.items() if transport in on_host]
        if not staged:
            return _C.Engine.over_nccl(*self._place(), nccl, self._hosts_have_nvlink())
        for level in filter(self._settings.is_given, self._asked.keys() - staged):
            warnings.warn(
                f"{self._describe(level)} does not apply to CUDA tensors beside "
                f"{self._describe(staged[0])}: all their messages pass through host memory then, "
                "since NCCL could deadlock if a background thread called it",
                stacklevel=1,
            )
        return self.engine_through_host()

    def _hosts_have_nvlink(self) -> bool:
        if _INNER not in self._asked or self._settings.intra_compress is not None:
            return False
        answer = "yes" if len(self._neighbours) == 1 or has_nvlink() else ""
        return all(all_ranks_say(self.store, "nvlink", self._group.rank, self._group.size, answer))

    def _describe(self, level: str) -> str:
        return f"{DECLARATIONS[level].variable}={self._settings.spelling(level)}"

    def _place(self) -> tuple[int, list[int], _C.Settings, _C.Monitor | None, Any]:
        return self._group.rank, self._hosts, self._settings.native, self._monitor, load_kernels

    def _host_links(self, shared_gloo: Backend | None) -> _C.HostLinks:
        rank, size, settings = self._group.rank, self._group.size, self._settings
        for level in (_INNER, _CROSS):
            transport = getattr(settings, level)
            if transport is Transport.MPI and transport not in self._asked.values():
                mpi.load()  # a job that is tried on one host should fail as it would on many
            if transport is Transport.NCCL and not can_use_nccl():
                warnings.warn(
                    f"{self._describe(level)} is for CUDA tensors, and there is no GPU here: CPU "
                    "tensors go over gloo. Unset it",
                    stacklevel=1,
                )
        is_mpi = {level: each is Transport.MPI for level, each in self._asked.items()}
        is_mpi = is_mpi or {_INNER: False}
        over_mpi = mpi.connect(self.store, rank, size) if any(is_mpi.values()) else None
        gloo = None
        if not all(is_mpi.values()):
            use = shared_gloo is not None, self._monitor is not None
            gloo = _C.HostTransport.gloo(shared_gloo or self.gloo("compressed"), *use)
        inner, cross = (
            over_mpi if is_mpi.get(each) else gloo or over_mpi for each in (_INNER, _CROSS)
        )
        assert inner and cross

        may_use_shm, neighbours = self._asked.get(_INNER) is Transport.SHM, self._neighbours
        shared, problem = None, ""
        if may_use_shm and len(neighbours) > 1:
            cap = (settings.fusion_buffer_size_mb or _C.host_scratch_mb) << 20
            shared, problem = share_memory(self.store, rank, neighbours, cap)
        if problem:
            warnings.warn(
                f"cgx: the ranks of this host cannot share memory ({problem}), so CPU tensors go "
                "over gloo, which is slower: give them one writable /dev/shm and one user, or set "
                "CGX_INNER_COMMUNICATOR_TYPE=GLOO",
                stacklevel=1,
            )
        return _C.HostLinks(inner, cross, may_use_shm, shared, len(neighbours) == size)

    def _open_monitor(self, needs_gloo: bool) -> _C.Monitor | None:
        group, store, memory = self._group, dist.PrefixStore("control", self.store), None
        title = f'the group "{group.name}"' if group.global_ranks else "the default group"
        ranks = group.global_ranks or range(group.size)
        if needs_gloo and self._asked == {_INNER: Transport.SHM}:
            memory, _ = share_memory(store, group.rank, self._neighbours, _BYTES_FOR_CHECKS)

        def connect(timeout: timedelta) -> _C.Monitor:
            with threads_that_do_not_preempt():
                gloo = gloo_on(_lazy_device(), store, group.rank, group.size, timeout)
            return _C.Monitor(gloo, memory, group.title or title, ranks, group.timeout)

        if needs_gloo:
            return connect(group.timeout)
        monitor, problem = try_gloo(store, group.rank, group.size, connect)
        if problem:
            warnings.warn(
                f"cgx cannot compare this group's compressed calls, since that {problem}, or set "
                "CGX_CHECK_COLLECTIVES=0",
                stacklevel=1,
            )
        return monitor
