"""Writes the lines, and keeps their failures from the program."""

import functools
import logging
import sys
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch.distributed as dist

from ... import _config
from ..._config import logger

_P = ParamSpec("_P")
_T = TypeVar("_T")


def or_else(fallback: _T) -> Callable[[Callable[_P, _T]], Callable[_P, _T]]:
    def guard(function: Callable[_P, _T]) -> Callable[_P, _T]:
        @functools.wraps(function)
        def guarded(*args: _P.args, **kwargs: _P.kwargs) -> _T:
            try:
                return function(*args, **kwargs)
            except Exception:
                logger.debug("%s failed", function.__name__, exc_info=True)
                return fallback

        return guarded

    return guard


@or_else(None)
def show(message: str) -> None:
    """Whatever the rank and the log level."""
    print(f"cgx: {message}\n", end="", file=sys.stderr, flush=True)  # in one piece


def _shows_by_default() -> bool:
    return bool(_config.run_mode()) and logger.level == logging.NOTSET


def is_heard() -> bool:
    """Whether `say` would show on rank 0."""
    return _shows_by_default() or logger.isEnabledFor(logging.INFO)


@or_else(None)
def say(message: str) -> None:
    """On rank 0. Under `cgx run` it shows by default, and otherwise at level INFO."""
    if dist.is_initialized() and dist.get_rank() != 0:
        return
    if _shows_by_default():
        show(message)
    else:
        logger.info("%s", message)


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def size(amount: float) -> str:
    if amount < 1e6:
        return f"{amount / 1e3:,.1f} kB"
    return f"{amount / 1e9:,.1f} GB" if amount >= 1e10 else f"{amount / 1e6:,.1f} MB"
