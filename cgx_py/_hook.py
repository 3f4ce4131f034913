"""The DDP communication hook and its state."""

# No `from __future__ import annotations`: DDP compares the hook's annotations with real types.
import dataclasses
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from . import _C
from ._arguments import whole_number
from ._codebooks.books import Codebooks
from ._codebooks.sync import books_for_hook
from ._engines import cgx_backend, engine_for, resolve_group
from ._layers import Layer, Layers
from ._settings import logger, read

_LAYER_MIN_SIZE = 1024


@dataclasses.dataclass
class _CachedPlan:
    plan: _C.Plan
    # Each layer's use count less the first's. They advance together, so the plan stays valid.
    uses: list[int]


class CGXState:
    """The state of `cgx_hook`. A process can have any number, and models can share one.

    Args:
        process_group: the group that DDP uses. None is that of a DDP `model`, or else the default
            group, which need not exist until the first step. On a "cgx" group, plain `all_reduce`
            calls are exact once a state is bound to it.
        layer_min_size: parameters with fewer values stay exact, as do all 1-D parameters.
        compression_params: any of `bits`, `codec`, `bucket_size`, `stochastic` and `seed`, the same
            on every rank. They beat the `CGX_*` variables, which are read now; only the
            scratch cap is the group's own.
        model: names the parameters in `stats()`, and makes results independent of DDP's options.
            The hook also updates the codebooks that it finds there.
        codebooks: what `sync_codebooks` returned, for the hook to update with each step.
    """

    def __init__(
        self,
        process_group: dist.ProcessGroup | None = None,
        layer_min_size: int = _LAYER_MIN_SIZE,
        compression_params: Mapping[str, object] | None = None,
        *,
        model: torch.nn.Module | None = None,
        codebooks: Codebooks | None = None,
    ) -> None:
        if not isinstance(compression_params, Mapping | None):
            raise TypeError(
                f'compression_params={compression_params!r}: expected a dict such as {{"bits": 4}}'
            )
        if not isinstance(model, torch.nn.Module | None):
            raise TypeError(f"model is a {type(model).__name__}: expected a torch.nn.Module")
        self._layer_min_size = whole_number("layer_min_size", layer_min_size, 0)
        self._settings = read(_C.Use.hook, compression_params or {})
        if isinstance(model, DistributedDataParallel):
            if process_group not in (None, model.process_group):
                raise ValueError("process_group is not the group that `model` uses: leave it out")
            process_group = model.process_group
        self._codebooks = books_for_hook(model, codebooks)
        self._layers = Layers(model.module if isinstance(model, DistributedDataParallel) else model)
        self._plans: dict[tuple[object, ...], _CachedPlan] = {}
        self._meter = _C.Meter()
        self._calls = self._bytes_sent = self._bytes_uncompressed = 0
        self._group: dist.ProcessGroup | None = None
        if process_group is not None or dist.is_initialized():
            self._bind(process_group)

    def stats(self) -> dict[str, Any]:
        """This rank's totals so far. Not collective. docs/usage.md explains the keys."""
        sent, uncompressed = self._bytes_sent, self._bytes_uncompressed
        return {
            "calls": self._calls,
            "bytes_sent": sent,
            "bytes_uncompressed": uncompressed,
            "ratio": uncompressed / sent if sent else 1.0,
            "seconds": self._meter.seconds,
            "coding_seconds": self._meter.coding_seconds,
            "layers": {
                layer.name: {
                    "values": layer.length,
                    "codec": layer.coding.codec.name,
                    "bits": layer.coding.bits,
                    "wire_bits": layer.wire_bits,
                }
                for layer in self._layers
                if layer.uses
            },
        }

    def _bind(self, process_group: dist.ProcessGroup | None) -> dist.ProcessGroup:
        self._group = resolve_group(process_group)
        if backend := cgx_backend(self._group):
            backend.leave_compression_to_hooks()
        return self._group

    def _plan(self, engine: _C.Engine, layers: list[Layer], buffer: torch.Tensor) -> _C.Plan:
        key = (buffer.dtype, buffer.device, *layers)
        uses = [(layer.uses - layers[0].uses) % 2**64 for layer in layers]
        if (cached := self._plans.get(key)) and cached.uses == uses:
            return cached.plan
        seed = int(self._settings["CGX_SEED"].text)
        spans = []
        for layer, use in zip(layers, uses, strict=True):
            small = layer.parameter.dim() < 2 or layer.parameter.numel() < self._layer_min_size
            layer.coding = _C.Coding() if small else self._settings.coding(layer.length)
            spans.append(
                _C.Span(layer.length, layer.row_width, layer.coding, seed, layer.number, use)
            )
        plan = engine.plan(spans, buffer.dtype)
        for layer, size in zip(layers, plan.span_bytes, strict=True):
            layer.wire_bits = 8 * size / max(layer.length, 1)
        logger.debug(
            "planned a bucket of %d layers: %d bytes per step", len(layers), plan.bytes_sent
        )
        self._plans[key] = _CachedPlan(plan, uses)
        return plan

    def _start(self, bucket: dist.GradBucket) -> dist.Work:
        group = self._group if self._group is not None else self._bind(None)
        for books in self._codebooks:
            books._on_bucket(bucket)
        buffer, size = bucket.buffer(), group.size()
        layers = [self._layers[parameter] for parameter in bucket.parameters()]
        work: dist.Work
        if _C.is_compressible(buffer) and not _C.ExactScope.active():
            engine = engine_for(group, buffer.device, self._settings)
            plan = self._plan(engine, layers, buffer)
            work = engine.run_plan(buffer, plan, size, layers[0].uses, self._meter)
            sent, uncompressed = plan.bytes_sent, plan.bytes_uncompressed
        else:
            work = dist.all_reduce(buffer.div_(size), group=group, async_op=True)
            values = buffer._values() if buffer.is_sparse else buffer
            sent = uncompressed = 2 * (size - 1) * values.nbytes // size
            for layer in layers:
                layer.wire_bits = layer.wire_bits or 8.0 * buffer.element_size()
        for layer in layers:
            layer.uses += 1
        self._calls += 1
        self._bytes_sent += sent
        self._bytes_uncompressed += uncompressed
        return work


def cgx_hook(state: CGXState, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    """Averages a bucket of gradients, compressed. For `ddp.register_comm_hook(state, cgx_hook)`.

    It runs on the thread of the backward pass, and only starts the transfer.
    """
    if not isinstance(state, CGXState):
        raise TypeError(
            f"cgx_hook got the state {state!r}: register it with a cgx_py.CGXState, "
            "or call cgx_py.register(ddp)"
        )
    future: torch.futures.Future[list[torch.Tensor]] = state._start(bucket).get_future()
    return future.then(lambda done: done.value()[0])


def register(
    ddp: DistributedDataParallel,
    *,
    layer_min_size: int = _LAYER_MIN_SIZE,
    model: torch.nn.Module | None = None,
    codebooks: Codebooks | None = None,
    **compression_params: object,
) -> CGXState:
    """Compresses the gradients of `ddp` from its next step on, and returns the hook's state.

    The keywords are those of `CGXState` and its `compression_params`.
    """
    ddp = getattr(ddp, "_orig_mod", ddp)  # torch.compile's wrapper
    if not isinstance(ddp, DistributedDataParallel):
        raise TypeError(
            f"cgx_py.register got a {type(ddp).__name__}: wrap the model in "
            "DistributedDataParallel first"
        )
    named = ddp if model is None else model
    state = CGXState(
        ddp.process_group, layer_min_size, compression_params, model=named, codebooks=codebooks
    )
    ddp.register_comm_hook(state, cgx_hook)
    return state
