"""Comes between DeepSpeed's methods and their calls, and can be taken out again."""

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

from ..._torch_compat.autograd import eager

_REPLACEABLE = "all_reduce", "reduce", "reduce_scatter_fn", "allgather_fn", "all_gather_into_tensor"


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


class _StandIns(threading.local):
    """A thread's own, since another may use `deepspeed.comm` meanwhile."""

    def __init__(self) -> None:
        self.by_name: dict[str, Callable[..., Any]] = {}


_stand_ins = _StandIns()


@contextlib.contextmanager
def standing_in(**stand_ins: Callable[..., Any]) -> Iterator[None]:
    """For these functions of `deepspeed.comm`. Each gets the stock one, and then its arguments."""
    outer, _stand_ins.by_name = _stand_ins.by_name, stand_ins
    try:
        yield
    finally:
        _stand_ins.by_name = outer


@functools.cache
def intercept() -> None:
    def replaceable(name: str, stock: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(stock)  # DeepSpeed's profiling reads its name
        def call(*args: Any, **kwargs: Any) -> Any:
            stand_in = _stand_ins.by_name.get(name)
            return stand_in(stock, *args, **kwargs) if stand_in else stock(*args, **kwargs)

        return call

    functions = vars(sys.modules["deepspeed.comm"])
    functions |= {name: replaceable(name, functions[name]) for name in _REPLACEABLE}
