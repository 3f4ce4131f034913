"""Finds the DDP wrapper that a gradient belongs to, which DDP does not tell its hooks."""

import weakref
from collections.abc import Callable

import torch
from torch.nn.parallel import DistributedDataParallel

# The ids of each live wrapper's parameters, oldest wrapper first.
_parameters: weakref.WeakKeyDictionary[DistributedDataParallel, set[int]]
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
    _parameters[ddp] = {id(parameter) for parameter in model.parameters()}


def wrapper_in(model: object) -> DistributedDataParallel | None:
    model = getattr(model, "_orig_mod", model)  # torch.compile's wrapper
    return model if isinstance(model, DistributedDataParallel) else None


def wrappers_using(state: object) -> list[DistributedDataParallel]:
    return [ddp for ddp in list(_parameters) if _uses(ddp, state)]


def wrapper_of(parameter: torch.Tensor, state: object) -> DistributedDataParallel | None:
    found = [ddp for ddp, ids in list(_parameters.items()) if id(parameter) in ids]
    return max(reversed(found), key=lambda ddp: _uses(ddp, state), default=None)


def _uses(ddp: DistributedDataParallel, state: object) -> bool:
    return any(each is state for _, each in getattr(ddp, "_comm_hooks", ()))
