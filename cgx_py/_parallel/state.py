"""`CGXState`, which ties a compressor to its models, their process group and their codebooks.

Its names with an underscore are for the adapters and the callbacks.
"""

import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks.post_localSGD_hook import PostLocalSGDState
from torch.nn.parallel import DistributedDataParallel

from .. import _config
from .._arguments import whole_number
from .._compression import checkpoint
from .._compression.compressor import Compressor
from .._compression.layers import Layers, real_shape
from .._compression.policy import LAYER_MIN_SIZE, Patterns
from .._distributed import wrappers
from .._distributed.claims import claim
from .._distributed.groups import resolve_group
from .._distributed.wrappers import name_in, wrappers_using
from .._torch_compat.ddp import has_python_reducer, reduced_parameters
from .._vq.sync import sync_groups_for_hook
from .._vq.sync_group import SyncGroup
from . import summary


class CGXState:
    """The state of `cgx_hook`. A process can have any number, and models can share one.

    Args:
        process_group: the group that DDP uses. None finds it, and it need not exist until the first
            step. On a "cgx" group, plain `all_reduce` calls are exact once the hook is on it.
        layer_min_size: parameters with fewer values stay exact (1024 by default), as do 1-D ones.
        compression_params: any of `bits`, `max_error`, `min_bits`, `codec`, `bucket_size`,
            `stochastic`, `error_feedback`, `precondition`, `weight_cache` and `seed`, the same on
            every rank. They beat the `CGX_*` variables, which are read now.
        model: names the parameters. The hook also updates the codebooks that it finds there.
        layers: bits by name pattern, such as `{"*.embed*": 8, "head.*": 32}`. The first match wins.
        grad_scaler: the loop's GradScaler, so that residuals and histories follow the loss scale.
        codebooks: what `sync_codebooks` returned, for the hook to update with each step.
        post_local_sgd: the state of torch's `post_localSGD_hook`, whose place the hook then takes.
            It compresses the steps before the local ones.
    """

    _codebooks: list[SyncGroup]
    _post_local_sgd: PostLocalSGDState | None
    _withdraw_claim: Callable[[], None] | None

    def __init__(
        self,
        process_group: dist.ProcessGroup | None = None,
        layer_min_size: int = LAYER_MIN_SIZE,
        compression_params: Mapping[str, object] | None = None,
        *,
        model: torch.nn.Module | None = None,
        layers: Patterns | None = None,
        grad_scaler: torch.amp.GradScaler | None = None,
        codebooks: SyncGroup | None = None,
        post_local_sgd: PostLocalSGDState | None = None,
    ) -> None:
        if not isinstance(compression_params, Mapping | None):
            raise TypeError(
                f'compression_params={compression_params!r}: expected a dict such as {{"bits": 4}}'
            )
        if not isinstance(model, torch.nn.Module | None):
            raise TypeError(f"model is a {type(model).__name__}: expected a torch.nn.Module")
        if not isinstance(grad_scaler, torch.amp.GradScaler | None):
            raise TypeError(f"grad_scaler={grad_scaler!r}: expected a torch.amp.GradScaler")
        if not isinstance(post_local_sgd, PostLocalSGDState | None):
            raise TypeError(f"post_local_sgd={post_local_sgd!r}: expected a PostLocalSGDState")
        size = whole_number("layer_min_size", layer_min_size, 0)
        settings = _config.read(_config.Use.hook, compression_params or {})
        settings = _config.without(settings, "weight_bits", "is for the weights that FSDP2 gathers")
        wrappers.watch()
        module = model
        if isinstance(model, DistributedDataParallel):
            if process_group not in (None, model.process_group):
                raise ValueError("process_group is not the group that `model` uses: leave it out")
            process_group, module = model.process_group, model.module
            wrappers.remember(model)
        compressor = Compressor(settings, Layers(module), size, layers, grad_scaler)
        group = None if process_group is None else resolve_group(process_group)
        self._set_up(compressor, summary.title_of(module, "DDP"), group)
        self._codebooks = sync_groups_for_hook(model, codebooks)
        self._post_local_sgd = post_local_sgd
        if group is not None:
            claim(group)
        elif dist.group.WORLD is not None:  # until the hook shows which group is meant
            self._withdraw_claim = claim(dist.group.WORLD)

    @staticmethod
    def _around(
        compressor: Compressor, title: str, group: dist.ProcessGroup | None = None
    ) -> "CGXState":
        """For a model that takes no DDP hook. `title` names it to the user."""
        state = CGXState.__new__(CGXState)
        state._set_up(compressor, title, group)
        return state

    def _set_up(self, compressor: Compressor, title: str, group: dist.ProcessGroup | None) -> None:
        self._compressor, self._title = compressor, title
        self._group, self._follows_ddp = group, group is None
        self._codebooks, self._post_local_sgd, self._withdraw_claim = [], None, None
        self._is_announced = False

    def __getstate__(self) -> dict[str, Any]:
        """A copy has no group until it is registered, and no codebooks."""
        return vars(self) | vars(self._around(self._compressor, self._title))

    def __setstate__(self, saved: dict[str, Any]) -> None:
        vars(self).update(saved)
        wrappers.watch()

    def __repr__(self) -> str:
        bits, savings = summary.bits_of(self._compressor), summary.savings(self._compressor)
        return f"<CGXState of {self._title}: {bits}; {savings}>"

    def stats(self, flat: bool = False) -> dict[str, Any]:
        """Returns this rank's bytes, times, bits and errors so far. Not collective.

        Args:
            flat: whether to return only the numbers, under names such as "cgx/error/head.weight".
        """
        return self._compressor.stats(flat)

    def set_bits(self, bits: int | str | None = None, layers: Patterns | None = None) -> None:
        """Changes the bits from the next backward on. All ranks must call it before the same one.

        Args:
            bits: for the layers that no pattern matches. A number ends `auto` or `max_error`, and
                None keeps what was there.
            layers: replaces all patterns. None keeps them.
        """
        self._compressor.set_bits(bits, layers)

    def state_dict(self) -> dict[str, Any]:
        """Returns a copy of what a resumed run needs to go on bit for bit. Not collective.

        With error feedback it differs between ranks, so each should save its own. Under DDP, after
        a backward pass that failed, it is the state from before that pass.
        """
        group = self._current_group()
        saved = self._compressor.save(group.size())
        saved.codebook_steps = tuple(each.steps for each in self._codebooks)
        return checkpoint.write(saved, group)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Goes on from the result of `state_dict`. Not collective, but every rank must load.

        It warns about residuals that it cannot keep. Frozen layers may have come or gone.

        Raises:
            ValueError: for a damaged state, or one for another model. Nothing changes then.
        """
        self._load(self._read(state_dict))

    def _announce(self, groups: Iterable[dist.ProcessGroup], device: torch.device) -> None:
        """Tells the user, once the first gradients have left over these groups."""
        self._is_announced = True
        summary.report_on(self, self._title, self._compressor, groups, device)

    def _group_for(self, ddp: DistributedDataParallel | None) -> dist.ProcessGroup:
        """Claims it too. `ddp` has the hook, and is None if it is not known."""
        group = self._group_of(ddp)
        if group is not self._group:
            self._group = group
            claim(group)
            if withdraw := self._withdraw_claim:
                self._withdraw_claim = None
                withdraw()
        return group

    def _group_of(self, ddp: DistributedDataParallel | None) -> dist.ProcessGroup:
        return resolve_group(ddp.process_group if ddp and self._follows_ddp else self._group)

    def _current_group(self) -> dist.ProcessGroup:
        return self._group_of(next(iter(wrappers_using(self)), None))

    def _read(self, state_dict: Mapping[str, Any]) -> checkpoint.Checkpoint:
        """Raises ValueError unless it is whole and for this model. It changes nothing."""
        named = {layer.key: layer for layer in self._compressor.layers if layer.paths}
        saved = checkpoint.read(state_dict, self._current_group(), named)
        if named:
            reduced = {id(each) for ddp in wrappers_using(self) for each in reduced_parameters(ddp)}
            idle = [
                key
                for key, layer in named.items()
                if not layer.trainable or (reduced and id(layer.parameter) not in reduced)
            ]
            saved.fit({key: layer.shape for key, layer in named.items()}, idle)
        self._check_fits(saved.layers)
        return saved

    def _load(self, saved: checkpoint.Checkpoint) -> None:
        self._compressor.load(saved, self._current_group())
        if len(saved.codebook_steps) != len(self._codebooks):
            warnings.warn(
                f"the CGX state was saved with {len(saved.codebook_steps)} sets of codebooks, and "
                f"has {len(self._codebooks)} now, so quantize-dropout may draw other depths",
                stacklevel=3,
            )
        for codebooks, steps in zip(self._codebooks, saved.codebook_steps, strict=False):
            codebooks.steps = steps

    def _check_fits(self, saved: Mapping[str, checkpoint.SavedLayer]) -> None:
        named = [layer for layer in self._compressor.layers if layer.paths]
        shapes = {layer.key: layer.shape for layer in named}
        required, known = set(shapes), {id(layer.parameter) for layer in named}
        for ddp in wrappers_using(self):
            unnamed = (each for each in reduced_parameters(ddp) if id(each) not in known)
            own = {str(name_in(ddp, self, each)): each for each in unnamed}
            shapes = {key: real_shape(each) for key, each in own.items()} | shapes
            # Once a model has made a step, the hook has met all that it trains.
            sees_all = not (ddp.skip_all_reduce_unused_params or has_python_reducer(ddp))
            if sees_all and not own.keys().isdisjoint(saved):
                required |= {key for key, each in own.items() if each.requires_grad}
        problems = [f"it lacks {key}" for key in shapes if key in required and key not in saved]
        for key, entry in saved.items():
            if shapes.get(key, entry.shape) != entry.shape:
                problems.append(f"its {key} has the shape {entry.shape}, not {shapes[key]}")
            elif shapes and key not in shapes and not key.startswith("#"):
                problems.append(f"it has {key}, which this model lacks")
        if problems:
            raise ValueError(
                f"this CGX state is for another model: {'; '.join(problems[:3])}. Load it into a "
                "CGXState made like the one that saved it, or go on without it"
            )
