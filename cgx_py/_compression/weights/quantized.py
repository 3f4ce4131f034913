"""An all-gather that quantizes the weights themselves, and keeps nothing."""

import collections

import torch
import torch.distributed as dist
from torch import Tensor

from ... import _C
from ..._config import Settings
from ..._distributed.groups import engine_for
from .layout import ShardLayout
from .traffic import WeightTraffic


def coded_type(layout: ShardLayout) -> torch.dtype | None:
    """A call codes one dtype, and carries the layers of others as exact values of that one."""
    sizes: collections.Counter[torch.dtype] = collections.Counter()
    for layer in layout:
        sizes[layer.dtype] += layer.nbytes * layer.is_quantized
    fitting = (
        dtype
        for dtype, size in sizes.most_common()
        if size and all(layer.nbytes % dtype.itemsize == 0 for layer in layout)
    )
    return next(fitting, None)


class QuantizedGather:
    """Of one module. Making it is collective."""

    def __init__(
        self,
        group: dist.ProcessGroup,
        layout: ShardLayout,
        like: Tensor,
        settings: Settings,
        traffic: WeightTraffic,
    ) -> None:
        self._group, self._settings, self._traffic = group, settings, traffic
        self._dtype = like.dtype
        coding = _C.Coding(_C.Codec.hadamard, bits=settings.weight_bits)
        spans = [
            layer.span(coding, settings.seed, owner)
            if layer.is_quantized and layer.dtype == like.dtype
            else _C.Span(layer.nbytes // like.itemsize, 0, _C.Coding(), owner=owner)
            for owner in range(group.size())
            for layer in layout
        ]
        engine = engine_for(group, like.device, settings)
        self._plan = engine.plan(spans, like, _C.Collective.all_gather)

    @property
    def compresses(self) -> bool:
        """False between GPUs that are faster without."""
        return self._plan.compresses

    def start(self, output: Tensor) -> dist.Work:
        """Collective. `output` has this rank's shard in its place, which is quantized too."""
        engine, plan = engine_for(self._group, output.device, self._settings), self._plan
        work = engine.run_plan(output.view(self._dtype), plan, 1, 0)
        self._traffic.count(plan.bytes_sent, plan.bytes_uncompressed)
        ring = output.nbytes * (1 - 1 / self._group.size())
        self._traffic.count_across(engine.hosts, ring, plan.bytes_sent, plan.bytes_across_hosts)
        return work
