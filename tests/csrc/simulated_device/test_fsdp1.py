"""FSDP1 on the simulated device, which overwrites freed memory as early as a GPU might reuse it."""

import json
import os

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import (
    BackwardPrefetch,
    CPUOffload,
    FullyShardedDataParallel,
    MixedPrecision,
)

import cgx_py
from cgx_py._compression.weights import cache, host_memory
from cgx_py._config import RUN_VARIABLE
from cgx_py._run.attach import attach
from tests.support.models import flatten
from tests.support.native.simulation import STOCK_NCCL, upload
from tests.support.native.training import backward, make_model
from tests.support.ranks import raw

pytestmark = pytest.mark.slow

BF16 = {"mixed_precision": MixedPrecision(torch.bfloat16, torch.float32)}
CASES = [
    BF16 | {"forward_prefetch": True, "use_orig_params": True},
    {"cpu_offload": CPUOffload(True), "backward_prefetch": BackwardPrefetch.BACKWARD_POST},
]


def prepare(fake):
    """FSDP1 moves a parameter between the host and the device by setting its `data`."""
    host_memory.pin = lambda memory, device: fake.pin(memory)
    fake.library = torch.library.Library("aten", "IMPL")
    for key in ("PrivateUse1", "AutogradPrivateUse1"):
        fake.library.impl("_has_compatible_shallow_copy_type", lambda *_: True, key)


def train(model, rank, move, steps=3):
    """A write to the shards is still queued when each step begins."""
    seen = []
    for step in range(steps):
        backward(model, rank, step, move)
        for each in model.parameters():
            if each.grad is not None:
                seen.append(each.grad.clone())
                each.detach().add_(each.grad, alpha=-1e-3)
    with FullyShardedDataParallel.summon_full_params(model):
        seen += [each.detach().clone() for each in model.parameters()]
    return list(map(raw, seen))


def beside_the_cpu(fake, rank, world, cases, strategy):
    prepare(fake)
    for options in cases:
        results = []
        for device, move, backend in (("fake:0", upload, None), ("cpu", torch.clone, "gloo")):
            group = dist.new_group(backend=backend)
            if strategy == "HYBRID_SHARD":
                lines = [[0, 1], [2, 3]], [[0, 2], [1, 3]]
                group = tuple(
                    dist.new_subgroups_by_enumeration(each, backend=backend)[0] for each in lines
                )
            model = make_model()
            model[2].bias.requires_grad_("use_orig_params" not in options)
            own = {"process_group": group, "device_id": torch.device(device)}
            own |= {"cpu_offload": None} if device == "cpu" else {}
            model = flatten(model, strategy, **options | own)
            state = cgx_py.register(model, bits=4, weight_cache=strategy == "FULL_SHARD")
            results.append(train(model, rank, move))
            stats = state.stats()
            assert stats["ratio"] > 3 and bool(stats["weight_cache_bytes"]) == (
                strategy == "FULL_SHARD"
            )
        assert results[0] == results[1], options


@pytest.mark.parametrize(
    ("strategy", "hosts", "backend", "cases"),
    [
        ("FULL_SHARD", "ab", STOCK_NCCL, CASES),
        ("HYBRID_SHARD", "aabb", "cgx", CASES[:1]),
        pytest.param("FULL_SHARD", "aab", "cgx", CASES, marks=pytest.mark.long),
        pytest.param("NO_SHARD", "ab", "cgx", CASES, marks=pytest.mark.long),
    ],
)
def test_it_trains_as_on_the_cpu(run, strategy, hosts, backend, cases):
    env = {"CGX_INTRA_BROADCAST": "1", "CGX_INTRA_COMPRESS": "1"}
    run(beside_the_cpu, cases, strategy, world=len(hosts), hosts=hosts, backend=backend, env=env)


def prefetching(fake, rank, world):
    prepare(fake)
    layers = nn.Sequential(*(nn.Linear(128, 128) for _ in range(3)))
    model = flatten(layers, forward_prefetch=True, device_id=torch.device("fake:0"))
    cgx_py.register(model, weight_cache=True)
    backward(model, rank, 0)
    events, wait = [], cache._Gather.wait

    def note_wait(work):
        events.extend(["wait"] * bool(work._unfinished))
        return wait(work)

    cache._Gather.wait = note_wait
    for layer in layers:
        layer.module.register_forward_hook(lambda *_: events.append("forward"))
    backward(model, rank, 1)
    assert events[:6] == ["wait", "forward"] * 3


def test_the_host_waits_for_a_prefetch_only_when_its_module_is_next(run):
    run(prefetching, hosts="ab")


def measuring(fake, rank, world, path):
    def results():
        model = flatten(make_model(), device_id=torch.device("fake:0"), **CASES[0])
        return train(model, rank, upload, 19)

    prepare(fake)
    stock = results()
    os.environ[RUN_VARIABLE] = json.dumps({"rounds": 1, "json": str(path), "command": [[], []]})
    attach()
    assert results() == stock


@pytest.mark.long
def test_measuring_changes_no_result(run, tmp_path):
    run(measuring, tmp_path / "out", backend=STOCK_NCCL, hosts="ab")
    assert len(json.loads((tmp_path / "out").read_text())["expected"]) == 4
