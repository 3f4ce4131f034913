"""Small models whose forward takes a seed and returns a loss."""

import copy
import functools

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy, fully_shard
from torch.utils.checkpoint import checkpoint

from tests.support.devices import here, kind


class Net(nn.Module):
    def __init__(self, depth=2, sparse=False):
        super().__init__()
        torch.manual_seed(0)
        self.embed = nn.Embedding(400, 50, sparse=sparse)
        self.body = nn.Sequential(nn.Linear(50, 120), *(nn.Linear(120, 120) for _ in range(depth)))
        self.norm = nn.LayerNorm(120)
        self.head = nn.Linear(120, 4)
        here(self)

    def forward(self, seed):
        tokens = here(torch.randint(100, (32,), generator=torch.Generator().manual_seed(seed)))
        x = self.embed(tokens)
        for layer in self.body:
            x = layer(x).tanh()
        return (self.head(self.norm(x)).float() - (tokens[:, None] % 4)).square().mean()


def gradients(model, seed):
    model.zero_grad()
    model(seed).backward()
    return [parameter.grad.to("cpu", copy=True) for parameter in model.parameters()]


def shard(model, shape, **options):
    """FSDP2, or HSDP for a mesh of two dimensions."""
    names = ("replicate", "shard")[-len(shape) :]
    mesh = init_device_mesh(kind(), shape, mesh_dim_names=names)
    for layer in getattr(model, "body", [])[1:]:
        fully_shard(layer, mesh=mesh, **options)
    return fully_shard(model, mesh=mesh, **options)


def flatten(model, strategy="FULL_SHARD", wraps=(nn.Linear,), **options):
    """FSDP1, with a unit for each module of those classes and one for the rest."""

    def policy(module, recurse, **_):
        return recurse or isinstance(module, wraps)

    return FullyShardedDataParallel(
        model,
        sharding_strategy=ShardingStrategy[strategy],
        auto_wrap_policy=policy if wraps else None,
        **{"device_id": here(torch.empty(0)).device} | options,
    )


def exact_average(model, world, seed=0):
    local = [gradients(copy.deepcopy(model), seed + peer) for peer in range(world)]
    return [sum(parts[1:], parts[0]) / world for parts in zip(*local, strict=True)]


class Weights(nn.Module):
    """Its gradient is its input."""

    def __init__(self, like):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros_like(like))

    def forward(self, x):
        return (self.weight * x.conj()).real.sum()


class Model(nn.Module):
    """Its features name the parts that it has beyond an embedding and three linear layers."""

    def __init__(self, *features):
        super().__init__()
        torch.manual_seed(0)
        self.features = features
        if "unused" in features:  # first, so that it is alone in the last bucket
            self.unused = nn.Linear(600, 600, bias=False)
        self.embed = nn.Embedding(90, 48, sparse="sparse" in features)
        self.first, self.second = nn.Linear(48, 48), nn.Linear(48, 48)
        self.head = nn.Linear(48, 90, bias=False)
        self.extra = nn.Conv2d(48, 48, 3, padding=1)
        if "tied" in features:
            self.head.weight = self.embed.weight
        self.first.requires_grad_("frozen" not in features)
        if "dtypes" in features:
            self.first.bfloat16(), self.second.double()
            self.rotation = nn.Parameter(torch.randn(48, 48, dtype=torch.complex64) / 7)
            self.precise = nn.Parameter(torch.randn(48, 48, dtype=torch.complex128) / 7)
        if "channels_last" in features:
            self.extra.to(memory_format=torch.channels_last)
        here(self)

    def forward(self, seed, with_extra=True):
        generator = torch.Generator().manual_seed(seed)
        return self.loss(here(torch.randint(60, (36,), generator=generator)), with_extra)

    def loss(self, tokens, with_extra):
        x = self.embed(tokens)
        for layer in (self.first, self.second):
            run = functools.partial(self.apply_layer, layer)
            reentrant = "reentrant" in self.features
            checkpointed = reentrant or "checkpoint" in self.features
            x = checkpoint(run, x, use_reentrant=reentrant) if checkpointed else run(x)
        if "dtypes" in self.features:
            for matrix in (self.rotation, self.precise):
                x = (x.to(matrix.dtype) @ matrix.conj()).abs().float()
        if with_extra:
            x = x + self.extra(x.T.reshape(1, 48, 6, 6)).view(48, 36).T
        return nn.functional.cross_entropy(self.head(x), tokens)

    def apply_layer(self, layer, x):
        return layer(x.to(layer.weight.dtype)).tanh().float()
