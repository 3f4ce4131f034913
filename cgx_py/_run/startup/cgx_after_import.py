"""Acts once a module has been imported. It must not import torch, or cgx_py, itself."""

from __future__ import annotations  # a command may start a Python that is too old for cgx_py

import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class _Finder:
    def __init__(self, name: str, action: Callable[[], object]) -> None:
        self._name, self._action, self._is_searching = name, action, False

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        if name != self._name or self._is_searching:
            return None
        self._is_searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_searching = False
        if spec and spec.loader:
            loader: Any = spec.loader

            def exec_module(module: ModuleType) -> None:
                del loader.exec_module
                loader.exec_module(module)
                sys.meta_path.remove(self)
                self._action()

            loader.exec_module = exec_module
        return spec


def after_import(name: str, action: Callable[[], object]) -> None:
    if name in sys.modules:
        action()
    else:
        sys.meta_path.insert(0, _Finder(name, action))
