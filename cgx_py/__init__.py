"""Data-parallel training with quantized gradients. Importing registers the backend "cgx"."""

from . import _loader

# This must come before the modules that import _C.
globals()["_C"] = _loader.load()

from ._backend import register_backend as _register_backend  # noqa: E402
from ._collectives import all_reduce, exact, side_group  # noqa: E402
from ._hook import CGXState, cgx_hook, register  # noqa: E402

__version__ = "0.1.0"
__all__ = ["CGXState", "all_reduce", "cgx_hook", "exact", "register", "side_group"]

_register_backend()
