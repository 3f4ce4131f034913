"""Checks for arguments that are not `CGX_*` settings."""

import math
import numbers
import operator
from typing import Any


def whole_number(name: str, value: Any, least: int) -> int:
    try:
        if not isinstance(value, bool) and operator.index(value) >= least:
            return operator.index(value)
    except TypeError:
        pass
    raise ValueError(f"{name}={value!r}: expected a whole number from {least}")


def real_number(name: str, value: object, below: float = math.inf) -> float:
    if (
        isinstance(value, numbers.Real)
        and not isinstance(value, bool)
        and 0 <= float(value) < below
    ):
        return float(value)
    limit = "" if below == math.inf else f" and under {below}"
    raise ValueError(f"{name}={value!r}: expected a number from 0{limit}")


def flag(name: str, value: object) -> bool:
    if isinstance(value, bool):
        return value
    raise ValueError(f"{name}={value!r}: expected True or False")
