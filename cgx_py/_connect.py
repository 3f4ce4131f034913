"""Opens the connections that CGX needs beside a group's own. Collective."""

import contextlib
import dataclasses
import os
import warnings
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from . import _C
from ._cuda import load_kernels
from ._rendezvous import all_ranks_say, fresh_store
from ._settings import logger

# A piece has about 60 segments per peer, which is too little work to share among more.
_MOST_THREADS = 4
# All ranks have just met in the store, so only an unreachable one takes longer.
_TIME_TO_TRY_GLOO = timedelta(seconds=20)
_MUST_AGREE = ("CGX_CHECK_COLLECTIVES", "CGX_FUSION_BUFFER_SIZE_MB")


def coding_threads(world: int) -> int:
    """Half of this rank's share of the host's cores; the rest is for training and the network."""
    local = os.environ.get("LOCAL_WORLD_SIZE", "")
    ranks_on_host = max(1, int(local) if local.isdecimal() else world)
    cores = os.cpu_count() or 1
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else cores
    return max(1, min(min(allowed, cores // ranks_on_host) // 2, _MOST_THREADS))


@contextlib.contextmanager
def _threads_that_do_not_preempt() -> Iterator[None]:
    """Threads started inside inherit SCHED_BATCH: an equal share, but no preempting on wake-up.

    gloo's socket thread spins while a sender holds a connection's lock. If it has just preempted
    that sender, it spins for a whole time slice, which costs milliseconds where cores are few.
    """
    changed = False
    with contextlib.suppress(OSError):  # some sandboxes forbid it
        if os.sched_getscheduler(0) == os.SCHED_OTHER:
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
            changed = True
    try:
        yield
    finally:
        if changed:
            os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))


@dataclasses.dataclass(frozen=True)
class Members:
    name: Any  # torch's
    rank: int
    size: int
    global_ranks: list[int]  # empty for the default group
    timeout: timedelta

    def describe(self) -> str:
        return f'the group "{self.name}"' if self.global_ranks else "the default group"


class Connection:
    """Raises ValueError on all ranks if their versions or group settings differ.

    `needs_gloo=False` is for a stock NCCL group, which may run where gloo cannot connect.
    """

    def __init__(
        self,
        store: dist.Store,
        members: Members,
        settings: _C.Settings,
        title: str | None = None,
        needs_gloo: bool = True,
    ) -> None:
        self._members, self._settings = members, settings
        facts = {"wire format": str(_C.wire_version)}
        facts |= {variable: settings[variable].text for variable in _MUST_AGREE}
        self.store = fresh_store(store, members.rank, members.size, members.timeout, facts)
        self._watch = None
        if members.size > 1 and settings["CGX_CHECK_COLLECTIVES"].text == "1":
            control = self.gloo("control") if needs_gloo else self._try_gloo("control")
            if control is not None:
                ranks = members.global_ranks or range(members.size)
                self._watch = _C.Watch(control, title or members.describe(), ranks, members.timeout)

    def gloo(self, purpose: str, timeout: timedelta | None = None) -> dist.ProcessGroupGloo:
        """Each purpose has connections of its own, so that their messages never meet."""
        members, store = self._members, dist.PrefixStore(purpose, self.store)
        with _threads_that_do_not_preempt():
            return dist.ProcessGroupGloo(
                store, members.rank, members.size, timeout or members.timeout
            )

    def engine_over_gloo(self) -> _C.Engine:
        rank, size = self._members.rank, self._members.size
        threads = coding_threads(dist.get_world_size() if dist.is_initialized() else size)
        isa = _C.supported_isas()[0]
        logger.info("rank %d of %d: %s kernels, %d threads", rank, size, isa, threads)
        gloo = self.gloo("compressed")
        return _C.Engine.over_gloo(gloo, self._settings, load_kernels, threads, self._watch)

    def engine_over_nccl(self, nccl: Any) -> _C.Engine:
        return _C.Engine.over_nccl(nccl, self._settings, load_kernels, self._watch)

    def _try_gloo(self, purpose: str) -> dist.ProcessGroupGloo | None:
        try:
            gloo, problem = self.gloo(purpose, _TIME_TO_TRY_GLOO), ""
        except RuntimeError as error:
            gloo, problem = None, f"rank {self._members.rank}: {error}"
        members = self._members
        problems = all_ranks_say(self.store, purpose, members.rank, members.size, problem)
        if not any(problems):
            return gloo
        warnings.warn(
            "cgx cannot compare this group's compressed calls, because gloo did not connect "
            f"({next(filter(None, problems))}): set GLOO_SOCKET_IFNAME, or CGX_CHECK_COLLECTIVES=0",
            stacklevel=1,
        )
        return None
