"""Ways to shard a bf16 transformer, and what each keeps in memory."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from .bfloat16 import products_in_float
from .language import Pretrained, WithLora, WordTransformer


@dataclasses.dataclass(frozen=True)
class Method:
    options: dict[str, Any] | None = None  # for `register`; None is the stock library
    is_hybrid: bool = False
    reshards: bool = True
    sends: bool = True


class Bfloat16Transformer(WordTransformer):
    def forward(self, windows: Tensor) -> Tensor:
        with products_in_float(windows.device):
            return super().forward(windows)

    def add_lora(self) -> None:
        self.requires_grad_(False)
        for block in self.blocks:
            for name in ("linear1", "linear2"):
                layer = getattr(block, name)
                setattr(block, name, WithLora(layer, layer.in_features, layer.out_features))


class Bfloat16Pretrained(Pretrained):
    @property
    def blocks(self) -> list[nn.Module]:
        return list(next(each for each in self.modules() if isinstance(each, nn.ModuleList)))

    def forward(self, windows: Tensor) -> Any:
        with products_in_float(windows.device):
            return super().forward(windows)


class _NoTraffic:
    """Fills a collective's output with this rank's own values."""

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(*size, dtype=dtype, device=device)

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, group: Any, **_: Any) -> None:
        if output_tensor.numel() < input_tensor.numel():
            output_tensor.copy_(input_tensor.view(group.size(), -1)[group.rank()])
            return
        for rank, part in enumerate(output_tensor.view(group.size(), -1)):
            if rank != group.rank():
                part.copy_(input_tensor)


def under_fsdp2(
    model: nn.Module, blocks: list[nn.Module], method: Method, device: str, hosts: int
) -> None:
    """Collective."""
    ranks = dist.get_world_size()
    shape = (hosts, ranks // hosts) if method.is_hybrid else (ranks,)
    mesh = init_device_mesh(device, shape, mesh_dim_names=("replicate", "shard")[-len(shape) :])
    policy = MixedPrecisionPolicy(torch.bfloat16)
    for module in (*blocks, model):
        sharded: Any = fully_shard(
            module, mesh=mesh, mp_policy=policy, reshard_after_forward=method.reshards
        )
        if not method.sends:
            sharded.set_custom_all_gather(_NoTraffic())
            sharded.set_custom_reduce_scatter(_NoTraffic())
    if device == "cpu":  # a GPU's host runs ahead, and so gathers the next block by itself
        chain: list[Any] = [model, *blocks]
        for module, following in itertools.pairwise(chain):
            module.set_modules_to_forward_prefetch([following])


def bytes_after_forward(
    model: nn.Module, optimizers: Sequence[torch.optim.Optimizer], batch: Tensor
) -> int:
    """Collective. This rank's shards, their optimizer state, and the weights that stay gathered."""
    held = list(model.parameters())
    held += [
        each
        for optimizer in optimizers
        for state in optimizer.state.values()
        for each in state.values()
    ]
    loss = model(batch)
    local = (getattr(each, "to_local", each.detach)() for each in (*held, *model.parameters()))
    sizes = {each.data_ptr(): each.nbytes for each in local}
    loss.backward()
    return sum(sizes.values())
