"""How one rank's part of an all-gather holds its layers."""

import math
from typing import NamedTuple

import torch

from ... import _C

_CODED_TYPES = (torch.float32, torch.float16, torch.bfloat16)
_MOST_STRETCHES, _SHORTEST_STRETCH = 64, 1 << 18


class ShardedLayer(NamedTuple):
    number: int
    shape: tuple[int, ...]  # of the shard, with its padding
    dtype: torch.dtype  # as it is gathered
    may_quantize: bool

    @property
    def length(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.length * self.dtype.itemsize

    @property
    def is_quantized(self) -> bool:
        return self.may_quantize and self.dtype in _CODED_TYPES

    def span(self, coding: _C.Coding, seed: int, owner: int) -> _C.Span:
        """It has no use count, so the same weights round in the same way in every gather."""
        row_width = _C.row_width_for(coding.codec, self.shape)
        return _C.Span(self.length, row_width, coding, seed, self.number, 0, owner)


# They follow one another without gaps.
ShardLayout = tuple[ShardedLayer, ...]


def flat_layout(length: int, dtype: torch.dtype) -> ShardLayout:
    """For a shard whose layers are unknown, or differ between ranks. Equal stretches serve."""
    size = max(-(-length // _MOST_STRETCHES), _SHORTEST_STRETCH)
    sizes = [min(size, length - start) for start in range(0, length, size)]
    return tuple(ShardedLayer(0, (each,), dtype, False) for each in sizes or [0])


def bytes_of(layout: ShardLayout) -> int:
    return sum(layer.nbytes for layer in layout)
