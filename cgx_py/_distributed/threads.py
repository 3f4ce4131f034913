"""How many threads code on the CPU, and how gloo's are scheduled."""

import contextlib
import os
from collections.abc import Iterator

import torch

from .launchers import find_place

# A chunk has about 60 segments per peer, which is too little work to share among more.
_MOST_THREADS = 4
# The most ranks that any group has had on this host. The default group is usually the first.
_most_neighbours = 1


def coding_threads(neighbours: int) -> int:
    """Those of this rank's cores that training leaves idle, and at least half of them.

    `neighbours` are a group's ranks on this host. They count where the launcher does not tell.
    """
    global _most_neighbours
    _most_neighbours = max(_most_neighbours, neighbours)
    local_size = None
    with contextlib.suppress(ValueError):  # variables that whatever started this group did not need
        place = find_place(os.environ)
        local_size = place.local_size if place.launcher else None
    share = (os.cpu_count() or 1) // (local_size or _most_neighbours)
    own = min(len(os.sched_getaffinity(0)), share)
    return max(1, min(max(own // 2, own - torch.get_num_threads()), _MOST_THREADS))


@contextlib.contextmanager
def threads_that_do_not_preempt() -> Iterator[None]:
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
