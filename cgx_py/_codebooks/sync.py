"""`sync_codebooks`, and how a hook's state finds the result."""

import warnings
from typing import Literal

import torch
import torch.distributed as dist

from .._engines import resolve_group
from .._wrappers import wrapper_in
from . import library
from .books import Codebooks
from .wrapping import adopt, books_of, check_group, members_of


def sync_codebooks(
    model: torch.nn.Module,
    *,
    when: Literal["step", "forward"] = "step",
    group: dist.ProcessGroup | None = None,
) -> Codebooks:
    """Keeps the codebooks in `model` exact and identical on all ranks. Call it before DDP wraps.

    It covers vector-quantize-pytorch's layers and every `SyncedCodebook`. Afterwards, either call
    `cgx_py.register(ddp)`, or call `step()` on the result after each synced backward. An option
    that cannot be made safe raises ValueError and leaves the model as it was.

    Args:
        when: "step" updates once per synced step, and no forward communicates. "forward" keeps the
            library's own update in every forward, which all ranks must then run alike.
        group: carries the statistics, and must have DDP's ranks. None is `cgx_py.side_group()`.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model is a {type(model).__name__}: expected a torch.nn.Module")
    if when not in ("step", "forward"):
        raise ValueError(f'when={when!r}: expected "step" or "forward"')
    if group is not None:
        resolve_group(group)
    layers = library.find_layers(model, when)
    books = _existing_books(model, layers, when, group)
    if books is None:
        if when == "forward" and not layers:
            raise ValueError(
                'when="forward" is for the layers of vector-quantize-pytorch, and this model has '
                "none: leave it out"
            )
        for layer in layers:
            library.adapt(layer, when)
        books = Codebooks(members_of(model), when)
    if not books._members:
        warnings.warn(
            f"sync_codebooks found no quantizer in this {type(model).__name__}: it knows "
            "vector-quantize-pytorch's layers and subclasses of cgx_py.SyncedCodebook",
            stacklevel=2,
        )
    books._given_group, books._claimed = group or books._own_group, True
    if ddp := books._ddp():
        check_group(books, ddp)
    if ddp := wrapper_in(model):
        adopt(ddp, ddp.module)
    return books


def _existing_books(
    model: torch.nn.Module,
    layers: list[torch.nn.Module],
    when: str,
    group: dist.ProcessGroup | None,
) -> Codebooks | None:
    members = members_of(model)
    books = next((member._cgx.books for member in members if member._cgx.books), None)
    if books is None:
        return None
    if set(books._members) != {*members, *layers}:
        raise ValueError(
            "some quantizers of this model are synced already, as part of another module: call "
            "sync_codebooks once, on the whole model, before wrapping it in DDP"
        )
    if books._when != when or (group and books._own_group not in (None, group)):
        raise ValueError(
            f'this model is synced already, with when="{books._when}" and its group: a second call '
            "cannot change either, so pass them to the first"
        )
    return books


def books_for_hook(model: torch.nn.Module | None, named: Codebooks | None) -> list[Codebooks]:
    """Those of `model`, and `named`."""
    if not isinstance(named, Codebooks | None):
        raise TypeError(
            f"codebooks is a {type(named).__name__}: expected what cgx_py.sync_codebooks returned"
        )
    found: list[Codebooks] = []
    if model is not None:
        library.warn_about_stock_layers(model)
        ddp = wrapper_in(model)
        found = adopt(ddp, ddp.module) if ddp else books_of(model)
    if named and named not in found:
        found.append(named)
    for books in found:
        books._claimed = True
    return found
