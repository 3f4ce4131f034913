"""Measures each layer's error on a sample of its values, which also travels exact."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .._layers import Layer

# One value in 127, once in 16 steps, adds 0.4% to the bytes of 4 bits. It also takes about one
# value from each block, within which hadamard spreads its error evenly.
PERIOD, _STRIDE, _FEWEST_VALUES = 16, 127, 256


class Sample:
    """Of some of a bucket's layers, taken before the bucket is reduced."""

    def __init__(self, buffer: Tensor, places: Sequence[tuple[Layer, int]]) -> None:
        self.layers = [layer for layer, _ in places]
        self.future: torch.futures.Future[Tensor] | None = None  # ends after `compare`
        self._spans = [slice(offset, offset + layer.length) for layer, offset in places]
        self._picks = []
        for layer, span in zip(self.layers, self._spans, strict=True):
            stride = min(_STRIDE, layer.length // _FEWEST_VALUES | 1)
            start = span.start + (layer.uses // PERIOD * 37 + layer.number) % stride
            self._picks.append(slice(start, span.stop, stride))
        self.values = self._pick(buffer.reshape(-1))  # for the caller to average
        self._norms = torch.empty(0)

    def _pick(self, flat: Tensor) -> Tensor:
        return torch.cat([flat[pick] for pick in self._picks]).float()

    def compare(self, average: Tensor) -> None:
        """Once both the bucket and `values` are averaged."""
        flat, truth = average.reshape(-1), self.values
        if truth.is_cuda:  # a callback has a stream of its own
            truth.record_stream(torch.cuda.current_stream(truth.device))
        result, counts = self._pick(flat), self._counts()
        parts = [flat[span] for span in self._spans]
        parts += [*(result - truth).split(counts), *truth.split(counts), *result.split(counts)]
        # In groups of one dtype, for which a GPU takes few launches.
        groups = parts[: len(counts)], parts[len(counts) :]
        norms = [each for group in groups for each in torch._foreach_norm(group, 2, torch.float32)]
        self._norms, self.values = torch.stack(norms).view(4, -1), torch.empty(0)

    def _counts(self) -> list[int]:
        return [len(range(pick.start, pick.stop, pick.step)) for pick in self._picks]

    def errors(self) -> dict[Layer, float]:
        """Relative L2 errors. NaN where the gradient was zero or not finite."""
        assert self.future
        self.future.wait()
        rows = zip(self.layers, self._counts(), self._norms.T.tolist(), strict=True)
        return {layer: _estimate(layer.length / count, *norms) for layer, count, norms in rows}


def _estimate(scale: float, whole: float, error: float, truth: float, result: float) -> float:
    """From the norm of the whole result, and those of the sample, which is 1/`scale` of it."""
    noise = scale * error**2
    # A sample says little about a heavy-tailed norm, so it only corrects that of the result, unless
    # the result is mostly noise.
    signal = whole**2 + scale * (truth**2 - result**2)
    if noise > whole**2 / 4 or signal < whole**2 / 4:
        signal = scale * truth**2
    return math.sqrt(noise / signal) if 0 < signal < math.inf else math.nan


class Sampler:
    def __init__(self) -> None:
        self._unread: dict[Layer, Sample] = {}

    def take(
        self, buffer: Tensor, layers: Sequence[Layer], is_due: Callable[[Layer], bool]
    ) -> Sample | None:
        if not any(map(is_due, layers)):
            return None
        places, offset = [], 0
        for layer in layers:
            if is_due(layer):
                places.append((layer, offset))
            offset += layer.length
        return Sample(buffer, places)

    def keep(self, sample: Sample, future: torch.futures.Future[Tensor]) -> None:
        sample.future = future
        self._unread |= dict.fromkeys(sample.layers, sample)

    def is_unread(self, layer: Layer) -> bool:
        return layer in self._unread

    def read(self, wait: bool = True) -> dict[Layer, float]:
        """Returns the errors that are new, and notes the finite ones in their layers."""
        errors = {}
        for sample in dict.fromkeys(list(self._unread.values())):
            assert sample.future
            if not (wait or sample.future.done()):
                continue
            try:
                measured = sample.errors()
            except RuntimeError:  # its step has raised that already
                measured = dict.fromkeys(sample.layers, math.nan)
            for layer, error in measured.items():
                if self._unread.get(layer) is sample:
                    del self._unread[layer]
                    errors[layer] = error
                    layer.error = error if math.isfinite(error) else layer.error
        return errors
