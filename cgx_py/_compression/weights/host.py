"""Moves a cached module between the cache and tensors on the CPU, as `device` does for GPUs."""

import itertools
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from ... import _C


class HostModule:
    """Takes part in one gather at a time. Its methods are called in their order here.

    Args:
        cached: each rank's shard, as a row of bytes.
    """

    def __init__(self, coder: _C.ShardCoder, cached: Tensor, rank: int) -> None:
        self._coder, self._cached, self._rank = coder, cached, rank

    def start(self, output: Tensor, own: Tensor, lends: bool) -> None:
        self._output, self._live, self._lends = output, own.data.view(torch.uint8), lends

    def differing_layers(self) -> list[bool]:
        return self._coder.differing_layers(self._live, self._cached[self._rank])

    def download(self, parts: Sequence[Sequence[int]]) -> Iterator[Tensor]:
        return itertools.repeat(self._live)

    def deliver(self, changed: Sequence[int]) -> None:
        """Before the cache's next gather, which the host's other ranks may begin to apply."""
        output, weights = self._output, self._cached.view(-1)
        if self._lends:
            offset = weights.storage_offset() // output.itemsize
            output.set_(weights.untyped_storage(), offset, output.shape, (1,))
        else:  # autograd takes no notice, as with torch's own collectives
            output.data.view(torch.uint8).view(self._cached.shape).copy_(self._cached)
        del self._output, self._live


class BroadcastModule(HostModule):
    """Its one row is the result. All ranks but the owner give an empty shard."""

    def __init__(self, coder: _C.ShardCoder, cached: Tensor, layers: int) -> None:
        super().__init__(coder, cached, 0)
        self._layers = layers

    def start(self, output: Tensor, own: Tensor, lends: bool) -> None:
        self._is_owner = len(own) > 0
        self._live = own if self._is_owner else self._cached[0]

    def differing_layers(self) -> list[bool]:
        return super().differing_layers() if self._is_owner else [False] * self._layers

    def deliver(self, changed: Sequence[int]) -> None:
        del self._live
