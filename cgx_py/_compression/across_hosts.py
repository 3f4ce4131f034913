"""Counts the bytes that leave this host, beside those that NCCL would send for the exact calls."""

import dataclasses
from collections.abc import Sequence


@dataclasses.dataclass
class AcrossHosts:
    """Ranks have different parts in a route, so only the sums over a group's ranks compare."""

    sent: int = 0
    stock: float = 0

    def count_stock(self, hosts: Sequence[int], around_ring: float) -> None:
        """For an exact call in which each rank would send so many bytes to the next. That ring
        leaves each host once. `hosts` has each rank's."""
        if last := max(hosts):
            self.stock += around_ring * (last + 1) / len(hosts)
