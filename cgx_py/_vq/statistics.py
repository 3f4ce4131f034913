"""One codebook's statistics between two synced steps, and their place in the all-reduce."""

from typing import NamedTuple

import torch
from torch import Tensor

_LOW_32 = 0xFFFFFFFF


class Totals(NamedTuple):
    """What all ranks saw in one step, in fp32. Every rank gets the same bits.

    Attributes:
        counts: `[codebook_size]`, the vectors assigned to each code.
        sums: `[codebook_size, dim]`, their sum.
        samples: `[samples, dim]`, vectors drawn from all ranks without repeats, in random order.
        weights: `[samples]`, how many vectors each sample stands for. If there were too few, the
            last samples are zero and weigh 0.
    """

    counts: Tensor
    sums: Tensor
    samples: Tensor
    weights: Tensor


def usable(vectors: Tensor, mask: Tensor | None) -> Tensor:
    """Which fp32 vectors count. One whose squares are finite cannot make a sum overflow."""
    finite = vectors.square().sum(-1).isfinite()
    return finite if mask is None else finite & mask


def _priorities(vectors: Tensor) -> Tensor:
    """A hash of each vector and its place. It needs no generator, so a resumed run repeats it."""
    keys = vectors.sum(-1).view(torch.int32).long()
    keys += torch.arange(keys.size(-1), device=keys.device) * 0x9E3779B9
    for _ in range(2):
        keys = (keys & _LOW_32) * 0x45D9F3B & _LOW_32
        keys ^= keys >> 16
    return keys


def _rows(table: Tensor, order: Tensor) -> Tensor:
    return table.take_along_dim(order[..., None], dim=1)


class CodebookStatistics:
    """All tensors have a leading dimension of heads. Nothing here makes the host wait for a GPU.

    No tensor is changed in place once kept, since it may have been made in inference mode.
    """

    def __init__(self, heads: int, size: int, dim: int) -> None:
        self.heads, self.size, self.dim = heads, size, dim
        self.clear()

    def clear(self) -> None:
        # A row is a vector followed by its count or weight.
        self._table: Tensor | None = None
        # The vectors of highest priority so far, their priorities, and how many were offered.
        self._drawn: tuple[Tensor, Tensor, Tensor] | None = None

    def forget_assignments(self) -> None:
        self._table = None

    def add(self, vectors: Tensor, indices: Tensor, valid: Tensor, weight: float = 1.0) -> None:
        rows = torch.cat([vectors, vectors.new_ones(*valid.shape, 1)], -1)
        rows = rows.masked_fill_(~valid[..., None], 0)
        table = rows.new_zeros(self.heads, self.size, self.dim + 1)
        for head, places in enumerate(indices.masked_fill(~valid, 0)):
            table[head].index_add_(0, places, rows[head], alpha=weight)
        self._table = table if self._table is None else table.add_(self._table.to(table.device))

    def offer(self, vectors: Tensor, valid: Tensor, samples: int) -> None:
        """Keeps a uniform draw of up to `samples` from all that were offered."""
        if samples == 0:
            return
        keys, offered = _priorities(vectors).masked_fill_(~valid, -1), valid.sum(1)
        if self._drawn:
            old_vectors, old_keys, old_offered = (each.to(keys.device) for each in self._drawn)
            vectors, keys = torch.cat([old_vectors, vectors], 1), torch.cat([old_keys, keys], 1)
            offered += old_offered
        keys, order = keys.topk(min(samples, keys.size(1)), dim=1)
        self._drawn = _rows(vectors, order).masked_fill_(keys[..., None] < 0, 0), keys, offered

    def length(self, samples: int) -> int:
        return self.heads * (self.size + samples) * (self.dim + 1)

    def write(self, part: Tensor, rank: int, world: int) -> None:
        """Puts this rank's share into `part`, which is flat and zero.

        The ranks take the samples' rows in turn, so the sum gathers them in a size that does not
        grow with the world.
        """
        table = part.view(self.heads, -1, self.dim + 1)
        if self._table is not None:
            table[:, : self.size] = self._table
        if self._drawn:
            vectors, keys, offered = self._drawn
            own = table[:, self.size + rank :: world][:, : keys.size(1)]
            real = keys[:, : own.size(1)] >= 0
            own[..., :-1] = vectors[:, : own.size(1)]
            own[..., -1] = real * (offered / real.sum(1).clamp(min=1))[:, None]

    def read(self, part: Tensor) -> Totals:
        table = part.view(self.heads, -1, self.dim + 1)
        codes, samples = table[:, : self.size], table[:, self.size :]
        samples = _rows(samples, (samples[..., -1] == 0).byte().argsort(dim=1, stable=True))
        return Totals(codes[..., -1], codes[..., :-1], samples[..., :-1], samples[..., -1])

    def local_part(self, samples: int, device: torch.device) -> Tensor:
        """For a rank on its own."""
        part = torch.zeros(self.length(samples), dtype=torch.float32, device=device)
        self.write(part, 0, 1)
        return part
