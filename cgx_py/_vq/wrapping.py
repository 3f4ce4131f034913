"""Connects a model's codebooks to the DDP wrapper around it."""

import functools
import warnings
import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.algorithms.join import JoinHook
from torch.nn.parallel import DistributedDataParallel

from .._distributed import wrappers
from .._torch_compat.ddp import Origin, ddp_in, list_buffers_again
from .._torch_compat.modules import own_buffers
from . import library
from .optimizer_steps import watch
from .sync_group import JoinedRankHook, SyncGroup, sync_groups_serving
from .synced_module import SyncedModule


def wrapper_of(model: torch.nn.Module) -> DistributedDataParallel | None:
    """The one that it is, or that wraps it."""
    return ddp_in(model) or wrappers.wrapper_around(model)


def synced_modules_of(model: torch.nn.Module) -> list[SyncedModule]:
    return [module for module in model.modules() if isinstance(module, SyncedModule)]


def sync_groups_of(model: torch.nn.Module) -> list[SyncGroup]:
    """All that serve `model`. Modules that had none get one between them."""
    modules = synced_modules_of(model)
    SyncGroup([module for module in modules if module._cgx.sync_group is None])
    found = sync_groups_serving(modules)
    for sync_group in found:
        watch(sync_group, model)
    return found


def check_group(sync_group: SyncGroup, of_ddp: dist.ProcessGroup) -> None:
    if sync_group._own_group is None:
        return
    own, theirs = (
        sorted(dist.get_process_group_ranks(group)) for group in (sync_group._own_group, of_ddp)
    )
    if own != theirs:
        raise ValueError(
            f"the codebooks' group has the ranks {own}, and DDP's has {theirs}: "
            "give both the same ranks"
        )


def adopt(ddp: DistributedDataParallel, aligns: bool = True) -> None:
    """With `aligns`, the first call for a model with codebooks is collective. Without it, their
    first step aligns the ranks."""
    found = sync_groups_of(ddp.module)
    for sync_group in found:
        if (other := sync_group._ddp()) is ddp:
            continue
        if other and set(synced_modules_of(other)) != set(synced_modules_of(ddp)):
            if all(module._cgx.is_found for module in sync_group._modules):
                continue  # the other wrapper makes its steps
            raise ValueError(
                "two DDP wrappers hold quantizers that one sync_codebooks call covers, but each "
                "makes steps of its own: call sync_codebooks on each wrapped module instead"
            )
        check_group(sync_group, ddp.process_group)
        sync_group._wrapper = weakref.ref(ddp)
        sync_group._hooked = sync_group._joining = False
        sync_group._aligned.clear()
        if aligns:
            communicates = sync_group._accumulators() or "forward" in sync_group._timings()
            sync_group._align(sync_group._group() if communicates else ddp.process_group)
        for module in sync_group._modules:
            module._cgx.clear()
    if found:
        # The broadcast before each forward would hang a rank that evaluates alone.
        names = {
            f"{path}.{name}".removeprefix(".")
            for path, module in ddp.module.named_modules(remove_duplicate=False)
            if isinstance(module, SyncedModule) and not _needs_broadcast(module)
            for name in own_buffers(module)
        }
        ddp.parameters_to_ignore = _Ignored(ddp.parameters_to_ignore, names)
        list_buffers_again(ddp)
        ddp.join_hook = _JoinWithCodebooks(ddp)  # type: ignore[method-assign]


def _needs_broadcast(module: SyncedModule) -> bool:
    """Its program counts on all that the library allows, and it updates in each forward."""
    return module._cgx.is_found and module._cgx_when == "forward"


class _Ignored(set[str]):
    """A pickle holds stock layers, so DDP must broadcast their buffers again there."""

    def __init__(self, earlier: set[str], names: set[str]) -> None:
        own = earlier - earlier._added if isinstance(earlier, _Ignored) else earlier
        super().__init__(own | names)
        self._added: set[str] = names - own

    def __reduce__(self) -> tuple[Any, ...]:
        return set, (sorted(self - self._added),)


class _JoinWithCodebooks:
    """Stands in for one wrapper's `join_hook`, so that `ddp.join()` covers `codebooks.step()`."""

    def __init__(self, ddp: DistributedDataParallel) -> None:
        self._ddp = weakref.ref(ddp)  # a cycle would keep a dropped wrapper's hooks alive

    def __call__(self, **kwargs: Any) -> JoinHook:
        ddp = self._ddp()
        assert ddp
        if layers := list(filter(_needs_broadcast, synced_modules_of(ddp))):
            warnings.warn(
                "Join cannot follow quantizers whose options make them communicate in each "
                "forward, so CGX leaves those to the library and to DDP's broadcast from now on",
                stacklevel=1,
            )
            for layer in layers:
                library.restore(layer)
            adopt(ddp, aligns=False)
        own = [each for each in sync_groups_of(ddp.module) if each._ddp() is ddp]
        return JoinedRankHook(own, type(ddp).join_hook(ddp, **kwargs))

    def __reduce__(self) -> tuple[Any, ...]:
        ddp = self._ddp()
        assert ddp
        return functools.partial, (type(ddp).join_hook, ddp)


def _on_new_wrapper(ddp: DistributedDataParallel, origin: Origin) -> None:
    """Only the wrapper knows the group and the buffers' full names, and a rank without batches
    never runs a forward that could find it."""
    if origin != Origin.COPIED:
        adopt(ddp)


wrappers.on_new.append(_on_new_wrapper)
