"""An EMA vector quantizer on `SyncedCodebook`."""

from typing import NamedTuple

import torch
from torch import Tensor

from .._arguments import flag, real_number, whole_number
from .._distributed.groups import is_alone
from .._torch_compat.autograd import backward_id, eager, in_backward, unrecorded
from . import codes
from .statistics import Totals, usable
from .synced import SyncedCodebook


class Quantized(NamedTuple):
    values: Tensor
    indices: Tensor
    loss: Tensor


class VectorQuantizer(SyncedCodebook):
    """Replaces each vector by its nearest code. Codes are moving averages of their vectors.

    Under DDP, CGX's hook or else the optimizer's step updates it. Under FSDP it needs
    `cgx_py.sync_codebooks(model)`. In a single process without that, each training forward does.

    Args:
        dim: the length of a vector.
        codebook_size: the number of codes.
        decay: the share of the averages that a step keeps.
        commitment_weight: multiplies the loss.
        kmeans_init: start from k-means on the first step's vectors of all ranks. Otherwise the
            codes start as unit normal noise.
        kmeans_iters: the iterations of that k-means.
        dead_code_ratio: a code whose average count falls under this share of the mean is replaced
            by an input vector. 0 never replaces.
    """

    _version = 1  # of the state_dict
    codes: Tensor
    counts: Tensor
    sums: Tensor
    initialized: Tensor

    def __init__(
        self,
        dim: int,
        codebook_size: int,
        *,
        decay: float = 0.99,
        commitment_weight: float = 0.25,
        kmeans_init: bool = True,
        kmeans_iters: int = 10,
        dead_code_ratio: float = 0.05,
    ) -> None:
        super().__init__(codebook_size, dim)
        self.decay = real_number("decay", decay, below=1)
        self.commitment_weight = real_number("commitment_weight", commitment_weight)
        self.kmeans_iters = whole_number("kmeans_iters", kmeans_iters, 0)
        self.dead_code_ratio = real_number("dead_code_ratio", dead_code_ratio, below=0.5)
        start = torch.zeros if flag("kmeans_init", kmeans_init) else torch.randn
        self.register_buffer("codes", start(codebook_size, dim, dtype=torch.float32))
        self.register_buffer("counts", torch.zeros(codebook_size, dtype=torch.float32))
        self.register_buffer("sums", torch.zeros_like(self.codes))
        self.register_buffer("initialized", torch.tensor(not kmeans_init))
        self._replay = _Replay()

    def extra_repr(self) -> str:
        return f"dim={self.dim}, codebook_size={self.codebook_size}, decay={self.decay}"

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Quantized:
        """Takes `[..., dim]`. Returns the codes in `x`'s dtype with a straight-through gradient,
        their indices, and the commitment loss in fp32.

        Where `mask` (`[...]`) is False, the value is 0, the index is -1 and nothing counts.
        """
        self._check_input(x, mask)
        indices, chosen = self._choose(x.detach(), mask)
        count: Tensor | int = max(indices.numel(), 1)
        if mask is not None:
            x, count = x.masked_fill(~mask[..., None], 0), mask.sum().clamp(min=1)
        loss = (x.float() - chosen).square().sum() * (self.commitment_weight / self.dim) / count
        # In this order the value is exactly the code, and an inf or NaN still shows.
        return Quantized(chosen.to(x.dtype) + (x - x.detach()), indices, loss)

    def update(self, totals: Totals) -> None:
        counts, sums, samples, weights = totals
        if not self._is_initialized():
            if found := int(weights.count_nonzero()):
                self._initialize(samples[:found], weights[:found])
            return
        used = counts > 0
        rate = used.any().float() * (1 - self.decay)
        self.counts += (counts - self.counts) * rate
        self.sums += (sums - self.sums) * rate
        # An unused code's average has not moved, and its count may have decayed to nothing.
        self.codes.copy_(torch.where(used[:, None], self.sums / self.counts[:, None], self.codes))
        if len(samples):
            self._replace_dead_codes(samples, weights.count_nonzero())

    def _initialize(self, samples: Tensor, weights: Tensor) -> None:
        means, counts = codes.kmeans(samples, weights, self.codebook_size, self.kmeans_iters)
        # As after one step from zero, so that the next steps weigh as much as this one.
        self.counts.copy_(counts * (1 - self.decay))
        self.sums.copy_(means * self.counts[:, None])
        self.codes.copy_(means)
        self.initialized.fill_(True)

    def _replace_dead_codes(self, samples: Tensor, found: Tensor) -> None:
        threshold = self.counts.mean() * self.dead_code_ratio
        dead = self.counts < threshold
        turn = codes.replacement_ranks(dead, self.counts)
        dead &= turn < found
        fresh = samples[turn.clamp(max=len(samples) - 1)]
        # Twice the threshold gives a new code the averages' half-life to find vectors.
        self.counts.copy_(torch.where(dead, 2 * threshold, self.counts))
        self.sums.copy_(torch.where(dead[:, None], 2 * threshold * fresh, self.sums))
        self.codes.copy_(torch.where(dead[:, None], fresh, self.codes))

    @eager
    def _choose(self, x: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
        self._cgx_return_to_fp32()
        with torch.no_grad(), torch.autocast(x.device.type, enabled=False):
            vectors = x.float().reshape(-1, self.dim)
            self._cgx.begin_forward()
            initialized = self._is_initialized()
            if not initialized:
                self._fit_provisionally(vectors[None], mask)
            table = self._replay.codes(self.codes) if in_backward() else self.codes
            indices = codes.nearest(vectors, table).view(x.shape[:-1])
            chosen = table[indices.flatten()].view(x.shape)
            if mask is not None:
                indices.masked_fill_(~mask, -1)
                chosen.masked_fill_(~mask[..., None], 0)
            if initialized:
                self.accumulate(x, indices)
            if not in_backward():
                self._end_forward(initialized)
        return indices, chosen

    def _fit_provisionally(self, vectors: Tensor, mask: Tensor | None) -> None:
        valid = usable(vectors, None if mask is None else mask.flatten())
        fitted = self._cgx.provisional_codes(vectors, valid, self.training, self.kmeans_iters)
        if fitted is not None:
            self.codes.copy_(fitted[0])

    @unrecorded()
    def _end_forward(self, counted: bool) -> None:
        sync_state = self._cgx
        is_claimed = sync_state.sync_group and sync_state.sync_group._claimed
        if self.training and is_alone() and not is_claimed:
            self._replay.remember(self.codes)
            part = sync_state.statistics.local_part(self._cgx_samples(), self.codes.device)
            sync_state.clear()
            self._cgx_read(part)
        elif self.training:
            self._replay.before = None
            if not counted:
                sync_state.note_forward()

    def _is_initialized(self) -> bool:
        return self._cgx.is_set(self.initialized)

    def _cgx_samples(self) -> int:
        if not self._is_initialized():
            return codes.pool_size(self.codebook_size)
        return codes.replacements_per_step(self.codebook_size) if self.dead_code_ratio else 0


class _Replay:
    """The codes from before a forward's own update, for activation checkpointing to repeat it."""

    def __init__(self) -> None:
        self.before: Tensor | None = None
        self._updates = 0  # before the latest backward
        self._backward: int | None = None

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _Replay, ()

    def remember(self, current: Tensor) -> None:
        self._updates = self._updates + 1 if self._backward is None else 1
        self.before, self._backward = current.clone(), None

    def codes(self, current: Tensor) -> Tensor:
        if self.before is None:
            return current
        backward = backward_id()
        if backward == self._backward and self._updates > 1:
            raise RuntimeError(
                "activation checkpointing is repeating several forwards of a VectorQuantizer that "
                "updated itself between them: make codebooks = cgx_py.sync_codebooks(model), and "
                "call codebooks.step() after backward"
            )
        self._backward = backward
        return self.before
