"""Local SGD and DiLoCo: averages the replicas by sending how each has changed."""

import contextlib
import copy
import itertools
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.algorithms.model_averaging import averagers

from .. import _config
from .._arguments import whole_number
from .._compression.compressor import Compressor
from .._compression.layers import Layer, Layers
from .._compression.layout import BucketLayout
from .._compression.policy import LAYER_MIN_SIZE
from .._distributed.claims import claim
from .._distributed.exact import exact
from .._distributed.groups import engine_for, resolve_group
from .._torch_compat.fsdp import resharded
from . import averager_jumps as jumps
from . import averager_state, summary
from .averager_state import SavedAverage

_VALUES_PER_CALL = 1 << 24

MakeOptimizer = Callable[[list[nn.Parameter]], torch.optim.Optimizer]


class ModelAverager(averagers.ModelAverager):
    """Takes the place of torch's `PeriodicModelAverager`, and compresses what it sends.

    Each rank sends its change since the last average, and all ranks end with the same weights. The
    first average is exact, as is that of a parameter that was loaded or pruned. The last average is
    kept in fp32, which takes 4 bytes per trained value.

    Args:
        period: the steps from one average to the next.
        warmup_steps: the steps before the first average.
        process_group: the ranks to average over. None is the default group.
        bits: 1 to 8, or 32 for exact. It defaults to the environment, then to 4.
        outer_optimizer: makes an optimizer for a list of parameters. It gets the last average, with
            the negative mean change as its gradient. SGD with Nesterov momentum makes this DiLoCo.
        layer_min_size: parameters with fewer values stay exact (1024 by default), as do 1-D ones.
        **compression_params: `codec`, `bucket_size`, `stochastic` or `seed`.
    """

    def __init__(
        self,
        period: int,
        warmup_steps: int = 0,
        process_group: dist.ProcessGroup | None = None,
        bits: int | None = None,
        *,
        outer_optimizer: MakeOptimizer | None = None,
        layer_min_size: int = LAYER_MIN_SIZE,
        **compression_params: object,
    ) -> None:
        self.period = whole_number("period", period, 1)
        self.warmup_steps = whole_number("warmup_steps", warmup_steps, 0)
        if outer_optimizer is not None and not callable(outer_optimizer):
            raise TypeError(
                f"outer_optimizer is a {type(outer_optimizer).__name__}: expected a function that "
                "makes one, such as lambda params: torch.optim.SGD(params, lr=0.7)"
            )
        arguments = {**compression_params, "bits": bits}
        settings = _config.read_fixed(arguments, "ModelAverager")
        self._settings = _config.without_weights(settings)
        self._layer_min_size = whole_number("layer_min_size", layer_min_size, 0)
        self._make_outer = outer_optimizer
        self._outer: torch.optim.Optimizer | None = None
        self._trained: list[Tensor] = []
        self._compressor = self._new_compressor(None)  # whose layers hold the last average
        summary.note_compression()  # now, since the first average may be many steps away
        self._averages, self._step = 0, 0
        self._limits = torch.empty(0)  # of each layer's change
        self._loaded: SavedAverage | None = None
        super().__init__(resolve_group(process_group))
        claim(self.process_group)

    @property
    def step(self) -> int:
        """The calls so far. Setting another number makes the next average exact."""
        return self._step

    @step.setter
    def step(self, step: int) -> None:
        if step != self._step:  # the weights come from a checkpoint, which the average did not
            self._trained, self._loaded = [], None
        self._step = step

    @torch.no_grad()
    def average_parameters(self, params: Iterable[Any]) -> None:
        """Call it after each optimizer step. Collective whenever an average is due.

        Args:
            params: the model's parameters, or the optimizer's `param_groups`. Frozen ones are left
                out, and must be the same on all ranks.
        """
        since = self._step - self.warmup_steps
        if since >= 0 and since % self.period == 0 and (parameters := _trained(params)):
            if not self._follows(parameters):
                self._start_with(parameters)
            self._average()
        self._step += 1

    def stats(self, flat: bool = False) -> dict[str, Any]:
        """As `CGXState.stats`, with the layers named by their place among the parameters."""
        return self._compressor.stats(flat)

    def state_dict(self) -> dict[str, Any]:
        """Returns a copy of what a resumed run needs to go on bit for bit. Not collective."""
        saved = self._loaded
        if self._trained:
            average = tuple(layer.parameter.detach() for layer in self._compressor.layers)
            outer = self._outer.state_dict() if self._outer else None
            saved = SavedAverage(self._averages, average, outer, self._limits)
        return averager_state.write(self._step, copy.deepcopy(saved), self.process_group)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Goes on from the result of `state_dict`. Not collective, but every rank must load.

        Raises:
            ValueError: for a damaged state. Nothing changes then.
        """
        step, saved = averager_state.read(state_dict, self.process_group)
        if saved and (saved.outer_optimizer is None) != (self._make_outer is None):
            warnings.warn(
                "the averager's state was saved with"
                + ("out an outer optimizer" if self._make_outer else " an outer optimizer")
                + ", unlike this averager, so it goes on without outer momentum",
                stacklevel=2,
            )
        self._step, self._trained, self._loaded = step, [], copy.deepcopy(saved)

    def _new_compressor(self, average: nn.Module | None) -> Compressor:
        layers, size = Layers(average), self._layer_min_size
        return Compressor(self._settings, layers, size, None, fixed_bits_for="ModelAverager")

    def _follows(self, parameters: list[Tensor]) -> bool:
        pairs = zip(map(_local, parameters), self._compressor.layers, strict=True)
        return list(map(id, parameters)) == list(map(id, self._trained)) and all(
            (own.shape, own.device) == (layer.parameter.shape, layer.parameter.device)
            for own, layer in pairs
        )

    def _start_with(self, parameters: list[Tensor]) -> None:
        average = nn.ParameterList(
            each.new_zeros(each.shape, dtype=torch.promote_types(each.dtype, torch.float32))
            for each in map(_local, parameters)
        )
        loaded = averager_state.if_it_fits(self._loaded, list(average))
        if self._trained and self._outer:
            warnings.warn(
                "other parameters are trained now: the outer optimizer starts anew", stacklevel=4
            )
        self._outer = self._make_outer(list(average)) if self._make_outer else None
        self._compressor = self._new_compressor(average)
        self._counted = average  # the summary holds the compressor for as long as this lives
        if devices := [each.device for each in average if Compressor.takes(each)]:
            engine_for(group := self.process_group, devices[0], self._settings)
            what = summary.bits_of(self._compressor).replace("gradients", "changes")
            summary.report_on(average, "ModelAverager", self._compressor, [group], devices[0], what)
        self._trained, self._loaded, self._averages = parameters, None, 0
        self._limits = torch.zeros(len(parameters), 2, dtype=torch.float64, device="cpu")
        if loaded:
            self._averages = loaded.averages
            self._limits.copy_(loaded.limits)
            for layer, values in zip(self._compressor.layers, loaded.values, strict=True):
                layer.parameter.copy_(values)
                layer.uses = loaded.averages
            if self._outer and loaded.outer_optimizer:
                self._outer.load_state_dict(loaded.outer_optimizer)

    def _average(self) -> None:
        self._agree_on_the_past()
        own = dict(zip(self._compressor.layers, map(_local, self._trained), strict=True))
        sizes, pruned = self._survey(own)
        jumped = set(itertools.compress(own, (sizes > self._limits).any(1).tolist()))
        whole = jumped | pruned if self._averages else set(own)
        means = self._reduce(own, whole)
        anew = whole
        if self._outer and self._averages:
            anew = set(itertools.compress(own, sizes.isinf().any(1).tolist()))
            if jumped and jumps.was_loaded(sizes, self._limits, self._distances(own, means, whole)):
                anew = jumped
        for layer in anew:
            layer.parameter.copy_(means.pop(layer))
            if self._outer:
                self._outer.state.pop(layer.parameter, None)
        for layer in whole - anew:
            means[layer] = jumps.change_of(means[layer], layer.parameter)
        self._move_by(means)
        for layer, weights in own.items():
            weights.copy_(layer.parameter)
        self._limits = jumps.next_limits(self._limits, sizes, self._averages)
        self._averages += 1

    def _largest(self, rows: Iterable[Tensor]) -> Tensor:
        device = self._trained[0].device
        return jumps.largest(torch.stack([row.to(device) for row in rows]), self.process_group)

    def _agree_on_the_past(self) -> None:
        """Only some ranks may have found a state to load."""
        if self._largest([torch.tensor([self._averages, -self._averages])]).sum():
            warnings.warn(
                "the ranks have loaded different states of the averager, so this average is exact, "
                "and any outer optimizer starts anew",
                stacklevel=5,
            )
            parameters, self._trained = self._trained, []
            self._start_with(parameters)

    def _survey(self, own: dict[Layer, Tensor]) -> tuple[Tensor, set[Layer]]:
        """Returns the largest size of each layer's change, and the layers that all ranks pruned."""

        def zeros(layer: Layer) -> Tensor:
            keeps_zeros = self._compressor.policy.coding(layer).keeps_zeros
            return jumps.endangered_zeros(own[layer], layer.parameter, keeps_zeros)

        def row(layer: Layer) -> Tensor:
            size = jumps.size_of(jumps.change_of(own[layer], layer.parameter))
            return torch.cat([size, ~zeros(layer).any()[None]])

        found = self._largest(map(row, own))
        suspects = itertools.compress(own, (found[:, 2] == 0).tolist())
        pruned = {each for each in suspects if jumps.share_a_zero(zeros(each), self.process_group)}
        return found[:, :2], pruned

    def _distances(
        self, own: dict[Layer, Tensor], means: dict[Layer, Tensor], whole: set[Layer]
    ) -> Tensor:
        """Of the farthest rank from each layer's mean."""
        centers = (means[each] if each in whole else means[each] + each.parameter for each in own)
        return self._largest(map(jumps.size_of, map(jumps.change_of, own.values(), centers)))

    def _reduce(self, own: dict[Layer, Tensor], whole: set[Layer]) -> dict[Layer, Tensor]:
        """Returns the exact mean of the weights for those in `whole`, and else the mean change."""
        means, reductions = {}, []
        for is_whole in (True, False):
            for bucket in _buckets(layer for layer in own if (layer in whole) == is_whole):
                like, lengths = bucket[0].parameter, [layer.length for layer in bucket]
                buffer = like.new_empty(sum(lengths), dtype=like.dtype.to_real())
                for layer, flat in zip(bucket, buffer.split(lengths), strict=True):
                    part, last = layer.shaped(flat), layer.parameter
                    part = torch.view_as_complex(part) if last.is_complex() else part
                    sent = own[layer] if is_whole else jumps.change_of(own[layer], last)
                    means[layer] = part.copy_(sent)
                with exact() if is_whole else contextlib.nullcontext():
                    # torch's averager would send 16-bit weights as they are, in half the bytes.
                    is_narrow = not is_whole and all(own[each].itemsize == 2 for each in bucket)
                    layout = BucketLayout(tuple(bucket), stock_passes=int(is_narrow))
                    reductions.append(self._compressor.reduce(self.process_group, buffer, layout))
        for reduction in reductions:
            reduction.wait()
            reduction.future.wait()
        self._compressor.end_step()
        return means

    def _move_by(self, changes: dict[Layer, Tensor]) -> None:
        if not self._outer:
            for layer, change in changes.items():
                layer.parameter.add_(change)
        elif changes:
            zeros = {}  # which momentum must not bring back
            for layer, change in changes.items():
                layer.parameter.grad = change.neg_()
                zeros[layer] = layer.parameter == change
            self._outer.step()
            self._outer.zero_grad()
            for layer, mask in zeros.items():
                layer.parameter.masked_fill_(mask, 0)


def _trained(params: Iterable[Any]) -> list[Tensor]:
    found: list[Tensor] = []
    for entry in params:
        if not isinstance(entry, Tensor | Mapping):
            raise TypeError(
                f"average_parameters got a {type(entry).__name__}: expected model.parameters() or "
                "optimizer.param_groups"
            )
        found += [entry] if isinstance(entry, Tensor) else entry["params"]
    return [each for each in dict.fromkeys(resharded(found)) if each.requires_grad]


def _local(parameter: Tensor) -> Tensor:
    """This rank's shard of a DTensor."""
    return parameter.to_local() if hasattr(parameter, "to_local") else parameter


def _buckets(layers: Iterable[Layer]) -> Iterator[list[Layer]]:
    """Each has one dtype and one device."""
    bucket: list[Layer] = []
    size, kind = 0, None
    for layer in layers:
        own_kind = layer.parameter.dtype, layer.parameter.device
        if bucket and (own_kind != kind or size >= _VALUES_PER_CALL):
            yield bucket
            bucket, size = [], 0
        bucket.append(layer)
        size, kind = size + layer.length, own_kind
    if bucket:
        yield bucket
