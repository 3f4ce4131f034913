"""Turns layouts into cached plans, runs those on a group's engine, and counts what that takes."""

import collections
import dataclasses
import math
import weakref
from typing import Any

import torch
import torch.distributed as dist

from .. import _C
from .._config import logger
from .._distributed.groups import engine_for
from .._torch_compat.modules import stored_values
from .across_hosts import AcrossHosts
from .adaptive.error_bound import MOST_BITS
from .layers import Layer
from .layout import BucketLayout, Piece
from .policy import BitPolicy
from .replicas import Placement, name_of_model, placement_of_replicas

_MOST_PLANNED_LAYERS = 100_000


@dataclasses.dataclass
class _CachedPlan:
    plan: _C.Plan
    group: weakref.ref[dist.ProcessGroup]
    policy: BitPolicy
    # Each layer's use count less the first's. They advance together, so the plan stays valid.
    uses: list[int]


class PlanExecutor:
    def __init__(self) -> None:
        self._plans: dict[tuple[object, ...], _CachedPlan] = {}
        self._planned_layers = 0
        self._placements: weakref.WeakKeyDictionary[dist.ProcessGroup, Placement | None]
        self._placements = weakref.WeakKeyDictionary()
        self._holding: weakref.WeakKeyDictionary[dist.ProcessGroup, _C.Engine]
        self._holding = weakref.WeakKeyDictionary()
        self.meter = _C.Meter()
        self.has_compressed = self.was_captured = False
        self.across_hosts = AcrossHosts()
        self._calls = self._bytes_sent = self._bytes_uncompressed = 0
        self._bytes_across_hosts = self._bytes_measuring = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return PlanExecutor, ()

    def stats(self) -> dict[str, Any]:
        sent, uncompressed = self._bytes_sent, self._bytes_uncompressed
        seconds, coding_seconds = self.meter.read()
        return {
            "calls": self._calls,
            "bytes_sent": sent,
            "bytes_uncompressed": uncompressed,
            "bytes_across_hosts": self._bytes_across_hosts,
            "bytes_measuring": self._bytes_measuring,
            "ratio": uncompressed / sent if sent else 1.0,
            "seconds": seconds,
            "coding_seconds": coding_seconds,
        }

    def start(
        self,
        group: dist.ProcessGroup,
        buffer: torch.Tensor,
        layout: BucketLayout,
        policy: BitPolicy,
        average: bool = True,
        residuals: _C.Residuals | None = None,
        squares: _C.Squares | None = None,
        meter: _C.Meter | None = None,
        more_follows: bool = False,
    ) -> dist.Work:
        """Collective. The caller advances the layers' use counts. `meter` adds to `self.meter`.

        If `more_follows`, the call may not end before the group's next, or before `end_held`.
        """
        engine = engine_for(group, buffer.device, policy.settings)
        plan = whole = self._plan(engine, group, buffer, layout, policy)
        if layout.left_out:
            whole = self._plan(engine, group, buffer, layout._replace(left_out=frozenset()), policy)
            engine.allow_capture(whole, buffer.device)  # a graph cannot leave rows out
        divisor, first = group.size() if average else 1, layout.layers[0].uses
        meter = meter or self.meter
        work = engine.run_plan(
            buffer, plan, divisor, first, meter, residuals, squares, more_follows
        )
        if more_follows:
            self._holding[group] = engine
        self._count_sent(plan)
        if not layout.bits_per_row:
            stock = layout.stock_passes and layout.stock_bytes(buffer.nbytes, group.size())
            self._count_call(engine, buffer.device, plan, whole, stock)
        return work

    def start_plan(
        self, engine: _C.Engine, buffer: torch.Tensor, plan: _C.Plan, divisor: int, use: int
    ) -> dist.Work:
        """Collective. For a buffer without layers, whose caller keeps the plan."""
        work = engine.run_plan(buffer, plan, divisor, use, self.meter)
        self._count_sent(plan)
        self._count_call(engine, buffer.device, plan, plan)
        return work

    def end_held(self, group: dist.ProcessGroup, drops: bool = False) -> None:
        """Collective. Ends the call that more was to follow, or `drops` it as failed."""
        if engine := self._holding.pop(group, None):
            engine.end_held(drops)

    def start_measuring(
        self,
        group: dist.ProcessGroup,
        values: torch.Tensor,
        policy: BitPolicy,
        average: bool = True,
    ) -> dist.Work:
        """Collective. Reduces samples or timings exactly, in one queue with the gradients."""
        plan, work = self._start_exact(group, values, policy, group.size() if average else 1)
        self._bytes_measuring += plan.bytes_sent
        self.across_hosts.sent += plan.bytes_across_hosts
        return work

    def start_counting(
        self, group: dist.ProcessGroup, counts: torch.Tensor, policy: BitPolicy, use: int
    ) -> dist.Work:
        """Collective. The same for a sum that is a part of the gradients' cost.

        The ranks compare `use`, as they do for the gradients.
        """
        plan, work = self._start_exact(group, counts, policy, 1, use)
        self._count_sent(plan)
        return work

    def count_exact(self, world: int, buffer: torch.Tensor, layout: BucketLayout) -> None:
        """For a buffer that torch reduces itself."""
        size = layout.stock_bytes(stored_values(buffer).nbytes, world)
        self._calls += 1
        self._bytes_sent += size
        self._bytes_uncompressed += size
        for layer in layout.layers:
            layer.wire_bits = layer.wire_bits or 8.0 * buffer.element_size()

    def _start_exact(
        self,
        group: dist.ProcessGroup,
        values: torch.Tensor,
        policy: BitPolicy,
        divisor: int,
        use: int = 0,
    ) -> tuple[_C.Plan, dist.Work]:
        engine = engine_for(group, values.device, policy.settings)
        spans, as_if = [_C.Span(len(values), 0, _C.Coding())], self._placements.get(group)
        plan = engine.plan(spans, values, _C.Collective.all_reduce, as_if)
        return plan, engine.run_plan(values, plan, divisor, use)

    def _plan(
        self,
        engine: _C.Engine,
        group: dist.ProcessGroup,
        buffer: torch.Tensor,
        layout: BucketLayout,
        policy: BitPolicy,
    ) -> _C.Plan:
        key = (buffer.dtype, buffer.device, id(group), layout)
        uses = [(layer.uses - layout.layers[0].uses) % 2**64 for layer in layout.layers]
        cached = self._plans.get(key)
        if cached and cached.group() is group and cached.policy is policy and cached.uses == uses:
            return cached.plan
        if group not in self._placements:
            topic = f"{layout.scatter}/{name_of_model(layout.layers)}"
            self._placements[group] = placement_of_replicas(group, topic, engine.placement)
        as_if = self._placements[group]
        plan = _make_plan(engine, group.size(), buffer, layout, policy, uses, as_if)
        if not layout.bits_per_row:  # whose shapes change with each step
            # Each set of layers that a caller sends has a plan, so the cache needs a limit.
            self._planned_layers += len(uses)
            if self._planned_layers > _MOST_PLANNED_LAYERS:
                self._plans, self._planned_layers = {}, len(uses)
            self._plans[key] = _CachedPlan(plan, weakref.ref(group), policy, uses)
        return plan

    def _count_call(
        self, engine: _C.Engine, device: torch.device, plan: _C.Plan, whole: _C.Plan, stock: int = 0
    ) -> None:
        """`whole` leaves no layer out. `stock` is the library's bytes, if its call differs."""
        stock = stock or whole.bytes_uncompressed
        self._calls += 1
        self._bytes_uncompressed += stock
        self.across_hosts.count_stock(engine.hosts, stock)
        self.was_captured |= _C.is_capturing(device)
        self.has_compressed |= plan.bytes_sent < whole.bytes_uncompressed

    def _count_sent(self, plan: _C.Plan) -> None:
        self._bytes_sent += plan.bytes_sent
        self._bytes_across_hosts += plan.bytes_across_hosts
        self.across_hosts.sent += plan.bytes_across_hosts


def _widened(coding: _C.Coding, layer: Layer, used: tuple[int, ...]) -> _C.Coding:
    """Rows in use get the bits of the unused ones, as they would within a tile of the layer."""
    bits = min(coding.bits * layer.length // max(math.prod(used), 1), MOST_BITS)
    return _C.Coding(
        coding.codec,
        coding.stochastic,
        coding.exact_tail,
        bits=bits,
        bucket_size=coding.bucket_size,
    )


def _make_plan(
    engine: _C.Engine,
    world: int,
    like: torch.Tensor,
    layout: BucketLayout,
    policy: BitPolicy,
    uses: list[int],
    as_if: Placement | None,
) -> _C.Plan:
    seed = (policy.settings.seed + layout.seed_offset) % 2**64
    codings = {layer: policy.coding(layer) for layer in layout.layers}
    use_of, pattern = dict(zip(layout.layers, uses, strict=True)), list(layout.pattern())

    def span(piece: Piece, owner: int) -> _C.Span:
        if (layer := piece.layer) is None:
            return _C.Span(piece.length, 0, _C.Coding(), owner=owner, is_left_out=True)
        coding = codings[layer]
        size = piece.length, _C.row_width_for(coding.codec, piece.sizes)
        if layout.bits_per_row:
            coding = _widened(coding, layer, piece.sizes)
        is_left_out = layer in layout.left_out
        return _C.Span(*size, coding, seed, layer.common_number, use_of[layer], owner, is_left_out)

    spans = [span(each, each.owner) for each in pattern if not layout.repeats]
    spans += [span(each, owner) for owner in range(world * layout.repeats) for each in pattern]
    collective = _C.Collective.reduce_scatter if layout.scatter else _C.Collective.all_reduce
    plan = engine.plan(spans, like, collective, as_if)
    lengths, sent = collections.Counter[Layer | None](), collections.Counter[Layer | None]()
    for piece, size in zip(pattern, plan.span_bytes, strict=False):
        lengths[piece.layer] += piece.length
        sent[piece.layer] += size
    for layer, coding in codings.items():
        if layout.bits_per_row:
            layer.wire_bits = 8 * sent[layer] / layer.length + layout.bits_per_row / layer.row_width
        elif layer not in layout.left_out:
            layer.wire_bits = 8 * sent[layer] / max(lengths[layer], 1)
        used = coding if plan.compresses else _C.Coding()
        layer.codec, layer.bits = used.codec.name, used.bits
    logger.debug("planned a bucket of %d layers: %d bytes per step", len(uses), plan.bytes_sent)
    return plan
