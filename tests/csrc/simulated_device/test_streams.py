"""The product's path for GPUs, on a simulated device whose streams run as late as they can."""

import gc
import os
import time
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.multiprocessing.reductions import StorageWeakRef

import cgx_py
from tests.support.native.simulation import (
    LENGTH,
    OVER_NCCL,
    STOCK_NCCL,
    last_bucket,
    on_the_cpu,
    upload,
)
from tests.support.ranks import random_values, raw
from tests.support.routes import ALL_TALK, CROSS, RINGS
from tests.support.sockets import descriptors

pytestmark = pytest.mark.slow

SUM = dist.ReduceOp.SUM


def calls_in_flight(fake, rank, world):
    shapes = [(LENGTH,), (10,), (0,), (300, 700), (9000,), (LENGTH,)]
    inputs = [random_values(*shape, seed=10 * call + rank) for call, shape in enumerate(shapes)]
    inputs[1].round_()  # it stays exact, and NCCL adds in an order of its own
    inputs[3], inputs[4] = inputs[3].T, inputs[4].half()
    tensors, works = [], []
    for call, values in enumerate(inputs):
        if call % 2:
            fake.use_new_stream()
        tensors.append(upload(values))
        works.append(cgx_py.all_reduce(tensors[-1], async_op=True, codec="hadamard"))
    reference = dist.new_group(backend="gloo")
    for values, tensor, work in zip(inputs, tensors, works, strict=True):
        fake.use_new_stream()
        work.wait()
        result = tensor.cpu()
        cgx_py.all_reduce(values, group=reference, codec="hadamard")
        assert raw(result) == raw(values)


@pytest.mark.parametrize("backend", [*OVER_NCCL, "gloo"])
def test_calls_from_several_streams_match_the_cpu(run, backend):
    run(calls_in_flight, backend=backend, world=3)


@pytest.mark.parametrize(
    ("hosts", "env"),
    [("aba", {}), ("abcb", RINGS), ("abab", ALL_TALK), ("abab", ALL_TALK | {CROSS: "GLOO"})],
)
def test_several_hosts_match_the_cpu(run, hosts, env):
    run(calls_in_flight, world=len(hosts), hosts=hosts, env=env)


def one_call(fake, rank, world, wait_by, lost_wait):
    values = random_values(LENGTH, seed=rank)
    expected = on_the_cpu(values)
    fake.lose_wait(lost_wait)
    tensor = upload(values)
    work = cgx_py.all_reduce(tensor, async_op=True)
    if wait_by == "work":
        work.wait()
    elif wait_by == "future":
        work.get_future().wait()
    else:
        tensor = work.get_future().then(lambda done: done.value()[0].clone()).wait()
    assert bool(fake.waits_lost()) == bool(lost_wait)
    return raw(tensor.cpu()) == expected


@pytest.mark.parametrize("wait_by", ["work", "future", "callback"])
def test_each_way_of_waiting(run, wait_by):
    assert run(one_call, wait_by, "") == [True, True]


@pytest.mark.parametrize(
    ("backend", "wait_by", "lost_wait"),
    [
        ("cgx", "work", "side waits for caller"),
        ("cgx", "work", "nccl waits for side"),
        ("cgx", "work", "side waits for nccl"),
        ("cgx", "work", "caller waits for side"),
        ("cgx", "future", "caller waits for side"),
        ("cgx", "callback", "callback waits for side"),
        ("gloo", "callback", "side waits for caller"),
    ],
)
def test_without_any_one_event_wait_the_result_is_wrong(run, backend, wait_by, lost_wait):
    assert run(one_call, wait_by, lost_wait, backend=backend) == [False, False]


def waits_for_the_caller(fake, rank, world):
    buffer = upload(torch.ones(LENGTH))
    bucket = last_bucket(buffer, [buffer])  # 1-D, so no sample follows it
    fake.lose_wait("side waits for caller")
    cgx_py.cgx_hook(cgx_py.CGXState(), bucket).wait()
    return fake.waits_lost()


def test_a_timed_job_waits_for_the_caller_once(run):
    """With a second wait, the test above could not miss the first."""
    assert run(waits_for_the_caller) == [1, 1]


def released(fake, rank, world):
    values = random_values(LENGTH, seed=rank)
    group = dist.new_group()
    cgx_py.all_reduce(tensor := upload(values), async_op=True)
    memory = StorageWeakRef(tensor.untyped_storage())
    if rank == 0:
        del tensor
        upload(torch.ones(1)).cpu()  # the caller's stream reuses the memory as soon as it may
        assert not memory.expired()
    else:
        fake.synchronize()
        result = raw(tensor.cpu())
        del tensor
    fake.synchronize()
    cgx_py.all_reduce(upload(values))
    assert memory.expired(), "the next call should have let go of it"

    cgx_py.all_reduce(tensor := upload(values), group=group)
    memory, delayed = StorageWeakRef(tensor.untyped_storage()), fake.bytes_delayed()
    del tensor
    assert memory.expired() and fake.bytes_delayed() == delayed, "FSDP could not reuse it at once"
    fake.synchronize()
    expected = on_the_cpu(values)
    assert rank == 0 or result == expected


def test_a_tensor_is_held_until_the_wait_or_the_end_and_no_longer(run):
    run(released)


def hook_in_steady_state(fake, rank, world):
    parameters = [torch.empty(600, 1000), torch.empty(333), torch.empty(50, 70)]
    values = random_values(sum(map(torch.numel, parameters)), seed=rank)
    states = [cgx_py.CGXState(), cgx_py.CGXState(dist.new_group(backend="gloo"))]

    def step(state, buffer):
        bucket = last_bucket(buffer, parameters)
        return cgx_py.cgx_hook(state, bucket).wait()

    for number in range(3):
        buffer = upload(values)
        operations, allocated = fake.operations_run(), fake.bytes_allocated()
        result = step(states[0], buffer)
        assert fake.operations_run() == operations, "the host waited"
        assert number == 0 or fake.bytes_allocated() == allocated, "scratch or runs were not kept"
        assert raw(result.cpu()) == raw(step(states[1], values.clone()))


@pytest.mark.parametrize("backend", OVER_NCCL)
def test_the_hook_neither_blocks_the_host_nor_allocates_again(run, backend):
    run(hook_in_steady_state, backend=backend)


def backend_calls(fake, rank, world):
    [nccl] = fake.made
    values = random_values(LENGTH, seed=rank)
    tensor, count = upload(values), upload(torch.tensor([rank + 1]))
    work = dist.all_reduce(tensor, async_op=True)
    with pytest.raises(dist.DistBackendError, match="did not finish within 5 ms"):
        work.wait(timedelta(milliseconds=5))
    fake.use_new_stream()
    dist.barrier()
    assert work.is_completed()
    assert raw(tensor.cpu()) == on_the_cpu(values, op=SUM, codec="maxmin")
    nccl.calls = [call for call in nccl.calls if call in ("connect", "barrier")]
    dist.all_reduce(count)
    assert count.cpu() == 3

    for move in (upload, torch.clone):
        sent, received = move(torch.full((5,), rank)), move(torch.full((5,), -1))
        batch = [dist.P2POp(dist.isend, sent, 1 - rank), dist.P2POp(dist.irecv, received, 1 - rank)]
        for each in dist.batch_isend_irecv(batch):
            each.wait()
        assert (received.cpu() == 1 - rank).all()
    with dist._coalescing_manager(), pytest.raises(RuntimeError, match="cannot be coalesced"):
        cgx_py.all_reduce(tensor)
    return nccl.calls


def test_barriers_exact_calls_and_batches(run):
    assert run(backend_calls) == [["allreduce", "batch of 2"]] * 2


def test_the_same_with_a_device_id(run):
    assert run(backend_calls, bound=True) == [["connect", "barrier", "allreduce", "batch of 2"]] * 2


def subgroups(fake, rank, world):
    """As DeviceMesh splits with device_id=, and as a user makes groups that leave ranks out."""
    groups = [dist.split_group(split_ranks=[[0, 2], [1, 3]]), dist.new_group([0, 1, 2])]
    for group, members in zip(groups, ([rank % 2, rank % 2 + 2], [0, 1, 2]), strict=True):
        if rank in members:
            tensor = upload(torch.full((20000,), float(rank)))
            dist.all_reduce(tensor, group=group)
            assert (tensor.cpu() == sum(members)).all()
    return [nccl.calls[:1] for nccl in fake.made]


def test_subgroups_with_a_device_id(run):
    assert run(subgroups, world=4, bound=True) == [[["connect"]] * 3] * 3 + [[["connect"]] * 2]


def splits_and_destroys(fake, rank, world):
    def sockets():
        gc.collect()
        return len(descriptors())

    dist.barrier()
    before = sockets()
    group = dist.split_group(split_ranks=[[0, 1]])
    dist.barrier(group)
    assert sockets() > before
    dist.destroy_process_group(group)
    del group, fake.made[-1]
    while sockets() > before:
        time.sleep(0.01)


def test_a_destroyed_subgroup_closes_its_connections(run):
    run(splits_and_destroys, bound=True, timeout=30)


def without_gloo(fake, rank, world):
    tensor = upload(torch.ones(LENGTH))
    with (
        mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME="missing"),
        pytest.warns(UserWarning, match="cannot compare.*set GLOO_SOCKET_IFNAME"),
    ):
        cgx_py.all_reduce(tensor, op=SUM, codec="maxmin")
    assert (tensor.cpu() == world).all()


def test_a_stock_nccl_group_goes_on_unchecked_where_gloo_cannot_connect(run):
    run(without_gloo, backend=STOCK_NCCL)
