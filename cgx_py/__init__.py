"""Data-parallel training with quantized gradients. Importing registers the backend "cgx"."""

from ._native import loader as _loader

# This must come before the modules that import _C.
globals()["_C"] = _loader.load()

from . import _config  # noqa: E402
from ._distributed.backend import register_backend as _register_backend  # noqa: E402
from ._distributed.exact import exact, side_group  # noqa: E402
from ._distributed.launch import init_process_group  # noqa: E402
from ._parallel.averager import ModelAverager  # noqa: E402
from ._parallel.collectives import all_gather, all_reduce, reduce_scatter  # noqa: E402
from ._parallel.ddp_hook import cgx_hook  # noqa: E402
from ._parallel.plain_calls import follow_the_rule as _follow_the_rule  # noqa: E402
from ._parallel.register import compress_fsdp, register  # noqa: E402
from ._parallel.state import CGXState  # noqa: E402
from ._vq.quantizer import VectorQuantizer  # noqa: E402
from ._vq.sync import sync_codebooks  # noqa: E402
from ._vq.synced import SyncedCodebook  # noqa: E402

__version__ = "0.1.0"
__all__ = [
    "CGXState",
    "ModelAverager",
    "SyncedCodebook",
    "VectorQuantizer",
    "all_gather",
    "all_reduce",
    "cgx_hook",
    "compress_fsdp",
    "exact",
    "init_process_group",
    "reduce_scatter",
    "register",
    "side_group",
    "sync_codebooks",
]

_register_backend()
_follow_the_rule()
if _config.run_mode():
    from ._run.attach import attach as _attach

    _attach()
