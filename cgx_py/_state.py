"""The state behind the DDP hook and FSDP's compression."""

import warnings
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from . import _C, _checkpoint
from ._arguments import whole_number
from ._codebooks.books import Codebooks
from ._codebooks.sync import books_for_hook
from ._engines import cgx_backend, resolve_group
from ._feedback import Feedback
from ._layers import Layers, real_shape
from ._settings import as_texts, read
from ._traffic import Traffic
from ._tuning.tuner import Tuner
from ._widths import Patterns, Widths
from ._wrappers import name_in, remember, wrappers_using

LAYER_MIN_SIZE = 1024


class CGXState:
    """The state of `cgx_hook`. A process can have any number, and models can share one.

    Args:
        process_group: the group that DDP uses. None finds it, and it need not exist until the first
            step. On a "cgx" group, plain `all_reduce` calls are exact once a state is bound to it.
        layer_min_size: parameters with fewer values stay exact, as do all 1-D parameters.
        compression_params: any of `bits`, `max_error`, `min_bits`, `codec`, `bucket_size`,
            `stochastic`, `error_feedback` and `seed`, the same on every rank. They beat the `CGX_*`
            variables, which are read now; the scratch cap and the route are the group's own.
        model: names the parameters, and makes results independent of DDP's options. The hook also
            updates the codebooks that it finds there.
        layers: bits by name pattern, such as `{"*.embed*": 8, "head.*": 32}`. The first match wins.
        grad_scaler: the loop's GradScaler, so that error feedback follows the loss scale.
        codebooks: what `sync_codebooks` returned, for the hook to update with each step.
    """

    def __init__(
        self,
        process_group: dist.ProcessGroup | None = None,
        layer_min_size: int = LAYER_MIN_SIZE,
        compression_params: Mapping[str, object] | None = None,
        *,
        model: torch.nn.Module | None = None,
        layers: Patterns | None = None,
        grad_scaler: torch.amp.GradScaler | None = None,
        codebooks: Codebooks | None = None,
    ) -> None:
        if not isinstance(compression_params, Mapping | None):
            raise TypeError(
                f'compression_params={compression_params!r}: expected a dict such as {{"bits": 4}}'
            )
        if not isinstance(model, torch.nn.Module | None):
            raise TypeError(f"model is a {type(model).__name__}: expected a torch.nn.Module")
        if not isinstance(grad_scaler, torch.amp.GradScaler | None):
            raise TypeError(f"grad_scaler={grad_scaler!r}: expected a torch.amp.GradScaler")
        size = whole_number("layer_min_size", layer_min_size, 0)
        settings = read(_C.Use.hook, compression_params or {})
        if isinstance(model, DistributedDataParallel):
            if process_group not in (None, model.process_group):
                raise ValueError("process_group is not the group that `model` uses: leave it out")
            process_group = model.process_group
            remember(model, model.module)
        self._layers = Layers(model.module if isinstance(model, DistributedDataParallel) else model)
        self._initial_widths = Widths(
            settings, size, {} if layers is None else layers, self._layers
        )
        self._bit_changes: _checkpoint.BitChanges = None, None
        feeds_back = settings["CGX_COMPRESSION_ERROR_FEEDBACK"].text == "1"
        self._feedback = Feedback(grad_scaler) if feeds_back else None
        self._traffic = Traffic()
        self._tuner = Tuner(self._initial_widths, self._traffic)
        self._is_for_fsdp = False
        self._codebooks = books_for_hook(model, codebooks)
        self._group: dist.ProcessGroup | None = None
        self._follows_ddp = process_group is None
        if process_group is not None or dist.is_initialized():
            self._bind(process_group)

    def stats(self, flat: bool = False) -> dict[str, Any]:
        """This rank's totals so far. Not collective. docs/usage.md explains the keys.

        With `flat`, it has only the numbers, under names such as "cgx/error/head.weight".
        """
        tuning = self._tuner.stats()
        layers = {
            layer.name: {
                "values": layer.length,
                "codec": layer.codec,
                "bits": layer.bits,
                "wire_bits": layer.wire_bits,
                "error": 0.0 if layer.codec == "exact" else layer.error,
            }
            for layer in self._layers
            if layer.wire_bits
        }
        totals = self._traffic.stats()
        if not flat:
            return {**totals, **tuning, "layers": layers}
        numbers = {f"cgx/{key}": value for key, value in totals.items()}
        if "auto" in tuning:
            numbers["cgx/auto_bits"] = tuning["auto"]["bits"]
        for layer in filter(self._tuner.widths.is_large, self._layers):
            for key in ("bits", "error"):
                if (value := layers.get(layer.name, {}).get(key)) is not None:
                    numbers[f"cgx/{key}/{layer.name}"] = value
        return numbers

    def set_bits(self, bits: int | str | None = None, layers: Patterns | None = None) -> None:
        """Changes the bits from the next backward on. All ranks must call it before the same one.

        `bits` is for the layers that no pattern matches, and `layers` replaces all patterns. None
        keeps what was there. A number ends `auto` or `max_error`.
        """
        widths = self._tuner.widths.changed(bits, layers, self._layers)
        if self._is_for_fsdp and widths.settings.adaptive:
            raise ValueError(f"{widths.settings.adaptive} is not for FSDP: give a number of bits")
        self._tuner.follow(widths)
        old_bits, old_patterns = self._bit_changes
        self._bit_changes = (
            old_bits if bits is None else str(bits),
            old_patterns if layers is None else tuple(as_texts(layers).items()),
        )

    def state_dict(self) -> dict[str, Any]:
        """A copy of what a resumed run needs to go on bit for bit. Not collective.

        With error feedback it differs between ranks, so each should save its own.
        """
        group, layers = self._current_group(), list(self._layers)
        tracks = self._tuner.tracks()
        checkpoint = _checkpoint.Checkpoint(
            group.size(),
            {
                each.key: _checkpoint.SavedLayer(each.number, each.shape, each.uses)
                for each in layers
            },
            self._bit_changes,
            tuple(books.steps for books in self._codebooks),
            self._feedback is not None,
            self._feedback.copy_residuals(filter(self._tuner.widths.is_large, layers))
            if self._feedback
            else None,
            tracks=None if tracks is None else {each.key: tracks[each] for each in tracks},
        )
        return _checkpoint.write(checkpoint, group.rank())

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Not collective, but every rank must load. It warns about residuals that it cannot keep.

        A damaged state, or one for another model, raises ValueError and changes nothing.
        """
        group = self._current_group()
        saved = _checkpoint.read(state_dict, group.rank())
        self._check_fits(saved.layers)
        bits, patterns = saved.bit_changes
        widths = self._initial_widths.changed(
            bits, None if patterns is None else dict(patterns), self._layers
        )
        residuals = self._keepable_residuals(saved, group)
        if len(saved.codebook_steps) != len(self._codebooks):
            warnings.warn(
                f"the CGX state was saved with {len(saved.codebook_steps)} sets of codebooks, and "
                f"has {len(self._codebooks)} now, so quantize-dropout may draw other depths",
                stacklevel=2,
            )

        named = {layer.key for layer in self._layers if layer.paths}
        self._layers.expect(
            {key: entry.shape for key, entry in saved.layers.items() if key not in named}
        )
        known = {layer.key: layer for layer in self._layers}
        for key, entry in saved.layers.items():
            known[key].number, known[key].uses = entry.number, entry.uses
        self._tuner.load(widths, {known[key]: each for key, each in (saved.tracks or {}).items()})
        self._bit_changes = saved.bit_changes
        for books, steps in zip(self._codebooks, saved.codebook_steps, strict=False):
            books.steps = steps
        if self._feedback:
            self._feedback.load({known[key]: each.clone() for key, each in residuals.items()})

    def __getstate__(self) -> dict[str, Any]:
        """A copy has no group until its first step, and no codebooks."""
        return {**self.__dict__, "_group": None, "_follows_ddp": True, "_codebooks": []}

    def _bind(self, process_group: dist.ProcessGroup | None) -> dist.ProcessGroup:
        self._group = resolve_group(process_group)
        if backend := cgx_backend(self._group):
            backend.leave_compression_to_hooks()
        return self._group

    def _group_for(self, ddp: DistributedDataParallel | None) -> dist.ProcessGroup:
        if ddp and self._follows_ddp and ddp.process_group is not self._group:
            return self._bind(ddp.process_group)
        return self._group if self._group is not None else self._bind(None)

    def _current_group(self) -> dist.ProcessGroup:
        return self._group_for(next(iter(wrappers_using(self)), None))

    def _check_fits(self, saved: Mapping[str, _checkpoint.SavedLayer]) -> None:
        shapes = {layer.key: layer.shape for layer in self._layers if layer.paths}
        required = set(shapes)
        named = {id(layer.parameter) for layer in self._layers if layer.paths}
        for ddp in wrappers_using(self):
            unnamed = (each for each in ddp._module_parameters if id(each) not in named)
            own = {str(name_in(ddp, self, each)): each for each in unnamed}
            shapes = {key: real_shape(each) for key, each in own.items()} | shapes
            # Once a model has made a step, the hook has met all that it trains.
            sees_all = not (ddp.skip_all_reduce_unused_params or ddp._use_python_reducer)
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

    def _keepable_residuals(
        self, saved: _checkpoint.Checkpoint, group: dist.ProcessGroup
    ) -> dict[str, torch.Tensor]:
        if not self._feedback:
            lost = "error feedback is off now" if saved.error_feedback else None
        elif not saved.error_feedback:
            lost = "it was saved without error feedback"
        elif saved.world_size != group.size():
            lost = f"it was saved with {saved.world_size} ranks, and there are {group.size()} now"
        elif saved.residuals is None:
            lost = f"another rank saved it; let rank {group.rank()} save and load its own"
        elif saved.absent_residuals:
            lost = (
                f"{saved.absent_residuals} are for layers that were frozen when this state was made"
            )
        else:
            return saved.residuals
        if lost:
            warnings.warn(
                f"loaded the CGX state without error-feedback residuals, which hold one step's "
                f"rounding errors: {lost}",
                stacklevel=3,
            )
        return {}
