"""Data-parallel training with quantized gradients. Importing registers the backend "cgx"."""

from . import _loader

# This must come before the modules that import _C.
globals()["_C"] = _loader.load()

from ._backend import register_backend as _register_backend  # noqa: E402
from ._codebooks.quantizer import VectorQuantizer  # noqa: E402
from ._codebooks.sync import sync_codebooks  # noqa: E402
from ._codebooks.synced import SyncedCodebook  # noqa: E402
from ._codebooks.wrapping import on_new_wrapper as _on_new_wrapper  # noqa: E402
from ._collectives import all_reduce, exact, side_group  # noqa: E402
from ._fsdp import compress_fsdp  # noqa: E402
from ._hook import cgx_hook, register  # noqa: E402
from ._launch import init_process_group  # noqa: E402
from ._state import CGXState  # noqa: E402
from ._wrappers import watch_for_wrappers as _watch_for_wrappers  # noqa: E402

__version__ = "0.1.0"
__all__ = [
    "CGXState",
    "SyncedCodebook",
    "VectorQuantizer",
    "all_reduce",
    "cgx_hook",
    "compress_fsdp",
    "exact",
    "init_process_group",
    "register",
    "side_group",
    "sync_codebooks",
]

_register_backend()
_watch_for_wrappers(_on_new_wrapper)
