"""Runs ranks on the simulated device of fake_device/, which stands where CUDA and NCCL do."""

import contextlib
import os
import sys
import types
from datetime import timedelta

import torch
import torch.distributed as dist

import cgx_py
from cgx_py._distributed import backend as cgx_backend
from cgx_py._distributed import connection, exact, hosts, nccl, patches
from tests.support.ranks import raw, run_ranks

STOCK_NCCL = "cpu:gloo,fake:fakenccl"
OVER_NCCL = ["cgx", "cpu:gloo,fake:cgx", STOCK_NCCL]
# Many chunks, so that every scratch area is used several times.
ENV = {"CGX_FUSION_BUFFER_SIZE_MB": "1", "CGX_COMPRESSION_QUANTIZATION_BITS": "8"}
LENGTH = 1_200_003
LEAVE_ALONE = "a check's result when the default group has failed"


@contextlib.contextmanager
def _on_stream(stream):
    before = torch.accelerator.current_stream()
    torch.accelerator.set_stream(stream)
    try:
        yield
    finally:
        torch.accelerator.set_stream(before)


def _device_module(fake):
    """The part of torch.cuda that DDP and FSDP use."""
    return types.SimpleNamespace(
        is_available=lambda: True,
        is_initialized=lambda: True,
        _is_in_bad_fork=lambda: False,
        manual_seed_all=lambda seed: None,
        get_amp_supported_dtype=lambda: [torch.bfloat16],
        device_count=lambda: 1,
        current_device=lambda: 0,
        set_device=lambda device: None,
        synchronize=lambda device=None: fake.synchronize(),
        current_stream=lambda device=None: torch.accelerator.current_stream(),
        stream=_on_stream,
        Stream=lambda priority=0: torch.Stream("fake", priority=priority),
        Event=lambda: torch.Event("fake"),
    )


def install_device(folder):
    sys.path.insert(0, str(folder))
    import fake_device as fake

    torch.utils.rename_privateuse1_backend("fake")
    torch._register_device_module("fake", _device_module(fake))
    fake.made = []

    def make_nccl(store, rank, size, options):
        gloo = dist.ProcessGroupGloo(store, rank, size, timedelta(seconds=100))
        fake.made.append(fake.Nccl(gloo, options))
        return fake.made[-1]

    make_nccl.Options = fake.Nccl.Options
    dist.ProcessGroupNCCL = make_nccl
    dist.distributed_c10d.default_pg_nccl_timeout = timedelta(minutes=10)
    for module in (cgx_backend, exact, nccl, patches):
        module.can_use_nccl = lambda: True
    fake.launcher = fake.Launcher()
    connection.load_kernels = lambda device, kernels: fake.launcher.load(kernels)
    hosts._nvlink_joins_all = lambda: False
    dist.Backend.register_backend("cgx", cgx_backend._create, True, ["cpu", "fake"])
    dist.Backend.register_backend(
        "fakenccl", lambda *group: make_nccl(*group[:3], fake.Nccl.Options()), devices=["fake"]
    )
    dist.Backend.backend_capability["gloo"].append("fake")
    return fake


def _rank_main(rank, world, folder, store, backend, bound, check, args):
    fake = install_device(folder)
    options = {"device_id": torch.device("fake", 0)} if bound else {}
    dist.init_process_group(backend, f"file://{store}", rank=rank, world_size=world, **options)
    result = check(fake, rank, world, *args)
    fake.synchronize()
    if result != LEAVE_ALONE:
        cgx_py.all_reduce(torch.ones(1))  # nobody leaves early
    dist.destroy_process_group()
    return result


def simulate(folder, store, check, *args, backend="cgx", world=2, bound=False, env=None, **options):
    """Returns check(fake, rank, world, *args) of each rank."""
    arguments = (folder, store, backend, bound, check, args)
    return run_ranks(_rank_main, world, *arguments, backend=None, env=ENV | (env or {}), **options)


def logged(fake, rank, world, path, check, *args):
    """A check whose standard error goes to `path`."""
    os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
    return check(fake, rank, world, *args)


def upload(tensor):
    return tensor.to("fake", non_blocking=True)


def last_bucket(buffer, parameters):
    return types.SimpleNamespace(
        buffer=lambda: buffer, parameters=lambda: parameters, is_last=lambda: True
    )


def on_the_cpu(values, **options):
    """What a new group's first call gives for a CPU tensor."""
    result = values.clone()
    cgx_py.all_reduce(result, group=dist.new_group(backend="gloo"), **options)
    return raw(result)
