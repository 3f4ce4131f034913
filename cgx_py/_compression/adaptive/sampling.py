"""Measures each layer's error on a sample of its values, which also travels exact."""

import array
import itertools
import math
import mmap
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.futures import Future

from ... import _C
from ..._torch_compat.modules import norms
from ..layers import Layer
from ..layout import ALL, BucketLayout

# One value in 157, once in 16 steps, adds 0.3% to the bytes of 4 bits. It also takes about one
# value from each block, within which hadamard spreads its error evenly.
PERIOD, _STRIDE, _FEWEST_VALUES = 16, 157, 256
# A sample reads its layer twice more. So where no bits depend on it, the periods double up to this.
LONGEST_PERIOD = 128
# The worst value's error, over the size that its row and column suggest, stays under the allowance
# even in rows that get a single bit. Beyond it, noise has drowned a line, and each _LINE_TOLERANCE
# counts as a relative error of 1.
_LINE_ALLOWANCE, _LINE_TOLERANCE, _MOST_LINE_ERROR = 4, 32, 1e6
# Layers that are worked on at once. Each takes a dozen tensors, which add up over thousands.
_BATCH = 32
_BAND = 1 << 17  # values, which stay in a CPU's cache
_NUMBERS = 7  # for each layer: see Sample._compare


def is_due(layer: Layer, chooses_bits: bool = False) -> bool:
    doubled = min(1 << layer.uses.bit_length() >> 1, LONGEST_PERIOD)
    return layer.uses % (PERIOD if chooses_bits else max(doubled, PERIOD)) == 0


class Measurement(NamedTuple):
    error: float  # NaN where the sample was zero or not finite, or its step failed
    has_lost_zeros: bool
    used_share: float  # of the rows; NaN for a shard, and where its step failed


class _Place(NamedTuple):
    """Of one layer in a buffer. A shard has no rows and columns."""

    span: slice
    pick: slice
    samples: int
    rows: int
    columns: int


def _short_lived(count: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """A large one has pages of its own, since the heap would keep its room until the next."""
    if device.type != "cpu" or count * dtype.itemsize < 1 << 18:
        return torch.empty(count, dtype=dtype, device=device)
    return torch.frombuffer(mmap.mmap(-1, count * dtype.itemsize, mmap.MAP_PRIVATE), dtype=dtype)


class Sample:
    """Of some of a buffer's layers, taken before the buffer is reduced.

    Args:
        due: those layers, with their codings.
        shard: given if the buffer holds shards or pieces: this rank, and the number of ranks. Only
            the sampled values are read then, from each layer's longest piece.
    """

    def __init__(
        self,
        buffer: Tensor,
        layout: BucketLayout,
        due: Mapping[Layer, _C.Coding],
        shard: tuple[int, int] | None,
    ) -> None:
        self.layers: list[Layer] = []
        self.is_scattered = layout.scatter
        self._future: Future[Tensor] | None = None
        rank, ranks = shard or (0, 1)
        self._own, self._parts = (rank, ranks) if layout.repeats else (0, 1)
        self._may_lose_zeros = {layer for layer, coding in due.items() if not coding.keeps_zeros}
        self._numbers = array.array("q")  # five for each layer, from which its place follows
        self._is_foreign: list[bool] = []  # whether only another rank gets the layer's result
        longest = {each.layer: each for each in sorted(layout.pieces, key=lambda at: at.length)}
        end = 0
        for piece in layout.pattern():
            layer, length, offset = piece.layer, piece.length, end
            end += length
            if layer and layer in due and longest.get(layer, piece) is piece:
                stride = min(_STRIDE, length // _FEWEST_VALUES | 1)
                first = offset + (layer.uses // PERIOD * 37 + layer.common_number) % stride
                columns = 0 if shard else layer.row_width
                self._numbers.extend((offset, length, first, stride, columns))
                self.layers.append(layer)
                self._is_foreign.append(piece.owner not in (ALL, rank))
        self._lengths = [
            sum(self._parts * each.samples + each.rows + each.columns for each in places)
            for places in self._batches()
        ]
        # For the caller to reduce: each batch's sample, and the norms of its rows and columns.
        self.values = _short_lived(sum(self._lengths), torch.float32, buffer.device)
        # Of this rank's sample. A sum can also be zero because the ranks' values cancel.
        self._is_zero: list[Tensor | None] = []
        table = buffer.reshape(self._parts, -1)
        squares = torch.empty(_BAND if buffer.is_cpu else 0, dtype=torch.float32, device="cpu")
        for places, values in zip(self._batches(), self.values.split(self._lengths), strict=True):
            picked = torch.cat([table[:, place.pick] for place in places], 1).float()
            matrices = (table[0, at.span].view(at.rows, -1) for at in places if at.rows)
            lines = [each for matrix in matrices for each in _line_norms(matrix, squares)]
            torch.cat([picked.view(-1), *lines], out=values)
            self._is_zero.append(picked[self._own] == 0 if self._may_lose_zeros else None)
        self._measurements: list[Measurement] | None = None
        self._copied: torch.Event | None = None

    def compare_after(self, result: Future[Any], reduced: Future[Any]) -> Future[Tensor]:
        """As `compare`, in a callback. `reduced` must end after `result`."""

        def compare(done: Future[Any]) -> Tensor:
            values = done.value()[0]
            for each in () if values.is_cpu else (values, *self._is_zero):
                if each is not None:  # a callback has a stream of its own
                    each.record_stream(torch.accelerator.current_stream(values.device))
            return self.compare(result.value()[0], values)

        self._future = reduced.then(compare)
        return self._future

    def compare(
        self, result: Tensor, reduced: Tensor, add_up: Callable[[Tensor], object] | None = None
    ) -> Tensor:
        """Returns what the errors follow from. `reduced` is the exact result for `values`.

        Where ranks own different layers, `add_up` sums a tensor over them, so that each learns all.
        """
        flat = result.reshape(self._parts, -1)[self._own]
        table = reduced.new_zeros(len(self.layers), _NUMBERS)
        parts = self._batches(), reduced.split(self._lengths), self._is_zero
        for rows, *batch in zip(table.split(_BATCH), *parts, strict=True):
            self._compare(rows.T, flat, *batch)
        if add_up:
            for row in itertools.compress(table, self._is_foreign):
                row.zero_()
            add_up(table.view(-1))
        self.values, self._is_zero = torch.empty(0), []
        # Reading it then waits for this step alone, and not for all that a GPU was given since.
        self._table = table.to("cpu", non_blocking=True)
        if not table.is_cpu:
            self._copied = torch.accelerator.current_stream(table.device).record_event()
        return table

    def is_compared(self) -> bool:
        return self._future is None or self._future.done()

    def measurements(self) -> Iterator[tuple[Layer, Measurement]]:
        """Waits for them."""
        if self._measurements is None:
            try:
                if self._future:
                    self._future.wait()
            except RuntimeError:  # its step has raised that already
                self._table = torch.full((len(self.layers), _NUMBERS), math.nan, device="cpu")
            if self._copied is not None:
                self._copied.synchronize()
            rows = (row for part in self._table.split(_BATCH) for row in part.tolist())
            self._measurements = [self._measure(*each) for each in enumerate(rows)]
        return zip(self.layers, self._measurements, strict=True)

    def _place(self, index: int) -> _Place:
        offset, length, start, stride, columns = self._numbers[5 * index : 5 * index + 5]
        end, rows = offset + length, columns and length // columns
        count = len(range(start, end, stride))
        return _Place(slice(offset, end), slice(start, end, stride), count, rows, columns)

    def _batches(self) -> Iterator[list[_Place]]:
        indices = range(len(self.layers))
        for first in indices[::_BATCH]:
            yield [self._place(index) for index in indices[first : first + _BATCH]]

    def _compare(
        self,
        out: Tensor,
        flat: Tensor,
        places: list[_Place],
        reduced: Tensor,
        is_zero: Tensor | None,
    ) -> None:
        """Fills a column of `out` for each place. Norms go in groups, for few launches on a GPU."""
        result = torch.cat([flat[place.pick] for place in places]).float()
        counts, sampled = [place.samples for place in places], self._parts * len(result)
        truth = reduced[:sampled].view(self._parts, -1)[self._own]
        error = result - truth
        parts = [part for each in (error, truth, result) for part in each.split(counts)]
        out[:3] = torch.stack(list(norms(parts))).view(3, -1)
        if is_zero is not None:
            lost = (is_zero & (truth == 0) & (result != 0)).float()
            out[3] = torch.stack(list(norms(lost.split(counts))))
        if not places[0].rows:
            return
        lines = reduced[sampled:].split([n for each in places for n in (each.rows, each.columns)])
        rows, columns = lines[::2], lines[1::2]
        sizes = torch.cat(list(map(_size_by_lines, places, rows, columns))).maximum(truth.abs())
        relative = (error.abs() / sizes).nan_to_num(0).clamp(max=_MOST_LINE_ERROR)
        numbers = [
            *norms([_shortened(flat[place.span]) for place in places]),
            *norms(relative.split(counts), math.inf),
            *norms((torch.cat(rows) != 0).float().split(list(map(len, rows))), 1),
        ]
        out[4:] = torch.stack(numbers).view(3, -1)

    def _measure(self, index: int, row: list[float]) -> Measurement:
        (*sizes, lost, whole, worst, used), place = row, self._place(index)
        error = _estimate((place.span.stop - place.span.start) / place.samples, whole, *sizes)
        may_lose_zeros = self.layers[index] in self._may_lose_zeros
        # max keeps its first argument if that is NaN.
        return Measurement(
            max(error, (worst - _LINE_ALLOWANCE) / _LINE_TOLERANCE),
            lost > 0 and math.isfinite(whole + sizes[0]) and may_lose_zeros,
            used / place.rows if place.rows else math.nan,
        )


def _shortened(values: Tensor) -> Tensor:
    """With the same norm. For that of 16-bit values, a CPU would first convert them all."""
    is_long = values.is_cpu and values.itemsize < 4 and len(values) > _BAND
    return torch.stack(list(norms(values.split(_BAND)))) if is_long else values


def _line_norms(matrix: Tensor, squares: Tensor) -> list[Tensor]:
    """Of each row, and then of each column. A CPU squares bands of rows into `squares`."""
    if not matrix.is_cpu:
        return [torch.linalg.vector_norm(matrix, dim=dim, dtype=torch.float32) for dim in (1, 0)]
    rows, columns = [], squares.new_zeros(matrix.size(1))
    for band in matrix.split(max(1, _BAND // matrix.size(1))):
        squares.resize_(band.shape)
        values = band if band.dtype == squares.dtype else squares.copy_(band)
        rows.append(torch.mul(values, values, out=squares).sum(1))
        columns += squares.sum(0)
    return [torch.cat(rows).sqrt(), columns.sqrt()]


def _size_by_lines(place: _Place, rows: Tensor, columns: Tensor) -> Tensor:
    """For each sampled value, the size that its row and its column lead one to expect."""
    start, length = place.pick.start - place.span.start, place.rows * place.columns
    indices = torch.arange(start, length, place.pick.step, device=rows.device)
    sizes: Tensor = rows[indices // place.columns] / rows.norm() * columns[indices % place.columns]
    return sizes


def _estimate(scale: float, whole: float, error: float, truth: float, result: float) -> float:
    """From the norm of the whole result, and those of the sample, which is 1/`scale` of it."""
    noise = scale * error**2
    # A sample says little about a heavy-tailed norm, so it only corrects that of the result, unless
    # the result is mostly noise.
    signal = whole**2 + scale * (truth**2 - result**2)
    if noise >= whole**2 / 4 or signal < whole**2 / 4:
        signal = scale * truth**2
    return math.sqrt(noise / signal) if truth > 0 and 0 < signal < math.inf else math.nan


class Sampler:
    """Keeps the samples until they are read, and notes their errors in the layers."""

    def __init__(self) -> None:
        # Both by whether the call scatters: HSDP quantizes in a reduce-scatter and an all-reduce.
        self._unread: dict[bool, dict[Layer, Sample]] = {False: {}, True: {}}
        self._errors: dict[bool, dict[Layer, float]] = {False: {}, True: {}}
        self._has_warned = False

    def keep(self, sample: Sample) -> None:
        """Once one of its comparisons has been called."""
        self._unread[sample.is_scattered] |= dict.fromkeys(sample.layers, sample)

    def is_unread(self, layers: Iterable[Layer], is_scattered: bool = False) -> bool:
        unread = self._unread[is_scattered]
        return bool(unread) and not unread.keys().isdisjoint(layers)

    def show(self) -> None:
        """Notes the errors that are ready. Any thread may call it."""
        for sample in filter(Sample.is_compared, self._samples()):
            self._note(sample)

    def read(self) -> dict[Layer, Measurement]:
        """Waits for the measurements that it has not returned before."""
        samples = self._samples()
        found = {layer: each for sample in samples for layer, each in sample.measurements()}
        self._unread = {False: {}, True: {}}
        for sample in samples:
            self._note(sample)
        return found

    def _samples(self) -> list[Sample]:
        return list(dict.fromkeys([*self._unread[True].values(), *self._unread[False].values()]))

    def _note(self, sample: Sample) -> None:
        own, other = self._errors[sample.is_scattered], self._errors[not sample.is_scattered]
        for layer, (error, has_lost_zeros, _) in sample.measurements():
            if math.isfinite(error):
                own[layer], layer.error = error, math.hypot(error, other.get(layer, 0))
            if has_lost_zeros and not self._has_warned:
                self._has_warned = True
                warnings.warn(
                    f"{layer.key} has gradients that are zero on every rank, which {layer.codec} "
                    f"at {layer.bits} bit{'s' * (layer.bits > 1)} turns into noise. Adam then "
                    "moves those weights as far as any other: use hadamard at 2 bits or more, at "
                    "least for such layers (layers=)",
                    stacklevel=1,
                )
