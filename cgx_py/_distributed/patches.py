"""Wraps the functions of torch.distributed that tell backends apart by their name or class.

Each wrapper changes the result for "cgx" groups alone.
"""

import functools
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from .. import _C
from .._native.cuda import can_use_nccl
from .._torch_compat.groups import backends_of, patch_c10d


def _split_source(stock: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    """With device_id=, torch takes any default backend that can split for a ProcessGroupNCCL.

    DeviceMesh needs "cgx" to split, but new_group(backend="nccl") would then fail on its type, and
    torch offers no way to ask for the one without the other.
    """
    source = stock(*arguments, **keywords)
    return None if isinstance(source, _C.Backend) else source


def _default_timeout(stock: Callable[..., Any], backend: str) -> Any:
    """With GPUs, "cgx" has NCCL's. Its creator could not tell torch's default from the user's."""
    return stock(dist.Backend.NCCL if backend == "cgx" and can_use_nccl() else backend)


def _set_timeout(
    stock: Callable[..., Any], timeout: timedelta, group: dist.ProcessGroup | None = None
) -> None:
    """Before 2.14, torch passes over all backends but its own."""
    chosen = dist.group.WORLD if group is None else group
    backends = list(backends_of(chosen).values()) if isinstance(chosen, dist.ProcessGroup) else []
    ours = [backend for backend in backends if isinstance(backend, _C.Backend)]
    for backend in ours:
        backend.set_timeout(timeout)
    if not ours or len(ours) < len(backends):
        stock(timeout, group)


@functools.cache
def patch_torch() -> None:
    """Not before the program asks for a "cgx" group."""
    patch_c10d(_split_source, _default_timeout, _set_timeout)
