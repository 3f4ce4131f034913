"""Error feedback: keeps what quantization lost, for the kernels to add to the next step."""

import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _C
from .._torch_compat.modules import norms, stored_values
from .arrays import BucketArray, BucketArrays
from .layers import Layer


@dataclasses.dataclass
class Pending:
    """A bucket of the running step."""

    layers: Sequence[Layer]
    finite: Tensor  # one flag, or one for each layer
    future: torch.futures.Future[Tensor] | None = None
    change: tuple[BucketArray, Tensor] | None = None

    def check(self, result: Tensor) -> None:
        """On the result, which is the same on all ranks."""
        values = stored_values(result)
        if self.finite.dim():
            if self.change:
                parts = values.reshape(-1).split([layer.length for layer in self.layers])
                peaks = norms(
                    [each if len(each) else each.new_zeros(1) for each in parts], math.inf
                )
                self.finite.copy_(torch.stack(list(peaks)).isfinite())
        elif values.numel():
            self.finite.copy_(torch.stack(values.aminmax()).isfinite().all())

    def keep(self, all_finite: Tensor | None) -> None:
        """Takes the new residuals of the layers whose flag, or else `all_finite`, is set."""
        if not self.change:
            return
        store, new = self.change
        finite = self.finite if self.finite.dim() or all_finite is None else all_finite
        if finite.is_cpu and finite.all():
            store.values = new
        elif not finite.dim():
            store.values = torch.where(finite.to(new.device), new, store.values, out=new)
        else:
            lengths = [layer.length for layer in self.layers]
            for flag, part, old in zip(
                finite, new.split(lengths), store.values.split(lengths), strict=True
            ):
                torch.where(flag, part, old, out=part)
            store.values = new


class ErrorFeedback:
    """A step's new residuals count only if all of its gradients are finite. Otherwise the optimizer
    skips the step, and they would hold the errors of gradients that were never used.

    Where other groups may hold replicas, each layer goes by its own gradient alone. The other
    layers differ between the groups, and may overflow in only one.
    """

    def __init__(self, grad_scaler: torch.amp.GradScaler | None) -> None:
        self._scaler = grad_scaler
        self._residuals = BucketArrays(torch.float32)  # without the loss scale
        self._step: list[Pending] = []

    def __getstate__(self) -> dict[str, Any]:
        self.end_step()
        return {**self.__dict__, "_scaler": None}  # a copy of it would never be updated

    def begin(self, layers: Sequence[Layer], device: torch.device, by_layer: bool) -> Pending:
        shape = (len(layers),) if by_layer else ()
        self._step.append(Pending(layers, torch.ones(shape, dtype=torch.bool, device=device)))
        return self._step[-1]

    def residuals_for(self, pending: Pending) -> _C.Residuals:
        device = pending.finite.device
        store = self._residuals.array_for(tuple(pending.layers), device)
        new = torch.empty_like(store.values)
        pending.change = store, new
        scale = torch.ones((), dtype=torch.float32, device=device)
        return _C.Residuals(store.values, new, self._scaler.scale(scale) if self._scaler else scale)

    def end_step(self) -> None:
        """On a GPU, only the current stream waits."""
        step, self._step = self._step, []
        if not step or not all(pending.future for pending in step):
            return
        try:
            for future in filter(None, (pending.future for pending in step)):
                future.wait()
        except RuntimeError:
            return  # the step has failed, which whoever waits for its result is told
        together = [each.finite.to(step[0].finite.device) for each in step if not each.finite.dim()]
        all_finite = torch.stack(together).all() if together else None
        for pending in step:
            pending.keep(all_finite)

    def copy_residuals(self, layers: Iterable[Layer]) -> dict[str, Tensor]:
        """As of the last `end_step`."""
        return self._residuals.copies(layers)

    def load(self, residuals: dict[Layer, Tensor]) -> None:
        self._step, self._residuals = [], BucketArrays(torch.float32, residuals)
