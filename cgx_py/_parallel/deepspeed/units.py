"""Describes an engine's parameters, and the flat buffers in which ZeRO-1 and 2 gather them."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..._torch_compat.fsdp import ShardedParameter


class Parameter:
    """A unit by itself, since DeepSpeed's buckets and ZeRO-3's prefetching change between passes.

    Attributes:
        whole: stands in for it with its shape, which ZeRO-3 takes away.
    """

    def __init__(self, engine: Any, parameter: Any) -> None:
        self.device: torch.device = engine.device
        self.shard_group: dist.ProcessGroup | None = None
        self.replica_group: dist.ProcessGroup | None = None
        self.flat_shard: tuple[int, torch.dtype] | None = None
        shape, shard = getattr(parameter, "ds_shape", parameter.shape), parameter.shape
        self.whole = torch.empty(shape, dtype=parameter.dtype, device="meta")
        self.whole.requires_grad_(parameter.requires_grad)
        autocast = getattr(parameter, "comm_dtype", None)
        if hasattr(parameter, "ds_tensor"):
            shard = torch.Size([parameter.ds_tensor.ds_numel])
            self.shard_group = parameter.ds_process_group
            self.flat_shard = shard[0], autocast or parameter.ds_tensor.dtype
        else:
            experts = engine.expert_data_parallel_group.get(getattr(parameter, "group_name", None))
            self.replica_group = experts or engine.seq_data_parallel_group
        reduced = autocast or engine.communication_data_type
        self._description = ShardedParameter(engine.module, self.whole, shard, None, reduced)

    def describe(self) -> list[ShardedParameter]:
        return [self._description]


class FlatGroup:
    """The weights of one of the optimizer's parameter groups, which are gathered after its step."""

    def __init__(self, buffer: Tensor, group: dist.ProcessGroup) -> None:
        self.buffer, self.device = buffer, buffer.device
        self.shard_group: dist.ProcessGroup | None = group
        self.replica_group: dist.ProcessGroup | None = None
        self.flat_shard: tuple[int, torch.dtype] | None
        self.flat_shard = buffer.numel() // group.size(), buffer.dtype

    def describe(self) -> list[ShardedParameter]:
        return []


class Units:
    def __init__(self, engine: Any) -> None:
        self.parameters = {each: Parameter(engine, each) for each in engine.module.parameters()}
        optimizer = engine.optimizer
        flat = getattr(optimizer, "bit16_groups_flat", getattr(optimizer, "bf16_groups_flat", ()))
        pairs = zip(flat, optimizer.real_dp_process_group if flat else (), strict=True)
        self.flat_groups = [FlatGroup(buffer, group) for buffer, group in pairs if group.size() > 1]
