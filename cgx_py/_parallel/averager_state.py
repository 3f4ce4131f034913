"""The format of `ModelAverager.state_dict`. docs/local_sgd.md describes it."""

import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from .._arguments import StateFormat

_FORMAT = StateFormat("ModelAverager", 2)


class SavedAverage(NamedTuple):
    averages: int  # so far
    values: tuple[Tensor, ...]
    outer_optimizer: dict[str, Any] | None
    limits: Tensor  # two for each of `values`


def _key(group: dist.ProcessGroup) -> str:
    """Groups that average different shards must not look like replicas to a checkpoint."""
    return str(min(dist.get_process_group_ranks(group)))


def write(step: int, saved: SavedAverage | None, group: dist.ProcessGroup) -> dict[str, Any]:
    """A tuple is one value to torch.distributed.checkpoint, so a fresh averager can load it."""
    return _FORMAT.header() | {"step": step, "groups": {_key(group): tuple(saved or ())}}


def read(state: Any, group: dist.ProcessGroup) -> tuple[int, SavedAverage | None]:
    """Returns the step and the last average. Raises ValueError unless `state` is whole."""
    _FORMAT.check_header(state)
    _FORMAT.check(state, {"step": int, "groups": {str: tuple}})
    if (entry := state["groups"].get(_key(group))) is None:
        warnings.warn(
            "this averager's state was saved by another group of ranks, so the next average is "
            "exact, and any outer optimizer starts anew",
            stacklevel=3,
        )
    if not entry:
        return state["step"], None
    limits = [Tensor] * (state["version"] > 1)
    _FORMAT.check(entry, (int, [Tensor], dict | None, *limits), "its average")
    unknown = torch.zeros(len(entry[1]), 2, dtype=torch.float64, device="cpu")
    saved = SavedAverage._make(entry if limits else (*entry, unknown))
    _FORMAT.require(saved.averages and saved.limits.shape == unknown.shape, "its counts differ")
    return state["step"], saved


def if_it_fits(saved: SavedAverage | None, parameters: Sequence[Tensor]) -> SavedAverage | None:
    """Warns if it does not. A run may train other parameters than it did when it was saved."""
    if saved is None:
        return None
    theirs, ours = ([tuple(each.shape) for each in side] for side in (saved.values, parameters))
    if theirs == ours:
        return saved
    pairs = enumerate(zip(theirs, ours, strict=False))
    causes = (f"parameter {i} had the shape {a}, not {b}" for i, (a, b) in pairs if a != b)
    cause = next(causes, f"it had {len(theirs)} trained parameters, not {len(ours)}")
    warnings.warn(
        f"the averager's state is for another model: {cause}. So this average is exact, and any "
        "outer optimizer starts anew",
        stacklevel=5,
    )
    return None
