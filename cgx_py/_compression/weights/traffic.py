"""Counts the bytes that weights take, beside those of the gradients."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from ..across_hosts import AcrossHosts


@dataclasses.dataclass
class WeightTraffic:
    sent: int = 0
    uncompressed: int = 0
    cached: int = 0  # on this host
    across_hosts: AcrossHosts = dataclasses.field(default_factory=AcrossHosts)
    by_cgx: int = 0  # of those sent. The others take torch's routes, which `across_hosts` lacks

    def __reduce__(self) -> tuple[Any, ...]:
        return WeightTraffic, ()

    def count(self, sent: int, uncompressed: int) -> None:
        self.sent += sent
        self.uncompressed += uncompressed

    def count_across(self, hosts: Sequence[int], ring: float, sent: int, across: int) -> None:
        """Beside `count`, for a call that CGX makes itself. `ring` is as for `count_stock`."""
        self.by_cgx += sent
        self.across_hosts.sent += across
        self.across_hosts.count_stock(hosts, ring)

    def stats(self, gradients: dict[str, Any]) -> dict[str, Any]:
        sent = gradients["bytes_sent"] + gradients["bytes_measuring"] + self.sent
        uncompressed = gradients["bytes_uncompressed"] + self.uncompressed
        return {
            "weight_bytes_sent": self.sent,
            "weight_bytes_uncompressed": self.uncompressed,
            "weight_cache_bytes": self.cached,
            "step_ratio": uncompressed / sent if sent else 1.0,
        }
