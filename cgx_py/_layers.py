"""What a state knows about each parameter."""

import dataclasses
import re
from collections.abc import Iterator
from typing import Any

import torch

from . import _C

_WRAPPER_NAMES = re.compile(r"\b(_orig_mod|_checkpoint_wrapped_module)\.")


def plain_name(name: str) -> str:
    """Without the parts that torch.compile and torch's checkpoint wrapper add."""
    return _WRAPPER_NAMES.sub("", name)


@dataclasses.dataclass(eq=False)
class Layer:
    """Its number and use count choose its owners and random bits, whatever bucket it is in."""

    parameter: torch.Tensor  # held, so that its id is never reused
    name: str
    number: int
    paths: list[str]  # its plain names in the model: several for a tied weight, none without one
    uses: int = 0
    codec: str = "exact"
    bits: int = _C.exact_bits
    wire_bits: float = 0.0  # per value, with all overhead

    @property
    def key(self) -> str:
        """In a state_dict."""
        return self.paths[0] if self.paths else self.name

    @property
    def length(self) -> int:
        """Values in a DDP bucket, which holds a complex number as two."""
        return self.parameter.numel() * (2 if self.parameter.is_complex() else 1)

    @property
    def shape(self) -> tuple[int, ...]:
        """Of those values."""
        return (*self.parameter.shape, *([2] if self.parameter.is_complex() else []))

    @property
    def row_width(self) -> int:
        """Values from one row to the next in a DDP bucket, or 0 for a parameter without rows."""
        parameter = self.parameter
        if parameter.dim() < 2 or parameter.numel() == 0:
            return 0
        # A bucket keeps the parameter's memory order, so a transposed one has its columns as rows.
        transposed = parameter.dim() == 2 and not parameter.is_contiguous()
        return self.length // parameter.size(1 if transposed and parameter.T.is_contiguous() else 0)

    def shaped(self, flat: torch.Tensor) -> torch.Tensor:
        """A view of this layer's part of a bucket, indexed like the parameter."""
        like = torch.empty_like(self.parameter.detach(), device="meta")
        return flat.as_strided(
            self.shape, (torch.view_as_real(like) if like.is_complex() else like).stride()
        )


class Layers:
    """Numbers parameters by their place in `model`, and any others as they first appear."""

    def __init__(self, model: torch.nn.Module | None) -> None:
        self._all: list[Layer] = []
        self._by_id: dict[int, Layer] = {}
        # Those from a pickle or a state_dict that have not appeared since. A new parameter may turn
        # out to be one of them.
        self._awaited: list[Layer] = []
        named = model.named_parameters(remove_duplicate=False) if model is not None else ()
        for name, parameter in named:
            layer = self._by_id.get(id(parameter)) or self._add(parameter, name)
            layer.paths.append(plain_name(name))

    def __iter__(self) -> Iterator[Layer]:
        return iter(list(self._all))

    def __len__(self) -> int:
        return len(self._all)

    def __getstate__(self) -> dict[str, Any]:
        return {"layers": self._all}

    def __setstate__(self, saved: dict[str, Any]) -> None:
        self._all, self._awaited = saved["layers"], list(saved["layers"])
        self._by_id = {id(layer.parameter): layer for layer in self._all}

    def expect(self, shape: tuple[int, ...]) -> Layer:
        """Adds a layer for the next parameter to appear."""
        self._awaited.append(self._add(torch.empty(shape, device="meta"), f"#{len(self)}"))
        return self._awaited[-1]

    def forget_values(self) -> None:
        """Keeps the shapes alone, for a caller who holds the layers and will not look them up."""
        for layer in self._all:
            like = layer.parameter
            layer.parameter = torch.empty(like.shape, dtype=like.dtype, device="meta")
        self._by_id = {id(layer.parameter): layer for layer in self._all}

    def find(self, parameter: torch.Tensor, model: torch.nn.Module | None = None) -> Layer:
        """`model` holds the parameter, if that is known."""
        layer = self._by_id.get(id(parameter))
        if layer is None and (layer := self._awaited_for(parameter, model)):
            self._move(layer, parameter)
        if layer is None:
            return self._add(parameter, f"#{len(self)}")
        if layer in self._awaited:
            self._awaited.remove(layer)
        return layer

    def _add(self, parameter: torch.Tensor, name: str) -> Layer:
        layer = self._by_id[id(parameter)] = Layer(parameter, name, len(self), [])
        self._all.append(layer)
        return layer

    def _awaited_for(self, parameter: torch.Tensor, model: torch.nn.Module | None) -> Layer | None:
        if not self._awaited:
            return None
        named = model.named_parameters() if model is not None else ()
        path = next((plain_name(name) for name, each in named if each is parameter), None)
        by_name = (layer for layer in self._awaited if path in layer.paths)
        by_order = (layer for layer in self._awaited if not layer.paths)
        return next(by_name, None) or next(by_order, None)

    def _move(self, layer: Layer, parameter: torch.Tensor) -> None:
        shape = dataclasses.replace(layer, parameter=parameter).shape
        if shape != layer.shape:
            raise ValueError(
                f"the saved CGX state has the shape {layer.shape} for {layer.name}, and this model "
                f"has {shape}: use a new state, or the model and DDP options that it was saved with"
            )
        del self._by_id[id(layer.parameter)]
        layer.parameter, self._by_id[id(parameter)] = parameter, layer
