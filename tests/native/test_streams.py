"""The product's path for GPUs, on a simulated device whose streams run as late as they can."""

import os
import sys
import time
import types
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import cgx_py
from cgx_py import _backend, _connect
from cgx_py._build import Torch
from cgx_py._tuning.sampling import Sampler
from tests.native.programs import build
from tests.ranks import random_values, raw, run_ranks
from tests.routes import ALL_TALK, CROSS, RINGS

pytestmark = pytest.mark.slow

SUM = dist.ReduceOp.SUM
# Many pieces, so that every scratch area is used several times.
ENV = {"CGX_FUSION_BUFFER_SIZE_MB": "1", "CGX_COMPRESSION_QUANTIZATION_BITS": "8"}
LENGTH = 1_200_003
OVER_NCCL = ["cgx", "cpu:gloo,fake:cgx", "cpu:gloo,fake:fakenccl"]


@pytest.fixture(scope="module")
def module_folder(tmp_path_factory):
    here = Torch.installed()
    paths = {"CGX_TORCH_DIR": here.folder, "CGX_PYTHON_INCLUDE": here.python_include}
    return build(tmp_path_factory.mktemp("fake_device"), "fake_device", **paths)


def install_device(folder):
    """Puts the simulated device where the product and torch expect CUDA and NCCL."""
    sys.path.insert(0, str(folder))
    import fake_device as fake

    torch.utils.rename_privateuse1_backend("fake")
    answers = {"is_available": True, "device_count": 1, "current_device": 0}
    functions = {name: lambda answer=answer: answer for name, answer in answers.items()}
    torch._register_device_module("fake", types.SimpleNamespace(**functions))
    fake.made = []
    Sampler.take = lambda *_: None  # the device has no arithmetic

    def make_nccl(store, rank, size, options):
        gloo = dist.ProcessGroupGloo(store, rank, size, timedelta(seconds=30))
        fake.made.append(fake.Nccl(gloo, options))
        return fake.made[-1]

    make_nccl.Options = fake.Nccl.Options
    dist.ProcessGroupNCCL = make_nccl
    _backend.can_use_nccl = lambda: True
    _connect.load_kernels = lambda device: fake.launch
    dist.Backend.register_backend("cgx", _backend._create, True, ["cpu", "fake"])
    dist.Backend.register_backend(
        "fakenccl", lambda *group: make_nccl(*group[:3], fake.Nccl.Options()), devices=["fake"]
    )
    dist.Backend.backend_capability["gloo"].append("fake")
    return fake


def rank_main(rank, world, folder, store, backend, bound, check, args):
    fake = install_device(folder)
    options = {"device_id": torch.device("fake", 0)} if bound else {}
    dist.init_process_group(backend, f"file://{store}", rank=rank, world_size=world, **options)
    result = check(fake, rank, world, *args)
    fake.synchronize()
    cgx_py.all_reduce(torch.ones(1))  # nobody leaves early
    dist.destroy_process_group()
    return result


@pytest.fixture
def run(module_folder, tmp_path):
    def run(check, *args, backend="cgx", world=2, bound=False, hosts=None, env=None):
        arguments = (module_folder, tmp_path / "store", backend, bound, check, args)
        return run_ranks(
            rank_main, world, *arguments, backend=None, env=ENV | (env or {}), hosts=hosts
        )

    return run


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


def calls_in_flight(fake, rank, world):
    shapes = [(LENGTH,), (10,), (0,), (300, 700), (9000,), (LENGTH,)]
    inputs = [random_values(*shape, seed=10 * call + rank) for call, shape in enumerate(shapes)]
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
    ("hosts", "env"), [("aba", {}), ("abcb", RINGS), ("abab", ALL_TALK | {CROSS: "GLOO"})]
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
    bucket = last_bucket(buffer, [buffer])
    fake.lose_wait("side waits for caller")
    cgx_py.cgx_hook(cgx_py.CGXState(), bucket).wait()
    return fake.waits_lost()


def test_a_timed_job_waits_for_the_caller_once(run):
    """With a second wait, the test above could not miss the first."""
    assert run(waits_for_the_caller) == [1, 1]


def released_early(fake, rank, world, forget):
    values = random_values(LENGTH, seed=rank)
    expected = on_the_cpu(values)
    if forget:
        fake.forget_recorded_streams()
    tensor = upload(values)
    if rank == 1:
        cgx_py.all_reduce(tensor)
        return raw(tensor.cpu()) == expected
    cgx_py.all_reduce(tensor, async_op=True)
    del tensor
    upload(torch.ones(1)).cpu()  # the caller's stream reuses the memory as soon as it may
    return True


@pytest.mark.parametrize("forget", [False, True])
def test_a_tensor_may_be_released_without_waiting(run, forget):
    assert run(released_early, forget) == [True, not forget]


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
        assert number == 0 or fake.bytes_allocated() - allocated < 4096, "scratch was not reused"
        assert raw(result.cpu()) == raw(step(states[1], values.clone()))
    assert states[0].stats()["seconds"] == pytest.approx(0.002)  # each event pair reads 1 ms


@pytest.mark.parametrize("backend", OVER_NCCL)
def test_the_hook_neither_blocks_the_host_nor_allocates_scratch_again(run, backend):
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
    assert raw(tensor.cpu()) == on_the_cpu(values, op=SUM)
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
    return [nccl.calls for nccl in fake.made]


def test_subgroups_with_a_device_id(run):
    assert run(subgroups, world=4, bound=True) == [[["connect"]] * 3] * 3 + [[["connect"]] * 2]


def other_seeds(fake, rank, world):
    group, tensor = dist.new_group(), upload(torch.ones(LENGTH))
    cgx_py.all_reduce(tensor, group=group)
    operations = fake.operations_run()
    cgx_py.all_reduce(tensor, group=group, seed=rank)
    assert fake.operations_run() == operations, "the host waited"
    fake.synchronize()
    time.sleep(1)
    with pytest.raises(dist.DistBackendError, match=r"CUDA collective #2: .*seed 0.*seed 1"):
        cgx_py.all_reduce(tensor, group=group)


@pytest.mark.parametrize("backend", ["cgx", "cpu:gloo,fake:fakenccl"])
def test_a_mismatch_is_raised_by_the_next_call(run, backend):
    run(other_seeds, backend=backend)


def without_gloo(fake, rank, world):
    tensor = upload(torch.ones(LENGTH))
    with (
        mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME="missing"),
        pytest.warns(UserWarning, match="cannot compare.*set GLOO_SOCKET_IFNAME"),
    ):
        cgx_py.all_reduce(tensor, op=SUM)
    assert (tensor.cpu() == world).all()


def test_a_stock_nccl_group_goes_on_unchecked_where_gloo_cannot_connect(run):
    run(without_gloo, backend="cpu:gloo,fake:fakenccl")
