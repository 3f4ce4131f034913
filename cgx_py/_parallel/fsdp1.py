"""The adapter for FSDP1. Each flat parameter is a unit, whose shards cut through its layers."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch.distributed as dist
from torch import Tensor, nn

from .. import _config
from .._compression.layout import ALL, BucketLayout, Piece, cut
from .._torch_compat.fsdp1 import (
    FSDP1_MODULE,
    FlatReroute,
    FlatUnit,
    before_fsdp1_starts,
    flat_units,
    is_flattened,
    stock_reduce_scatter,
    without_fsdp1,
)
from .._torch_compat.modules import plain_name
from . import summary
from .adapter import Adapter
from .sharded import AllGather, Reduce, ShardedAdapter, Traffic
from .sharded_weights import Gathered

_ONE_OR_THE_OTHER = (
    "cgx_py.register and FSDP's register_comm_hook both take over this model's gradients: leave "
    "one of them out"
)


class Fsdp1Adapter(ShardedAdapter):
    KIND, LIBRARY, WATCHES_FORWARDS = "FSDP1", FSDP1_MODULE, True
    parts: Sequence[FlatUnit]
    _traffic: Traffic
    _yields = False  # to a hook of the script's

    @classmethod
    def find(cls, root: nn.Module) -> "Fsdp1Adapter | None":
        units = flat_units(root)
        return cls(root, units) if units else None

    @classmethod
    def watch(cls, on_model: Callable[[Adapter], None]) -> None:
        def on_root(root: nn.Module) -> None:
            try:
                found = cls.find(root)
            except RuntimeError as error:
                if _config.run_mode() == "compress":
                    raise
                return summary.explain(str(error).replace("cgx", "CGX", 1))
            if found:
                found._yields = True
                on_model(found)

        before_fsdp1_starts(on_root)

    @property
    def units(self) -> Sequence[FlatUnit]:
        return self.parts

    @property
    def title(self) -> str:
        return summary.title_of(without_fsdp1(self.model), self.KIND, self.size)

    def named_parameters(self) -> Mapping[str, Tensor]:
        wholes: dict[nn.Module, dict[str, Tensor]] = {}
        for unit in self.units:
            for (module, name), whole in unit.places.items():
                wholes.setdefault(module, {})[name] = whole
        found = {}
        for path, module in self.model.named_modules(remove_duplicate=False):
            own = nn.Module.named_parameters(module, recurse=False, remove_duplicate=False)
            ignored = {name: each for name, each in own if not is_flattened(module, name)}
            for name, each in (ignored | wholes.get(module, {})).items():
                found[plain_name(f"{path}.{name}".removeprefix("."))] = each
        return found

    def obstacle(self) -> str:
        has_hook = any(unit.has_hook for unit in self.units)
        return self._own_hook() if has_hook else ""

    def reroute(self, traffic: Traffic) -> None:
        if self.obstacle():
            raise RuntimeError(_ONE_OR_THE_OTHER)
        for unit in self.units:
            if unit.rerouted:
                unit.rerouted.undo()
        self._traffic = traffic
        for unit in filter(traffic.layers.__contains__, self.units):
            calls = _Calls(traffic, unit)
            stand_ins = calls.reduce, calls.gather, unit in traffic.gathered
            unit.reroute(FlatReroute(*stand_ins, self._before_hook, self.restore))

    def restore(self) -> None:
        for unit in self.units:
            if unit.rerouted and unit.rerouted.undo == self.restore:
                unit.reroute(None)
        self._traffic.close()

    def _own_hook(self) -> str:
        return f"the script has its own communication hook for {self.title}"

    def _before_hook(self) -> None:
        if not self._yields:
            raise RuntimeError(_ONE_OR_THE_OTHER)
        self.restore()
        summary.explain(f"{self._own_hook()}, which is left alone")


class _Layouts(NamedTuple):
    """Of a unit's gradient, while the same parameters are frozen."""

    scattered: BucketLayout
    own: BucketLayout  # this rank's shard, which its replicas have too
    frozen: list[slice]  # of that shard


class _Calls:
    """Hands one unit's collectives to a `Traffic`."""

    def __init__(self, traffic: Traffic, unit: FlatUnit) -> None:
        self._traffic, self._unit = traffic, unit
        shards = unit.shard_group
        self._rank, self._ranks = (shards.rank(), shards.size()) if shards else (0, 1)
        self._layouts = functools.lru_cache(16)(self._lay_out)

    def gather(self, output: Tensor, own: Tensor, stock: Callable[[], None]) -> dist.Work | None:
        traffic, unit, group = self._traffic, self._unit, self._unit.shard_group
        assert group
        # The cache has one dtype, and a checkpoint's gather is in full precision.
        if unit in traffic.gathered and own.dtype == unit.flat_shard[1]:
            parts = [Gathered(unit, output, own)]
            return traffic.all_gather(AllGather(parts, group, False, lambda _: stock()))
        traffic.note_gather(unit, output, group)
        stock()
        return None

    def reduce(self, run: Callable[..., None]) -> None:
        """FSDP divides before and after, so both calls are sums."""
        traffic, unit, layouts = self._traffic, self._unit, self._layouts(self._unit.trained)
        is_cleared = False

        def clear_frozen(shard: Tensor) -> None:
            """FSDP computes their gradients, and hides them. These have not travelled."""
            nonlocal is_cleared
            for place in () if is_cleared else layouts.frozen:
                shard[place].zero_()
            is_cleared = True

        def reduce_scatter(output: Tensor, whole: Tensor, group: dist.ProcessGroup) -> None:
            stock = functools.partial(stock_reduce_scatter, output, whole, group)
            if traffic.reduce_scatter(Reduce(whole, group, layouts.scattered, False, stock)):
                clear_frozen(output.copy_(whole.view(self._ranks, -1)[self._rank]))

        def all_reduce(shard: Tensor, group: dist.ProcessGroup) -> None:
            if is_cleared and not layouts.own.layers:
                return
            stock = functools.partial(dist.all_reduce, shard, group=group)
            if work := traffic.all_reduce(Reduce(shard, group, layouts.own, False, stock)):
                work.wait()
                clear_frozen(shard)

        with traffic.reducing(unit, layouts.scattered, unit.parameters, False):
            run(reduce_scatter, all_reduce)

    def _lay_out(self, trained: tuple[bool, ...]) -> _Layouts:
        layers, replicas = self._traffic.layers[self._unit], self._unit.replica_group
        pieces: list[Piece] = []
        frozen: list[slice] = []
        for index, start, place, owner in self._cuts():
            is_trained = index is not None and trained[index]
            layer = layers[index] if index is not None and is_trained else None
            pieces += cut(layer, start, place.stop - place.start, owner)
            if owner == self._rank and index is not None and not is_trained:
                follows = frozen and frozen[-1].stop == place.start
                frozen.append(slice(frozen.pop().start, place.stop) if follows else place)
        own = (each._replace(owner=ALL) for each in pieces if each.owner == self._rank)
        # Each replica rounds in its own way, so that their errors average out.
        offset = 1 + (replicas.rank() if replicas else 0)
        return _Layouts(
            BucketLayout.of_pieces(pieces)._replace(seed_offset=offset, stock_passes=1),
            BucketLayout.of_pieces(own)._replace(stock_passes=2),
            frozen,
        )

    def _cuts(self) -> Iterator[tuple[int | None, int, slice, int]]:
        """Each part of a parameter: its index, its start in that, its place in a shard, and whose
        shard that is."""
        stretches, size, at = self._unit.stretches, self._unit.shard_length, 0
        padding = size * self._ranks - sum(length for length, _ in stretches)
        for length, index in (*stretches, (padding, None)):
            first = at
            while at < first + length:
                owner, offset = divmod(at, size)
                count = min(first + length - at, size - offset)
                yield index, at - first, slice(offset, offset + count), owner
                at += count
