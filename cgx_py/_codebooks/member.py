"""What a module needs in order to be served by a `Codebooks`."""

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from .._autograd import in_backward
from . import codes
from .pile_up import PileUp
from .tally import Tally, Totals

if TYPE_CHECKING:
    from .books import Codebooks


# For work that a repeated forward leaves out: selective checkpointing replays results in order.
unrecorded = _disable_current_modes


class Link:
    """A member's passing state. In a copy or a pickle it starts afresh, and belongs to nobody."""

    def __init__(self, shape: tuple[int, int, int] | None = None) -> None:
        self._shape = shape
        self.tally = Tally(*(shape or (0, 0, 0)))
        self.books: Codebooks | None = None
        self.number = 0  # among the members of `books`
        self.pile_up = PileUp()
        self.stepped = False  # the codes have changed since the last forward
        self._known_set: tuple[int, int] | None = None
        self._fitted = 0  # by an evaluation: 1; by a training forward: 2
        # For a codebook that a residual stack shares: what the running forward has assigned so far,
        # and how many layers each earlier forward had.
        self.stack: list[tuple[Tensor, Tensor, Tensor]] | None = None
        self.depths: list[int] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return Link, (self._shape,)

    def clear(self) -> None:
        self.tally.clear()
        self.pile_up.clear()
        self.depths.clear()
        self._fitted = 0

    def begin_forward(self) -> None:
        if self.stepped and in_backward():
            raise RuntimeError(
                "activation checkpointing is repeating a quantizer's forward from before its "
                "codebook's last update, which would give wrong gradients: add the losses and call "
                "backward() once, or keep the quantizer out of the checkpointed part"
            )
        self.stepped = False

    def note_forward(self) -> None:
        """For one that leaves something to reduce."""
        self.pile_up.note(in_no_sync=bool(self.books and self.books._in_no_sync()))

    def is_set(self, flag: Tensor) -> bool:
        """Reading a flag makes the host wait for a GPU, so a set one is read only if it changes."""
        if flag.is_inference():
            return bool(flag)
        stamp = flag.data_ptr(), flag._version
        if stamp != self._known_set:
            self._known_set = stamp if flag else None
        return self._known_set is not None

    @unrecorded()
    def provisional_codes(
        self, vectors: Tensor, valid: Tensor, training: bool, iterations: int, cosine: bool = False
    ) -> Tensor | None:
        """Offers vectors to the k-means of all ranks. Until that has run, forwards use codes from
        this rank's first batch: returns them when they change."""
        level = 2 if training else 1
        if in_backward() or level < self._fitted:
            return None
        if level > self._fitted:
            self.tally.clear()
        size, pool = self.tally.size, codes.pool_size(self.tally.size)
        self.tally.offer(vectors, valid, pool)
        if level == self._fitted or (found := min(int(valid.sum(1).min()), pool)) == 0:
            return None
        self._fitted = level
        # With a code per vector, the next layer of a residual stack would see only zeros.
        distinct = max(1, min(size, found // 4))
        _, _, samples, weights = self.tally.local_totals(found, vectors.device)
        heads = zip(samples, weights, strict=True)
        means = torch.stack(
            [codes.kmeans(*head, distinct, iterations, cosine)[0] for head in heads]
        )
        return means[:, torch.arange(size, device=means.device) % distinct]


class Member(torch.nn.Module):
    """A module whose own buffers are the same on all ranks without DDP's broadcast."""

    _cgx: Link

    def _cgx_fp32_buffers(self) -> Iterable[str]:
        return ()

    def _cgx_restore_fp32(self, originals: dict[str, Tensor | None]) -> None:
        for name in self._cgx_fp32_buffers():
            original, cast = originals.get(name), self._buffers.get(name)
            if original is None or cast is None or not cast.is_floating_point():
                continue
            if cast.dtype != torch.float32:
                self._buffers[name] = original.to(cast.device, torch.float32)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "Member":
        """Behind `to()`, `half()` and the like."""
        originals = dict(self._buffers)
        super()._apply(fn, recurse)
        self._cgx_restore_fp32(originals)
        return self

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(*args, **kwargs)
        self._cgx_restore_fp32(self._buffers)  # assign=True takes the checkpoint's dtype
        self._cgx.clear()  # its statistics were for other codes


class Counter(Member):
    """A member with statistics: one flat fp32 part of each step's all-reduce."""

    def _cgx_device(self) -> torch.device:
        return next(self.buffers(recurse=False)).device

    def _cgx_samples(self) -> int:
        """How many the next step draws. The same on all ranks."""
        raise NotImplementedError

    def _cgx_update(self, totals: Totals) -> None:
        raise NotImplementedError

    def _cgx_length(self) -> int:
        return self._cgx.tally.length(self._cgx_samples())

    def _cgx_write(self, part: Tensor, rank: int, world: int) -> None:
        self._cgx.tally.write(part, rank, world)

    def _cgx_read(self, part: Tensor) -> None:
        self._cgx_update(self._cgx.tally.read(part))
