"""`max_error`: gives each layer the fewest bits that keep its measured error under a bound."""

import dataclasses
import math

from .. import _C
from .sampling import PERIOD

MOST_BITS = 8
# Errors vary from step to step, and are measured on samples. So a width is taken only with the
# larger of these margins, and kept as long as the smaller holds.
_TO_TAKE, _TO_KEEP = 1.25, 1.1
_REMEMBERED = 3
_LONGEST_PATIENCE = 64 * PERIOD


@dataclasses.dataclass(frozen=True)
class Track:
    """One layer's. Steps are its use counts."""

    bits: int = MOST_BITS
    is_new: bool = True  # whether this width has yet to be measured
    recent: tuple[float, ...] = ()  # errors at this width
    hold_until: int = 0  # no fewer bits before this step
    patience: int = PERIOD  # doubles each time that the bits must rise, so that they settle
    unused_error: float | None = None  # measured, but not yet agreed on


@dataclasses.dataclass(frozen=True)
class ErrorBound:
    bound: float
    fewest_bits: int
    codec: _C.Codec

    def _growth(self, bits: int) -> float:
        """Of the error, from `bits` to one less."""
        if self.codec == _C.Codec.maxmin:
            return float((2**bits - 1) / (2 ** (bits - 1) - 1))  # as its step grows
        return 2.6 if bits == 2 else 1.95  # at 1 bit, no block can borrow from another

    def revised(self, track: Track, error: float, step: int) -> Track:
        track = dataclasses.replace(track, is_new=False, unused_error=None)
        if not math.isfinite(error):
            return track
        bits = track.bits
        if error * _TO_KEEP > self.bound:
            while error * _TO_KEEP > self.bound and bits <= MOST_BITS:
                bits += 1
                error /= self._growth(bits)
            bits = bits if bits <= MOST_BITS else _C.exact_bits
            patience = min(2 * track.patience, _LONGEST_PATIENCE)
            return Track(bits, bits <= MOST_BITS, (), step + patience, patience)
        recent = (*track.recent, error)[-_REMEMBERED:]
        error = max(recent)
        while step >= track.hold_until and bits > self.fewest_bits:
            if (error := error * self._growth(bits)) * _TO_TAKE > self.bound:
                break
            bits -= 1
        changed = bits != track.bits
        return dataclasses.replace(
            track, bits=bits, is_new=changed, recent=() if changed else recent
        )

    def retried(self, track: Track, step: int) -> Track:
        """An exact layer has no error to go by, so it tries the most bits again now and then."""
        if track.bits != _C.exact_bits or step < track.hold_until:
            return track
        return dataclasses.replace(track, bits=MOST_BITS, is_new=True)
