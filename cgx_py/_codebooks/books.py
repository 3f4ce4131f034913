"""Reduces the statistics of a model's codebooks, once per synced step."""

import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.algorithms.join import Join, Joinable, JoinHook
from torch.nn.parallel import DistributedDataParallel

from .._autograd import after_backward, in_backward
from .._bucket import Bucket
from .._collectives import exact, side_group
from .member import Counter, Member


class _Exchange(NamedTuple):
    parts: Sequence[Tensor]  # of the buffer, one for each counter
    work: dist.Work | None
    start: list[tuple[Tensor, Tensor]]  # buffers, and what they must hold before the update
    used: list[Counter]  # by this rank's forwards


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
        self._given_group: dist.ProcessGroup | None = None
        self._aligned = False  # all ranks have started from the first rank's buffers
        self._claimed = False  # by a caller or a hook, who will make the steps
        self._hooked = False
        self._joining = False
        self._wrapper: weakref.ref[DistributedDataParallel] | None = None
        self._exchange: _Exchange | None = None
        self._buckets: set[int] = set()  # of the running step, by their first parameter's id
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
        if self._hooked and (ddp or self._wrapper is None):
            return
        if ddp and self._is_joining() and not ddp.require_forward_param_sync:
            # The last forward was under no_sync or no_grad. Joined ranks follow only synced ones.
            if not any(member._cgx.pile_up.outside_no_sync for member in self._members):
                return
        elif self._is_joining() and not ddp:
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

    @property
    def _own_group(self) -> dist.ProcessGroup | None:
        """The user's, until it is destroyed."""
        return (
            self._given_group if self._given_group in dist.distributed_c10d._world.pg_map else None
        )

    def _is_joining(self) -> bool:
        return self._joining and bool((self._ddp() or self)._join_config.enable)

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

    def _receive_start(self, group: dist.ProcessGroup | None) -> list[tuple[Tensor, Tensor]]:
        """Collective. Returns the buffers that differ from the first rank's, with its values."""
        self._aligned = True
        different = []
        for member in self._members if group and group.size() > 1 else ():
            for buffer in filter(torch.numel, member.buffers(recurse=False)):
                received = buffer.detach().clone(memory_format=torch.contiguous_format)
                dist.broadcast(received, group=group, group_src=0)
                if not received.equal(buffer):
                    member._cgx.tally.forget_assignments()
                    different.append((buffer.detach(), received))
        return different

    def _align(self, group: dist.ProcessGroup | None) -> None:
        for buffer, received in self._receive_start(group):
            buffer.copy_(received)

    def _on_bucket(self, bucket: Bucket) -> None:
        """The statistics leave before a step's first bucket, and so overlap the whole backward."""
        ddp = self._ddp()
        if ddp and bucket.ddp is not ddp:
            return  # another model that shares the state
        self._hooked = True
        first = id(bucket.parameters[0])
        if self._exchange is None or first in self._buckets:
            self._start()
        self._buckets.add(first)
        if bucket.is_last or bucket.last_is_unknown:
            after_backward(self._finish)  # checkpointing needs the old codes until then

    def _start(self) -> None:
        self._finish()  # left over if a backward failed
        self._buckets.clear()
        parts: Sequence[Tensor] = ()
        work, start = None, []
        if self._counters:
            group, device = self._group(), self._counters[0]._cgx_device()
            if not self._aligned:  # no wrapper holds these codebooks
                start = self._receive_start(group)
            rank, world = (group.rank(), group.size()) if group else (0, 1)
            lengths = [counter._cgx_length() for counter in self._counters]
            buffer = torch.zeros(sum(lengths), dtype=torch.float32, device=device)
            parts = buffer.split(lengths)
            for counter, part in zip(self._counters, parts, strict=True):
                counter._cgx_write(part, rank, world)
            if group:
                with exact():
                    work = dist.all_reduce(buffer, group=group, async_op=True)
        used = [counter for counter in self._counters if counter._cgx.pile_up.forwards]
        for member in self._members:
            member._cgx.clear()
        self._exchange = _Exchange(parts, work, start, used)

    def _finish(self) -> None:
        exchange, self._exchange = self._exchange, None
        if exchange is None:
            return
        if exchange.work:
            exchange.work.wait()
        for buffer, received in exchange.start:
            buffer.copy_(received)
        for counter in exchange.used:
            counter._cgx.stepped = True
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
                'inside each forward: use when="step", or drop Join and even out the batches'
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
