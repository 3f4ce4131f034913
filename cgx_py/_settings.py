"""Reads the settings that csrc/settings declares, and warns about those that would be lost."""

import difflib
import functools
import logging
import os
import warnings
from collections.abc import Mapping

from . import _C

logger = logging.getLogger("cgx_py")


def _nearest_variable(name: str) -> str:
    known = [setting.variable for setting in _C.declarations]
    name = name.strip().upper()
    # People leave out the middle of long names, as in CGX_BITS. The main settings come first.
    words = set(name.split("_"))
    longer = (variable for variable in known if words <= set(variable.split("_")))
    return next(longer, None) or difflib.get_close_matches(name, known, n=1, cutoff=0)[0]


def _warn_about_variables() -> None:
    known = {setting.variable for setting in _C.declarations}
    for name in os.environ:
        if name.upper().startswith("CGX_") and name not in known:
            warnings.warn(
                f"{name!r} is not a cgx_py setting and has no effect: "
                f"did you mean {_nearest_variable(name)}?",
                stacklevel=1,
            )


def _apply_log_level(settings: _C.Settings) -> None:
    level = settings["CGX_LOG_LEVEL"]
    if level.source == _C.Source.default:
        return  # the application's own logging set-up stands
    logger.setLevel(level.text)
    if not logger.hasHandlers():
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter("%(name)s %(levelname)s: %(message)s"))
        logger.addHandler(handler)


@functools.cache
def _recommend_hadamard() -> None:
    logger.warning(
        "a bucket size selects the maxmin codec; without one, gradients use hadamard, which is "
        'several times more accurate at the same bits. Set codec="maxmin" to keep maxmin quietly.'
    )


def as_texts(arguments: Mapping[str, object]) -> dict[str, str]:
    return {str(key): "" if value is None else str(value) for key, value in arguments.items()}


def parse(use: _C.Use, arguments: Mapping[str, object]) -> _C.Settings:
    """Checks the arguments and the environment. None means unset. Raises ValueError."""
    return _C.Settings(use, as_texts(arguments))


def refuse_tuning(settings: _C.Settings, what: str) -> None:
    """Raises ValueError for an argument that only the DDP hook can follow."""
    for setting in _C.declarations:
        value = settings[setting.variable]
        tunes = setting.key in ("max_error", "min_bits") or value.text == "auto"
        if tunes and value.source == _C.Source.argument:
            raise ValueError(
                f"{setting.key}={value.text} is not for {what}, since it needs a DDP model's steps "
                "and layers: give a number of bits, or use cgx_py.register(ddp)"
            )


def apply(settings: _C.Settings) -> None:
    """Sets the log level, and warns about unknown variables."""
    _apply_log_level(settings)
    _warn_about_variables()


def read(use: _C.Use, arguments: Mapping[str, object]) -> _C.Settings:
    """`parse` and `apply`, for a new group or state."""
    settings = parse(use, arguments)
    apply(settings)
    if (
        use == _C.Use.hook
        and settings["CGX_COMPRESSION_CODEC"].source == _C.Source.default
        and settings["CGX_COMPRESSION_BUCKET_SIZE"].source != _C.Source.default
    ):
        _recommend_hadamard()
    if use == _C.Use.hook and settings["CGX_COMPRESSION_MIN_BITS"].text and not settings.adaptive:
        warnings.warn('min_bits has no effect without bits="auto" or max_error', stacklevel=1)
    return settings
