"""A callback for the Transformers `Trainer`, and those that derive from it, such as TRL's."""

import inspect
import os
from typing import Any

import torch
import transformers

from .._parallel.state import CGXState
from ._shared import check_options, metrics_of, resume, start

__all__ = ["CGXCallback"]


def _training_call() -> dict[str, Any]:
    """The variables of the running `Trainer.train`. A callback is told neither the Trainer, nor its
    wrapped model, nor the checkpoint that it resumes from."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        variables = frame.f_locals
        is_trainer = isinstance(variables.get("self"), transformers.Trainer)
        if is_trainer and "resume_from_checkpoint" in variables:
            return dict(variables)
    raise RuntimeError(
        f"CGXCallback does not know the Trainer of transformers {transformers.__version__}: "
        "upgrade cgx_py, or start the script with `python -m cgx_py run`"
    )


class CGXCallback(transformers.TrainerCallback):  # type: ignore[misc]
    """Compresses the Trainer's traffic: `Trainer(..., callbacks=[CGXCallback()])`.

    It adds `cgx/*` entries to the training logs, and a file for each rank to each checkpoint.

    Args:
        **options: the keywords of `cgx_py.register`, such as `bits`.

    Attributes:
        state: the `CGXState`, once training has begun.
    """

    def __init__(self, **options: Any) -> None:
        check_options(options)
        self._options = options
        self.state: CGXState | None = None
        self._folder = ""

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        call = _training_call()
        trainer = call["self"]
        self.state = start(trainer.model_wrapped, trainer.accelerator.scaler, self._options)
        self._folder = trainer._get_output_dir(call.get("trial"))
        # The loggers must come after it, to see what it adds.
        callbacks = trainer.callback_handler.callbacks
        callbacks.insert(0, callbacks.pop(callbacks.index(self)))
        if checkpoint := call["resume_from_checkpoint"]:
            resume(self.state, lambda: _read(checkpoint, args.process_index), checkpoint)

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **_: Any) -> None:
        if self.state and "loss" in (logs or ()):
            metrics = metrics_of(self.state)
            logs.update(metrics)
            state.log_history[-1].update(metrics)

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self.state and not args.save_only_model:
            name = f"{transformers.trainer_utils.PREFIX_CHECKPOINT_DIR}-{state.global_step}"
            os.makedirs(checkpoint := os.path.join(self._folder, name), exist_ok=True)
            path = _file_in(checkpoint, args.process_index)
            torch.save(self.state.state_dict(), f"{path}.part")
            os.replace(f"{path}.part", path)


def _file_in(checkpoint: str, rank: int) -> str:
    return os.path.join(checkpoint, f"cgx_state_{rank}.pt")


def _read(checkpoint: str, rank: int) -> Any:
    """A rank that the saving job did not have takes the first rank's state."""
    path = _file_in(checkpoint, rank if os.path.exists(_file_in(checkpoint, rank)) else 0)
    return torch.load(path, map_location="cpu", weights_only=True)
