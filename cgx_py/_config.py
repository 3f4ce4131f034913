"""The settings that csrc/settings declares and parses, as a typed and frozen object."""

import dataclasses
import difflib
import enum
import functools
import logging
import os
import warnings
from collections.abc import Callable, Mapping
from typing import Any, Literal

from . import _C

logger = logging.getLogger("cgx_py")

Use = _C.Use
EXACT_BITS = _C.exact_bits
RUN_VARIABLE = "_CGX_RUN"
_MOST_CACHED = 256
# What turns off each option that applies only to some callers.
_OFF = {"error_feedback": "0", "precondition": "0", "weight_cache": "0", "weight_bits": "32"}


class Transport(enum.Enum):
    SHM = "SHM"
    NCCL = "NCCL"
    GLOO = "GLOO"
    MPI = "MPI"


def _field_name(setting: _C.Declaration) -> str:
    return setting.key or setting.variable.removeprefix("CGX_").removeprefix("COMPRESSION_").lower()


DECLARATIONS = {_field_name(setting): setting for setting in _C.declarations}
_VARIABLES = [setting.variable for setting in _C.declarations]


@dataclasses.dataclass(frozen=True)
class Settings:
    """A field for each declaration, which docs/settings.md explains. None means unset."""

    bits: int | Literal["auto"]
    max_error: float | None
    min_bits: int | None
    codec: _C.Codec  # in effect, which a bucket size or stochastic rounding may have selected
    bucket_size: int
    stochastic: bool
    error_feedback: bool
    precondition: bool
    minimal_size: int
    skip_incomplete_buckets: bool
    seed: int
    fusion_buffer_size_mb: int | None
    weight_cache: bool
    weight_bits: int
    disable: bool
    side_group_backend: Literal["nccl", "gloo"] | None
    check_collectives: bool
    log_level: str
    host_id: str | None
    inner_communicator_type: Transport
    cross_communicator_type: Transport | None
    inner_reduction_type: Literal["SRA", "Ring"]
    cross_reduction_type: Literal["SRA", "Ring", "TwoLevel"] | None
    intra_broadcast: bool | None
    intra_compress: bool | None

    native: _C.Settings = dataclasses.field(repr=False, compare=False)

    def is_given(self, name: str) -> bool:
        """By an argument or a variable."""
        return self._value(name).source != _C.Source.default

    def is_argument(self, name: str) -> bool:
        return self._value(name).source == _C.Source.argument

    def spelling(self, name: str) -> str:
        """The value, for messages."""
        return self._value(name).text or "unset"

    @property
    def bounds_error(self) -> bool:
        """If it is `adaptive`: whether by `max_error`, rather than by the link's speed."""
        return bool(self._value("max_error").source.value > self._value("bits").source.value)

    @functools.cached_property
    def adaptive(self) -> str:
        """The setting that leaves the bits to CGX, as the user wrote it. Empty if none does."""
        return self.native.adaptive

    def coding(self, length: int = 2**63 - 1) -> _C.Coding:
        """How a tensor or layer with this many values travels. The default is any large one."""
        return self.native.coding(length)

    def with_bits(self, bits: object) -> "Settings":
        """None keeps them. Raises ValueError."""
        return _typed(self.native.with_arguments(as_texts({"bits": bits})))

    def _value(self, name: str) -> _C.Value:
        return self.native[DECLARATIONS[name].variable]


_CONVERSIONS: dict[_C.Kind, Callable[[str], object]] = {
    _C.Kind.bits: lambda text: int(text) if text.isdecimal() else text,
    _C.Kind.integer: int,
    _C.Kind.flag: lambda text: bool(int(text)),
    _C.Kind.choice: lambda text: Transport.__members__.get(text, text),
    _C.Kind.fraction: float,
    _C.Kind.text: str,
}
# `all_reduce` reads the settings in every call, and they seldom change.
_cache: dict[str, Settings] = {}


def _convert(setting: _C.Declaration, text: str) -> Any:
    return _CONVERSIONS[setting.kind](text) if text else None


def _typed(native: _C.Settings) -> Settings:
    key = native.fingerprint
    if (settings := _cache.get(key)) is None:
        if len(_cache) >= _MOST_CACHED:
            _cache.clear()
        values = {
            name: _convert(each, native[each.variable].text) for name, each in DECLARATIONS.items()
        }
        settings = _cache[key] = Settings(**{**values, "codec": native.codec}, native=native)
    return settings


def as_texts(arguments: Mapping[str, object]) -> dict[str, str]:
    return {str(key): "" if value is None else str(value) for key, value in arguments.items()}


def parse(use: Use, arguments: Mapping[str, object]) -> Settings:
    """Checks the arguments and the environment. None means unset. Raises ValueError."""
    return _typed(_C.Settings(use, as_texts(arguments)))


def read_one(name: str) -> Any:
    """One field from the environment, for a caller whom the others' conflicts do not concern."""
    return _convert(DECLARATIONS[name], _C.read_variable(DECLARATIONS[name].variable))


def run_mode() -> str:
    """What `cgx run` has asked of this process, if anything. See _run/startup/."""
    return os.environ.get(RUN_VARIABLE, "")


def read(use: Use, arguments: Mapping[str, object]) -> Settings:
    """`parse` and `apply`, for a new group or state."""
    settings = parse(use, arguments)
    apply(settings)
    if settings.disable:
        return _typed(settings.native.with_arguments(_OFF))
    if use == Use.hook and settings.is_given("bucket_size") and not settings.is_given("codec"):
        _recommend_hadamard()
    if use == Use.hook and settings.min_bits is not None and not settings.adaptive:
        warnings.warn('min_bits has no effect without bits="auto" or max_error', stacklevel=1)
    if use == Use.hook and settings.precondition and settings.codec != _C.Codec.hadamard:
        why = f"is for the hadamard codec, and this state has {settings.codec.name}"
        return without(settings, "precondition", why)
    return settings


def read_fixed(arguments: Mapping[str, object], caller: str) -> Settings:
    """`read`, for a caller that keeps nothing for each value, and has a fixed number of bits."""
    settings = read(Use.hook, arguments)
    for flag, kept in (("error_feedback", "a residual"), ("precondition", "a history")):
        why = f"is not for {caller}, where each rank would keep {kept} of the whole model"
        settings = without(settings, flag, why)
    refuse_adaptive_arguments(settings, caller)
    if settings.adaptive:
        warnings.warn(f"{settings.adaptive} is not for {caller}, which uses 4 bits", stacklevel=3)
        settings = settings.with_bits(4)
    return settings


def without(settings: Settings, option: str, why: str) -> Settings:
    """Turns off one that does not apply: raises if it is an argument, and otherwise warns."""
    if settings.spelling(option) == _OFF[option]:
        return settings
    if settings.is_argument(option):
        raise ValueError(f"{option} {why}: leave it out")
    warnings.warn(f"{DECLARATIONS[option].variable} {why}: it has no effect", stacklevel=4)
    return _typed(settings.native.with_arguments({option: _OFF[option]}))


def without_weights(settings: Settings) -> Settings:
    for option in ("weight_cache", "weight_bits"):
        settings = without(settings, option, "is for the weights of a model that is registered")
    return settings


def apply(settings: Settings) -> None:
    """Sets the log level, and warns about unknown variables."""
    if settings.is_given("log_level"):  # or else the application's own logging set-up stands
        logger.setLevel(settings.log_level)
        if not logger.hasHandlers():
            handler = logging.StreamHandler()
            handler.setFormatter(logging.Formatter("%(name)s %(levelname)s: %(message)s"))
            logger.addHandler(handler)
    for name in os.environ:
        if name.upper().startswith("CGX_") and name not in _VARIABLES:
            warnings.warn(
                f"{name!r} is not a cgx_py setting and has no effect: "
                f"did you mean {_nearest_variable(name.strip().upper())}?",
                stacklevel=1,
            )


def refuse_adaptive_arguments(settings: Settings, what: str) -> None:
    """Raises ValueError for an argument that only the DDP hook can follow."""
    for name in ["bits"] * (settings.bits == "auto") + ["max_error", "min_bits"]:
        if getattr(settings, name) is not None and settings.is_argument(name):
            raise ValueError(
                f"{name}={settings.spelling(name)} is not for {what}, since it needs a DDP model's "
                "steps and layers: give a number of bits, or use cgx_py.register(ddp)"
            )


def _nearest_variable(name: str) -> str:
    # People leave out the middle of long names, as in CGX_BITS. The main settings come first.
    longer = (each for each in _VARIABLES if set(name.split("_")) <= set(each.split("_")))
    return next(longer, None) or difflib.get_close_matches(name, _VARIABLES, n=1, cutoff=0)[0]


@functools.cache
def _recommend_hadamard() -> None:
    logger.warning(
        "a bucket size selects the maxmin codec; without one, gradients use hadamard, which is "
        'several times more accurate at the same bits. Set codec="maxmin" to keep maxmin quietly.'
    )
