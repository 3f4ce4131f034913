"""The one interception of DDP, and the wrappers that it has seen.

DDP tells a hook nothing about its wrapper, but CGX needs the wrapper's group, its options and the
names of its parameters. Until `watch` is called, DDP is as torch made it.
"""

import collections
import functools
import gc
import weakref
from collections.abc import Callable, Iterator, Sequence

import torch
from torch.nn.parallel import DistributedDataParallel

from .._torch_compat.ddp import Hook, Origin, hook_states, patch_ddp
from .._torch_compat.modules import plain_name

# Called for each new wrapper.
on_new: list[Callable[[DistributedDataParallel, Origin], None]] = []
# Called with each state and hook, until one returns that it has registered them.
on_hook: list[Callable[[DistributedDataParallel, object, Hook], bool]] = []
# The names of each wrapper's parameters, by their ids. The wrappers have the same order on all
# ranks: those from before `watch` by when they got a hook, and then the others as they were made.
_Names = weakref.WeakKeyDictionary[DistributedDataParallel, dict[int, str]]
_early, _late = _Names(), _Names()
_wrappers = collections.ChainMap(_late, _early)


@functools.cache
def watch() -> None:
    """For a program that has begun to use a hook, a "cgx" group or synced codebooks."""
    patch_ddp(_note_new, _note_hook)
    for each in gc.get_objects() if torch.distributed.is_initialized() else ():
        if issubclass(type(each), DistributedDataParallel) and hasattr(each, "module"):
            remember(each)


def remember(ddp: DistributedDataParallel, is_new: bool = False) -> None:
    names = {id(each): plain_name(name) for name, each in ddp.module.named_parameters()}
    (_late if is_new or ddp in _late else _early)[ddp] = names


def _note_new(ddp: DistributedDataParallel, origin: Origin) -> None:
    remember(ddp, is_new=True)
    for notice in on_new:
        notice(ddp, origin)


def _note_hook(ddp: DistributedDataParallel, state: object, hook: Hook) -> bool:
    if ddp in _early:
        _early[ddp] = _early.pop(ddp)
    return any(take(ddp, state, hook) for take in on_hook)


def wrapper_around(model: torch.nn.Module) -> DistributedDataParallel | None:
    """The latest."""
    return next((ddp for ddp in reversed(list(_wrappers)) if ddp.module is model), None)


def wrappers_using(state: object) -> list[DistributedDataParallel]:
    return [ddp for ddp in _wrappers if _uses(ddp, state)]


def wrapper_of(parameter: torch.Tensor, state: object) -> DistributedDataParallel | None:
    found = [ddp for ddp, names in _wrappers.items() if id(parameter) in names]
    return max(reversed(found), key=lambda ddp: _uses(ddp, state), default=None)


def states_of(parameters: Sequence[torch.Tensor]) -> Iterator[tuple[object, list[torch.Tensor]]]:
    """The state of each hook, with those of them that it reduces."""
    for ddp, names in _wrappers.items():
        for state in hook_states(ddp):
            yield state, [each for each in parameters if id(each) in names]


def name_in(
    ddp: DistributedDataParallel | None, state: object, parameter: torch.Tensor
) -> str | None:
    """From the second model that shares `state` on, names begin with "1/", "2/" and so on."""
    if ddp is None:
        return None
    models = list(dict.fromkeys(each.module for each in [*wrappers_using(state), ddp]))
    index = models.index(ddp.module)
    return (f"{index}/" if index else "") + _wrappers[ddp][id(parameter)]


def _uses(ddp: DistributedDataParallel, state: object) -> bool:
    return any(each is state for each in hook_states(ddp))
