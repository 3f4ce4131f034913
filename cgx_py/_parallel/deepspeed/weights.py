"""Hands ZeRO's gathers of weights to a `Traffic`."""

import functools
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch.distributed as dist
from torch import Tensor

from ..._distributed.groups import resolve_group
from ..sharded import AllGather, Traffic
from ..sharded_weights import Gathered, Unit
from .units import Units
from .wrapping import Wrappers, standing_in

_Stock = Callable[..., Any]


def reroute(units: Units, traffic: Traffic, wrappers: Wrappers) -> None:
    def absent(parameters: Iterable[Any]) -> list[Unit]:
        own = (each for each in parameters if each.ds_status.name == "NOT_AVAILABLE")
        return list(filter(None, map(units.parameters.get, own)))

    def prefetch(stock: _Stock, params: Iterable[Any], *args: Any, **kwargs: Any) -> Any:
        params = sorted(params, key=lambda each: each.ds_id)
        return _Gathers(traffic, absent(params)).during(stock, params, *args, **kwargs)

    def fetch(own: Tensor, stock: _Stock, param_list: Any = None, *args: Any, **kwargs: Any) -> Any:
        params = [own] if param_list is None else list(param_list)
        return _Gathers(traffic, absent(params)).during(stock, params, *args, **kwargs)

    def after_step(unit: Unit, stock: _Stock, *args: Any) -> Any:
        return _Gathers(traffic, [unit]).during(stock, *args)

    for parameter, unit in units.parameters.items():
        if unit.shard_group and unit in traffic.layers:
            wrappers.wrap(parameter, "all_gather_coalesced", prefetch)
            wrappers.wrap(parameter, "all_gather", functools.partial(fetch, parameter))
    for group in filter(traffic.layers.__contains__, units.flat_groups):
        vars(group.buffer).setdefault("cgx_gather", _gather_one_by_one())
        wrappers.wrap(group.buffer, "cgx_gather", functools.partial(after_step, group))


@functools.cache
def _gather_one_by_one() -> _Stock:
    """Lets ZeRO-1 and 2's buffers each have a method that gathers it. Returns the stock one."""
    module: Any = sys.modules["deepspeed.runtime.utils"]
    stock: _Stock = module.all_gather_into_tensor_dp_groups

    def gather(buffers: Sequence[Tensor], partitions: Any, groups: Any) -> None:
        for buffer, own, group in zip(buffers, partitions, groups, strict=False):
            getattr(buffer, "cgx_gather", stock)([buffer], [own], [group])

    module.all_gather_into_tensor_dp_groups = gather
    return stock


class _Gathers:
    """The calls that one of DeepSpeed's methods makes for these units. It is also their work.

    They start together, at the first wait or once the method returns, since the cache takes a few
    round trips for each start. Each wait is for all, since some versions wait only for the last.
    """

    def __init__(self, traffic: Traffic, units: list[Unit]) -> None:
        self._traffic, self._units = traffic, dict.fromkeys(units)
        self._parts: list[Gathered] = []
        self._stock: list[Callable[[], dist.Work]] = []
        self._works: list[tuple[dist.Work, list[Gathered]]] = []  # which need their tensors

    def during(self, method: _Stock, *args: Any, **kwargs: Any) -> Any:
        with standing_in(allgather_fn=self._add, all_gather_into_tensor=self._add):
            result = method(*args, **kwargs)
        self._start()
        return result

    def wait(self) -> None:
        self._start()
        for work, _ in self._works:
            work.wait()
        self._works = []

    def _add(
        self, stock: _Stock, output: Tensor, own: Tensor, group: Any, async_op: bool = False
    ) -> Any:
        peers = resolve_group(group)
        parts = self._parts_of(output, own, peers)
        if self._parts and (not parts or self._parts[0].unit.shard_group is not peers):
            self._start()
        call = functools.partial(stock, output, own, group=group, async_op=True)
        if parts and all(each.unit in self._traffic.gathered for each in parts):
            self._parts += parts
            self._stock.append(call)
        else:
            for each in parts:
                self._traffic.note_gather(each.unit, each.output, peers)
            self._works.append((call(), parts))
        return self if async_op else self.wait()

    def _parts_of(self, output: Tensor, own: Tensor, peers: dist.ProcessGroup) -> list[Gathered]:
        """The next units with its dtype. Were they others, the cache would only save less."""
        parts, start, rows = [], 0, output.view(peers.size(), -1)
        for unit in self._units:
            assert unit.flat_shard
            length, dtype = unit.flat_shard
            if unit.shard_group is peers and dtype == own.dtype and length:
                place = slice(start, start := start + length)
                parts.append(Gathered(unit, rows[:, place], own.view(-1)[place]))
                if start >= own.numel():
                    break
        if start != own.numel():
            return []
        for each in parts:
            del self._units[each.unit]
        return parts

    def _start(self) -> None:
        parts, calls, self._parts, self._stock = self._parts, self._stock, [], []

        def stock(async_op: bool) -> None:
            self._works += [(call(), parts) for call in calls]
            if not async_op:
                self.wait()

        group = parts[0].unit.shard_group if parts else None
        if group and (work := self._traffic.all_gather(AllGather(parts, group, True, stock))):
            self._works.append((work, parts))
