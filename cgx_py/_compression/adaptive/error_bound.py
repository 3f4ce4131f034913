"""`max_error`: gives each layer the fewest bits that keep its measured error under a bound."""

import dataclasses
import math
import statistics
from collections.abc import Callable

from ... import _C
from .sampling import PERIOD

MOST_BITS = 8
# A new width is measured in each of its first steps, to learn how much its error varies.
_FIRST_MEASUREMENTS, _REMEMBERED = 4, 8
_DEVIATIONS, _MARGIN = 4, 1.1
_MARGIN_UNTIL_KNOWN = 1.5
_LONGEST_PATIENCE = 64 * PERIOD
# Of the error, from these bits to one less.
_GROWTH: dict[_C.Codec, Callable[[int], float]] = {
    _C.Codec.maxmin: lambda bits: (2**bits - 1) / (2 ** (bits - 1) - 1),  # as its step grows
    # At few bits, blocks have less to lend one another, and at 1 bit nothing.
    _C.Codec.hadamard: lambda bits: {2: 6.0, 3: 2.35, 4: 2.25}.get(bits, 1.85),
}


@dataclasses.dataclass(frozen=True)
class Track:
    """One layer's. Steps are its use counts."""

    bits: int = MOST_BITS
    is_new: bool = True  # whether to measure it in the next step
    recent: tuple[float, ...] = ()  # errors at this width
    hold_until: int = 0  # no fewer bits before this step
    patience: int = PERIOD  # doubles each time that the bits must rise, so that they settle
    unused_error: float | None = None  # measured, but not yet agreed on


@dataclasses.dataclass(frozen=True)
class ErrorBound:
    bound: float
    fewest_bits: int
    codec: _C.Codec

    def revised(self, track: Track, error: float, step: int) -> Track:
        track = dataclasses.replace(track, is_new=False, unused_error=None)
        if not math.isfinite(error):
            return track
        bits, recent = track.bits, (*track.recent, error)[-_REMEMBERED:]
        is_known = len(recent) >= _FIRST_MEASUREMENTS
        worst = _MARGIN * max(recent)  # that the steps until the next measurement should have
        if is_known:
            worst = max(worst, statistics.mean(recent) + _DEVIATIONS * statistics.stdev(recent))
        if worst > self.bound:
            while worst > self.bound and bits <= MOST_BITS:
                bits += 1
                worst /= _GROWTH[self.codec](bits)
            bits = bits if bits <= MOST_BITS else _C.exact_bits
            patience = min(2 * track.patience, _LONGEST_PATIENCE)
            return Track(bits, bits <= MOST_BITS, (), step + patience, patience)
        worst *= _MARGIN if is_known else _MARGIN_UNTIL_KNOWN
        while step >= track.hold_until and bits > self.fewest_bits:
            if (worst := worst * _GROWTH[self.codec](bits)) > self.bound:
                break
            bits -= 1
        if bits != track.bits:
            return dataclasses.replace(track, bits=bits, is_new=True, recent=())
        return dataclasses.replace(track, is_new=not is_known, recent=recent)

    def retried(self, track: Track, step: int) -> Track:
        """An exact layer has no error to go by, so it tries the most bits again now and then."""
        if track.bits != _C.exact_bits or step < track.hold_until:
            return track
        return dataclasses.replace(track, bits=MOST_BITS, is_new=True)
