"""Keeps groups in step that reduce the same parameter, as under tensor parallelism.

Nothing says whether another group holds replicas, so a group that is smaller than the job assumes
that one does. They meet in the job's store, where nobody waits: the others may be a pipeline's
stages, or train something else.
"""

import contextlib
import json
import os
import warnings
import zlib
from collections.abc import Iterable, Sequence

import torch.distributed as dist

from .._distributed.groups import context_of
from .layers import Layer

# Each rank's host, and whether hosts compress within.
Placement = tuple[list[int], bool]


def may_have_replicas(group: dist.ProcessGroup) -> bool:
    return dist.is_initialized() and group.size() < dist.get_world_size()


def name_of_model(layers: Iterable[Layer]) -> str:
    """Without the shapes, which differ where a parameter is split unevenly."""
    keys = sorted(layer.key for layer in layers if layer.parameter.dim() >= 2)
    return f"{number_by_name(' '.join(keys)):x}"


def number_by_name(name: str) -> int:
    """Unlike a parameter's place, it does not depend on what else a rank holds."""
    return zlib.crc32(name.encode())


def agree_on_numbers(group: dist.ProcessGroup, places: list[int], names: list[str]) -> list[int]:
    """For parameters with these `places` among those that the group reduces.

    Other groups may hold them at other places. Its own ranks may know them by other names, so the
    first rank to come decides. The same places come again for each further model.
    """
    if not may_have_replicas(group):
        return places
    numbers = json.dumps(list(map(number_by_name, names)))
    (turns := context_of(group).numberings)[topic := number_by_name(str(places))] += 1
    with contextlib.suppress(RuntimeError):  # the store has ended with its rank
        key = f"cgx/numbers/{topic}/{turns[topic]}"
        numbers = group.get_group_store().compare_set(key, "", numbers).decode()
    return list(json.loads(numbers))


def _job_store() -> dist.Store:
    assert dist.group.WORLD
    return dist.group.WORLD.get_group_store()


class Ballot:
    """All groups of one size that name the same `topic` get the same result.

    It is the greatest offer so far when the first of them asks. One rank of each group takes part.
    """

    def __init__(self, group: dist.ProcessGroup, topic: str) -> None:
        self._key = f"cgx/replicas/{group.size()}/{topic}"

    def offer(self, values: Sequence[float]) -> None:
        known, text = "", json.dumps(list(values))
        while not known or json.loads(known) < list(values):
            known = self._swap("offer", known, text)

    def result(self) -> list[float]:
        """After this group's offer."""
        values: list[float] = json.loads(self._swap("result", "", self._swap("offer", "", "[]")))
        return values

    def discard(self) -> None:
        """Once all groups that run in step have its result. A later run would find it otherwise."""
        for name in ("offer", "result"):
            _job_store().delete_key(f"{self._key}/{name}")

    def _swap(self, name: str, expected: str, desired: str) -> str:
        return _job_store().compare_set(f"{self._key}/{name}", expected, desired).decode()


def placement_of_replicas(group: dist.ProcessGroup, topic: str, own: Placement) -> Placement | None:
    """How a sum is rounded depends on where the ranks are. So all groups take the first's routes.

    Returns None if those are this group's own.
    """
    if not may_have_replicas(group):
        return None
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "")
    ballot = Ballot(group, f"hosts/{attempt}/{topic}")
    try:
        ballot.offer([*own[0], own[1]])
        *hosts, compresses_within = map(int, ballot.result())
    except RuntimeError:  # the store has ended with its rank, so no group runs in step with that
        return None
    if (theirs := (hosts, bool(compresses_within))) == own:
        return None
    if group.rank() == 0:
        warnings.warn(
            f"this group's ranks are on the hosts {own[0]}, and those of another that reduces the "
            f"same layers on {hosts}. It takes the other's routes, which keeps shared parameters "
            "identical, but may be slower or compress less: spread all groups alike over the hosts",
            stacklevel=1,
        )
    return theirs
