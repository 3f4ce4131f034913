"""Reduces the statistics of a model's codebooks, once per synced step."""

import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.algorithms.join import Join, Joinable, JoinHook
from torch.nn.parallel import DistributedDataParallel

from .._collectives import exact, side_group
from .member import Counter, Member, in_backward


class _Exchange(NamedTuple):
    parts: Sequence[Tensor]  # of the buffer, one for each counter
    work: dist.Work | None


class Codebooks(Joinable):
    """The codebooks of one model. `cgx_py.sync_codebooks` makes it.

    Attributes:
        steps: the synced steps so far, which seed quantize-dropout.
    """

    def __init__(self, members: Sequence[Member], when: str = "step") -> None:
        super().__init__()
        self.steps = 0
        self._members = list(members)
        self._counters = [member for member in members if isinstance(member, Counter)]
        self._when = when
        self._own_group: dist.ProcessGroup | None = None
        self._claimed = False  # by a caller or a hook, who will make the steps
        self._hooked = False
        self._joining = False
        self._wrapper: weakref.ref[DistributedDataParallel] | None = None
        self._parameters: set[int] = set()  # the ids of the wrapper's
        self._exchange: _Exchange | None = None
        self._last_bucket = -1
        for number, member in enumerate(members):
            member._cgx.books, member._cgx.number = self, number

    def step(self) -> None:
        """Sums the statistics over all ranks and updates the codebooks. Collective.

        Call it once after each synced backward. It returns at once if `cgx_hook` does this already.
        """
        if in_backward():
            raise RuntimeError(
                "step() was called during a backward pass, which may still need the old codes: "
                "call it after backward()"
            )
        ddp = self._ddp()
        if self._hooked or (self._joining and ddp and not ddp.require_forward_param_sync):
            return  # joined ranks follow only the synced iterations
        if self._joining and not ddp:
            Join.notify_join_context(self)
        self._start()
        self._finish()

    def join_hook(self, **kwargs: Any) -> JoinHook:
        """For `Join([ddp, books])`, or `Join([books])` without DDP. `ddp.join()` does the same."""
        return JoinHook() if self._ddp() else Shadow(self)

    @property
    def join_device(self) -> torch.device:
        return self._device()

    @property
    def join_process_group(self) -> dist.ProcessGroup | None:
        ddp = self._ddp()
        if ddp and self._join_config.is_first_joinable:
            raise ValueError("Join must list the DDP model first: use Join([ddp, books])")
        if ddp:
            return ddp.process_group
        return (self._join_config.is_first_joinable and self._own_group) or dist.group.WORLD

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError(
            "codebooks cannot be copied or pickled apart from their model: copy the model, and "
            "call cgx_py.sync_codebooks on the copy"
        )

    def _ddp(self) -> DistributedDataParallel | None:
        return self._wrapper() if self._wrapper else None

    def _in_no_sync(self) -> bool:
        ddp = self._ddp()
        return ddp is not None and not ddp.require_backward_grad_sync

    def _device(self) -> torch.device:
        buffers = (buffer for member in self._members for buffer in member.buffers())
        return next(buffers, torch.empty(0)).device

    def _needs_group(self) -> bool:
        return bool(self._counters) or self._when == "forward"

    def _group(self) -> dist.ProcessGroup | None:
        """None for a rank on its own. The first call may be collective."""
        if not dist.is_initialized():
            return None
        ddp = self._ddp()
        group = self._own_group or (ddp.process_group if ddp else dist.group.WORLD)
        assert group
        if group.size() == 1:
            return None
        # Only all ranks together can make a group. A subgroup serves itself, under exact().
        return group if self._own_group or group.size() < dist.get_world_size() else side_group()

    def _on_bucket(self, bucket: dist.GradBucket) -> None:
        """The statistics leave before a step's first bucket, and so overlap the whole backward."""
        ddp = self._ddp()
        if ddp and id(bucket.parameters()[0]) not in self._parameters:
            return  # another model that shares the state
        self._hooked = True
        starts = self._exchange is None or bucket.index() <= self._last_bucket
        self._last_bucket = bucket.index()
        if starts:
            self._start()
        # Checkpointing needs the old codes until the backward ends. Its reentrant form runs inner
        # backward passes, which end earlier, so wait for the last bucket if that is sure to come.
        if bucket.is_last() or (starts and ddp and ddp.skip_all_reduce_unused_params):
            if in_backward():
                torch.autograd.Variable._execution_engine.queue_callback(self._finish)
            else:
                self._finish()  # a joined rank

    def _start(self) -> None:
        self._finish()  # left over if a backward failed
        parts: Sequence[Tensor] = ()
        work = None
        if self._counters:
            group, device = self._group(), self._counters[0]._cgx_device()
            rank, world = (group.rank(), group.size()) if group else (0, 1)
            lengths = [counter._cgx_length() for counter in self._counters]
            buffer = torch.zeros(sum(lengths), dtype=torch.float32, device=device)
            parts = buffer.split(lengths)
            for counter, part in zip(self._counters, parts, strict=True):
                counter._cgx_write(part, rank, world)
            if group:
                with exact():
                    work = dist.all_reduce(buffer, group=group, async_op=True)
        for member in self._members:
            member._cgx.clear()
        self._exchange = _Exchange(parts, work)

    def _finish(self) -> None:
        exchange, self._exchange = self._exchange, None
        if exchange is None:
            return
        if exchange.work:
            exchange.work.wait()
        for counter, part in zip(self._counters, exchange.parts, strict=True):
            device = counter._cgx_device()
            with torch.no_grad(), torch.autocast(device.type, enabled=False):
                counter._cgx_read(part.to(device))
        self.steps += 1


class Shadow(JoinHook):
    """Makes a joined rank take part in the other ranks' steps."""

    def __init__(self, books: Codebooks) -> None:
        if books._when == "forward":
            raise ValueError(
                'Join cannot follow codebooks synced with when="forward", whose collectives run '
                'inside each forward: use when="step", or give all ranks as many batches'
            )
        self._books = books
        books._joining = True

    def main_hook(self) -> None:
        ddp = self._books._ddp()
        # DDP's own hook has just learnt whether the others sync in this iteration.
        if not self._books._hooked and (ddp is None or ddp.require_forward_param_sync):
            self._books._start()
            self._books._finish()

    def post_hook(self, is_last_joiner: bool) -> None:
        self._books._joining = False
