"""Times the steps of a training loop, as its buckets show them."""

import dataclasses
import itertools
import statistics
import time
from collections.abc import Sequence
from typing import NamedTuple

import torch

from ... import _C
from ..layers import Layer


class Timing(NamedTuple):
    """Of one step, in seconds."""

    period: float
    overlap: float  # from the first bucket being ready until the last is
    tail: float  # from then until all are reduced
    service: float  # that the calls took
    coding: float  # the part of that in the kernels
    last_share: float  # of the values, in the last bucket


class Stamp:
    """Now, on the device's current stream."""

    def __init__(self, device: torch.device) -> None:
        self._time, self._event = time.perf_counter(), None
        if device.type != "cpu":
            self._event = torch.Event(device, enable_timing=True)
            self._event.record(torch.accelerator.current_stream(device))

    def since(self, earlier: "Stamp") -> float:
        if not (self._event and earlier._event):
            return self._time - earlier._time
        self._event.synchronize()
        earlier._event.synchronize()
        return earlier._event.elapsed_time(self._event) / 1000


@dataclasses.dataclass
class Step:
    start: Stamp
    meter: _C.Meter  # of its own calls, which on a GPU may end long after the next step has begun
    last_ready: Stamp
    done: Stamp | None = None
    lengths: list[int] = dataclasses.field(default_factory=list)
    layers: set[Layer] = dataclasses.field(default_factory=set)


class StepClock:
    """A step begins when a layer comes again, which all ranks see alike."""

    def __init__(self) -> None:
        self._steps: list[Step] = []

    def on_bucket(self, layers: Sequence[Layer], buffer: torch.Tensor, total: _C.Meter) -> Step:
        now = Stamp(buffer.device)
        if not self._steps or not self._steps[-1].layers.isdisjoint(layers):
            self._steps.append(Step(now, _C.Meter(total), now))
        step = self._steps[-1]
        step.last_ready = now
        step.lengths.append(buffer.numel())
        step.layers.update(layers)
        return step

    def finished_steps(self) -> int:
        return len(self._steps) - 1

    def last_layers(self) -> set[Layer]:
        """Of the step that finished last."""
        return self._steps[-2].layers

    def take_median(self) -> Timing | None:
        """Of the finished steps but the first, in which the bits changed. Then forgets them."""
        steps, self._steps = self._steps[1:], self._steps[-1:]
        timings = [
            Timing(
                following.start.since(step.start),
                step.last_ready.since(step.start),
                step.done.since(step.last_ready),
                *step.meter.read(),  # after the line above, which waits for the calls
                step.lengths[-1] / max(sum(step.lengths), 1),
            )
            for step, following in itertools.pairwise(steps)
            if step.done
        ]
        return Timing(*map(statistics.median, zip(*timings, strict=True))) if timings else None
