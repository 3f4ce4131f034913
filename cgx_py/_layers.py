"""What a state knows about each parameter."""

import dataclasses
from collections.abc import Iterator

import torch

from . import _C


@dataclasses.dataclass(eq=False)
class Layer:
    """Its number and use count choose its owners and random bits, whatever bucket it is in."""

    parameter: torch.Tensor  # held, so that its id is never reused
    name: str
    number: int
    uses: int = 0
    coding: _C.Coding = dataclasses.field(default_factory=_C.Coding)
    wire_bits: float = 0.0  # per value, with all overhead

    @property
    def length(self) -> int:
        """Values in a DDP bucket, which holds a complex number as two."""
        return self.parameter.numel() * (2 if self.parameter.is_complex() else 1)

    @property
    def row_width(self) -> int:
        """Values from one row to the next in a DDP bucket, or 0 for a parameter without rows."""
        parameter = self.parameter
        if parameter.dim() < 2 or parameter.numel() == 0:
            return 0
        # A bucket keeps the parameter's memory order, so a transposed one has its columns as rows.
        transposed = parameter.dim() == 2 and not parameter.is_contiguous()
        return self.length // parameter.size(1 if transposed and parameter.T.is_contiguous() else 0)


class Layers:
    """Numbers parameters by their place in `model`, and any others as they first appear."""

    def __init__(self, model: torch.nn.Module | None) -> None:
        self._by_id: dict[int, Layer] = {}
        for name, parameter in model.named_parameters() if model is not None else ():
            self._add(parameter, name)

    def _add(self, parameter: torch.Tensor, name: str) -> Layer:
        layer = self._by_id[id(parameter)] = Layer(parameter, name, len(self._by_id))
        return layer

    def __getitem__(self, parameter: torch.Tensor) -> Layer:
        return self._by_id.get(id(parameter)) or self._add(parameter, f"#{len(self._by_id)}")

    def __iter__(self) -> Iterator[Layer]:
        return iter(list(self._by_id.values()))
