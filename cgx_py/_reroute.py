"""Runs a function with some of its global names replaced, and leaves its module untouched."""

import functools
import inspect
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_in(constant)


@functools.cache
def globals_used(function: Callable[..., Any], stop_at: frozenset[str]) -> dict[str, Any]:
    """The globals that `function` may reach, also through the other functions of its package."""
    package = function.__module__.partition(".")[0]
    found: dict[str, Any] = {}
    pending = [inspect.unwrap(function)]
    while pending:
        current = pending.pop()
        for name in _names_in(current.__code__):
            if name in found or name not in current.__globals__:
                continue
            found[name] = current.__globals__[name]
            inner = inspect.unwrap(found[name]) if callable(found[name]) else None
            is_own = inspect.isfunction(inner) and inner.__module__.partition(".")[0] == package
            if is_own and name not in stop_at:
                pending.append(inner)
    return found


def rerouted(function: Any, replacements: Mapping[str, object]) -> Callable[..., Any]:
    """The replacements also hold in the functions of its module that it calls."""
    namespace = dict(function.__globals__)

    def copy(original: Any) -> types.FunctionType:
        result = types.FunctionType(
            original.__code__, namespace, None, original.__defaults__, original.__closure__
        )
        result.__kwdefaults__ = original.__kwdefaults__
        return result

    for name, value in globals_used(function, frozenset(replacements)).items():
        if getattr(value, "__globals__", None) is function.__globals__:
            namespace[name] = copy(value)
    namespace.update(replacements)
    return copy(function)
