"""Finds the layers in DeepSpeed's buckets of gradients, and hands the calls to a `Traffic`."""

import bisect
import collections
import functools
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import Tensor

from ..._compression.layers import Layer
from ..._compression.layout import ALL, BucketLayout, Piece, cut
from ..._compression.replicas import may_have_replicas
from ..._distributed.groups import resolve_group
from ..sharded import Reduce, Traffic
from .units import Parameter, Units
from .wrapping import Wrappers, standing_in

_STAGE_3 = "_DeepSpeedZeroOptimizer_Stage3__"
_Stock = Callable[..., Any]
# Parameters with their gradients. Padding has None for the former.
_Gradients = Iterable[tuple[Tensor | None, Tensor | None]]


class _Stretch(NamedTuple):
    parameter: Tensor | None
    start: int
    length: int
    owner: int


def reroute(engine: Any, units: Units, traffic: Traffic, wrappers: Wrappers) -> None:
    reducer, optimizer = _Reducer(engine, units, traffic), engine.optimizer
    wrappers.wrap(engine, "allreduce_bucket", reducer.of_engine)
    if hasattr(optimizer, "allreduce_and_scatter"):
        wrappers.wrap(optimizer, "allreduce_and_scatter", reducer.note_owners)
        wrappers.wrap(optimizer, "allreduce_bucket", reducer.of_slices)
        wrappers.wrap(optimizer, "gradient_reduction_w_predivide", reducer.of_bucket)
    elif hasattr(optimizer, f"{_STAGE_3}avg_scatter_grads"):
        wrappers.wrap(optimizer, f"{_STAGE_3}avg_scatter_grads", reducer.of_partitions)
        wrappers.wrap(optimizer, f"{_STAGE_3}avg_scatter_contiguous_grads", reducer.of_bucket)


class _Reducer:
    """Its public methods each wrap one of DeepSpeed's."""

    def __init__(self, engine: Any, units: Units, traffic: Traffic) -> None:
        self._engine, self._optimizer, self._traffic = engine, engine.optimizer, traffic
        self._units: dict[Tensor | None, Parameter] = {
            parameter: unit
            for parameter, unit in units.parameters.items()
            if unit in traffic.layers
        }
        self._owners: dict[int, int] = {}  # of the slices that are being sent, by their ids
        self._partitioned = functools.lru_cache(1024)(self._layout_of_partitions)

    def of_engine(self, stock: _Stock, bucket: list[Tensor], *args: Any, **kwargs: Any) -> Any:
        """Stage 0, and stage 1 with bf16 weights and fp32 gradients."""
        gradients: _Gradients = ((each, each.grad) for each in self._engine.module.parameters())
        if hasattr(self._optimizer, "fp32_groups_gradients_flat"):
            gradients = self._in_fp32_buffers()
        with self._reducing(_locate(bucket, [ALL] * len(bucket), gradients)):
            return stock(bucket, *args, **kwargs)

    def note_owners(self, stock: _Stock, bucket: list[Any], *args: Any, **kwargs: Any) -> Any:
        """Stages 1 and 2 all-reduce slices, of which each rank then keeps only its own."""
        if may_have_replicas(resolve_group(kwargs["process_group"])):
            kwargs["numel_per_bucket"] = sys.maxsize  # so that no layer is split between calls
        for ranks, values, *_ in bucket:
            first, *others = ranks if isinstance(ranks, frozenset) else [ranks]
            self._owners[id(values)] = ALL if others else first
        try:
            return stock(bucket, *args, **kwargs)
        finally:
            self._owners = {}

    def of_slices(self, stock: _Stock, bucket: list[Tensor], *args: Any, **kwargs: Any) -> Any:
        rank = ALL if kwargs.get("rank") is None else kwargs["rank"]
        owners = [self._owners.get(id(each), rank) for each in bucket]
        with self._reducing(_locate(bucket, owners, self._in_buckets())):
            return stock(bucket, *args, **kwargs)

    def of_bucket(self, stock: _Stock, bucket: Tensor, *args: Any, **kwargs: Any) -> Any:
        """Stages 1 to 3 without `reduce_scatter`."""
        with self._reducing(_locate([bucket], [ALL], self._in_buckets())):
            return stock(bucket, *args, **kwargs)

    def of_partitions(self, stock: _Stock, parameters: list[Tensor], *args: Any) -> Any:
        """Stage 3, whose output lies in the buffer."""

        def reduce_scatter(call: _Stock, output: Tensor, buffer: Tensor, **options: Any) -> None:
            group, units = resolve_group(options["group"]), list(map(self._units.get, parameters))
            layout = self._partitioned(tuple(units), group.size())
            stock = functools.partial(call, output, buffer, **options)
            self._send(parameters[0], Reduce(buffer, group, layout, False, stock))

        with standing_in(reduce_scatter_fn=reduce_scatter):
            return stock(parameters, *args)

    def _in_buckets(self) -> _Gradients:
        """Not all parameters, since one that was sent earlier may still point into the bucket."""
        for bucket in self._optimizer.ipg_buckets.values():
            if groups := getattr(self._optimizer, "bit16_groups", None):  # at stages 1 and 2
                parameters = (groups[group][index] for group, index, _ in bucket.params)
                yield from zip(parameters, bucket.grads, strict=True)
            else:
                yield from ((each, each.grad) for each in bucket.params)

    def _in_fp32_buffers(self) -> _Gradients:
        optimizer = self._optimizer
        for index, buffer in enumerate(optimizer.fp32_groups_gradients_flat):
            gradients = optimizer.fp32_groups_gradients[index]
            yield from zip(optimizer.bf16_groups[index], gradients, strict=True)
            yield None, buffer[sum(each.numel() for each in gradients) :]

    def _reducing(self, stretches: Sequence[_Stretch]) -> Any:
        def reduce(call: _Stock, buffer: Tensor, *to: int, group: Any) -> None:
            peers, stock = resolve_group(group), functools.partial(call, buffer, *to, group=group)
            layout = self._layout(stretches, peers)._replace(stock_passes=1 if to else 2)
            first = stretches[0].parameter if stretches else None
            self._send(first, Reduce(buffer, peers, layout, False, stock))

        return standing_in(all_reduce=reduce, reduce=reduce)

    def _send(self, first: Tensor | None, call: Reduce) -> None:
        if (unit := self._units.get(first)) is None:
            call.stock()
            return
        with self._traffic.reducing(unit, call.layout, (), skips_replicas=False):
            if work := self._traffic.all_reduce(call):
                work.wait()

    def _layer(self, parameter: Tensor | None) -> Layer | None:
        return None if parameter is None else self._traffic.layers[self._units[parameter]][0]

    def _layout(self, stretches: Sequence[_Stretch], group: dist.ProcessGroup) -> BucketLayout:
        """It has no layers, and so stays exact, if the bucket holds anything unknown."""
        if not all(each.parameter is None or each.parameter in self._units for each in stretches):
            return BucketLayout(())
        # Other groups may hold the same layer, cut elsewhere, and must get the same result.
        if may_have_replicas(group) or not _gains_by_scattering(stretches, group.size()):
            stretches = _for_all(stretches)
        pieces = (cut(self._layer(each.parameter), *each[1:]) for each in stretches)
        return BucketLayout.of_pieces(piece for own in pieces for piece in own)

    def _layout_of_partitions(self, units: Sequence[Parameter | None], ranks: int) -> BucketLayout:
        """Each rank's part has an equal stretch of every parameter, padded."""
        layers = [self._traffic.layers[each][0] for each in units if each]

        def pieces() -> Iterator[Piece]:
            for rank in range(ranks):
                for layer in layers:
                    size = -(-layer.length // ranks)
                    length = min(size, max(layer.length - rank * size, 0))
                    yield from cut(layer, rank * size, length, rank)
                    yield from cut(None, 0, size - length, rank)

        return BucketLayout.of_pieces(pieces() if len(layers) == len(units) else ())


def _locate(tensors: Sequence[Tensor], owners: Sequence[int], known: _Gradients) -> list[_Stretch]:
    """By their addresses, as views of those gradients. It finds nothing unless it finds all."""
    found = {
        gradient.data_ptr(): (parameter, gradient.numel())
        for parameter, gradient in known
        if gradient is not None and not gradient.is_sparse and gradient.numel()
    }
    addresses, stretches = sorted(found), []
    for tensor, owner in zip(tensors, owners, strict=True):
        address, left = tensor.data_ptr(), tensor.numel()
        while left:
            if not (place := bisect.bisect(addresses, address)):
                return []
            parameter, size = found[addresses[place - 1]]
            start = (address - addresses[place - 1]) // tensor.itemsize
            if (length := min(size - start, left)) <= 0:
                return []
            stretches.append(_Stretch(parameter, start, length, owner))
            address, left = address + length * tensor.itemsize, left - length
    return stretches


def _gains_by_scattering(stretches: Sequence[_Stretch], ranks: int) -> bool:
    """A rank that owns over twice its share would receive more than in an all-reduce."""
    shares = collections.Counter[int]()
    for each in stretches:
        shares[each.owner] += each.length
    return ALL not in shares and ranks * max(shares.values(), default=0) <= 2 * shares.total()


def _for_all(stretches: Sequence[_Stretch]) -> list[_Stretch]:
    """Without owners, and so with each layer in one stretch."""
    joined: list[_Stretch] = []
    for parameter, start, length, _ in stretches:
        if joined and joined[-1].parameter is parameter and sum(joined[-1][1:3]) == start:
            start, length = joined[-1].start, joined.pop().length + length
        joined.append(_Stretch(parameter, start, length, ALL))
    return joined
