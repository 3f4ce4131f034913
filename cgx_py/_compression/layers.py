"""What a state knows about each parameter."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from .. import _C
from .._config import EXACT_BITS
from .._torch_compat.modules import plain_name


def real_shape(parameter: torch.Tensor) -> tuple[int, ...]:
    return (*parameter.shape, *([2] if parameter.is_complex() else []))


@dataclasses.dataclass(eq=False, slots=True)
class Layer:
    """Its common number and use count choose its owners and random bits, in whatever bucket."""

    parameter: torch.Tensor  # held, so that its id is never reused
    name: str  # in stats
    key: str  # in a state_dict
    number: int  # on this rank, which may have parameters that others lack
    paths: list[str]  # its plain names in `model`: several for a tied weight, none outside it
    trainable: bool  # at first, which is what DDP goes by
    uses: int = 0
    codec: str = "exact"
    bits: int = EXACT_BITS
    wire_bits: float = 0.0  # per value, with all overhead
    error: float | None = None  # relative, as last measured
    agreed_number: int | None = None
    used_share: float = 1.0  # of its rows, which were not zero on all ranks lately
    _row_width: int | None = None

    @property
    def common_number(self) -> int:
        """The same on all ranks that reduce it."""
        return self.number if self.agreed_number is None else self.agreed_number

    @property
    def length(self) -> int:
        """Values in a bucket, which holds a complex number as two."""
        return self.parameter.numel() * (2 if self.parameter.is_complex() else 1)

    @property
    def shape(self) -> tuple[int, ...]:
        """Of those values."""
        return real_shape(self.parameter)

    @property
    def sizes_in_memory(self) -> tuple[int, ...]:
        """A bucket keeps the parameter's memory order, so a transposed one has columns as rows."""
        like = torch.empty_like(self.parameter.detach(), device="meta")
        sizes = [
            like.size(dim) for dim in sorted(range(like.dim()), key=lambda dim: -like.stride()[dim])
        ]
        return (
            (*sizes[:-1], 2 * sizes[-1])
            if like.is_complex() and sizes
            else tuple(sizes) or (self.length,)
        )

    @property
    def row_width(self) -> int:
        """If it is seen as a matrix, as hadamard does."""
        if self._row_width is None:
            self._row_width = _C.row_width_for(_C.Codec.hadamard, self.sizes_in_memory)
        return self._row_width

    def stats(self) -> dict[str, Any]:
        return {
            "values": self.length,
            "codec": self.codec,
            "bits": self.bits,
            "wire_bits": self.wire_bits,
            "error": 0.0 if self.bits == EXACT_BITS else self.error,
        }

    def shaped(self, flat: torch.Tensor) -> torch.Tensor:
        """A view of this layer's part of a bucket, indexed like the parameter."""
        like = torch.empty_like(self.parameter.detach(), device="meta")
        return flat.as_strided(
            self.shape, (torch.view_as_real(like) if like.is_complex() else like).stride()
        )


class Layers:
    """Numbers parameters by their place in `model`, and any others as they first appear.

    A mapping of names to tensors serves for a model whose parameters have lost their shapes.
    """

    def __init__(self, model: torch.nn.Module | Mapping[str, torch.Tensor] | None) -> None:
        self._by_key: dict[str, Layer] = {}
        self._by_id: dict[int, Layer] = {}
        # Those from a pickle or a state_dict that have not appeared since, by key. A new parameter
        # may turn out to be one of them.
        self._awaited: dict[str, Layer] = {}
        if isinstance(model, torch.nn.Module):
            model = dict(model.named_parameters(remove_duplicate=False))
        for name, parameter in (model or {}).items():
            layer = self._by_id.get(id(parameter)) or self._add(parameter, name, plain_name(name))
            layer.paths.append(plain_name(name))

    def __iter__(self) -> Iterator[Layer]:
        return iter(list(self._by_key.values()))

    def __getstate__(self) -> dict[str, Any]:
        return {"layers": self._by_key}

    def __setstate__(self, saved: dict[str, Any]) -> None:
        self._by_key, self._awaited = saved["layers"], dict(saved["layers"])
        self._index()

    def expect(self, shapes: Mapping[str, tuple[int, ...]]) -> None:
        """Replaces the layers from outside `model` by these, which will appear later."""
        self._by_key = {layer.key: layer for layer in self if layer.paths}
        self._awaited = {key: layer for key, layer in self._awaited.items() if layer.paths}
        self._index()
        for key, shape in shapes.items():
            self._awaited[key] = self._add(torch.empty(shape, device="meta"), None, key)

    def forget_values(self) -> None:
        """Keeps the shapes alone, for a caller who holds the layers and will not look them up."""
        for layer in self:
            like = layer.parameter
            sizes = like.shape, like.stride()
            layer.parameter = torch.empty_strided(*sizes, dtype=like.dtype, device="meta")
        self._index()

    def find(
        self,
        parameter: torch.Tensor,
        name_of: Callable[[torch.Tensor], str | None] = lambda _: None,
    ) -> Layer:
        layer = self._by_id.get(id(parameter))
        if layer is None:
            name = name_of(parameter)
            layer = self._awaited.get(name or "") or self._next_in_order(name)
            if layer is None:
                return self._add(parameter, None, None if name in self._by_key else name)
            self._move(layer, parameter)
        self._awaited.pop(layer.key, None)
        return layer

    def _index(self) -> None:
        self._by_id = {id(layer.parameter): layer for layer in self}

    def _add(self, parameter: torch.Tensor, name: str | None, key: str | None) -> Layer:
        number = len(self._by_key)
        name, key = name or f"#{number}", key or f"#{number}"
        layer = Layer(parameter, name, key, number, [], parameter.requires_grad)
        self._by_id[id(parameter)] = self._by_key[key] = layer
        return layer

    def _next_in_order(self, name: str | None) -> Layer | None:
        """For where either side has no name to go by."""
        unmatched = (layer for layer in self._awaited.values() if not layer.paths)
        return next((layer for layer in unmatched if not name or layer.key.startswith("#")), None)

    def _move(self, layer: Layer, parameter: torch.Tensor) -> None:
        if (shape := real_shape(parameter)) != layer.shape:
            raise ValueError(
                f"the saved CGX state has the shape {layer.shape} for {layer.key}, and this model "
                f"has {shape}: use a new state, or the model and DDP options that it was saved with"
            )
        del self._by_id[id(layer.parameter)]
        layer.parameter, self._by_id[id(parameter)] = parameter, layer
