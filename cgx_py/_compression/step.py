"""The reductions of one backward pass, and how to take them back if it fails."""

from .._torch_compat.autograd import backward_id, in_backward
from .layers import Layer
from .layout import BucketLayout


class Step:
    def __init__(self) -> None:
        # Those whose use counts it advanced, with their used shares from before.
        self.layers: dict[Layer, float] = {}
        self.backward = -1  # the id of the last one that it was a part of
        self.has_ended = self.has_failed = False

    def can_take(self, layout: BucketLayout) -> bool:
        """A layer that comes again starts the next step."""
        is_open = not (self.has_ended or self.has_failed)
        return is_open and self.layers.keys().isdisjoint(layout.layers)

    def is_abandoned(self) -> bool:
        """Once the next begins. That is also within one pass if two wrappers share a layer."""
        return not self.has_ended and not (in_backward() and self.backward == backward_id())

    def undo(self) -> None:
        for layer, used_share in self.layers.items():
            layer.uses, layer.used_share = layer.uses - 1, used_share
