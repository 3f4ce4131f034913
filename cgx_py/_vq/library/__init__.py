"""Adapts the layers of vector-quantize-pytorch, one instance at a time, without importing it.

An instance gets a subclass of its own class, as with torch's parametrizations. The library's
modules and classes are never changed, so other models behave as before.
"""

import functools
import warnings
from typing import Any

import torch

from ..synced_module import SyncState
from . import checks, layers, per_forward, per_step

# Layers whose buffers change only in the ways that are handled here.
_KNOWN = {
    *("Codebook", "VectorQuantize", "LFQ", "FSQ", "SimVQ", "ResidualSimVQ", "HierarchicalVQ"),
    *(f"{kind}Residual{name}" for kind in ("", "Grouped") for name in ("VQ", "LFQ", "FSQ")),
    "RandomProjectionQuantizer",
}
_MIXINS: dict[tuple[str, str], type[layers.Layer]] = {
    ("Codebook", "step"): per_step.Codebook,
    ("Codebook", "forward"): per_forward.Codebook,
    ("VectorQuantize", "step"): layers.Quantize,
    ("VectorQuantize", "forward"): per_forward.Quantize,
    ("ResidualVQ", "step"): per_step.Residual,
}


def _own_class(module: torch.nn.Module) -> type:
    return module._cgx_class if isinstance(module, layers.Layer) else type(module)


def _library_class(cls: type) -> type | None:
    return next((base for base in cls.__mro__ if base.__module__.startswith(checks.PACKAGE)), None)


def _layers_in(model: torch.nn.Module) -> list[tuple[str, Any, type]]:
    found = ((*each, _library_class(_own_class(each[1]))) for each in model.named_modules())
    return [(path, module, cls) for path, module, cls in found if cls]


def find_layers(model: torch.nn.Module, when: str) -> list[torch.nn.Module]:
    """Those to adapt. Raises ValueError if one cannot be made safe, and changes nothing."""
    found = _layers_in(model)
    if found:
        checks.check_version()
    shared = {
        layer.layers[0]._codebook
        for _, layer, cls in found
        if cls.__name__ == "ResidualVQ" and layer.shared_codebook
    }
    for path, layer, cls in found:
        checks.check_class(cls)
        checks.check_options(path, layer, cls.__name__, when, shared)
    return [
        layer
        for _, layer, cls in found
        if cls.__name__ in _KNOWN or checks.communicating_methods(cls)
    ]


def _subclass(name: str, *bases: type, **attributes: object) -> type:
    return type(name, bases, {**attributes, "__module__": __name__})


@functools.cache
def _adapted_class(cls: type, when: str) -> type:
    base = _library_class(cls)
    assert base
    mixin = _MIXINS.get((base.__name__, when), layers.Layer)
    methods = {name: layers.rerouted_method(name) for name in checks.communicating_methods(base)}
    if mixin is layers.Layer and methods:
        mixin = per_step.Communicating if when == "step" else per_forward.Communicating
    attributes: dict[str, object]
    attributes = {"_cgx_class": cls, "_cgx_library_class": base, "_cgx_when": when}
    attributes["_cgx_adapt"] = adapt
    adapted = _subclass(
        base.__name__, mixin, _subclass(base.__name__, base, **methods), **attributes
    )
    # A user's subclass comes first, so that its super() calls arrive at the mixin.
    return adapted if cls is base else _subclass(cls.__name__, cls, adapted)


def adapt(layer: Any, when: str, is_found: bool = False) -> None:
    """One that was adapted before keeps its `SyncGroup` and its shards."""
    layer.__class__ = _adapted_class(_own_class(layer), when)
    if not hasattr(layer, "_cgx"):
        is_codebook = isinstance(layer, layers.Codebook)
        layer._cgx = SyncState(tuple(layer.embed.shape)) if is_codebook else SyncState()
    layer._cgx.is_found = is_found
    layer._cgx_after_load()


def adapt_found(outermost: torch.nn.Module) -> str:
    """Returns the first timing that its options allow. Raises ValueError if neither does."""
    try:
        when, found = "step", find_layers(outermost, "step")
    except ValueError:
        when, found = "forward", find_layers(outermost, "forward")
    for layer in found:
        adapt(layer, when, is_found=True)
    return when


def restore(layer: Any) -> None:
    layer._cgx.sync_group._release(layer)
    layer._cgx_restore()


def stock_layers(model: torch.nn.Module) -> list[tuple[str, torch.nn.Module]]:
    """The outermost ones that have a codebook or communicate, and no adapted part."""
    found, seen = [], set()
    for path, layer, _ in _layers_in(model):
        if layer not in seen:
            parts = _layers_in(layer)
            seen |= {part for _, part, _ in parts}
            if not any(isinstance(part, layers.Layer) for _, part, _ in parts) and any(
                cls.__name__ == "Codebook" or checks.communicating_methods(cls) for *_, cls in parts
            ):
                found.append((path, layer))
    return found


def warn_about_stock_layers(model: torch.nn.Module) -> None:
    for path, _ in stock_layers(model)[:1]:
        warnings.warn(
            f"{path or 'the model'} is a layer of vector-quantize-pytorch, and CGX cannot tell "
            "which ranks share it, so it stays as it is: call cgx_py.sync_codebooks(model) first",
            stacklevel=1,
        )
