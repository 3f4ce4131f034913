"""Puts a model under FSDP1, or under DeepSpeed with its default config for bf16."""

import contextlib
import os
import sys
import types
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision


def under_fsdp1(model: nn.Module, blocks: list[nn.Module], device: str) -> nn.Module:
    """Collective."""
    return FullyShardedDataParallel(
        model,
        auto_wrap_policy=lambda module, recurse, **_: recurse or module in blocks,
        mixed_precision=MixedPrecision(torch.bfloat16, torch.bfloat16),
        device_id=torch.device("cpu") if device == "cpu" else torch.cuda.current_device(),
        forward_prefetch=True,
        use_orig_params=True,
    )


def under_deepspeed(
    model: nn.Module, optimizer: torch.optim.Optimizer, stage: int, device: str
) -> Any:
    """Collective."""
    os.environ.setdefault("DS_ACCELERATOR", device)
    os.environ.setdefault("LOCAL_RANK", "0")
    import deepspeed

    # Its shortcut would be compiled, and serves only inference within one host.
    vars(sys.modules["deepspeed.comm.torch"])["build_shm_op"] = lambda: None
    deepspeed.utils.logger.setLevel("ERROR")
    deepspeed.init_distributed(dist.get_backend())
    config = {"train_micro_batch_size_per_gpu": 1, "bf16": {"enabled": True}}
    # That linear layer's backward pass would multiply in bf16, which a CPU may have to emulate.
    config |= {"zero_optimization": {"stage": stage, "memory_efficient_linear": device != "cpu"}}
    return deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]


@contextlib.contextmanager
def without_traffic() -> Iterator[None]:
    """DeepSpeed's gathers repeat this rank's own values, and its reductions do nothing."""

    def gather(output: Tensor, own: Tensor, *_: object, **__: object) -> object:
        output.view(-1, own.numel()).copy_(own.clone())
        return types.SimpleNamespace(wait=lambda: None)

    def reduce(*_: object, **__: object) -> None:
        pass

    gathers: dict[str, Any] = {"allgather_fn": gather, "all_gather_into_tensor": gather}
    with mock.patch.multiple(
        "deepspeed.comm", **gathers, all_reduce=reduce, reduce_scatter_fn=reduce
    ):
        yield
