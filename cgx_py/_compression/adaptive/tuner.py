"""Measures buckets, and makes all ranks choose their bits by the same measurements."""

import collections
import contextlib
import dataclasses
import itertools
import math
import warnings
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ... import _C
from ..._config import EXACT_BITS, logger
from ..._torch_compat.groups import is_destroyed
from ..executor import PlanExecutor
from ..layers import Layer
from ..layout import BucketLayout
from ..policy import BitPolicy
from ..replicas import Ballot, may_have_replicas, name_of_model
from ..used_rows import is_mostly_unused
from .auto import WINDOW, Auto
from .error_bound import MOST_BITS, ErrorBound, Track
from .sampling import Sample, Sampler, is_due
from .timing import Step, StepClock, Timing

_AUTO_FEWEST_BITS = 4
_DECISIONS_KEPT = 100


@contextlib.contextmanager
def _keeping_bits_without_a_store() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        warnings.warn(
            f'bits="auto" keeps its bits, since it cannot ask the other groups through the store '
            f"({error}): keep the rank that holds the store running, or give a number of bits",
            stacklevel=1,
        )


class Tuner:
    """`policy` is what the user asked for, with the current choices filled in."""

    def __init__(self, policy: BitPolicy, executor: PlanExecutor) -> None:
        self._executor, self._sampler = executor, Sampler()
        self._auto: Auto | None = None
        self._bound: ErrorBound | None = None
        self._clock, self._steps = StepClock(), 0
        self._ballot: Ballot | None = None  # among groups, which the next step decides by
        self._last_ballot: Ballot | None = None
        self._decisions: collections.deque[dict[str, Any]] = collections.deque((), _DECISIONS_KEPT)
        self._tracks: dict[Layer, Track] = {}
        self._group: weakref.ref[dist.ProcessGroup] | None = None
        self.follow(policy)

    def __getstate__(self) -> dict[str, Any]:
        self.read_samples()
        return {**self.__dict__, "_clock": StepClock(), "_group": None, "_ballot": None}

    def follow(self, policy: BitPolicy) -> None:
        self.read_samples()
        settings = policy.settings
        self._bound = None
        if not settings.adaptive:
            self._auto = None
        elif settings.max_error and settings.bounds_error:
            self._auto = None
            self._bound = ErrorBound(settings.max_error, settings.min_bits or 1, settings.codec)
        elif not self._auto:
            self._auto = Auto(settings.min_bits or _AUTO_FEWEST_BITS)
            self._clock, self._ballot = StepClock(), None
        tracks = self._tracks.items() if self._bound else ()
        self._tracks = {layer: track for layer, track in tracks if policy.is_tunable(layer)}
        self.policy = policy
        self._fill_in()

    def stats(self) -> dict[str, Any]:
        self._sampler.show()
        if not self._auto:
            return {}
        return {"auto": {"bits": self._auto.bits, "decisions": list(map(dict, self._decisions))}}

    def tracks(self) -> dict[Layer, Track] | None:
        if not self._bound:
            return None
        self.read_samples()
        return dict(self._tracks)

    def load(self, policy: BitPolicy, tracks: dict[Layer, Track]) -> None:
        self.read_samples()
        self._tracks = tracks
        self.follow(policy)

    def begin(
        self, group: dist.ProcessGroup, buffer: Tensor, layers: Sequence[Layer]
    ) -> Step | None:
        """Collective. It comes before the bucket's call, and now and then waits for all ranks.

        Under `auto`, it returns the step whose times that call counts for.
        """
        step = None
        if _C.is_capturing(buffer.device):
            return None
        if self._auto or self._bound:
            self._keep_to(group)
        if self._auto:
            step = self._clock.on_bucket(layers, buffer, self._executor.meter)
            if self._clock.finished_steps() >= (1 if self._ballot else WINDOW):
                self._end_window(self._auto, group, buffer, layers)
        if self._bound:
            self._revise(self._bound, group, buffer, layers)
        if self._sampler.is_unread(layers):
            self.read_samples()
        return step

    def sample(
        self, buffer: Tensor, layout: BucketLayout, shard: tuple[int, int] | None
    ) -> Sample | None:
        """Before the buffer's call, if any of its layers is due. `shard` is as for `Sample`."""
        if _C.is_capturing(buffer.device):
            return None  # a graph's replay would not say when to read it
        if shard and self._sampler.is_unread(layout.layers, layout.scatter):
            self.read_samples()
        pairs = zip(layout.layers, layout.shards or itertools.repeat(()), strict=False)
        due = {
            layer: coding
            for layer, sizes in pairs
            if self._is_due(layer) and 0 not in sizes and layer not in layout.left_out
            if (coding := self.policy.coding(layer)).codec != _C.Codec.exact
        }
        return Sample(buffer, layout, due, shard) if due else None

    def keep(self, sample: Sample) -> None:
        self._sampler.keep(sample)

    def read_samples(self) -> None:
        """Waits for them. All ranks do so by a layer's next use, and so know the same then."""
        for layer, (error, _, used_share) in self._sampler.read().items():
            if layer in self._tracks:
                self._tracks[layer] = dataclasses.replace(self._tracks[layer], unused_error=error)
            if layer.bits != EXACT_BITS and used_share >= 0 and not is_mostly_unused(layer):
                layer.used_share = used_share

    def _keep_to(self, group: dist.ProcessGroup) -> None:
        earlier = self._group and self._group()
        if earlier and earlier is not group and not is_destroyed(earlier):
            raise ValueError(
                f"with {self.policy.settings.adaptive}, models on different process groups cannot "
                "share a CGXState, since each group decides for itself: give each its own"
            )
        self._group = weakref.ref(group)

    def _is_due(self, layer: Layer) -> bool:
        track = self._tracks.get(layer)
        return is_due(layer, chooses_bits=track is not None) or (track is not None and track.is_new)

    def _fill_in(self) -> None:
        if self._auto:
            self.policy = self.policy.tuned(self._auto.bits, {})
        elif self._bound:
            chosen = {layer: track.bits for layer, track in self._tracks.items()}
            self.policy = self.policy.tuned(MOST_BITS, chosen)

    def _sum(self, group: dist.ProcessGroup, like: Tensor, values: list[float]) -> list[float]:
        tensor = torch.tensor(values, dtype=torch.float32, device=like.device)
        self._executor.start_measuring(group, tensor, self.policy, average=False).wait()
        return tensor.tolist()

    def _end_window(
        self, auto: Auto, group: dist.ProcessGroup, buffer: Tensor, layers: Sequence[Layer]
    ) -> None:
        """Groups that may hold replicas all go by the slowest one's timing. They take a step more
        for that, after which those that run in step have all made their offers."""
        self._steps += self._clock.finished_steps()
        if ballot := self._ballot:
            self._ballot = None
            self._clock.take_median()  # which only forgets the extra step
            chosen = [0.0] * len(Timing._fields)
            if group.rank() == 0:
                with _keeping_bits_without_a_store():
                    chosen = ballot.result()[1:] or chosen
                    if self._last_ballot:
                        self._last_ballot.discard()
                    self._last_ballot = ballot
            self._decide(auto, Timing(*self._sum(group, buffer, chosen)), buffer)
        elif may_have_replicas(group):
            model = name_of_model(self._clock.last_layers())
            self._ballot = Ballot(group, f"auto/{model}/{layers[0].uses}/{auto.bits}")
            timing = self._timing_of(group, buffer)
            if group.rank() == 0 and timing.period < math.inf:
                with _keeping_bits_without_a_store():
                    self._ballot.offer([timing.service, *timing])
        else:
            self._decide(auto, self._timing_of(group, buffer), buffer)

    def _timing_of(self, group: dist.ProcessGroup, buffer: Tensor) -> Timing:
        size, table = len(Timing._fields), [0.0] * (len(Timing._fields) * group.size())
        own = self._clock.take_median() or [math.inf] * size
        table[group.rank() * size : (group.rank() + 1) * size] = own
        table = self._sum(group, buffer, table)
        # The others' times include waiting for the rank that came last.
        return Timing(*(min(table[field::size]) for field in range(size)))

    def _decide(self, auto: Auto, timing: Timing, buffer: Tensor) -> None:
        if 0 < timing.period < math.inf and (why := auto.decide(timing, 8 * buffer.element_size())):
            self._decisions.append({"step": self._steps, "bits": auto.bits, "reason": why})
            logger.info("auto chose %d bits at step %d: %s", auto.bits, self._steps, why)
            self._fill_in()

    def _revise(
        self, bound: ErrorBound, group: dist.ProcessGroup, buffer: Tensor, layers: Sequence[Layer]
    ) -> None:
        tracks, changed = self._tracks, False
        # Only now that one of them comes again is their step over on all ranks.
        if any(layer in tracks and self._has_news(layer) for layer in layers):
            self.read_samples()
            news = [layer for layer, track in tracks.items() if track.unused_error is not None]
            news.sort(key=lambda layer: layer.number)
            # Rank 0's stand, since ranks may round a norm differently.
            own = [
                (tracks[layer].unused_error or 0.0) if group.rank() == 0 else 0.0 for layer in news
            ]
            for layer, error in zip(news, self._sum(group, buffer, own), strict=True):
                old, tracks[layer] = tracks[layer], bound.revised(tracks[layer], error, layer.uses)
                if tracks[layer].bits != old.bits:
                    changed = True
                    logger.debug(
                        "%s: error %.3g, so %d bits", layer.name, error, tracks[layer].bits
                    )
        for layer in layers:
            if layer in tracks:
                old, tracks[layer] = tracks[layer], bound.retried(tracks[layer], layer.uses)
                changed |= tracks[layer] is not old
            elif self.policy.is_tunable(layer):
                tracks[layer] = Track()
        if changed:
            self._fill_in()

    def _has_news(self, layer: Layer) -> bool:
        return self._sampler.is_unread([layer]) or self._tracks[layer].unused_error is not None
