"""The format of a state's `state_dict`. docs/checkpoints.md describes it."""

import dataclasses
import warnings
from collections.abc import Collection, Mapping
from typing import Any

import torch
import torch.distributed as dist

from .._arguments import StateFormat
from .adaptive.error_bound import Track

_FORMAT = StateFormat("CGXState", 3)
_REQUIRED = {
    "world_size": int,
    "layer_count": int,
    "layers": {str: {"number": int, "shape": [int], "uses": int}},
    "set_bits": tuple,
    "codebook_steps": [int],
    "error_feedback": bool,
}
_OPTIONAL = {
    "max_error": [(str, int, bool, [float], int, int, float | None)],
    "history": {str: torch.Tensor},
    "ranks": dict,
}
_OF_A_RANK = {"uses": int, "count": int, "residuals": {str: torch.Tensor}}

# The arguments of set_bits, merged over all calls.
BitChanges = tuple[str | None, tuple[tuple[str, str], ...] | None]


@dataclasses.dataclass
class SavedLayer:
    number: int
    shape: tuple[int, ...]
    uses: int


@dataclasses.dataclass
class Checkpoint:
    world_size: int
    layers: dict[str, SavedLayer]
    bit_changes: BitChanges
    error_feedback: bool
    residuals: dict[str, torch.Tensor] | None  # of this rank; None if they were not saved
    codebook_steps: tuple[int, ...] = ()
    absent_residuals: int = 0  # saved, but the loader did not ask for them
    tracks: dict[str, Track] | None = None  # with max_error
    history: dict[str, torch.Tensor] | None = None  # with precondition
    used_shares: dict[str, float] = dataclasses.field(default_factory=dict)  # of mostly unused rows

    def uses(self) -> int:
        return sum(layer.uses for layer in self.layers.values())

    def common_part(self) -> object:
        """What the ranks must agree on, or their first step fails."""
        used = {key: layer.uses for key, layer in self.layers.items() if layer.uses}
        history = (self.history or {}).items()
        digests = {key: int(each.view(torch.int16).sum()) for key, each in history if key in used}
        return used, self.bit_changes, self.codebook_steps, self.tracks, self.used_shares, digests

    def fit(self, shapes: Mapping[str, tuple[int, ...]], idle: Collection[str]) -> None:
        """Follows a model that has gained or lost layers which never travel, such as a teacher's.

        `idle` names those among the model's `shapes`.
        """
        layers = {
            key: layer
            for key, layer in self.layers.items()
            if layer.uses or (key in shapes and (key not in idle or layer.shape == shapes[key]))
        }
        for arrays in (self.residuals, self.history, self.tracks):
            for key in self.layers.keys() - layers.keys():
                (arrays or {}).pop(key, None)
        layers |= {key: SavedLayer(0, shapes[key], 0) for key in idle if key not in layers}
        for number, layer in enumerate(layers.values()):
            layer.number = number
        self.layers = layers


def _rank_key(group: dist.ProcessGroup, version: int = _FORMAT.version) -> str:
    """Version 1 went by the rank within the group, which several groups of a job have in common."""
    return str(dist.get_rank() if version > 1 and dist.is_initialized() else group.rank())


def write(checkpoint: Checkpoint, group: dist.ProcessGroup) -> dict[str, Any]:
    """torch.distributed.checkpoint fills in a fresh state's result, key by key, and takes equal
    keys for replicas. So whatever varies in size is a tuple, and each rank has a key of its own."""
    saved = _FORMAT.header() | {
        "world_size": checkpoint.world_size,
        "layer_count": len(checkpoint.layers),
        "layers": {key: dataclasses.asdict(layer) for key, layer in checkpoint.layers.items()},
        # The shares have no key of their own, which it would miss in an older checkpoint.
        "set_bits": (*checkpoint.bit_changes, *checkpoint.used_shares.items()),
        "codebook_steps": checkpoint.codebook_steps,
        "error_feedback": checkpoint.error_feedback,
    }
    if checkpoint.tracks is not None:
        tracks = checkpoint.tracks.items()
        saved["max_error"] = tuple((key, *dataclasses.astuple(track)) for key, track in tracks)
    if checkpoint.history is not None:
        saved["history"] = checkpoint.history
    if checkpoint.residuals is not None:
        residuals = checkpoint.residuals
        own = {"uses": checkpoint.uses(), "count": len(residuals), "residuals": residuals}
        saved["ranks"] = {_rank_key(group): own}
    return saved


def _read_layers(saved: Mapping[str, Any], own: Collection[str]) -> dict[str, SavedLayer]:
    entries = sorted(saved["layers"].items(), key=lambda item: item[1]["number"])
    layers = {key: SavedLayer(each["number"], each["shape"], each["uses"]) for key, each in entries}
    # torch.distributed.checkpoint fills in this model's layers, whichever others were saved.
    if own and layers.keys() == set(own):
        return layers
    if len(layers) != (count := saved["layer_count"]):
        raise ValueError(
            f"this CGX state was saved with {count} layers, and has {len(layers)}. It is damaged, "
            "or torch.distributed.checkpoint loaded it for a CGXState with another model= or none"
        )
    numbers = [layer.number for layer in layers.values()]
    _FORMAT.require(numbers == list(range(count)), "its layers' numbers have gaps")
    return layers


def _read_arrays(
    arrays: Mapping[str, Any], name: str, dtype: torch.dtype, layers: Mapping[str, SavedLayer]
) -> dict[str, torch.Tensor]:
    for key, array in arrays.items():
        fits = key in layers and (array.shape, array.dtype) == (layers[key].shape, dtype)
        _FORMAT.require(fits, f"a {name} of {array.dtype} {tuple(array.shape)} for {key}")
        _FORMAT.require(array.isfinite().all(), f"the {name} of {key} is not finite")
    return dict(arrays)


def read(saved: Any, group: dist.ProcessGroup, own: Collection[str] = ()) -> Checkpoint:
    """Raises ValueError unless `saved` is whole. `own` names the model's layers."""
    _FORMAT.check_header(saved)
    _FORMAT.check(saved, _REQUIRED | {key: _OPTIONAL[key] for key in _OPTIONAL if key in saved})
    layers, changes, shares = _read_layers(saved, own), saved["set_bits"][:2], saved["set_bits"][2:]
    patterns = object if changes and changes[-1] is None else [(str, object)]
    form = (object, patterns, *[(str, float)] * len(shares))
    _FORMAT.check(saved["set_bits"], form, "state.set_bits")
    for entry in shares:
        _FORMAT.require(0 <= entry[1] <= 1, f"set_bits has the entry {entry}")
    checkpoint = Checkpoint(saved["world_size"], layers, changes, saved["error_feedback"], None)
    checkpoint.codebook_steps, checkpoint.used_shares = saved["codebook_steps"], dict(shares)
    if "max_error" in saved:
        checkpoint.tracks = {key: Track(*fields) for key, *fields in saved["max_error"]}
        for key, track in checkpoint.tracks.items():
            fits = key in layers and track.bits in (*range(1, 9), 32)
            _FORMAT.require(fits, f"max_error has {track.bits} bits for {key}")
    if "history" in saved:
        checkpoint.history = _read_arrays(saved["history"], "history", torch.bfloat16, layers)
        is_negative = any(squares.signbit().any() for squares in checkpoint.history.values())
        _FORMAT.require(not is_negative, "its history has negative squares")
    rank = _rank_key(group, saved["version"])
    if checkpoint.error_feedback and rank in saved.get("ranks", ()):
        _FORMAT.check(ours := saved["ranks"][rank], _OF_A_RANK, f"state.ranks.{rank}")
        if ours["uses"] == checkpoint.uses():  # or a partial load left a fresh state's in place
            residuals = _read_arrays(ours["residuals"], "residual", torch.float32, layers)
            checkpoint.residuals = residuals
            checkpoint.absent_residuals = max(0, ours["count"] - len(residuals))
    return checkpoint


def keepable_residuals(
    saved: Checkpoint, has_feedback: bool, group: dist.ProcessGroup
) -> dict[str, torch.Tensor]:
    """Warns if there are residuals, or should be, that this rank cannot go on with."""
    if not has_feedback:
        lost = "error feedback is off now" if saved.error_feedback else None
    elif not saved.error_feedback:
        lost = "it was saved without error feedback"
    elif saved.world_size != group.size():
        lost = f"it was saved with {saved.world_size} ranks, and there are {group.size()} now"
    elif saved.residuals is None:
        lost = f"another rank saved it; let rank {_rank_key(group)} save and load its own"
    elif saved.absent_residuals:
        lost = f"{saved.absent_residuals} are for layers that were frozen when this state was made"
    else:
        return saved.residuals
    if lost:
        warnings.warn(
            f"loaded the CGX state without error-feedback residuals, which hold one step's "
            f"rounding errors: {lost}",
            stacklevel=5,
        )
    return {}


def keepable_history(saved: Checkpoint, preconditions: bool) -> dict[str, torch.Tensor]:
    if saved.history is not None and not preconditions:
        warnings.warn(
            "loaded the CGX state without its history, since precondition is off now", stacklevel=5
        )
    return saved.history or {}
