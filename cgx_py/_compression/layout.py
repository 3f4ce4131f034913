"""How a flat buffer holds its layers."""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from .layers import Layer

ALL = -1  # as an owner: every rank gets the result


class Piece(NamedTuple):
    """Values of one layer that follow one another in a buffer."""

    layer: Layer | None  # None for padding, which does not travel
    sizes: tuple[int, ...]
    owner: int = ALL

    @property
    def length(self) -> int:
        return math.prod(self.sizes)


def cut(layer: Layer | None, start: int, length: int, owner: int = ALL) -> Iterator[Piece]:
    """For those values of a flattened layer. A row that is cut is a matrix of its own, so that the
    whole rows keep their columns."""
    if layer is None or not (width := layer.row_width):
        all_sizes: list[tuple[int, ...]] = [(length,)]
    else:
        head = min(-start % width, length)
        rows, tail = divmod(length - head, width)
        all_sizes = [(1, head), (rows, width), (1, tail)]
    return (Piece(layer, sizes, owner) for sizes in all_sizes if 0 not in sizes)


class BucketLayout(NamedTuple):
    layers: tuple[Layer, ...]
    # Each layer's sizes, if the buffer holds a shard of it. Otherwise it holds the whole layer.
    shards: tuple[tuple[int, ...], ...] | None = None
    # Whether only their owners get the values' result. Unless it has `pieces`, the buffer then
    # holds all layers' shards for each rank in turn.
    scatter: bool = False
    # Added to the seed, so that reductions of the same values round independently.
    seed_offset: int = 0
    # Layers whose values stay as they are, since their rows in use travel in another buffer.
    left_out: frozenset[Layer] = frozenset()
    # For that other buffer: the bits that it took to agree on each of the whole layers' rows.
    bits_per_row: float = 0
    # All of a buffer that is cut without regard to its layers.
    pieces: tuple[Piece, ...] = ()
    # How often the library's own call sends the buffer, if that may be of another kind: an
    # all-reduce twice, and a reduce-scatter once.
    stock_passes: int = 0

    @staticmethod
    def of_pieces(pieces: Iterable[Piece]) -> "BucketLayout":
        """Either all of them have an owner, or none. It has no layers if all are padding."""
        pieces = tuple(pieces)
        layers = tuple(dict.fromkeys(each.layer for each in pieces if each.layer))
        return BucketLayout(
            layers, scatter=any(each.owner != ALL for each in pieces), pieces=pieces
        )

    @property
    def repeats(self) -> bool:
        """Whether the buffer holds its `pattern` once for each rank."""
        return self.scatter and not self.pieces

    def stock_bytes(self, size: int, ranks: int) -> int:
        """What a rank would send without CGX, for a buffer of `size` bytes."""
        return (self.stock_passes or (1 if self.scatter else 2)) * (ranks - 1) * size // ranks

    def pattern(self) -> Iterator[Piece]:
        """In the order of memory."""
        sizes = self.shards or (layer.sizes_in_memory for layer in self.layers)
        return iter(self.pieces) if self.pieces else map(Piece, self.layers, sizes)
