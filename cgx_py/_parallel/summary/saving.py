"""Puts the figures of a job's ranks into one line."""

from collections.abc import Collection

from .board import Figures
from .output import count, size
from .tally import OPTION, total

_WORTH_SAYING = 0.1  # of the bytes
# Sockets that show less than this of what CGX has sent do not carry the job's traffic, as on RDMA.
_LEAST_AT_SOCKETS = 0.9


def line_for(figures: Collection[Figures], ranks: int) -> str:
    """Empty if no model has sent anything."""
    sums = total([each.counts for each in figures])
    if not sums["sent"]:
        return ""
    whose = f"all {ranks}" if len(figures) == ranks else f"{len(figures)} of the {ranks}"
    known = f"the models' gradients and weights on {whose} ranks"
    hosts = len({each.host for each in figures})
    if sums["sent across"]:
        sent, stock, advice = sums["sent across"], sums["stock across"], []
        at_sockets = _at_sockets(figures, sums, ranks)
        if at_sockets >= _LEAST_AT_SOCKETS * (sent - sums["estimated"]) and at_sockets:
            known = f"the TCP traffic of {whose} ranks"
            others = max(at_sockets - sent, -sums["estimated"])
            sent, stock = sent + others + sums["headers"], stock + others
            if others >= _WORTH_SAYING * sent:
                advice.append(f"{others / sent:.0%} of it is in other calls, which stay exact")
        options = {name: each for name, each in sums.items() if name.startswith(OPTION)}
        best = max(options, key=options.__getitem__, default="")
        if best and (share := min(options[best] / sent, 0.99)) >= _WORTH_SAYING:
            advice.append(f"{best.removeprefix(OPTION)} could save most, up to {share:.0%}")
        place = "between hosts"
    else:
        sent, stock, advice = sums["sent"], sums["stock"], []
        place = "within hosts" if hosts > 1 else f"within {count(hosts, 'host')}"
        if hosts > 1 and not any(each.has_uncounted for each in figures):
            advice.append("nothing between the hosts is compressed, since no model spans them")
    errors = [max(found).text] if (found := [each.error for each in figures if each.error]) else []
    saving = f"{size(sent)} {place} instead of {size(stock)} ({stock / sent:.1f}x fewer)"
    return "; ".join([f"a step sends {saving}, counting {known}", *errors, *advice])


def _at_sockets(figures: Collection[Figures], sums: dict[str, float], ranks: int) -> float:
    """The bytes between hosts, or 0 if they do not show what was saved."""
    if any(each.has_uncounted for each in figures):
        return 0
    is_one_machine = len({each.machine for each in figures}) == 1
    if is_one_machine and len({each.host for each in figures}) == ranks:
        return sums["local"]  # each rank poses as a host
    return sums["remote"]
