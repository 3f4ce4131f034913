"""Reduces flat buffers of layers over a process group."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from .. import _C
from .._config import Settings, as_texts
from .._distributed.groups import engine_for
from .._torch_compat.autograd import backward_id
from . import checkpoint
from .adaptive.timing import Stamp
from .adaptive.tuner import Tuner
from .checkpoint import BitChanges, Checkpoint, SavedLayer
from .executor import PlanExecutor
from .feedback import ErrorFeedback
from .history import History, recommend_preconditioning
from .layers import Layers
from .layout import BucketLayout
from .policy import BitPolicy, Patterns
from .replicas import may_have_replicas
from .sender import Sender
from .step import Reduction, Step
from .used_rows import is_mostly_unused
from .weights.traffic import WeightTraffic


class Compressor:
    """Owns all that a model's compression keeps: bits, residuals, history and statistics.

    Args:
        fixed_bits_for: names a caller for which `auto` and `max_error` are refused.
    """

    def __init__(
        self,
        settings: Settings,
        layers: Layers,
        layer_min_size: int,
        patterns: Patterns | None,
        grad_scaler: torch.amp.GradScaler | None = None,
        fixed_bits_for: str | None = None,
    ) -> None:
        self.layers, self.weights = layers, WeightTraffic()
        self._initial_policy = BitPolicy(
            settings, layer_min_size, {} if patterns is None else patterns, layers
        )
        self._bit_changes: BitChanges = None, None
        self._fixed_bits_for = fixed_bits_for
        self._executor = PlanExecutor()
        self._tuner = Tuner(self._initial_policy, self._executor)
        self._sender = Sender(self._executor, self._tuner)
        self._feedback = ErrorFeedback(grad_scaler) if settings.error_feedback else None
        self._history = History(grad_scaler) if settings.precondition else None
        self._step = Step()
        self._advise()

    @property
    def policy(self) -> BitPolicy:
        return self._tuner.policy

    @property
    def has_compressed(self) -> bool:
        return self._executor.has_compressed or self.weights.sent < self.weights.uncompressed

    @property
    def executor(self) -> PlanExecutor:
        """For its counts."""
        return self._executor

    @staticmethod
    def takes(buffer: Tensor) -> bool:
        """Whether it would be compressed, rather than left to torch."""
        return _C.is_compressible(buffer) and not _C.ExactScope.active()

    @staticmethod
    def reduce_once(
        group: dist.ProcessGroup, tensor: Tensor, settings: Settings, average: bool
    ) -> dist.Work:
        """Collective. For a tensor that is one layer without a past, which needs no instance."""
        engine = engine_for(group, tensor.device, settings)
        return engine.all_reduce(tensor, settings.native, average)

    def reduce(
        self,
        group: dist.ProcessGroup,
        buffer: Tensor,
        layout: BucketLayout,
        more_follows: bool = False,
        leaves_rows_out: bool = False,
    ) -> Reduction:
        """Collective. Starts to average a buffer of whole layers in place, as a part of a step.

        A step ends at `end_step`, or when one of its layers comes again. `more_follows` promises
        another buffer before anybody waits for this one, so that their transfers can overlap.
        With `leaves_rows_out`, the caller must `send_used_rows` before anybody waits.
        """
        if _C.is_capturing(buffer.device):
            self._refuse_capture(group, buffer, layout)
        step = self._step_for(group, layout)
        step.backward, step.more_follows = backward_id(), more_follows
        with step.failing_on_error():
            reduction = self._start(group, buffer, layout, step, more_follows, leaves_rows_out)
            if not more_follows:
                self._sender.end_held(group)
        return reduction

    def send_used_rows(self, group: dist.ProcessGroup) -> None:
        """Collective. It waits for the peers, so it belongs after the backward pass, in which one
        of them may be waiting for this rank."""
        with self._step.failing_on_error():
            self._sender.send_used_rows(group)

    def end_step(self) -> None:
        """Keeps the step's residuals, unless it overflowed or failed."""
        self._step.has_ended = True
        if self._feedback:
            self._feedback.end_step()
        if self._history:
            self._history.end_step()

    def reduce_shards(
        self, group: dist.ProcessGroup, buffer: Tensor, layout: BucketLayout, average: bool
    ) -> dist.Work:
        """Collective. Starts to reduce a buffer that it `takes`. The caller must `advance`."""
        return self._sender.send_shards(group, buffer, layout, average)

    def reduce_planned(
        self, engine: _C.Engine, buffer: Tensor, plan: _C.Plan, divisor: int, use: int
    ) -> dist.Work:
        """Collective. For a buffer without layers, which only counts towards the statistics."""
        return self._executor.start_plan(engine, buffer, plan, divisor, use)

    def advance(self, layout: BucketLayout) -> None:
        """Gives the layers' next reductions other random bits."""
        for layer in layout.layers:
            layer.uses += 1

    def count_exact(self, group: dist.ProcessGroup, buffer: Tensor, layout: BucketLayout) -> None:
        """For a buffer that torch reduces."""
        self._executor.count_exact(group.size(), buffer, layout)

    def set_bits(self, bits: int | str | None, patterns: Patterns | None) -> None:
        policy = self._tuner.policy.changed(bits, patterns, self.layers)
        if self._fixed_bits_for and policy.settings.adaptive:
            raise ValueError(
                f"{policy.settings.adaptive} is not for {self._fixed_bits_for}: "
                "give a number of bits"
            )
        self._tuner.follow(policy)
        self._advise()
        old_bits, old_patterns = self._bit_changes
        self._bit_changes = (
            old_bits if bits is None else str(bits),
            old_patterns if patterns is None else tuple(as_texts(patterns).items()),
        )

    def stats(self, flat: bool) -> dict[str, Any]:
        tuning, totals = self._tuner.stats(), self._executor.stats()
        totals |= self.weights.stats(totals)
        layers = {layer.name: layer.stats() for layer in self.layers if layer.wire_bits}
        if not flat:
            return {**totals, **tuning, "layers": layers}
        numbers = {f"cgx/{key}": value for key, value in totals.items()}
        if "auto" in tuning:
            numbers["cgx/auto_bits"] = tuning["auto"]["bits"]
        for layer in filter(self._tuner.policy.is_large, self.layers):
            for key in ("bits", "error"):
                if (value := layers.get(layer.name, {}).get(key)) is not None:
                    numbers[f"cgx/{key}/{layer.name}"] = value
        return numbers

    def save(self, world_size: int) -> Checkpoint:
        """As of the last whole step. A step that is still running goes on undisturbed."""
        if self._feedback and not self._step.is_partial:
            self._feedback.end_step()
        self._tuner.read_samples()
        partial, history = self._step if self._step.is_partial else Step(), self._history
        tracks = self._tuner.tracks() if partial.tracks is None else partial.tracks
        if history and partial.layers:
            history = History(None)  # the kernels have changed a part of it in place
        layers = list(map(partial.before, self.layers))
        large = list(filter(self._tuner.policy.is_large, self.layers))
        return Checkpoint(
            world_size,
            {each.key: SavedLayer(each.number, each.shape, each.uses) for each in layers},
            self._bit_changes,
            used_shares={each.key: each.used_share for each in filter(is_mostly_unused, layers)},
            error_feedback=self._feedback is not None,
            residuals=self._feedback.copy_residuals(large) if self._feedback else None,
            history=history.copy(large) if history else None,
            tracks=None if tracks is None else {each.key: tracks[each] for each in tracks},
        )

    def load(self, saved: Checkpoint, group: dist.ProcessGroup) -> None:
        """Raises ValueError, and changes nothing, if the saved bits do not fit the layers."""
        bits, patterns = saved.bit_changes
        policy = self._initial_policy.changed(
            bits, None if patterns is None else dict(patterns), self.layers
        )
        residuals = checkpoint.keepable_residuals(saved, self._feedback is not None, group)
        history = checkpoint.keepable_history(saved, self._history is not None)
        named = {layer.key for layer in self.layers if layer.paths}
        self.layers.expect(
            {key: each.shape for key, each in saved.layers.items() if key not in named}
        )
        known = {layer.key: layer for layer in self.layers}
        for key, entry in saved.layers.items():
            known[key].number, known[key].uses = entry.number, entry.uses
        self._tuner.load(policy, {known[key]: each for key, each in (saved.tracks or {}).items()})
        for key, layer in known.items():
            layer.used_share = saved.used_shares.get(key, 1.0)
        self._bit_changes, self._step = saved.bit_changes, Step()
        if self._feedback:
            self._feedback.load({known[key]: each.clone() for key, each in residuals.items()})
        if self._history:
            self._history.load({known[key]: each.clone() for key, each in history.items()})

    def _step_for(self, group: dist.ProcessGroup, layout: BucketLayout) -> Step:
        if not self._step.can_take(layout):
            if self._step.is_abandoned():  # the rest of it would overwrite new gradients
                self._sender.end_held(group, drops=True)
            self.end_step()
            if self._step.has_failed:
                self._tuner.read_samples()
                self._step.undo()
                if self._step.tracks is not None:
                    self._tuner.load(self._tuner.policy, self._step.tracks)
                if self._history and self._step.layers:
                    self._history.forget()
            self._step = Step()
        if not self._step.layers:
            self._step.tracks = self._tuner.tracks()
        return self._step

    def _start(
        self,
        group: dist.ProcessGroup,
        buffer: Tensor,
        layout: BucketLayout,
        step: Step,
        more_follows: bool,
        leaves_rows_out: bool,
    ) -> Reduction:
        has_peers, takes = group.size() > 1, self.takes(buffer)
        feedback = self._feedback if has_peers else None
        pending = feedback and feedback.begin(
            layout.layers, buffer.device, may_have_replicas(group)
        )
        timed = self._tuner.begin(group, buffer, layout.layers) if takes and has_peers else None
        meter = timed.meter if timed else None
        if not takes:
            sent = self._sender.send_exact(group, buffer, layout)
        elif feedback or self._history:  # which keep something for each value
            residuals = feedback.residuals_for(pending) if feedback and pending else None
            squares = self._squares_for(group, buffer, layout) if has_peers else None
            # The next step's residuals may wait for this buffer's.
            holds = more_follows and not feedback
            sent = self._sender.send(
                group, buffer, layout, meter, holds, residuals=residuals, squares=squares
            )
        elif not leaves_rows_out:
            sent = self._sender.send(group, buffer, layout, meter, more_follows)
        else:
            sent = self._sender.send_without_unused_rows(group, buffer, layout, meter, more_follows)
        step.layers |= {layer: layer.used_share for layer in layout.layers}
        self.advance(layout)

        def finish(done: Future[Any]) -> Tensor:
            with step.failing_on_error():
                value = done.value()
            average: Tensor = buffer if takes else value[0]  # a sparse one is not in place
            if timed:
                timed.done = Stamp(average.device)
            if pending:
                pending.check(average)
            return average

        reduction = Reduction(step, sent.works, sent.future.then(finish))
        if pending:
            pending.future = reduction.future
        return reduction

    def _squares_for(
        self, group: dist.ProcessGroup, buffer: Tensor, layout: BucketLayout
    ) -> _C.Squares | None:
        def average(values: Tensor) -> None:
            self._executor.start_measuring(group, values, self._tuner.policy).wait()

        history = self._history
        return history.squares_for(layout.layers, buffer.device, average) if history else None

    def _advise(self) -> None:
        settings = self._tuner.policy.settings
        fewest = self._tuner.policy.fewest_bits
        could_precondition = settings.codec == _C.Codec.hadamard and not self._fixed_bits_for
        if fewest < 4 and could_precondition and not settings.is_given("precondition"):
            recommend_preconditioning()

    def _refuse_capture(
        self, group: dist.ProcessGroup, buffer: Tensor, layout: BucketLayout
    ) -> None:
        if adaptive := self._tuner.policy.settings.adaptive:
            raise cannot_capture(adaptive, "give a number of bits")
        if self._feedback:
            raise cannot_capture("error feedback", "turn it off")
        if self._history and self._history.follows_loss_scale:
            raise cannot_capture("precondition and a grad_scaler", "leave grad_scaler out")
        if (
            self._history
            and self.takes(buffer)
            and group.size() > 1
            and not self._history.is_ready_for(layout.layers, buffer.device)
        ):
            raise cannot_capture("a history that is new or just loaded", "run a step first")


def cannot_capture(obstacle: str, remedy: str) -> RuntimeError:
    return RuntimeError(
        f"cgx cannot capture a step with {obstacle} in a CUDA graph, since a replay would skip the "
        f"host's part of it: {remedy}"
    )
