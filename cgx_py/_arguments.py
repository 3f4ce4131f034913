"""Checks for arguments that are not `CGX_*` settings."""

import math
import numbers
import operator
from collections.abc import Mapping
from typing import Any, NamedTuple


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


class StateFormat(NamedTuple):
    """Of a class's `state_dict`. Its checks raise ValueError."""

    owner: str
    version: int

    def header(self) -> dict[str, Any]:
        return {"format": f"cgx_py.{self.owner}", "version": self.version}

    def check_header(self, saved: object) -> None:
        if not isinstance(saved, Mapping) or saved.get("format") != self.header()["format"]:
            found = f" with the keys {list(saved)[:3]}" if isinstance(saved, Mapping) else ""
            raise ValueError(
                f"got a {type(saved).__name__}{found}: expected what {self.owner}.state_dict() gave"
            )
        self.check(saved, {"version": int})
        if not 1 <= saved["version"] <= self.version:
            raise ValueError(
                f"this {self.owner} was saved in format version {saved['version']}, and this "
                f"cgx_py reads 1 to {self.version}: upgrade cgx_py"
            )

    def check(self, value: Any, form: Any, path: str = "state") -> None:
        """`form` is a type, where `int` means a count, or a tuple or dict of forms. `[form]` is a
        tuple of any length, and `{str: form}` a dict with any keys."""
        if isinstance(form, list) and isinstance(value, tuple):
            form = (*form,) * len(value)
        if isinstance(form, dict) and isinstance(value, Mapping):
            for key, part in (dict.fromkeys(value, form[str]) if str in form else form).items():
                self.require(key in value, f"{path}.{key} is missing")
                self.check(value[key], part, f"{path}.{key}")
        elif isinstance(form, tuple) and isinstance(value, tuple) and len(form) == len(value):
            for index, part in enumerate(form):
                self.check(value[index], part, f"{path}.{index}")
        elif (
            isinstance(form, dict | list | tuple)
            or not isinstance(value, form)
            or (form is int and (type(value) is not int or not 0 <= value < 2**63))
        ):
            self.require(False, f"{path} is {value!r:.60}")

    def require(self, condition: object, problem: str) -> None:
        if not condition:
            raise ValueError(
                f"this saved {self.owner} is damaged: {problem}. Load another, or go on without one"
            )
