"""The reductions of one backward pass, and how to take them back if it fails."""

import contextlib
import dataclasses
from collections.abc import Iterator

import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from .._torch_compat.autograd import after_backward, backward_id, in_backward
from .adaptive.error_bound import Track
from .layers import Layer
from .layout import BucketLayout


class Step:
    def __init__(self) -> None:
        # Those whose use counts it advanced, with their used shares from before.
        self.layers: dict[Layer, float] = {}
        self.tracks: dict[Layer, Track] | None = None  # from before, under `max_error`
        self.backward = -1  # the id of the last one that it was a part of
        self.has_ended = self.has_failed = self.more_follows = False
        self._in_open_passes = 0  # buckets

    @property
    def is_partial(self) -> bool:
        """Whether it failed, or its backward pass is still running or has raised."""
        is_running = not self.has_ended and (self.more_follows or self._in_open_passes > 0)
        return self.has_failed or is_running

    def last_through_this_pass(self) -> None:
        """Keeps it partial until what has been queued for the end of the pass has run."""

        def close() -> None:
            self._in_open_passes -= 1

        self._in_open_passes += 1
        after_backward(close)

    def can_take(self, layout: BucketLayout) -> bool:
        """A layer that comes again starts the next step."""
        is_open = not (self.has_ended or self.has_failed)
        return is_open and self.layers.keys().isdisjoint(layout.layers)

    def is_abandoned(self) -> bool:
        """Once the next begins. That is also within one pass if two wrappers share a layer."""
        return not self.has_ended and not (in_backward() and self.backward == backward_id())

    @contextlib.contextmanager
    def failing_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.has_failed = True
            raise

    def before(self, layer: Layer) -> Layer:
        """A copy, if the step has changed it."""
        if layer not in self.layers:
            return layer
        return dataclasses.replace(layer, uses=layer.uses - 1, used_share=self.layers[layer])

    def undo(self) -> None:
        for layer, used_share in self.layers.items():
            layer.uses, layer.used_share = layer.uses - 1, used_share


@dataclasses.dataclass(frozen=True)
class Reduction:
    """A buffer on its way. On a GPU, waiting for it makes only the current stream wait."""

    step: Step
    works: list[dist.Work]
    future: Future[Tensor]

    def wait(self) -> None:
        with self.step.failing_on_error():  # the future hears of it only after the last work
            for work in self.works:
                work.wait()
