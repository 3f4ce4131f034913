"""Describes one model: its name, its settings, its route and what this rank has sent for it."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from ..._compression.compressor import Compressor
from ..._config import EXACT_BITS, Settings, Transport
from ..._distributed.groups import engine_for
from ..._torch_compat.groups import backends_of
from ..._torch_compat.modules import uncompiled
from .output import count, or_else, size

_NAMES = {"SHM": "shared memory", "GLOO": "gloo", "MPI": "MPI", "NCCL": "gloo"}  # on the CPU
# A route quantizes up to three times, and the layers of a model differ. Preconditioning doubles it,
# since it moves noise to the large values.
_MOST_OVER_TYPICAL = 3


@or_else("a model")
def title_of(model: torch.nn.Module | None, kind: str, size: int = 0) -> str:
    if model is None:
        return f"a {kind} model"
    name = type(uncompiled(model)).__name__.removeprefix("FSDP")
    size = size or sum(each.numel() for each in model.parameters())
    return f"{name} ({kind}, {size / 1e6:.3g}M parameters)"


@or_else("unknown settings")
def bits_of(compressor: Compressor) -> str:
    settings = compressor.policy.settings
    if settings.disable:
        return "everything exact, since CGX_DISABLE is set"
    bits = settings.coding().bits
    parts = ["exact gradients" if bits == EXACT_BITS else f"gradients at {bits} bits"]
    if settings.adaptive:
        parts = [f"gradients by {settings.adaptive}"]
    if settings.weight_cache:
        parts.append("cached weights")
    elif settings.weight_bits != EXACT_BITS:
        parts.append(f"weights at {settings.weight_bits} bits")
    options = [each for each in ("error_feedback", "precondition") if getattr(settings, each)]
    return ", ".join(parts + options)


@or_else("an unknown route")
def route_of(group: dist.ProcessGroup, device: torch.device, settings: Settings) -> str:
    """For a group that has made a compressed call."""
    hosts = max(engine_for(group, device, settings).hosts) + 1
    asked = [settings.inner_communicator_type] * (hosts < group.size())
    asked += [settings.cross_communicator_type or Transport.NCCL] * (hosts > 1)
    names = [_NAMES[each.name] for each in asked]
    is_on_nccl = device.type != "cpu" and backends_of(group)[device.type].name() != "gloo"
    if is_on_nccl and not {Transport.GLOO, Transport.MPI} & set(asked):
        names = ["NCCL"]
    place = f"{count(group.size(), 'rank')} on {count(hosts, 'host')}"
    return f"{place} over {' and '.join(dict.fromkeys(names))}" if names else place


@or_else("its traffic is unknown")
def savings(compressor: Compressor) -> str:
    stats = compressor.stats(flat=False)
    if not stats["calls"] and not stats["weight_bytes_sent"]:
        return "nothing sent yet"
    sent = stats["bytes_sent"] + stats["bytes_measuring"] + stats["weight_bytes_sent"]
    exact = stats["bytes_uncompressed"] + stats["weight_bytes_uncompressed"]
    text = f"sent {size(sent)} instead of {size(exact)} ({stats['step_ratio']:.1f}x fewer)"
    text += f", and reduced gradients for {stats['seconds']:.1f} s"
    return f"{text}; {error.text}" if (error := worst_error(compressor, stats)) else text


class WorstError(NamedTuple):
    excess: float  # over the largest normal error, so that other bits compare
    text: str


def worst_error(compressor: Compressor, stats: Mapping[str, Any]) -> WorstError | None:
    """Of the layers whose errors have been measured, for their bits."""
    most = _MOST_OVER_TYPICAL * (2 if compressor.policy.settings.precondition else 1)
    layers = {name: each for name, each in stats["layers"].items() if each["error"]}
    excess = {name: each["error"] / _typical_error(each) / most for name, each in layers.items()}
    if not excess:
        return None
    name = max(excess, key=excess.__getitem__)
    error, bits = layers[name]["error"], count(layers[name]["bits"], "bit")
    verdict = f"is normal for {bits}"
    if excess[name] > 1:
        verdict = f"is high for {bits}: compare the loss with an exact run's, or take more bits"
    return WorstError(excess[name], f"the worst layer's error, {error:.2g} in {name}, {verdict}")


def _typical_error(layer: Mapping[str, Any]) -> float:
    """Of one quantization of gradients, as in docs/benchmarks.md."""
    levels: int = 2 ** layer["bits"]
    return 1.7 / levels if layer["codec"] == "hadamard" else 3.5 / (levels - 1)
