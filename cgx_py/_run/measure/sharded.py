"""The `Traffic` of a sharded model until the trials are over."""

import contextlib
from collections.abc import Callable, Collection, Iterator, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from ..._compression.layers import Layers
from ..._compression.layout import BucketLayout
from ..._compression.policy import LAYER_MIN_SIZE, BitPolicy
from ..._compression.preload import Call
from ..._compression.weights.traffic import WeightTraffic
from ..._config import EXACT_BITS
from ..._distributed.groups import engine_for
from ..._parallel.sharded import AllGather, Reduce, ShardedAdapter, calls_of, groups_of, layers_of
from ..._parallel.sharded_weights import ShardedWeights, Unit
from ..._torch_compat.autograd import after_backward
from .clock import Clock
from .peers import Peers, describe
from .shadows import Compressors, set_up, settings_for


class ShardedTrials:
    """Its steps go by the units on the largest mesh. Others, such as a model's experts, follow if
    their ranks are among those."""

    def __init__(self, adapter: ShardedAdapter, clock_for: Callable[[Peers], Clock]) -> None:
        peers_of = {unit: Peers(groups_of(unit), unit.device) for unit in adapter.units}
        self._peers = widest = max(peers_of.values(), key=lambda peers: peers.size)
        self.adapter, self.clock = adapter, clock_for(widest)
        self._size = adapter.size
        self._layers = Layers(adapter.named_parameters())
        units = [each for each, own in peers_of.items() if own.groups and widest.includes(own)]
        self.layers = layers_of(units, self._layers)
        self.gathered: Collection[Unit] = {
            each for each in units if each.shard_group and each.shard_group.size() > 1
        }
        self._groups = list(dict.fromkeys(each for unit in units for each in peers_of[unit].groups))
        leaders = (each for each in units if peers_of[each].groups == widest.groups)
        self._senders = {each: self.clock.new_sender() for each in leaders}
        self._compressors: Compressors | None = None  # until they are set up
        self._weights: ShardedWeights | None = None
        self._without_cache: set[dist.ProcessGroup] = set()

    @property
    def cache_bytes(self) -> int:
        return self._weights.traffic.cached if self._weights else 0

    @contextlib.contextmanager
    def reducing(
        self, unit: Unit, layout: BucketLayout, parameters: Sequence[Tensor], skips_replicas: bool
    ) -> Iterator[None]:
        clock = self.clock
        clock.give_up_in_capture(self._peers.device)
        # Replicas that accumulate without an all-reduce need not make the same number of passes.
        sender = None if skips_replicas else self._senders.get(unit)
        if sender is not None and self._compressors is None and clock.compresses:
            self._compressors = self._set_up()
        yield
        compressor = (self._compressors or {}).get(clock.trial.gradients)
        if compressor and not skips_replicas:
            compressor.advance(layout)
        if sender is not None and not clock.has_ended:
            after_backward(lambda: clock.note_send(sender, self._peers, self._size, parameters)())

    def reduce_scatter(self, call: Reduce) -> bool:
        if self.clock.trial.gradients == EXACT_BITS:
            call.stock()
        else:
            with self.clock.stopped(call.group, call.buffer.device):
                call.stock()
            self._send_shadow(call, call.buffer)
        return False

    def all_reduce(self, call: Reduce) -> dist.Work | None:
        if self.clock.trial.gradients == EXACT_BITS:
            return call.stock()
        with self.clock.stopped(call.group, call.buffer.device):
            copy = call.buffer.clone()
            size = call.layout.stock_bytes(copy.nbytes, call.group.size())
            with self.clock.sending("gradients", size, copy.device):
                if work := call.stock():
                    work.wait()
        self._send_shadow(call, copy)
        return work

    def all_gather(self, call: AllGather) -> dist.Work | None:
        clock, device = self.clock, call.parts[0].own.device
        clock.give_up_in_capture(device)
        if clock.trial.caches and (work := self._start_cached(call)):
            return work
        if clock.trial.has_weights:
            return call.stock(call.async_op)
        size = sum(each.own.nbytes for each in call.parts) * (call.group.size() - 1)
        with clock.stopped(call.group, device), clock.sending("weights", size, device):
            return call.stock(False)

    def note_gather(self, unit: Unit, output: Tensor, group: dist.ProcessGroup) -> None:
        """It counts as computing."""

    def close(self) -> None:
        if self._weights:
            self._weights.close()

    def _send_shadow(self, call: Reduce, values: Tensor) -> None:
        compressor = (self._compressors or {}).get(self.clock.trial.gradients)
        if compressor and call.layout.layers and compressor.takes(values):
            compressor.reduce_shards(call.group, values, call.layout, average=True).wait()

    def _start_cached(self, call: AllGather) -> dist.Work | None:
        """Collective. The cache is lossless, so it serves the step itself. None if it cannot."""
        group, first = call.group, call.parts[0]
        if group is not first.unit.shard_group or group in self._without_cache:
            return None
        try:
            settings = settings_for(4, caches=True)
            if not any(engine_for(group, first.own.device, settings).hosts):
                return None
            if self._weights is None:
                policy = BitPolicy(settings, LAYER_MIN_SIZE, {}, self._layers)
                self._weights = ShardedWeights(policy, self.layers, settings, WeightTraffic())
            work = self._weights.start(call.parts, call.lends)
        except (MemoryError, ValueError, dist.DistError) as error:  # on all ranks of `group`
            self._without_cache.add(group)
            self.clock.cache_problem = describe(error)
            return None
        self.clock.has_cached = True
        return work

    def _set_up(self) -> Compressors:
        def allocate() -> None:
            """Two gathers can be under way, and a GPU's cache takes two copies of each's shard."""
            sizes = [sum(at.padded_shard.numel() for at in each.describe()) for each in self.layers]
            sizes += [unit.flat_shard[0] for unit in self.layers if unit.flat_shard]
            torch.empty(4 * max(sizes), dtype=torch.float32, device=self._peers.device)

        def calls() -> Iterator[Call]:  # once the settings are known to be good
            yield from calls_of(self.layers, settings_for(4))

        return set_up(self.clock, self._peers, self._groups, self._layers, allocate, calls())
