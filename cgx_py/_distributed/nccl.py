"""Makes the NCCL backend behind a "cgx" group."""

import copy
import os
import warnings
from typing import Any

import torch
import torch.distributed as dist

from .._native.cuda import can_use_nccl
from .._torch_compat.groups import set_timeout_in
from .connection import GroupInfo


def is_nccl_options(options: object) -> bool:
    return can_use_nccl() and isinstance(options, dist.ProcessGroupNCCL.Options)


def _implementation() -> Any:
    if os.environ.get("TORCH_DIST_USE_NCCL2", "").strip() != "1":
        return dist.ProcessGroupNCCL
    if newer := getattr(dist.distributed_c10d, "ProcessGroupNCCL2", None):
        return newer
    warnings.warn(
        f"TORCH_DIST_USE_NCCL2=1 has no effect, since torch {torch.__version__} has no such "
        "backend: unset it, or upgrade torch",
        stacklevel=1,
    )
    return dist.ProcessGroupNCCL


def make_nccl(store: dist.Store, group: GroupInfo, given: Any) -> Any:
    """`given` are the user's options, if any."""
    if is_nccl_options(given):
        options = copy.deepcopy(given)
    else:
        # Otherwise each of a call's exchanges would queue behind the kernels of the backward pass.
        options = dist.ProcessGroupNCCL.Options(is_high_priority_stream=True)
    set_timeout_in(options, group.timeout)
    options.global_ranks_in_group, options.group_name = group.global_ranks, group.name
    return _implementation()(dist.PrefixStore("nccl", store), group.rank, group.size, options)
