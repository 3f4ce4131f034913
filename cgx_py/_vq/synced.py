"""The public building block for quantizers."""

from collections.abc import Iterable
from typing import TypeAlias

import torch
from torch import Tensor

from .._arguments import whole_number
from .._torch_compat.autograd import eager, in_backward, unrecorded
from .._torch_compat.modules import own_buffers
from . import statistics
from .synced_module import AccumulatingModule, SyncState


class SyncedCodebook(AccumulatingModule):
    """A base class for codebooks whose statistics are summed exactly over all ranks.

    Call `accumulate` in the forward, and implement `update`. Keep the codes and their averages in
    this module's own buffers: those stay fp32 when the model is cast, are taken from the first rank
    when DDP wraps the model, and are left out of DDP's later broadcasts.

    Args:
        codebook_size: the number of codes.
        dim: the length of a code.
        samples: how many input vectors each step also draws from all ranks together. `update` may
            change `self.samples` for the next step.
    """

    Totals: TypeAlias = statistics.Totals

    def __init__(self, codebook_size: int, dim: int, *, samples: int = 0) -> None:
        super().__init__()
        self.codebook_size = whole_number("codebook_size", codebook_size, 1)
        self.dim = whole_number("dim", dim, 1)
        self.samples = whole_number("samples", samples, 0)
        self._cgx = SyncState((1, self.codebook_size, self.dim))
        # Follows the module's device, which a rank without batches has no other way to learn.
        self.register_buffer("_place", torch.empty(0), persistent=False)

    @eager
    def accumulate(self, vectors: Tensor, indices: Tensor, mask: Tensor | None = None) -> None:
        """Adds `vectors` (`[..., dim]`) to the codes at `indices` (`[...]`). Not collective.

        It skips vectors that are not finite, have a negative index, or are False in `mask`. It does
        nothing in evaluation mode, or while activation checkpointing repeats a forward.
        """
        self._check_input(vectors, mask)
        if indices.shape != vectors.shape[:-1] or indices.dtype not in (torch.int32, torch.int64):
            raise ValueError(
                f"indices are {indices.dtype} of shape {tuple(indices.shape)}: expected integers "
                f"of shape {tuple(vectors.shape[:-1])}, one for each vector"
            )
        self._cgx.begin_forward()
        if not self.training or in_backward():
            return
        with unrecorded(), torch.autocast(vectors.device.type, enabled=False):
            indices = (indices if mask is None else indices.masked_fill(~mask, -1)).flatten()
            vectors = vectors.detach().float().reshape(1, -1, self.dim)
            valid = statistics.usable(vectors, indices >= 0)
            self._cgx.statistics.add(vectors, indices[None], valid)
            self._cgx.statistics.offer(vectors, valid, self._cgx_samples())
        self._cgx.note_forward()

    def update(self, totals: Totals) -> None:
        """Changes the codebook. It runs after each synced backward, on every rank with the same
        `totals`, without autograd or autocast. All counts are zero if no rank used the codebook.

        To keep the ranks identical, use nothing but `totals` and this module's buffers.
        """
        raise NotImplementedError(f"{type(self).__name__} must implement update(self, totals)")

    def _check_input(self, vectors: Tensor, mask: Tensor | None) -> None:
        if vectors.shape[-1:] != (self.dim,) or not vectors.is_floating_point():
            raise ValueError(
                f"got {vectors.dtype} of shape {tuple(vectors.shape)}: expected floating-point "
                f"vectors with dim={self.dim} last; for channels first, use x.movedim(1, -1)"
            )
        if mask is not None and (mask.shape != vectors.shape[:-1] or mask.dtype != torch.bool):
            raise ValueError(
                f"mask is {mask.dtype} of shape {tuple(mask.shape)}: expected torch.bool of shape "
                f"{tuple(vectors.shape[:-1])}, True for the vectors that count"
            )

    def _cgx_fp32_buffers(self) -> Iterable[str]:
        return list(own_buffers(self))

    def _cgx_samples(self) -> int:
        return self.samples

    def _cgx_read(self, part: Tensor) -> None:
        self.update(statistics.Totals(*(each[0] for each in self._cgx.statistics.read(part))))
