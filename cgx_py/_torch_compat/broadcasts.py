"""The broadcasts of DDP and ZeroRedundancyOptimizer, which have no hook for them.

DDP's buffer hook would take the place of the program's, and is not told Join's source rank.
"""

import functools
import importlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

# By a name that comes again in each step: a rank of the group, and the tensors that it sends.
Parts = dict[str, tuple[int, Sequence[Tensor]]]
# Gets the wrapper or the optimizer first, and returns whether it has made the broadcasts.
Take = Callable[[Any, Parts], bool]


def patch_buffer_broadcasts(take: Take) -> None:
    cls: Any = DistributedDataParallel
    stock = cls._distributed_broadcast_coalesced

    @functools.wraps(stock)
    def broadcast(self: Any, tensors: Any, buffer_size: int, authoritative_rank: int = 0) -> None:
        if not take(self, {f"{len(tensors)} buffers": (authoritative_rank, tensors)}):
            stock(self, tensors, buffer_size, authoritative_rank)

    cls._distributed_broadcast_coalesced = broadcast


def patch_zero_broadcasts(take: Take) -> None:
    """With `overlap_with_ddp`, a communication hook makes them for one bucket at a time."""
    hooks: Any = importlib.import_module(
        "torch.distributed.algorithms.ddp_comm_hooks.ddp_zero_hook"
    )
    cls = hooks.ZeroRedundancyOptimizer
    after_step, after_bucket = cls._sync_params, hooks._broadcast_bucket

    @functools.wraps(after_step)
    def sync_params(self: Any) -> None:
        shards: list[Sequence[Tensor]] = list(zip(*self._buckets, strict=True)) or [
            [each for group in groups for each in group["params"]]
            for groups in self._partition_parameters()
        ]
        if not take(self, {f"shard {rank}": (rank, own) for rank, own in enumerate(shards)}):
            after_step(self)

    @functools.wraps(after_bucket)
    def broadcast_bucket(bucket_index: int, zero: Any) -> None:
        parts: Parts = {
            f"shard {rank} of bucket {bucket_index}": (rank, [own[bucket_index].tensor])
            for rank, own in enumerate(zero._bucket_assignments_per_rank)
            if bucket_index in own
        }
        if take(zero, parts):
            done: torch.futures.Future[None] = torch.futures.Future()
            done.set_result(None)
            zero._overlap_info.broadcast_handles += [done] * len(parts)  # which it counts
        else:
            after_bucket(bucket_index, zero)

    cls._sync_params, hooks._broadcast_bucket = sync_params, broadcast_bucket
