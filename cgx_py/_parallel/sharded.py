"""What all kinds of sharded training share: they reduce-scatter, all-reduce and all-gather.

An adapter describes each such call and hands it to a `Traffic`. The one here compresses it, and
that of `--measure` makes its trials.
"""

import abc
import contextlib
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import ClassVar, NamedTuple, Protocol

import torch.distributed as dist
from torch import Tensor

from .. import _C, _config
from .._arguments import whole_number
from .._compression.compressor import Compressor
from .._compression.layers import Layer, Layers
from .._compression.layout import BucketLayout
from .._compression.preload import Call
from .._compression.replicas import number_by_name
from .._config import EXACT_BITS, Settings
from .._distributed.claims import claim
from .._distributed.exact import exact
from .._vq.sync import sync_groups_for_hook
from . import summary
from .adapter import Adapter, Options
from .sharded_weights import Gathered, ShardedWeights, Unit
from .state import CGXState


class Reduce(NamedTuple):
    buffer: Tensor
    group: dist.ProcessGroup
    layout: BucketLayout
    average: bool
    stock: Callable[[], dist.Work | None]  # makes the call as the library would have


class AllGather(NamedTuple):
    parts: Sequence[Gathered]  # several only where `QUANTIZES_WEIGHTS` is off
    group: dist.ProcessGroup
    async_op: bool
    stock: Callable[[bool], dist.Work | None]  # takes `async_op`
    lends: bool = False  # a CPU's output is only read, so it may become a view of the cache


class Traffic(Protocol):
    """Takes a model's collectives.

    Attributes:
        layers: of each unit to reroute, in the order of its parameters.
        gathered: the units whose gathers it takes. It only wants to hear of the others'.
    """

    layers: dict[Unit, list[Layer]]
    gathered: Collection[Unit]

    def reducing(
        self, unit: Unit, layout: BucketLayout, parameters: Sequence[Tensor], skips_replicas: bool
    ) -> contextlib.AbstractContextManager[None]:
        """Surrounds the calls for one buffer of gradients. An optimizer holds `parameters`."""

    def reduce_scatter(self, call: Reduce) -> bool:
        """Returns whether this rank's values in the buffer are the result. If not, `stock` ran."""

    def all_reduce(self, call: Reduce) -> dist.Work | None:
        """In place. If the layout scatters, only the owners need get the result."""

    def all_gather(self, call: AllGather) -> dist.Work | None:
        """A work that comes back needs its wait, also without `async_op`."""

    def note_gather(self, unit: Unit, output: Tensor, group: dist.ProcessGroup) -> None:
        """For one that did not go through `all_gather`."""

    def close(self) -> None:
        """Frees its memory, once it gets no more calls."""


class ShardedAdapter(Adapter):
    """Its parts are its units."""

    QUANTIZES_WEIGHTS: ClassVar[bool] = False  # which needs a shard of each layer on each rank

    @property
    @abc.abstractmethod
    def units(self) -> Sequence[Unit]:
        """It may raise as `reroute` does."""

    @abc.abstractmethod
    def reroute(self, traffic: Traffic) -> None:
        """First restores any other adapter that has one of its units.

        Raises:
            RuntimeError: for a version of the library that it does not know, before any change.
        """

    @abc.abstractmethod
    def restore(self) -> None:
        """Leaves all calls to the library again, and closes the traffic."""

    def new_state(self, options: Options) -> CGXState:
        for name in ("codebooks", "post_local_sgd"):
            if getattr(options, name) is not None:
                raise ValueError(
                    f"{name} is for DDP, and this model is under {self.KIND}: leave it out"
                )
        if options.grad_scaler is not None:
            warnings.warn(
                f"grad_scaler has no effect under {self.KIND}, where CGX keeps nothing that "
                "depends on the loss scale: leave it out",
                stacklevel=4,
            )
        if options.model is not None:
            self.model = options.model
        settings = _config.read_fixed(options.compression_params, self.KIND)
        if not self.QUANTIZES_WEIGHTS:
            why = f"is for FSDP2, and under {self.KIND} only weight_cache compresses the weights"
            settings = _config.without(settings, "weight_bits", why)
        size = whole_number("layer_min_size", options.layer_min_size, 0)
        layers = Layers(self.named_parameters())
        compressor = Compressor(settings, layers, size, options.layers, fixed_bits_for=self.KIND)
        return CGXState._around(compressor, self.title)

    def calls(self, settings: Settings) -> Iterator[Call]:
        return calls_of(self.units, settings)

    def install(self, state: CGXState) -> None:
        self.reroute(_Compressed(state, self.units))
        state._codebooks = sync_groups_for_hook(self.model, None)
        for unit in self.units:
            for group in groups_of(unit):
                claim(group)
        summary.note_rank()


def groups_of(unit: Unit) -> list[dist.ProcessGroup]:
    return [each for each in (unit.shard_group, unit.replica_group) if each is not None]


def layers_of(units: Iterable[Unit], layers: Layers) -> dict[Unit, list[Layer]]:
    """`layers` then forgets the parameters, which the library may swap for others and free."""
    found = {unit: [layers.find(each.parameter) for each in unit.describe()] for unit in units}
    for layer in (layer for own in found.values() for layer in own):
        layer.agreed_number = number_by_name(layer.key)  # ranks may differ in others, like experts
    layers.forget_values()
    return found


def calls_of(units: Iterable[Unit], settings: Settings) -> Iterator[Call]:
    codes_weights = settings.weight_bits != EXACT_BITS and not settings.weight_cache
    for unit in units:
        shards, replicas, device = unit.shard_group, unit.replica_group, unit.device
        for each in unit.describe():
            own, is_trained = each.parameter.dtype, each.parameter.requires_grad
            if shards is not None and codes_weights and each.gathered_dtype:
                yield Call(_C.Collective.all_gather, shards, device, each.gathered_dtype, own)
            if shards is not None and is_trained:
                yield Call(_C.Collective.reduce_scatter, shards, device, each.reduced_dtype, own)
            if replicas is not None and is_trained:
                yield Call(_C.Collective.all_reduce, replicas, device, each.reduced_dtype, own)


class _Compressed:
    """The `Traffic` of a registered model."""

    def __init__(self, state: CGXState, units: Sequence[Unit]) -> None:
        self._state, self._compressor = state, (compressor := state._compressor)
        self.layers = layers_of(units, compressor.layers)
        settings = compressor.policy.settings
        self._weights = ShardedWeights(compressor.policy, self.layers, settings, compressor.weights)
        takes_gathers = settings.weight_cache or settings.weight_bits != EXACT_BITS
        self.gathered: Collection[Unit] = set(self._weights.gathers) if takes_gathers else ()
        self._used: dict[dist.ProcessGroup, None] = {}  # by compressed calls, in their order

    @contextlib.contextmanager
    def reducing(
        self, unit: Unit, layout: BucketLayout, parameters: Sequence[Tensor], skips_replicas: bool
    ) -> Iterator[None]:
        yield
        if not skips_replicas:  # which may accumulate different numbers of passes
            self._compressor.advance(layout)
        if self._used and not self._state._is_announced:
            self._state._announce(self._used, unit.device)
            has_peers = any(each.size() > 1 for each in self._used)
            if self._weights.settings.weight_cache and has_peers and not self.gathered:
                warnings.warn(
                    "weight_cache has no effect on a model that gathers no weights, as under "
                    "NO_SHARD or at ZeRO's stage 0: leave it out",
                    stacklevel=1,
                )

    def reduce_scatter(self, call: Reduce) -> bool:
        if work := self._start(call):
            work.wait()
            return True
        call.stock()
        return False

    def all_reduce(self, call: Reduce) -> dist.Work | None:
        if work := self._start(call):
            return work
        with exact():
            return call.stock()

    def _start(self, call: Reduce) -> dist.Work | None:
        if not (call.layout.layers and self._compressor.takes(call.buffer)):
            self._compressor.count_exact(call.group, call.buffer, call.layout)
            return None
        self._used[call.group] = None
        return self._compressor.reduce_shards(call.group, call.buffer, call.layout, call.average)

    def all_gather(self, call: AllGather) -> dist.Work | None:
        weights, first = self._weights, call.parts[0]
        # A smaller group gathers only what forward has seen.
        is_whole = call.group is first.unit.shard_group
        work = weights.start(call.parts, call.lends) if is_whole else None
        if work is None:
            for each in call.parts:
                weights.count_exact(each.output, call.group)
            return call.stock(call.async_op)
        if call.async_op or weights.settings.weight_cache or first.output.is_cpu:
            return work  # its wait blocks the host, so it is left until the weights are needed
        work.wait()
        return None

    def note_gather(self, unit: Unit, output: Tensor, group: dist.ProcessGroup) -> None:
        self._weights.count_exact(output, group)
        if unit in self.gathered and not unit.flat_shard:
            warnings.warn(
                "set_custom_all_gather has turned weight_cache and weight_bits off for a module: "
                "call it before compress_fsdp, which keeps its allocator",
                stacklevel=1,
            )

    def close(self) -> None:
        self._weights.close()
