"""Refuses the versions and options of the library that cannot be made safe."""

import functools
import importlib.metadata
import inspect
import re
import warnings
from typing import Any

import torch

from ..._reroute import globals_used
from . import layers
from .per_step import USE_FORWARD

PACKAGE = "vector_quantize_pytorch"
_OLDEST, _NEWEST_TESTED = (1, 31), (1, 34)

# The methods that are replaced or called, and their arguments.
_RELIED_ON = {
    "Codebook": {
        "init_embed_": "data mask",
        "update_affine": "data embed mask",
        "update_codebook": (
            "flatten embed_onehot mask ema_update_weight accum_ema_update ema_update"
        ),
        "update_ema": "",
        "expire_codes_": "batch_samples seq_mask",
        "replace": "batch_samples batch_mask seq_mask",
    },
    "VectorQuantize": {"update_in_place_optimizer": ""},
}
_MAY_COMMUNICATE = {"__init__", "update_affine", "update_in_place_optimizer"}
_REROUTED = frozenset({layers.SEED, layers.MEAN})


def _version() -> str:
    try:
        return importlib.metadata.version(PACKAGE)
    except importlib.metadata.PackageNotFoundError:
        return "of unknown version"  # a copy of its source


def _refuse(cause: str) -> ValueError:
    oldest, newest = (".".join(map(str, each)) for each in (_OLDEST, _NEWEST_TESTED))
    return ValueError(
        f"cannot sync vector-quantize-pytorch {_version()}: {cause}. Install a version from "
        f'{oldest} to {newest}: pip install "vector-quantize-pytorch=={newest}.*"'
    )


def check_version() -> None:
    release = tuple(map(int, re.findall(r"\d+", _version())[:2]))
    if release and release < _OLDEST:
        raise _refuse("it is too old")
    if not release or release > _NEWEST_TESTED:
        warnings.warn(
            f"cgx_py has not been tested with vector-quantize-pytorch {_version()}: compare the "
            "codebooks of two ranks after a few steps",
            stacklevel=1,
        )


def communicating_methods(cls: type) -> list[str]:
    return [
        name
        for name, method in vars(cls).items()
        if inspect.isfunction(method) and not _REROUTED.isdisjoint(globals_used(method, _REROUTED))
    ]


def _is_distributed(value: object) -> bool:
    name = value.__name__ if inspect.ismodule(value) else getattr(value, "__module__", None)
    return str(name).startswith("torch.distributed")


@functools.cache
def check_class(cls: type) -> None:
    """Reads the class's code, so that a version which moves a collective cannot hang."""
    for name, arguments in _RELIED_ON.get(cls.__name__, {}).items():
        method = getattr(cls, name, None)
        if not method or list(inspect.signature(method).parameters)[1:] != arguments.split():
            raise _refuse(f"{cls.__name__}.{name} has changed")
    for name, method in vars(cls).items():
        if not inspect.isfunction(method) or name in _MAY_COMMUNICATE:
            continue
        used = globals_used(method, _REROUTED)
        can_reroute = not hasattr(method, "__wrapped__")
        if any(map(_is_distributed, used.values())) or not (
            can_reroute or _REROUTED.isdisjoint(used)
        ):
            raise _refuse(f"{cls.__name__}.{name} communicates in a way that CGX does not know")


def check_options(
    path: str, layer: Any, kind: str, when: str, shared: set[torch.nn.Module]
) -> None:
    """`shared` has the codebooks that a residual stack updates itself."""
    option = remedy = None
    if getattr(layer, "in_place_codebook_optimizer", None) is not None:
        if kind != "VectorQuantize":
            option, remedy = "in_place_codebook_optimizer", "leave the codes to your optimizer"
        elif when == "step":
            option, remedy = "in_place_codebook_optimizer", USE_FORWARD
    if kind == "Codebook":
        layers.refuse_flattened_codes(layer)
        if layer.affine_param and (when == "step" or not layer.sync_affine_param):
            option, remedy = "affine_param", f"set sync_affine_param=True and {USE_FORWARD}"
        elif when == "step" and layer.manual_ema_update and layer not in shared:
            option, remedy = "manual_ema_update", USE_FORWARD
    if option:
        raise ValueError(
            f"{path or 'the model'} has {option}, which would let ranks drift apart with "
            f'when="{when}": {remedy}'
        )
