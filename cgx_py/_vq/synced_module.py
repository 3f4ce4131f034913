"""What a module needs in order to be served by a `SyncGroup`."""

import warnings
from collections.abc import Iterable
from typing import Any, ClassVar, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from .._distributed import wrappers
from .._torch_compat.autograd import in_backward, unrecorded
from .._torch_compat.modules import ObservedModule, own_buffers, version_of
from . import codes
from .statistics import CodebookStatistics

TIMINGS = "step", "forward"  # what `sync_codebooks` takes as `when`
# Forwards without a step. Long accumulation under no_sync is normal.
_MOST_OUTSIDE_NO_SYNC, _MOST_FORWARDS = 50, 5000


class Owner(Protocol):
    """What a module asks of the `SyncGroup` that serves it."""

    steps: int
    _aligned: set[str]
    _claimed: bool

    def _in_no_sync(self) -> bool: ...
    def _group(self) -> dist.ProcessGroup | None: ...
    def _align(self, group: dist.ProcessGroup | None, timings: Iterable[str] = ...) -> None: ...
    def _finish(self) -> None: ...
    def _release(self, module: "SyncedModule") -> None: ...


class SyncState:
    """A module's passing state. In a copy or a pickle it starts afresh, and belongs to nobody."""

    def __init__(self, shape: tuple[int, int, int] = (0, 0, 0)) -> None:
        wrappers.watch()  # for the one that will wrap its module
        self._shape, self.statistics = shape, CodebookStatistics(*shape)
        self.sync_group: Owner | None = None
        self.number = 0  # among the modules of `sync_group`
        # CGX found the layer, whose program counts on all that the library allows.
        self.is_found = False
        self.fingerprint: Tensor | None = None  # of the buffers, as the last step left them
        self.stepped = False  # the codes have changed since the last forward
        self._known_set: tuple[int, int] | None = None
        self._has_warned = False
        # For a codebook that a residual stack shares: what the running forward has assigned so far.
        self.stack: list[tuple[Tensor, Tensor, Tensor]] | None = None
        self.shards: Any = None  # the parameter, for codes that FSDP shards
        self.clear()

    def __reduce__(self) -> tuple[Any, ...]:
        return SyncState, (self._shape,)

    def clear(self) -> None:
        """All that the forwards have left since the last step."""
        self.statistics.clear()
        self.forwards = self.outside_no_sync = 0
        self.depths: list[int] = []  # of each forward's stack
        self.distortion: Tensor | None = None  # each code's squared distances to its vectors
        self.provisional: Tensor | None = None  # this rank's codes, until k-means has run
        self._fitted = 0  # by an evaluation: 1; by a training forward: 2

    def begin_forward(self) -> None:
        if self.stepped and in_backward() and not self.is_found:
            raise RuntimeError(
                "activation checkpointing is repeating a quantizer's forward from before its "
                "codebook's last update, which would give wrong gradients: add the losses and call "
                "backward() once, or keep the quantizer out of the checkpointed part"
            )
        self.stepped = False

    def note_forward(self) -> None:
        """For one that leaves something to reduce."""
        self.forwards += 1
        self.outside_no_sync += not (self.sync_group and self.sync_group._in_no_sync())
        many = self.outside_no_sync >= _MOST_OUTSIDE_NO_SYNC or self.forwards >= _MOST_FORWARDS
        if many and not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"a quantizer has run {self.forwards} training forwards and nothing has reduced "
                "its statistics, so its codebook is not learning. Without a hook or an optimizer "
                "to follow, call cgx_py.register(ddp), or call step() on the result of "
                "cgx_py.sync_codebooks(model) whenever the codes should move",
                stacklevel=1,
            )

    def is_set(self, flag: Tensor) -> bool:
        """Reading a flag makes the host wait for a GPU, so a set one is read only if it changes."""
        if flag.is_inference():
            return bool(flag)
        stamp = flag.data_ptr(), version_of(flag)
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
            self.statistics.clear()
        size, pool = self.statistics.size, codes.pool_size(self.statistics.size)
        self.statistics.offer(vectors, valid, pool)
        if level == self._fitted or (found := min(int(valid.sum(1).min()), pool)) == 0:
            return None
        self._fitted = level
        # With a code per vector, the next layer of a residual stack would see only zeros.
        distinct = max(1, min(size, found // 4))
        totals = self.statistics.read(self.statistics.local_part(found, vectors.device))
        means, _ = codes.kmeans_by_head(totals, found, distinct, iterations, cosine)
        return means[:, torch.arange(size, device=means.device) % distinct]


class SyncedModule(ObservedModule):
    """A module whose own buffers are the same on all ranks without DDP's broadcast."""

    _cgx: SyncState
    _cgx_when: ClassVar[str] = "step"  # or "forward", as for `sync_codebooks`

    def _cgx_fp32_buffers(self) -> Iterable[str]:
        return ()

    def _cgx_after_cast(self, buffers_before: dict[str, Tensor | None]) -> None:
        buffers = own_buffers(self)
        for name in self._cgx_fp32_buffers():
            original, cast = buffers_before.get(name), buffers.get(name)
            if original is None or cast is None or not cast.is_floating_point():
                continue
            if cast.dtype != torch.float32:
                buffers[name] = original.to(cast.device, torch.float32)

    def _cgx_return_to_fp32(self) -> None:
        """FSDP1's `buffer_dtype` casts buffers without a word to their module."""
        buffers = own_buffers(self)
        for name in self._cgx_fp32_buffers():
            buffer = buffers.get(name)
            if buffer is not None and buffer.is_floating_point() and buffer.itemsize < 4:
                with torch.inference_mode(False):
                    buffers[name] = buffer.float()

    def _cgx_after_load(self) -> None:
        self._cgx_after_cast(own_buffers(self))  # assign=True takes the checkpoint's dtype
        self._cgx.clear()  # its statistics were for other codes


class AccumulatingModule(SyncedModule):
    """A module with statistics: one flat fp32 part of each step's all-reduce."""

    def _cgx_device(self) -> torch.device:
        return next(self.buffers(recurse=False)).device

    def _cgx_samples(self) -> int:
        """How many the next step draws. The same on all ranks."""
        raise NotImplementedError

    def _cgx_writes_parameters(self) -> bool:
        """Whether the next step may change what an optimizer trains."""
        return False

    def _cgx_length(self) -> int:
        return self._cgx.statistics.length(self._cgx_samples())

    def _cgx_write(self, part: Tensor, rank: int, world: int) -> None:
        self._cgx.statistics.write(part, rank, world)

    def _cgx_read(self, part: Tensor) -> None:
        """Updates the codebook from the sum of all ranks' parts."""
        raise NotImplementedError
