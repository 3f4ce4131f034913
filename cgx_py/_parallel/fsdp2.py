"""The adapter for FSDP2 and HSDP. Each of its parameter groups is a unit."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from .._compression.layout import BucketLayout
from .._torch_compat.fsdp import (
    FSDP_STATE_MODULE,
    ParameterGroup,
    ReduceCall,
    before_fsdp_starts,
    fsdp_parameter_groups,
)
from .adapter import Adapter
from .sharded import AllGather, Reduce, ShardedAdapter, Traffic
from .sharded_weights import Gathered


class Fsdp2Adapter(ShardedAdapter):
    KIND, LIBRARY, WATCHES_FORWARDS = "FSDP2", FSDP_STATE_MODULE, True
    QUANTIZES_WEIGHTS = True
    parts: Sequence[ParameterGroup]
    _traffic: Traffic

    @classmethod
    def find(cls, root: nn.Module) -> "Fsdp2Adapter | None":
        groups = list(dict.fromkeys(fsdp_parameter_groups(root)))
        return cls(root, groups) if groups else None

    @classmethod
    def watch(cls, on_model: Callable[[Adapter], None]) -> None:
        before_fsdp_starts(lambda root: on_model(found) if (found := cls.find(root)) else None)

    @property
    def units(self) -> Sequence[ParameterGroup]:
        return self.parts

    def obstacle(self) -> str:
        if any(unit.has_custom_reduce for unit in self.units):
            return f"the script has its own reduce-scatter for {self.title}"
        return ""

    def reroute(self, traffic: Traffic) -> None:
        for unit in self.units:
            if unit.undo:
                unit.undo()
        self._traffic = traffic
        for unit in filter(traffic.layers.__contains__, self.units):
            unit.reroute_reduce(functools.partial(_reduce, traffic, unit))
            unit.watch_gathers(functools.partial(_note_gather, traffic, unit))
            if unit in traffic.gathered:
                unit.all_gather = _AllGather(traffic, unit, unit.all_gather)
            unit.undo = self.restore

    def restore(self) -> None:
        for unit in self.units:
            if unit.undo == self.restore:
                unit.undo = None
                unit.reroute_reduce(None)
                unit.watch_gathers(None)
                if isinstance(unit.all_gather, _AllGather):
                    unit.all_gather = unit.all_gather.stock
        self._traffic.close()


def _reduce(traffic: Traffic, unit: ParameterGroup, call: ReduceCall) -> Any:
    layers, replicas = traffic.layers[unit], call.replica_group
    layout = BucketLayout(tuple(layers[place] for place in call.places), call.shapes)
    # Each replica rounds in its own way, so that their errors average out.
    scattered = layout._replace(scatter=True, seed_offset=1 + (replicas.rank() if replicas else 0))
    with traffic.reducing(unit, layout, call.parameters, call.skips_replicas):
        return call.run(
            _ReduceScatter(traffic, scattered, call.reduce_scatter, call.divisor),
            replicas and _Replicas(traffic, layout, replicas),
        )


def _note_gather(
    traffic: Traffic, unit: ParameterGroup, output: Tensor, group: dist.ProcessGroup
) -> None:
    if not isinstance(unit.all_gather, _AllGather):
        traffic.note_gather(unit, output, group)


@dataclasses.dataclass
class _ReduceScatter:
    """Stands in for FSDP's `ReduceScatter` in one call."""

    traffic: Traffic
    layout: BucketLayout
    stock: Any
    divisor: float | None

    def allocate(self, *args: Any, **kwargs: Any) -> Any:
        return self.stock.allocate(*args, **kwargs)

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, group: Any, op: Any) -> None:
        def stock() -> None:
            self.stock(output_tensor=output_tensor, input_tensor=input_tensor, group=group, op=op)

        call = Reduce(input_tensor, group, self.layout, op == dist.ReduceOp.AVG, stock)
        if self.traffic.reduce_scatter(call):
            output_tensor.copy_(input_tensor.view(group.size(), -1)[group.rank()])
            if self.divisor and op == dist.ReduceOp.PREMUL_SUM:
                output_tensor.div_(self.divisor)


@dataclasses.dataclass(eq=False)
class _Replicas:
    """Stands in for the group of HSDP's all-reduce in one call."""

    traffic: Traffic
    layout: BucketLayout
    group: dist.ProcessGroup

    def __getattr__(self, name: str) -> Any:
        return getattr(self.group, name)

    def allreduce(self, tensors: list[Tensor], options: Any) -> dist.Work | None:
        (buffer,), average = tensors, options.reduceOp == dist.ReduceOp.AVG
        stock = functools.partial(self.group.allreduce, tensors, options)
        return self.traffic.all_reduce(Reduce(buffer, self.group, self.layout, average, stock))


@dataclasses.dataclass
class _AllGather:
    """Stands in for FSDP's `AllGather` of one unit."""

    traffic: Traffic
    unit: ParameterGroup
    stock: Any

    def allocate(self, *args: Any, **kwargs: Any) -> Any:
        return self.stock.allocate(*args, **kwargs).view(-1)  # which the cache may point elsewhere

    def __call__(
        self, output_tensor: Tensor, input_tensor: Tensor, group: Any, async_op: bool = False
    ) -> Any:
        def stock(is_async: bool) -> Any:
            tensors = {"output_tensor": output_tensor, "input_tensor": input_tensor}
            return self.stock(**tensors, group=group, async_op=is_async)

        parts = [Gathered(self.unit, output_tensor, input_tensor)]
        return self.traffic.all_gather(AllGather(parts, group, async_op, stock, lends=True))
