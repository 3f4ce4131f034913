"""The two ways to keep traffic exact."""

import contextlib
import os
from collections.abc import Iterator

import torch
import torch.distributed as dist

from .. import _C
from .._config import logger, read_one
from .._native.cuda import can_use_nccl
from .._torch_compat.groups import default_store_replaced, is_destroyed
from .groups import check_calls_of, context_of, fresh_store, resolve_group, timeout_of


@contextlib.contextmanager
def exact() -> Iterator[None]:
    """Nothing that this thread starts inside the block is compressed, backward passes included.

    Every rank must make the same calls inside it. It also works as a decorator.
    """
    scope = _C.ExactScope()
    try:
        yield
    finally:
        scope.leave()


def _orders_launches() -> bool:
    """Two NCCL communicators can deadlock otherwise. We cannot set this ourselves: NCCL may have
    read it already, and it would also order the program's own communicators."""
    return os.environ.get("NCCL_LAUNCH_ORDER_IMPLICIT", "").strip() == "1"


def _side_backend() -> str:
    chosen: str | None = read_one("side_group_backend")
    if chosen == "nccl" and not can_use_nccl():
        raise ValueError("CGX_SIDE_GROUP_BACKEND=nccl needs a GPU and a torch with NCCL: unset it")
    return chosen or ("cpu:gloo,cuda:nccl" if can_use_nccl() and _orders_launches() else "gloo")


def side_group_serves(device: torch.device) -> bool:
    """For calls in the program's order, which a GPU's own group takes without a host's wait."""
    return device.type == "cpu" or _orders_launches() or bool(read_one("side_group_backend"))


def new_stock_group(backend: str) -> dist.ProcessGroup:
    """Collective. Unlike `new_group`, it never reads the addresses of a job that came before."""
    world = resolve_group(None)
    with default_store_replaced(fresh_store(world, backend=backend)):
        group: dist.ProcessGroup = dist.new_group(backend=backend, timeout=timeout_of(world))
    return group


def side_group() -> dist.ProcessGroup:
    """A group of all ranks, which never compresses. The first call is collective.

    It uses gloo, which cannot deadlock with the gradients' NCCL calls. CUDA tensors go over NCCL if
    the job sets NCCL_LAUNCH_ORDER_IMPLICIT=1. CGX_SIDE_GROUP_BACKEND can name either backend.
    """
    world = resolve_group(None)
    context = context_of(world)
    if context.side_group is None or is_destroyed(context.side_group):
        # Without a backend, new_group() would inherit "cgx".
        backend = _side_backend()
        group = new_stock_group(backend)
        if "gloo" in backend:
            check_calls_of(group, "the side group")
        if "nccl" in backend and group.size() > 1 and not _orders_launches():
            logger.warning(
                "CGX_SIDE_GROUP_BACKEND=nccl opens a second NCCL communicator, which can deadlock "
                "with the gradients': set NCCL_LAUNCH_ORDER_IMPLICIT=1 for the job, or unset it"
            )
        context.side_group = group
    return context.side_group
