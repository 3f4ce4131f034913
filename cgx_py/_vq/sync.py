"""`sync_codebooks`, and how a hook's state finds the result."""

import warnings
from typing import Literal

import torch
import torch.distributed as dist

from .._distributed.groups import resolve_group
from .._torch_compat.ddp import ddp_in
from . import library
from .found import sync_found_layers, sync_found_sharded_layers
from .optimizer_steps import watch
from .sync_group import SyncGroup, sync_groups_serving
from .synced_module import TIMINGS
from .wrapping import adopt, check_group, sync_groups_of, synced_modules_of, wrapper_of


def sync_codebooks(
    model: torch.nn.Module,
    *,
    when: Literal["step", "forward"] = "step",
    group: dist.ProcessGroup | None = None,
) -> SyncGroup:
    """Keeps the codebooks in `model` exact and identical on all ranks. Call it before DDP wraps.

    It covers vector-quantize-pytorch's layers and every `SyncedCodebook`. CGX's hook updates them
    after each synced backward, as does `step()` on the result. With neither, each optimizer step
    does. An option that cannot be made safe raises ValueError and leaves the model as it was.

    Args:
        when: "step" updates once per synced step, and no forward communicates. "forward" keeps the
            library's own update in every forward, which all ranks must then run alike.
        group: carries the statistics, and must have DDP's ranks. None is `cgx_py.side_group()`,
            or on a GPU the model's own group.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model is a {type(model).__name__}: expected a torch.nn.Module")
    if when not in TIMINGS:
        raise ValueError(f'when={when!r}: expected "step" or "forward"')
    if group is not None:
        resolve_group(group)
    layers = library.find_layers(model, when)
    for module in synced_modules_of(model):
        if module._cgx.is_found and module._cgx.sync_group:  # the program's own call wins
            module._cgx.sync_group._release(module)
    modules = synced_modules_of(model)
    if sync_group := next(iter(sync_groups_serving(modules)), None):
        _check_second_call(sync_group, {*modules, *layers}, when, group)
    elif when == "forward" and not layers:
        raise ValueError(
            'when="forward" is for the layers of vector-quantize-pytorch, and this model has '
            "none: leave it out"
        )
    else:
        for layer in layers:
            library.adapt(layer, when)
        sync_group = SyncGroup(synced_modules_of(model))
    if not sync_group._modules:
        warnings.warn(
            f"sync_codebooks found no quantizer in this {type(model).__name__}: it knows "
            "vector-quantize-pytorch's layers and subclasses of cgx_py.SyncedCodebook",
            stacklevel=2,
        )
    sync_group._given_group, sync_group._claimed = group or sync_group._own_group, True
    watch(sync_group, model)
    if ddp := sync_group._ddp():
        check_group(sync_group, ddp.process_group)
    if ddp := wrapper_of(model):
        adopt(ddp)
    return sync_group


def _check_second_call(
    sync_group: SyncGroup, modules: set[torch.nn.Module], when: str, group: dist.ProcessGroup | None
) -> None:
    if set(sync_group._modules) != modules:
        raise ValueError(
            "some quantizers of this model are synced already, as part of another module: call "
            "sync_codebooks once, on the whole model, before wrapping it in DDP"
        )
    first = "forward" if "forward" in sync_group._timings() else "step"
    if first != when or (group and sync_group._own_group not in (None, group)):
        raise ValueError(
            f'this model is synced already, with when="{first}" and its group: a '
            "second call cannot change either, so pass them to the first"
        )


def sync_groups_for_hook(model: torch.nn.Module | None, named: SyncGroup | None) -> list[SyncGroup]:
    """Those of `model`, with the layers that nobody has synced yet, and `named`."""
    if not isinstance(named, SyncGroup | None):
        raise TypeError(
            f"codebooks is a {type(named).__name__}: expected what cgx_py.sync_codebooks returned"
        )
    found: list[SyncGroup] = []
    if model is not None:
        wrappers = dict.fromkeys(filter(None, [wrapper_of(model), *map(ddp_in, model.modules())]))
        for ddp in wrappers:
            sync_found_layers(ddp.module, ddp.process_group, ddp.parameters_to_ignore)
            adopt(ddp, aligns=False)
        if not wrappers:
            sync_found_sharded_layers(model)
        found = sync_groups_of(model)
    if named and named not in found:
        found.append(named)
    for sync_group in found:
        sync_group._claimed = True
    return found
