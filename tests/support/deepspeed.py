"""DeepSpeed engines around a small model, on the CPU."""

import functools
import gc
import importlib.util
import os
import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn

needs_deepspeed = pytest.mark.skipif(
    not importlib.util.find_spec("deepspeed"), reason="needs pip install deepspeed"
)
BF16, FP16 = {"bf16": {"enabled": True}}, {"fp16": {"enabled": True, "initial_scale_power": 8}}


@functools.cache
def gather_in_order():
    """As with NCCL. Those versions may wait only for the last of their gathers, and gather into
    tensors that require a gradient."""
    backend = sys.modules["deepspeed.comm.torch"].TorchBackend
    stock = backend.all_gather_into_tensor

    def gather(self, output_tensor, input_tensor, **options):
        if work := stock(self, output_tensor.data, input_tensor.data, **options):
            work.wait()
        return work

    backend.all_gather_into_tensor = gather


def import_deepspeed():
    os.environ.setdefault("LOCAL_RANK", "0")
    os.environ.update(DS_ACCELERATOR="cpu", RANK=str(dist.get_rank()))
    os.environ.update(WORLD_SIZE=str(dist.get_world_size()))
    import deepspeed

    sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None  # which would be compiled
    deepspeed.get_accelerator().is_fp16_supported = lambda: True  # which goes by the processor
    deepspeed.get_accelerator().supported_dtypes = lambda: [torch.float, torch.bfloat16, torch.half]
    deepspeed.utils.logger.setLevel("ERROR")
    deepspeed.init_distributed(dist.get_backend())
    if deepspeed.__version__.startswith(("0.18", "0.19")):
        gather_in_order()
    gc.freeze()  # DeepSpeed collects garbage many times for each engine
    return deepspeed


class Tied(nn.Module):
    """No number of ranks divides its rows, and only 60 tokens occur."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.places, self.embed = nn.Embedding(91, 47), nn.Embedding(91, 47)
        self.frozen = nn.Linear(47, 47).requires_grad_(False)
        self.up, self.down = nn.Linear(47, 301), nn.Linear(301, 47)
        self.norm, self.head = nn.LayerNorm(47), nn.Linear(47, 91, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, tokens):
        x = self.frozen(self.embed(tokens) + self.places(tokens))
        x = self.norm(x + self.down(self.up(x).tanh()))
        return nn.functional.cross_entropy(self.head(x / 8).float(), tokens.roll(1))


def initialize(stage, zero=None, model=None, optimizer=None, **config):
    model = Tied() if model is None else model
    if optimizer is None:
        trained = [each for each in model.parameters() if each.requires_grad]
        groups = [{"params": trained[:2]}, {"params": trained[2:]}]
        optimizer = torch.optim.SGD(groups, lr=1.0, momentum=0.5)
    sizes = {"reduce_bucket_size": 20_000, "stage3_param_persistence_threshold": 400}
    sizes |= {"stage3_prefetch_bucket_size": 10_000, "stage3_max_reuse_distance": 0}
    config = {
        **{"train_micro_batch_size_per_gpu": 1, "gradient_clipping": 0.0},
        **{"zero_allow_untested_optimizer": True, "zero_force_ds_cpu_optimizer": False},
        "zero_optimization": {"stage": stage, **sizes, **(zero or {})},
        **config,
    }
    return import_deepspeed().initialize(model=model, optimizer=optimizer or None, config=config)[0]


def tokens_of(seed):
    generator = torch.Generator().manual_seed(100 * seed + dist.get_rank())
    return torch.randint(60, (64,), generator=generator)


def train(engine, steps, first=0, rate=None):
    for group in engine.optimizer.param_groups if rate else ():
        group["lr"] = rate
    passes = engine.gradient_accumulation_steps()
    for seed in range(first * passes, (first + steps) * passes):
        engine.backward(engine(tokens_of(seed).to(engine.device)))
        engine.step()


def weights_of(engine):
    """As the model computes with them."""
    with import_deepspeed().zero.GatheredParameters(list(engine.module.parameters())):
        return {name: each.detach().clone() for name, each in engine.module.named_parameters()}
