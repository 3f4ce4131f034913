"""Reduces the statistics of a model's codebooks, once per synced step."""

import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.algorithms.join import Join, Joinable, JoinHook
from torch.nn.parallel import DistributedDataParallel

from .._distributed.exact import exact, side_group, side_group_serves
from .._torch_compat.autograd import after_backward, in_backward
from .._torch_compat.ddp import is_first_in_join, is_join_enabled
from .._torch_compat.groups import is_destroyed
from .synced_module import TIMINGS, AccumulatingModule, SyncedModule


class SyncGroup(Joinable):
    """The codebooks of one model. `cgx_py.sync_codebooks` makes it.

    Attributes:
        steps: the synced steps so far, which seed quantize-dropout.
    """

    def __init__(self, modules: Sequence[SyncedModule]) -> None:
        super().__init__()
        self.steps = 0
        self._modules = list(modules)
        self._given_group: dist.ProcessGroup | None = None
        self._aligned: set[str] = set()  # the timings whose modules have the first rank's buffers
        self._claimed = False  # by a caller or a hook, who will make the steps
        self._hooked = False
        self._is_called = False  # the program calls step()
        self._is_ahead = False  # an optimizer has made the step that the program may yet call for
        self._updates = 0  # for the optimizers to go by; unlike `steps`, never restored
        self._joining = False
        self._wrapper: weakref.ref[DistributedDataParallel] | None = None
        self._end_exchange: Callable[[], None] | None = None
        self._buckets: set[int] = set()  # of the running step, by their first parameter's id
        for number, module in enumerate(modules):
            module._cgx.sync_group, module._cgx.number = self, number

    def step(self) -> None:
        """Sums the statistics over all ranks and updates the codebooks. Collective.

        Call it once after each synced backward. It returns at once if a hook does this already.
        If nothing does, the model's optimizer makes the step after its own.
        """
        if in_backward():
            raise RuntimeError(
                "step() was called during a backward pass, which may still need the old codes: "
                "call it after backward()"
            )
        is_done, self._is_ahead, self._is_called = self._is_ahead, False, True
        if not (is_done or self._is_hooked()):
            self._step()

    def _step(self) -> None:
        ddp = self._ddp()
        if ddp and self._is_joining() and not ddp.require_forward_param_sync:
            # The last forward was under no_sync or no_grad. Joined ranks follow only synced ones.
            if not any(module._cgx.outside_no_sync for module in self._modules):
                return
        elif self._is_joining() and not ddp:
            Join.notify_join_context(self)
        self._start()
        self._finish()

    def join_hook(self, **kwargs: Any) -> JoinHook:
        """For `Join([ddp, codebooks])`, which `ddp.join()` equals, or `Join([codebooks])`."""
        return JoinHook() if self._ddp() else JoinedRankHook([self], JoinHook())

    @property
    def join_device(self) -> torch.device:
        return self._device()

    @property
    def join_process_group(self) -> dist.ProcessGroup | None:
        ddp = self._ddp()
        if ddp and is_first_in_join(self):
            raise ValueError("Join must list the DDP model first: use Join([ddp, codebooks])")
        if ddp:
            return ddp.process_group
        return (is_first_in_join(self) and self._own_group) or dist.group.WORLD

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
        group = self._given_group
        return None if group is None or is_destroyed(group) else group

    def _is_hooked(self) -> bool:
        return self._hooked and (self._ddp() is not None or self._wrapper is None)

    def _is_stepped(self) -> bool:
        """By a hook or the program, or else it needs no steps."""
        return self._is_hooked() or self._is_called or "step" not in self._timings()

    def _timings(self) -> set[str]:
        return {module._cgx_when for module in self._modules}

    def _accumulators(self) -> list[AccumulatingModule]:
        return [module for module in self._modules if isinstance(module, AccumulatingModule)]

    def _release(self, module: SyncedModule) -> None:
        self._finish()
        self._modules.remove(module)
        module._cgx.sync_group = None

    def _is_joining(self) -> bool:
        return self._joining and is_join_enabled(self._ddp() or self)

    def _in_no_sync(self) -> bool:
        ddp = self._ddp()
        return ddp is not None and not ddp.require_backward_grad_sync

    def _device(self) -> torch.device:
        buffers = (buffer for module in self._modules for buffer in module.buffers())
        return next(buffers, torch.empty(0)).device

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
        if self._own_group or group.size() < dist.get_world_size():
            return group
        return side_group() if side_group_serves(self._device()) else group

    def _receive_start(
        self, group: dist.ProcessGroup | None, timings: Iterable[str] = TIMINGS
    ) -> list[tuple[Tensor, Tensor]]:
        """Collective. Returns the buffers that differ from the first rank's, with its values."""
        due = set(timings) - self._aligned
        self._aligned |= due
        modules = [module for module in self._modules if module._cgx_when in due]
        different = []
        for module in modules if group and group.size() > 1 else ():
            for buffer in filter(torch.numel, module.buffers(recurse=False)):
                received = buffer.detach().clone(memory_format=torch.contiguous_format)
                dist.broadcast(received, group=group, group_src=0)
                if not received.equal(buffer):
                    module._cgx.statistics.forget_assignments()
                    different.append((buffer.detach(), received))
        return different

    def _align(self, group: dist.ProcessGroup | None, timings: Iterable[str] = TIMINGS) -> None:
        for buffer, received in self._receive_start(group, timings):
            buffer.copy_(received)

    def _on_bucket(
        self, ddp: DistributedDataParallel | None, first_parameter: Tensor, may_be_last: bool
    ) -> None:
        """The statistics leave before a step's first bucket, and so overlap the whole backward.

        They arrive when the running backward pass ends, although under reentrant checkpointing
        that can be an inner one.
        """
        if self._ddp() not in (None, ddp):
            return  # another model that shares the state
        self._hooked = True
        first = id(first_parameter)
        if self._end_exchange is None or first in self._buckets:
            self._start()
        self._buckets.add(first)
        if may_be_last:
            after_backward(self._finish)  # checkpointing needs the old codes until then

    def _start(self) -> None:
        self._finish()  # left over if a backward failed
        self._buckets.clear()
        accumulators, work, start = self._accumulators(), None, []
        for accumulator in accumulators:
            accumulator._cgx_return_to_fp32()
        parts: Sequence[Tensor] = ()
        if accumulators:
            group, device = self._group(), accumulators[0]._cgx_device()
            start = self._receive_start(group)
            rank, world = (group.rank(), group.size()) if group else (0, 1)
            lengths = [accumulator._cgx_length() for accumulator in accumulators]
            buffer = torch.zeros(sum(lengths), dtype=torch.float32, device=device)
            parts = buffer.split(lengths)
            for accumulator, part in zip(accumulators, parts, strict=True):
                accumulator._cgx_write(part, rank, world)
            if group:
                with exact():
                    work = dist.all_reduce(buffer, group=group, async_op=True)
        used = [accumulator for accumulator in accumulators if accumulator._cgx.forwards]
        for module in self._modules:
            module._cgx.clear()

        def end() -> None:
            if work:
                work.wait()
            for own, received in start:
                own.copy_(received)
            for accumulator, part in zip(accumulators, parts, strict=True):
                accumulator._cgx.stepped |= accumulator in used
                device = accumulator._cgx_device()
                with torch.no_grad(), torch.autocast(device.type, enabled=False):
                    accumulator._cgx_read(part.to(device))

        self._end_exchange = end

    def _finish(self) -> None:
        end, self._end_exchange = self._end_exchange, None
        if end:
            end()
            self.steps += 1
            self._updates += 1


def sync_groups_serving(modules: Iterable[SyncedModule]) -> list[SyncGroup]:
    owners = dict.fromkeys(module._cgx.sync_group for module in modules)
    return [each for each in owners if isinstance(each, SyncGroup)]


class JoinedRankHook(JoinHook):
    """Makes a joined rank take part in the other ranks' steps, after what `first` does."""

    def __init__(self, sync_groups: list[SyncGroup], first: JoinHook) -> None:
        self._sync_groups, self._first = sync_groups, first
        for each in sync_groups:
            if "forward" in each._timings():
                raise ValueError(
                    'Join cannot follow codebooks synced with when="forward", whose collectives '
                    'run inside each forward: use when="step", or drop Join and even out the '
                    "batches"
                )
            each._joining = True

    def main_hook(self) -> None:
        self._first.main_hook()
        for each in self._sync_groups:
            # DDP's own hook has just learnt whether the others sync in this iteration.
            if not each._hooked and (not (ddp := each._ddp()) or ddp.require_forward_param_sync):
                each._start()
                each._finish()

    def post_hook(self, is_last_joiner: bool) -> None:
        self._first.post_hook(is_last_joiner)
        for each in self._sync_groups:
            each._joining = False
