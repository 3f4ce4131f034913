"""Carries a group's compressed messages over MPI, through mpi4py."""

import importlib
import os
import signal
import sys
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from .. import _C
from .launchers import MPICH, OPEN_MPI
from .rendezvous import all_ranks_say, raise_together

_Messages = list[tuple[int, int, int]]  # peer, offset and bytes

INSTALL = (
    f"{sys.executable} -m pip install mpi4py (and add mpich or openmpi to that command if this "
    "machine has no MPI)"
)

# Requests that a failure left behind. MPI may still use their buffers.
_unfinished: list[object] = []
# For each group that has failed, the seconds that MPI_Finalize may take.
_patience: list[int] = []
_LEAST_PATIENCE, _MOST_PATIENCE = 2, 30


def load() -> Any:
    """Returns mpi4py.MPI. The first call starts MPI, which all of the job's processes must do."""
    try:
        import mpi4py

        if "mpi4py.MPI" not in sys.modules:  # whose import would start it
            mpi4py.rc.initialize, mpi4py.rc.finalize = False, True
        mpi = importlib.import_module("mpi4py.MPI")
    except (ImportError, RuntimeError) as error:  # the latter if it finds no MPI library
        cause = str(error).partition("\n")[0]
        raise ImportError(f"cgx_py cannot use MPI ({cause}): run {INSTALL}") from error
    if not mpi.Is_initialized():
        vendor = mpi.get_vendor()[0]
        # Starting one family's library under the other's launcher can abort the process.
        if (MPICH.local_rank if vendor == "Open MPI" else OPEN_MPI.rank) in os.environ:
            raise ImportError(
                f"cgx_py cannot use MPI: mpi4py loads {vendor}, and another MPI's mpirun started "
                "this job. Use its own, or name the other library in MPI4PY_LIBMPI"
            )
        mpi.Init_thread()
    return mpi


class _Messenger:
    """Only the group's progress thread uses it."""

    def __init__(self, mpi: Any, communicator: Any) -> None:
        self._mpi, self._communicator = mpi, communicator
        self._open: dict[int, list[Any]] = {}

    def post(
        self, scratch: torch.Tensor, sends: _Messages, receives: _Messages
    ) -> Callable[[], int | None]:
        memory, communicator = scratch.numpy(), self._communicator
        requests = [communicator.Irecv(memory[at : at + n], peer, 0) for peer, at, n in receives]
        requests += [communicator.Isend(memory[at : at + n], peer, 0) for peer, at, n in sends]
        peers = [peer for peer, _, _ in receives + sends]
        self._open[id(requests)] = requests

        def late_peer() -> int | None:
            for request, peer in zip(requests, peers, strict=True):
                if request and not request.Test():
                    return peer
            del self._open[id(requests)]
            return None

        return late_peer

    def close(self, timeout_if_failed: timedelta | None) -> None:
        if self._open:
            _unfinished.append(self._open)
        elif not self._mpi.Is_finalized():
            self._communicator.Free()
        if self._open or timeout_if_failed is not None:
            seconds = timeout_if_failed.total_seconds() if timeout_if_failed else 0
            _patience.append(round(min(max(seconds, _LEAST_PATIENCE), _MOST_PATIENCE)))


def limit_finalize() -> None:
    """For the end of the process. After a failure, MPI_Finalize may wait for a frozen peer."""
    if _patience:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(max(_patience))


def _problem(mpi: Any, size: int) -> str:
    if mpi.COMM_WORLD.size < size:
        return (
            f"MPI knows {mpi.COMM_WORLD.size} of this group's {size} ranks: start the job with the "
            f"mpirun or srun of the MPI that mpi4py loads ({mpi.get_vendor()[0]}), or choose "
            "another CGX_*_COMMUNICATOR_TYPE"
        )
    if mpi.Query_thread() < mpi.THREAD_MULTIPLE:
        return "MPI was started without MPI_THREAD_MULTIPLE: leave mpi4py.rc.thread_level as it is"
    return ""


def connect(store: dist.Store, rank: int, size: int) -> _C.HostTransport:
    """Collective over the group alone, whose ranks need not be numbered as MPI's are."""
    try:
        mpi, missing = load(), ""
    except ImportError as error:
        missing = str(error)
    raise_together(store, "mpi4py", rank, size, missing, ImportError)
    raise_together(store, "mpi", rank, size, _problem(mpi, size), RuntimeError)
    world = mpi.COMM_WORLD
    ranks = all_ranks_say(store, "mpi ranks", rank, size, str(world.rank))
    messenger = _Messenger(mpi, world.Create_group(world.group.Incl([int(each) for each in ranks])))
    return _C.HostTransport.polled(messenger.post, messenger.close)
