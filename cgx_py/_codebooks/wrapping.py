"""Connects a model's codebooks to the DDP wrapper around it."""

import functools
import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.algorithms.join import JoinHook
from torch.nn.parallel import DistributedDataParallel

from .._engines import cgx_backend
from . import library
from .books import Codebooks, Shadow
from .member import Member


def members_of(model: torch.nn.Module) -> list[Member]:
    return [module for module in model.modules() if isinstance(module, Member)]


def books_of(model: torch.nn.Module) -> list[Codebooks]:
    """All that serve `model`. Members that had none get one between them."""
    members = members_of(model)
    loose = [member for member in members if member._cgx.books is None]
    for when in ("step", "forward"):
        if chosen := [member for member in loose if library.timing_of(member) == when]:
            Codebooks(chosen, when)
    return list(dict.fromkeys(member._cgx.books for member in members if member._cgx.books))


def check_group(books: Codebooks, ddp: DistributedDataParallel) -> None:
    if books._own_group is None:
        return
    own, wrappers = (
        sorted(dist.get_process_group_ranks(group))
        for group in (books._own_group, ddp.process_group)
    )
    if own != wrappers:
        raise ValueError(
            f"the codebooks' group has the ranks {own}, and DDP's has {wrappers}: "
            "give both the same ranks"
        )


def adopt(ddp: DistributedDataParallel, model: torch.nn.Module) -> list[Codebooks]:
    """Collective the first time, if `model` has codebooks. `ddp` may be half constructed."""
    found = books_of(model)
    for books in found:
        if books._ddp() is ddp:
            continue
        if (other := books._ddp()) and set(members_of(other)) != set(members_of(model)):
            raise ValueError(
                "two DDP wrappers hold quantizers that one sync_codebooks call covers, but each "
                "makes steps of its own: call sync_codebooks on each wrapped module instead"
            )
        check_group(books, ddp)
        books._wrapper = weakref.ref(ddp)
        books._hooked = books._joining = False
        books._align((books._needs_group() and books._group()) or ddp.process_group)
        for member in books._members:
            member._cgx.clear()
    if found:
        # The broadcast before each forward would hang a rank that evaluates alone.
        ddp.parameters_to_ignore |= {
            f"{path}.{name}".removeprefix(".")
            for path, module in model.named_modules(remove_duplicate=False)
            if isinstance(module, Member)
            for name in module._buffers
        }
        if hasattr(ddp, "modules_buffers"):
            ddp._assign_modules_buffers()
        ddp.join_hook = _JoinWithCodebooks(ddp)  # type: ignore[method-assign]
    return found


class _InTurn(JoinHook):
    def __init__(self, hooks: list[JoinHook]) -> None:
        self._hooks = hooks

    def main_hook(self) -> None:
        for hook in self._hooks:
            hook.main_hook()

    def post_hook(self, is_last_joiner: bool) -> None:
        for hook in self._hooks:
            hook.post_hook(is_last_joiner)


class _JoinWithCodebooks:
    """Stands in for one wrapper's `join_hook`, so that `ddp.join()` covers `books.step()`."""

    def __init__(self, ddp: DistributedDataParallel) -> None:
        self._ddp = weakref.ref(ddp)  # a cycle would keep a dropped wrapper's hooks alive

    def __call__(self, **kwargs: Any) -> JoinHook:
        ddp = self._ddp()
        assert ddp
        shadows = [Shadow(books) for books in books_of(ddp) if books._ddp() is ddp]
        return _InTurn([type(ddp).join_hook(ddp, **kwargs), *shadows])

    def __reduce__(self) -> tuple[Any, ...]:
        ddp = self._ddp()
        assert ddp
        return functools.partial, (type(ddp).join_hook, ddp)


def on_new_wrapper(ddp: DistributedDataParallel, model: torch.nn.Module) -> None:
    """Only the wrapper knows the group and the buffers' full names, and a rank without batches
    never runs a forward that could find it."""
    adopt(ddp, model)
    if cgx_backend(ddp.process_group):
        library.warn_about_stock_layers(model)
