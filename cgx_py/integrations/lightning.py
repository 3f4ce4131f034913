"""A callback for Lightning's `Trainer`."""

import importlib
import sys
from typing import Any

import torch.distributed as dist

from .._distributed.exact import new_stock_group
from .._parallel.state import CGXState
from ._shared import check_options, metrics_of, resume, start

__all__ = ["CGXCallback"]

# Lightning has two names, whose classes do not mix.
_IS_OLD_NAME = "pytorch_lightning" in sys.modules and "lightning" not in sys.modules
_lightning: Any = importlib.import_module(
    "pytorch_lightning" if _IS_OLD_NAME else "lightning.pytorch"
)
_KEY = "cgx"


class CGXCallback(_lightning.Callback):  # type: ignore[misc]
    """Compresses Lightning's traffic: `Trainer(..., callbacks=[CGXCallback()])`.

    It sends `cgx/*` metrics to the loggers, and puts every rank's state in each checkpoint.

    Args:
        **options: the keywords of `cgx_py.register`, such as `bits`.

    Attributes:
        state: the `CGXState`, once training has begun.
    """

    def __init__(self, **options: Any) -> None:
        check_options(options)
        self._options = options
        self.state: CGXState | None = None
        self._loaded: dict[str, Any] | None = None
        self._gloo: dist.ProcessGroup | None = None
        self._logged_step = -1

    def __getstate__(self) -> dict[str, Any]:
        """The "spawn" strategies pickle the Trainer."""
        return {**vars(self), "state": None, "_gloo": None}

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        scaler = getattr(trainer.precision_plugin, "scaler", None)
        self.state, self._gloo = start(trainer.strategy.model, scaler, self._options), None
        if self._loaded is not None or trainer.ckpt_path:
            resume(self.state, self._fetch, trainer.ckpt_path or "the checkpoint")
        self._loaded = None

    def _fetch(self) -> dict[str, Any]:
        if self._loaded is None:
            raise LookupError("it was saved without CGXCallback")
        return self._loaded

    def on_train_batch_end(self, trainer: Any, *_: Any) -> None:
        step, period = trainer.global_step, trainer.log_every_n_steps
        if self.state and period and step % period == 0 and step not in (0, self._logged_step):
            self._logged_step = step
            if trainer.is_global_zero and (metrics := metrics_of(self.state)):
                for logger in trainer.loggers:
                    logger.log_metrics(metrics, step=step - 1)  # as Lightning numbers its own

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        """Collective, as `Trainer.save_checkpoint` is. Only rank 0's checkpoint is written."""
        if not self.state or "optimizer_states" not in checkpoint:  # weights only
            if self._loaded is not None:
                checkpoint[_KEY] = self._loaded
            return
        saved = _lightning.utilities.move_data_to_device(self.state.state_dict(), "cpu")
        checkpoint[_KEY] = saved
        own = saved.get("ranks")  # what each rank has for itself, under its own number
        if own and trainer.world_size > 1:
            # NCCL would put all ranks' parts on one GPU.
            self._gloo = self._gloo or new_stock_group("gloo")
            everyones: list[Any] = [None] * trainer.world_size if trainer.is_global_zero else []
            dist.gather_object(own, everyones or None, group=self._gloo)
            for theirs in everyones:
                own.update(theirs)

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        self._loaded = checkpoint.get(_KEY)
