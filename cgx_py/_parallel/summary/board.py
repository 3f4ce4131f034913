"""Brings each rank's figures to rank 0 through the store, for which no step ever waits."""

import json
import threading
from collections.abc import Callable
from typing import NamedTuple

import torch.distributed as dist

from .models import WorstError


class Figures(NamedTuple):
    """One rank's.

    Attributes:
        host: as CGX sees it, which CGX_HOST_ID may set apart from the `machine`.
        counts: those of its tallies and sockets, as the mean of its steps from the third on.
        has_uncounted: whether CGX compresses calls that may be in no tally.
    """

    host: str
    machine: str
    counts: dict[str, float]
    error: WorstError | None
    has_compressed: bool
    has_uncounted: bool


class Board:
    def __init__(self) -> None:
        self._figures: dict[int, Figures] = {}  # by rank
        self._thread: threading.Thread | None = None
        self._is_cut_off = False  # torch would print a stack trace for each further attempt

    @property
    def figures(self) -> list[Figures]:
        """Each rank's latest that have arrived. A copy, since another thread may add some."""
        return list(self._figures.values())

    def post(self, rank: int, size: int, own: Figures, then: Callable[[], None]) -> None:
        """Calls `then` on another thread, or at once if the last post is still on its way."""
        self._figures[rank] = own
        is_busy = self._thread and self._thread.is_alive()
        if size == 1 or is_busy or self._is_cut_off or not dist.is_initialized():
            return then()

        def run() -> None:
            try:
                self._exchange(rank, size, own)
            except Exception as error:
                self._is_cut_off = isinstance(error, dist.DistNetworkError)
            then()

        self._thread = threading.Thread(target=run, name="cgx_summary", daemon=True)
        self._thread.start()

    def finish(self) -> None:
        """Gives the store a moment, since a thread that wakes while Python ends can crash it."""
        if self._thread:
            self._thread.join(2)

    def _exchange(self, rank: int, size: int, own: Figures) -> None:
        """It keeps no store, which would outlive its group and hold its port."""
        assert dist.group.WORLD
        store = dist.PrefixStore("cgx summary", dist.group.WORLD.get_group_store())
        if rank:
            return store.set(str(rank), json.dumps(own))
        keys = list(map(str, range(1, size)))
        if not store.check(keys):  # a get would wait for them
            keys = [key for key in keys if store.check([key])]
        found = map(Figures._make, map(json.loads, store.multi_get(keys) if keys else ()))
        others = (each._replace(error=each.error and WorstError(*each.error)) for each in found)
        self._figures |= dict(zip(map(int, keys), others, strict=True))
