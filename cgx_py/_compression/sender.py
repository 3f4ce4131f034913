"""Makes the calls for one buffer: its own, and any for its sample and for its rows in use."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from .. import _C
from .._config import EXACT_BITS
from .._distributed.exact import exact
from .adaptive.tuner import Tuner
from .executor import PlanExecutor
from .layout import BucketLayout
from .used_rows import UsedRows, is_mostly_unused


@dataclasses.dataclass(frozen=True)
class Sent:
    works: list[dist.Work]
    future: Future[Any]  # ends once nothing uses the buffer


class Sender:
    """All its methods are collective. The caller advances the layers' use counts."""

    def __init__(self, executor: PlanExecutor, tuner: Tuner) -> None:
        self._executor, self._tuner = executor, tuner
        self._unsent_rows: dict[int, list[Callable[[], None]]] = {}  # by their groups' ids

    def send_exact(self, group: dist.ProcessGroup, buffer: Tensor, layout: BucketLayout) -> Sent:
        """Through torch, for a buffer that the engine does not take."""
        with exact():
            work = dist.all_reduce(buffer.div_(group.size()), group=group, async_op=True)
        self._executor.count_exact(group.size(), buffer, layout)
        return Sent([work], work.get_future())

    def send(
        self,
        group: dist.ProcessGroup,
        buffer: Tensor,
        layout: BucketLayout,
        meter: _C.Meter | None = None,
        holds: bool = False,
        residuals: _C.Residuals | None = None,
        squares: _C.Squares | None = None,
    ) -> Sent:
        """With a sample of its errors, if that is due.

        If it `holds`, a GPU's call may not end before the group's next, or before `end_held`.
        """
        sample = self._tuner.sample(buffer, layout, None) if group.size() > 1 else None
        policy, holds = self._tuner.policy, holds and not buffer.is_cpu
        work = self._executor.start(
            group, buffer, layout, policy, True, residuals, squares, meter, holds
        )
        if sample is None:
            return Sent([work], work.get_future())
        measuring = self._executor.start_measuring(group, sample.values, policy)
        compared = sample.compare_after(work.get_future(), measuring.get_future())
        self._tuner.keep(sample)
        return Sent([work, measuring], compared)

    def send_shards(
        self, group: dist.ProcessGroup, buffer: Tensor, layout: BucketLayout, average: bool
    ) -> dist.Work:
        """It compares a sample on the current stream, since a callback's would delay the reuse of
        the buffer's memory."""
        policy, shard = self._tuner.policy, (group.rank(), group.size())

        def add_up(values: Tensor) -> None:
            self._executor.start_measuring(group, values, policy, average=False).wait()

        sample = self._tuner.sample(buffer, layout, shard) if group.size() > 1 else None
        work = self._executor.start(group, buffer, layout, policy, average)
        if sample:
            self._executor.start_measuring(group, sample.values, policy, average).wait()
            work.wait()
            has_owners = layout.scatter and not layout.repeats
            sample.compare(buffer, sample.values, add_up if has_owners else None)
            self._tuner.keep(sample)
        return work

    def send_without_unused_rows(
        self,
        group: dist.ProcessGroup,
        buffer: Tensor,
        layout: BucketLayout,
        meter: _C.Meter | None,
        holds: bool,
    ) -> Sent:
        """The rows in use follow with `send_used_rows`."""
        policy = self._tuner.policy
        sparse = filter(is_mostly_unused, layout.layers)
        left_out = frozenset(each for each in sparse if policy.coding(each).bits != EXACT_BITS)
        can_pack = buffer.is_contiguous() and group.size() > 1
        if not (left_out and can_pack) or _C.is_capturing(buffer.device):
            return self.send(group, buffer, layout, meter, holds)
        layout = layout._replace(left_out=left_out)
        rows = UsedRows(self._executor, group, buffer, layout, policy)
        dense = self.send(group, buffer, layout, meter, holds)
        arrived: Future[list[Tensor]] = Future(devices=[] if buffer.is_cpu else [buffer.device])
        calls = [dense.future]

        def send() -> None:
            sent = self.send(group, *rows.pack(), meter)
            dense.works.extend(sent.works)
            calls.append(sent.future)
            sent.future.add_done_callback(lambda _: arrived.set_result([]))

        def unpack(_: object) -> Tensor:
            for each in calls:  # which have ended, so this only raises, or orders streams
                each.wait()
            rows.unpack()
            return buffer

        self._unsent_rows.setdefault(id(group), []).append(send)
        return Sent(dense.works, arrived.then(unpack))

    def send_used_rows(self, group: dist.ProcessGroup) -> None:
        for send in self._unsent_rows.pop(id(group), ()):
            send()

    def end_held(self, group: dist.ProcessGroup, drops: bool = False) -> None:
        """Ends the call that waited for more to follow, or `drops` it and any unsent rows."""
        if drops:
            self._unsent_rows.pop(id(group), None)
        self._executor.end_held(group, drops)
