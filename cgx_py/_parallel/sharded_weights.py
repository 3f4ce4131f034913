"""Gathers a sharded model's weights through the cache, or with fewer bits."""

import collections
import itertools
import warnings
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .. import _C
from .._compression.compressor import cannot_capture
from .._compression.layers import Layer
from .._compression.policy import BitPolicy
from .._compression.weights.cache import CachedModule, Request, WeightCache
from .._compression.weights.host_memory import aligned
from .._compression.weights.layout import ShardedLayer, ShardLayout, bytes_of, flat_layout
from .._compression.weights.quantized import QuantizedGather, coded_type
from .._compression.weights.traffic import WeightTraffic
from .._config import EXACT_BITS, Settings
from .._distributed.groups import engine_for
from .._torch_compat.fsdp import ShardedParameter
from .._vq.synced_module import SyncedModule

_READ_WEIGHTS_AS_THEY_ARE = {
    each.forward for each in (nn.Linear, nn.Embedding, nn.Conv1d, nn.Conv2d, nn.Conv3d)
}


class Unit(Protocol):
    """Parameters whose weights are gathered together, and whose gradients are reduced together.

    Attributes:
        shard_group: the ranks that each hold a part of them. None if they are not sharded.
        replica_group: the ranks that hold the same part. None if there is only one.
    """

    shard_group: dist.ProcessGroup | None
    replica_group: dist.ProcessGroup | None
    device: torch.device

    @property
    def flat_shard(self) -> tuple[int, torch.dtype] | None:
        """The length and dtype of a rank's part of a gather, if the parts are cut without regard to
        the parameters. Their shards' shapes are not used then."""

    def describe(self) -> list[ShardedParameter]:
        """In their order in a rank's part of a buffer: each one's module, the parameter itself, the
        shape of its padded shard, and the dtypes in which it is gathered and reduced."""


class Gathered(NamedTuple):
    """One unit's part of an all-gather."""

    unit: Unit
    output: Tensor  # each rank's shard in turn: flat, or as rows that may lie apart
    own: Tensor  # flat, and it may lie in `output`


def _holds_real_weights(each: ShardedParameter) -> bool:
    """A frozen float tensor may hold anything, such as QLoRA's packed 4-bit codes."""
    if each.parameter.requires_grad:
        return True
    module, weight = each.module, each.parameter
    forward = getattr(module.forward, "__func__", None)
    if getattr(module, "weight", None) is not weight or forward not in _READ_WEIGHTS_AS_THEY_ARE:
        return False
    return not isinstance(module, nn.Linear) or weight.size(1) == module.in_features


class ShardedWeights:
    """A model's all-gathers.

    Args:
        layers: each unit's, in the order of its parameters.
    """

    def __init__(
        self,
        policy: BitPolicy,
        layers: dict[Unit, list[Layer]],
        settings: Settings,
        traffic: WeightTraffic,
    ) -> None:
        self.settings, self.traffic = settings, traffic
        if settings.weight_cache and settings.weight_bits != EXACT_BITS:
            warnings.warn(
                f"weight_bits={settings.weight_bits} has no effect beside weight_cache, which "
                "sends the weights' changes without loss, in about as few bytes: leave it out",
                stacklevel=1,
            )
        self._caches: dict[dist.ProcessGroup, WeightCache | None] = {}
        self.gathers: dict[Unit, Gather] = {}
        numbers = collections.defaultdict[dist.ProcessGroup, Iterator[int]](itertools.count)
        for unit, own in layers.items():
            if (peers := unit.shard_group) is not None:
                number = next(numbers[peers])
                allowed = [(each, policy.may_quantize_weights(each)) for each in own]
                self.gathers[unit] = Gather(self, number, unit, peers, allowed)

    def close(self) -> None:
        """Frees the cache now. It is part of a cycle, which the collector may leave for long."""
        for gather in self.gathers.values():
            gather.cached = None
        self.gathers, self._caches = {}, {}

    def start(self, parts: Sequence[Gathered], lends: bool) -> dist.Work | None:
        """Collective, for units of one group. None leaves the gather to the library."""
        gathers, device = [self.gathers[each.unit] for each in parts], parts[0].own.device
        if self.settings.weight_cache and _C.is_capturing(device):
            raise cannot_capture("weight_cache", "turn it off")
        for gather, part in zip(gathers, parts, strict=True):
            gather.prepare(part.own)
        if self.settings.weight_cache and (cache := self.cache_for(gathers[0].peers, device)):
            pairs = zip(gathers, parts, strict=True)
            requests = [Request(each.cached, *part[1:]) for each, part in pairs if each.cached]
            return cache.start(requests, lends)
        if (quantized := gathers[0].quantized) and not _C.ExactScope.active():
            (part,) = parts
            return quantized.start(part.output)
        return None

    def count_exact(self, output: Tensor, peers: dist.ProcessGroup) -> None:
        sent = output.nbytes // peers.size() * (peers.size() - 1)
        self.traffic.count(sent, sent)

    def cache_for(self, peers: dist.ProcessGroup, device: torch.device) -> WeightCache | None:
        """Collective the first time. None within one host, where no link is slow."""
        if peers not in self._caches:
            cache = None
            if any(hosts := engine_for(peers, device, self.settings).hosts):
                layouts = (each.layout() for each in self.gathers.values() if each.peers is peers)
                expected = sum(aligned(peers.size() * bytes_of(each)) for each in layouts if each)
                cache = WeightCache(peers, device, hosts, expected, self.traffic)
            else:
                warnings.warn(
                    "weight_cache has no effect on weights that are sharded within one host, as "
                    "with HSDP, since they cross no network: leave it out",
                    stacklevel=1,
                )
            self._caches[peers] = cache
        return self._caches[peers]


class Gather:
    """The all-gathers of one unit."""

    def __init__(
        self,
        weights: ShardedWeights,
        number: int,
        unit: Unit,
        peers: dist.ProcessGroup,
        layers: Sequence[tuple[Layer, bool]],
    ) -> None:
        self._weights, self._number, self._layers = weights, number, layers
        self._unit, self.peers = unit, peers
        self.cached: CachedModule | None = None
        self.quantized: QuantizedGather | None = None
        self._prepared_for: tuple[int, torch.dtype] | None = None

    def layout(self) -> ShardLayout | None:
        """None if a tensor subclass decides what is gathered."""
        if self._unit.flat_shard:
            return flat_layout(*self._unit.flat_shard)
        parameters = self._unit.describe()
        if any(each.gathered_dtype is None for each in parameters):
            return None
        return tuple(
            ShardedLayer(
                *(layer.common_number, tuple(each.padded_shard), dtype),
                # A codebook's updates are written back to its shards, errors included.
                may_quantize
                and not isinstance(each.module, SyncedModule)
                and _holds_real_weights(each),
            )
            for (layer, may_quantize), each in zip(self._layers, parameters, strict=True)
            if (dtype := each.gathered_dtype)
        )

    def prepare(self, own: Tensor) -> None:
        """Collective if `own` is unlike the last."""
        if self._prepared_for == (own.nbytes, own.dtype):
            return
        weights, settings, peers = self._weights, self._weights.settings, self.peers
        layout = self.layout()
        is_lossy = settings.weight_bits != EXACT_BITS and not settings.weight_cache
        if layout is None or bytes_of(layout) != own.nbytes:
            layout = flat_layout(own.numel(), own.dtype)
            if is_lossy:
                warnings.warn(
                    "weight_bits has no effect on modules whose tensor subclasses make their own "
                    "all-gather inputs, such as float8 or NF4 weights",
                    stacklevel=1,
                )
        self.cached, self.quantized = None, None
        if settings.weight_cache:
            if cache := weights.cache_for(peers, own.device):
                self.cached = cache.add(self._number, layout)
        elif is_lossy and (dtype := coded_type(layout)):
            like = own.new_empty(0, dtype=dtype)
            gather = QuantizedGather(peers, layout, like, settings, weights.traffic)
            self.quantized = gather if gather.compresses else None
        self._prepared_for = own.nbytes, own.dtype
