"""Comes between DeepSpeed's methods and their calls, and can be taken out again."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

from ..._torch_compat.autograd import eager


class Wrappers:
    def __init__(self) -> None:
        self._made: list[tuple[object, str, Any]] = []

    def wrap(self, owner: object, name: str, wrapper: Callable[..., Any]) -> None:
        """For this object alone. `wrapper` gets the stock method, and then its arguments.

        It replaces one from an earlier engine with the same parameters.
        """
        stock = getattr(owner, name)
        stock = getattr(stock, "cgx_stock", stock)
        wrapped: Any = eager(functools.partial(wrapper, stock))
        wrapped.cgx_stock = stock
        setattr(owner, name, wrapped)
        self._made.append((owner, name, wrapped))

    def remove(self) -> None:
        for owner, name, wrapped in self._made:
            if getattr(owner, name) is wrapped:
                setattr(owner, name, wrapped.cgx_stock)
        self._made = []


@contextlib.contextmanager
def standing_in(**stand_ins: Callable[..., Any]) -> Iterator[None]:
    """For these functions of `deepspeed.comm`. Each gets the stock one, and then its arguments."""
    functions = vars(sys.modules["deepspeed.comm"])
    stock = {name: functions[name] for name in stand_ins}
    for name, each in stock.items():  # DeepSpeed's profiling reads their names
        functions[name] = functools.wraps(each)(functools.partial(stand_ins[name], each))
    try:
        yield
    finally:
        functions.update(stock)
