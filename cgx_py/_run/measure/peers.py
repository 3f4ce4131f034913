"""The ranks that train a model together, and how they agree on what to try."""

import math
from collections.abc import Callable, Iterable, Sequence

import torch
import torch.distributed as dist

from ..._distributed.groups import share_problem

Key = tuple[tuple[int, ...], ...]


def ranks_of(group: dist.ProcessGroup) -> tuple[int, ...]:
    try:
        return tuple(dist.get_process_group_ranks(group))
    except KeyError:  # it was constructed directly, so this only tells it from all others
        return (-id(group),)


def describe(error: Exception) -> str:
    """On one line. An error that CGX has raised on all ranks names its rank itself."""
    text = " ".join(str(error).split()) or type(error).__name__
    if text.startswith("cgx: "):
        return text.removeprefix("cgx: ")
    return f"on rank {dist.get_rank()}, {text}" if dist.is_initialized() else text


class Peers:
    """A process group, or the dimensions of a mesh, each of which passes on what the last has said.

    Equal `key`s mean the same ranks, which therefore see such models' steps in the same order.
    """

    def __init__(self, groups: Iterable[dist.ProcessGroup], device: torch.device) -> None:
        self.groups, self.device = [each for each in groups if each.size() > 1], device
        self._ranks = sorted(map(ranks_of, self.groups))
        self.size = math.prod(group.size() for group in self.groups)
        self._is_everybody = dist.is_initialized() and self.size == dist.get_world_size()

    @property
    def key(self) -> Key:
        return () if self._is_everybody else tuple(self._ranks)

    def includes(self, other: "Peers") -> bool:
        return self._is_everybody or all(
            any(set(theirs) <= set(own) for own in self._ranks) for theirs in other._ranks
        )

    def start_vote(self, numbers: Sequence[int]) -> Callable[[], list[int]]:
        """Collective. Returns a function that waits for the greatest of each number."""
        votes = torch.tensor(numbers, dtype=torch.int32, device="cpu").to(self.device)
        for group in self.groups[:-1]:
            dist.all_reduce(votes, dist.ReduceOp.MAX, group)
        work = dist.all_reduce(votes, dist.ReduceOp.MAX, self.groups[-1], async_op=True)

        def wait() -> list[int]:
            work.wait()
            return votes.cpu().tolist()

        return wait

    def share(self, problem: str) -> str:
        """Collective. Returns the first rank's `problem` that is not empty."""
        for group in self.groups:
            try:
                problem = share_problem([group], problem)
            except RuntimeError as error:  # the store has ended with the rank that held it
                problem = problem or describe(error)
        return problem

    def attempt(self, *stages: Callable[[], object]) -> str:
        """Collective. Returns why a stage failed on any rank, and then starts no further one.

        A stage that is collective must fail on all of a group's ranks, or on none.
        """
        for stage in stages:
            try:
                stage()
                problem = ""
            except Exception as error:
                problem = describe(error)
            if problem := self.share(problem):
                return problem
        return ""
