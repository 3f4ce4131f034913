"""Counts one rank's bytes over all of its models."""

import collections
from typing import NamedTuple

import torch
import torch.distributed as dist

from ... import _C, _config
from ..._compression.compressor import Compressor
from ..._config import Settings
from ..._distributed.groups import engine_for
from . import reasons
from .models import WorstError, worst_error

OPTION = "saved by "


class Tally(NamedTuple):
    """Of one model so far.

    Attributes:
        counts: the bytes "sent" and those that "stock" torch would have, the same two "... across"
            hosts, the part of those that is only "estimated", and for some options the most that
            they could have saved there.
        reason: why it has not been compressed.
    """

    counts: dict[str, float]
    error: WorstError | None
    has_compressed: bool
    reason: str


class Model:
    """One that has sent gradients, at first over `group`."""

    def __init__(
        self, title: str, compressor: Compressor, group: dist.ProcessGroup, device: torch.device
    ) -> None:
        self.title, self._device = title, device
        self._source: Compressor | Tally = compressor
        hosts = max(engine_for(group, device, compressor.policy.settings).hosts) + 1
        self._ranks, self._hosts = group.size(), hosts

    def close(self) -> None:
        """Lets go of the compressor."""
        self._source = self.tally()

    @property
    def is_in_graph(self) -> bool:
        """Nothing may ask a GPU about its events in a capture, and nothing counts a replay."""
        was_captured = isinstance(self._source, Compressor) and self._source.executor.was_captured
        return was_captured or _C.is_capturing(self._device)

    def tally(self) -> Tally:
        if isinstance(compressor := self._source, Tally):
            return compressor
        stats, weights = compressor.stats(flat=False), compressor.weights
        gradients = compressor.executor.across_hosts
        crossing = self._hosts / self._ranks if self._hosts > 1 else 0  # of a ring's links
        by_torch = (weights.sent - weights.by_cgx) * crossing
        counts = {
            "sent": stats["bytes_sent"] + stats["bytes_measuring"] + weights.sent,
            "stock": stats["bytes_uncompressed"] + weights.uncompressed,
            "sent across": gradients.sent + weights.across_hosts.sent + by_torch,
            "stock across": gradients.stock + weights.across_hosts.stock + by_torch,
            "estimated": by_torch,
        }
        settings = compressor.policy.settings
        if not settings.weight_cache and not settings.disable:
            counts[OPTION + _spelled(weight_cache=True)] = by_torch
        error, bits = worst_error(compressor, stats), settings.coding().bits
        if bits > 2 and not (settings.adaptive or settings.disable or (error and error.excess > 1)):
            fewer = 4 if bits > 4 else 2
            option = _spelled(bits=fewer) + ", which can cost quality," * (fewer < 4)
            widest = max((each["wire_bits"] for each in stats["layers"].values()), default=16)
            counts[OPTION + option] = gradients.sent * (1 - fewer / min(bits, max(widest, 16)))
        reason = ""
        if not compressor.has_compressed:
            reason = reasons.of_exact_model(self.title, compressor, self._ranks, self._hosts)
        return Tally(counts, error, compressor.has_compressed, reason)


def of_all_reduce(
    group: dist.ProcessGroup, tensor: torch.Tensor, settings: Settings
) -> dict[str, float]:
    """A rank's share of a single call between hosts, whose plan only the engine knows. It leaves
    the side information out, which the sockets then show."""
    hosts = max(engine_for(group, tensor.device, settings).hosts) + 1
    ranks, bits = group.size(), settings.coding(tensor.numel()).bits
    coded = min(tensor.numel() * bits / 8, tensor.nbytes)
    sent = 2 * (hosts - 1) * coded / ranks
    stock = 2 * hosts * (ranks - 1) * tensor.nbytes / ranks**2
    if hosts == 1 or bits == _config.EXACT_BITS:
        sent = stock = 0
    return {"sent": sent, "stock": stock, "sent across": sent, "stock across": stock}


def total(counts: list[dict[str, float]]) -> dict[str, float]:
    sums: dict[str, float] = collections.defaultdict(float)
    for name, amount in (item for each in counts for item in each.items()):
        sums[name] += amount
    return sums


def _spelled(**setting: object) -> str:
    [(name, value)] = setting.items()
    if not _config.run_mode():
        return f"{name}={value}"
    return f"--{name.replace('_', '-')}" + f" {value}" * (value is not True)
