"""Finds the DDP wrapper that a gradient belongs to, which DDP does not tell its hooks."""

import weakref
from collections.abc import Callable

import torch
from torch.nn.parallel import DistributedDataParallel

from ._layers import plain_name

# The names of each live wrapper's parameters by their ids, oldest wrapper first.
_parameters: weakref.WeakKeyDictionary[DistributedDataParallel, dict[int, str]]
_parameters = weakref.WeakKeyDictionary()


def watch_for_wrappers(notify: Callable[[DistributedDataParallel, torch.nn.Module], None]) -> None:
    """Calls `notify` from each wrapper's constructor, before it has sent anything."""

    def on_submodule(parent: torch.nn.Module, name: str, child: torch.nn.Module | None) -> None:
        if isinstance(parent, DistributedDataParallel) and name == "module" and child is not None:
            remember(parent, child)
            notify(parent, child)

    torch.nn.modules.module.register_module_module_registration_hook(on_submodule)


def remember(ddp: DistributedDataParallel, model: torch.nn.Module) -> None:
    """A copied or unpickled wrapper has had no constructor."""
    _parameters[ddp] = {id(each): plain_name(name) for name, each in model.named_parameters()}


def wrapper_in(model: object) -> DistributedDataParallel | None:
    model = getattr(model, "_orig_mod", model)  # torch.compile's wrapper
    return model if isinstance(model, DistributedDataParallel) else None


def wrappers_using(state: object) -> list[DistributedDataParallel]:
    return [ddp for ddp in list(_parameters) if _uses(ddp, state)]


def wrapper_of(parameter: torch.Tensor, state: object) -> DistributedDataParallel | None:
    found = [ddp for ddp, ids in list(_parameters.items()) if id(parameter) in ids]
    return max(reversed(found), key=lambda ddp: _uses(ddp, state), default=None)


def name_in(
    ddp: DistributedDataParallel | None, state: object, parameter: torch.Tensor
) -> str | None:
    """From the second model that shares `state` on, names begin with "1/", "2/" and so on."""
    if ddp is None:
        return None
    models = list(dict.fromkeys(each.module for each in [*wrappers_using(state), ddp]))
    index = models.index(ddp.module)
    return (f"{index}/" if index else "") + _parameters[ddp][id(parameter)]


def _uses(ddp: DistributedDataParallel, state: object) -> bool:
    return any(each is state for _, each in getattr(ddp, "_comm_hooks", ()))
