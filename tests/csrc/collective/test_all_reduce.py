"""cgx_py.all_reduce on real ranks."""

import random
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import cgx_py
from cgx_py._distributed.groups import cgx_backend
from tests.support.codec import reference
from tests.support.codec.kernels import CODECS, DTYPES, make_layer
from tests.support.codec.samples import sample
from tests.support.devices import here
from tests.support.ranks import random_values, raw, run_ranks, squared_error

SUM, AVG = dist.ReduceOp.SUM, dist.ReduceOp.AVG
SMALLEST_SCRATCH = {"CGX_FUSION_BUFFER_SIZE_MB": "1"}


def reference_cases(rank, world):
    lengths = [1, 15, 16, 127, 129, 8191, 8192, 8193, 8192 * world + 77, 8192 * (world + 1)]
    results = []
    for call, length in enumerate(lengths * 2):
        codec, bits, dtype = CODECS[call // len(lengths)], call % 8 + 1, DTYPES[call % 3]
        inputs = [sample("uneven", length, dtype, call + peer) for peer in range(world)]
        tensor, op = here(inputs[rank].clone()), [SUM, AVG][call % 2]
        cgx_py.all_reduce(tensor, bits, op, codec=codec, seed=5)
        results.append(raw(tensor))
        if call % world == rank:  # the reference is slow, so the ranks share it out
            layer = make_layer(codec if length >= 16 else "exact", bits, seed=5, uses=call)
            expected = reference.all_reduce(layer, inputs, world if op == AVG else 1).result
            assert raw(tensor) == raw(expected), (codec, length)
    return b"".join(results)


@pytest.mark.any_device
@pytest.mark.parametrize(("world", "backend"), [(2, "cgx"), (3, "stock"), (4, "cgx"), (5, "gloo")])
def test_any_length_matches_the_reference(world, backend):
    assert len(set(run_ranks(reference_cases, world, backend=backend))) == 1


def nothing_to_do(rank, world):
    x = here(random_values(10000, seed=0))
    tensor = x.clone()
    cgx_py.all_reduce(tensor, bits=1, async_op=True).wait()
    assert torch.equal(tensor, x) == (world == 1)
    cgx_py.all_reduce(x.new_empty(0))
    cgx_py.all_reduce(x.new_empty(0, 32))


@pytest.mark.any_device
@pytest.mark.parametrize("world", [1, 2])
def test_one_rank_is_exact_and_empty_tensors_pass(world):
    run_ranks(nothing_to_do, world)


def many_chunks(rank, world):
    results = []
    for bits in (8, 32, 1):
        tensor = here(random_values(3_000_001, seed=rank))
        cgx_py.all_reduce(tensor, bits, SUM)
        results.append(raw(tensor))
    return results, cgx_backend(dist.group.WORLD).engine(tensor.device).scratch_bytes


@pytest.mark.parametrize("world", [pytest.param(2, marks=pytest.mark.any_device), 3, 7])
def test_the_scratch_cap_holds_and_changes_no_result(world):
    capped = run_ranks(many_chunks, world, env=SMALLEST_SCRATCH)
    roomy = run_ranks(many_chunks, world)
    assert all(results == roomy[0][0] for results, _ in capped + roomy)
    assert all(0 < scratch <= 1 << 20 for _, scratch in capped)
    assert all(1 << 20 < scratch <= 64 << 20 for _, scratch in roomy)
    exact = sum(random_values(3_000_001, seed=rank) for rank in range(world))
    assert roomy[0][0][1] == raw(exact)


def peak_memory_growth(rank, world):
    def peak():
        with open("/proc/self/status") as status:
            return next(int(line.split()[1]) << 10 for line in status if line.startswith("VmHWM"))

    cgx_py.all_reduce(torch.ones(100_000), bits=8)
    tensor = torch.ones(64 << 20)
    before = peak()
    for _ in range(3):
        cgx_py.all_reduce(tensor, bits=8)
    return peak() - before


def test_a_large_tensor_needs_no_more_memory():
    assert max(run_ranks(peak_memory_growth, 2, env=SMALLEST_SCRATCH)) < 4 << 20


def too_many_ranks_for_the_cap(rank, world):
    tensor = torch.ones(10000)
    with pytest.raises(ValueError, match=r"SIZE_MB=1 is too little .* 11 ranks: .* at least 2"):
        cgx_py.all_reduce(tensor, bits=32, op=SUM)
    cgx_py.all_reduce(tensor, bits=4, op=SUM, codec="maxmin")
    assert (tensor == world).all()


def test_a_cap_that_cannot_work_is_refused():
    run_ranks(too_many_ranks_for_the_cap, 11, env=SMALLEST_SCRATCH)


def in_flight(rank, world, delay_seed):
    delays = random.Random(delay_seed * 100 + rank)
    tensors, works = [], []
    for call in range(40):
        time.sleep(delays.choice([0, 0, 0.001, 0.01]))
        tensors.append(here(random_values(100 + call * 9001, seed=call * 10 + rank)))
        works.append(cgx_py.all_reduce(tensors[-1], 6, SUM, async_op=True, codec=CODECS[call % 2]))
        if call % 7 == 0:  # exact traffic in between
            count = here(torch.tensor(1))
            dist.all_reduce(count)
            assert count == world
    for work in delays.sample(works, len(works)):
        work.wait()
    for call, tensor in enumerate(tensors):
        truth = sum(random_values(len(tensor), seed=call * 10 + peer) for peer in range(world))
        assert squared_error(tensor, truth) < 0.003
    return raw(torch.cat(tensors))


@pytest.mark.parametrize(
    "world",
    [2, pytest.param(3, marks=pytest.mark.any_device), pytest.param(4, marks=pytest.mark.long)],
)
def test_many_calls_in_flight_with_random_delays(world):
    runs = [run_ranks(in_flight, world, seed, env=SMALLEST_SCRATCH) for seed in range(2)]
    assert len({result for run in runs for result in run}) == 1


def asynchronous(rank, world):
    """Rank 1 starts only after rank 0's call has returned, which a blocking call would not."""
    tensor = torch.full((100_000,), rank + 1.0)
    if rank == 1:
        dist.recv(torch.zeros(1), 0)
    work = cgx_py.all_reduce(tensor, async_op=True, codec="maxmin")
    if rank == 0:
        assert not work.is_completed()
        dist.send(torch.zeros(1), 1)
    assert work.get_future().wait()[0] is tensor
    assert (tensor == 1.5).all()


def test_a_call_returns_before_its_peers_arrive():
    run_ranks(asynchronous, 2)


def any_tensor(rank, world):
    base = here(random_values(64, 200, seed=rank))
    untouched = base[:, 1::2].clone()
    contiguous = base[:, ::2].contiguous()
    cgx_py.all_reduce(base[:, ::2], codec="maxmin")
    cgx_py.all_reduce(contiguous, codec="maxmin")
    assert torch.equal(base[:, ::2], contiguous) and torch.equal(base[:, 1::2], untouched)

    # Ranks may lay the same shape out differently.
    x = here(torch.arange(1024.0).view(32, 32))
    mixed = torch.nn.Parameter(x.T.contiguous().T if rank else x.clone())
    cgx_py.all_reduce(mixed, bits=32)
    assert torch.equal(mixed, x)
    with torch.inference_mode():
        frozen = x.new_full((32, 64), rank * 2.0).T
    cgx_py.all_reduce(frozen, codec="maxmin")
    assert (frozen == 1).all()

    table = here(random_values(100, 24, seed=rank) * (torch.arange(100) % 3 == 0)[:, None])
    cgx_py.all_reduce(table, codec="hadamard")
    assert table[::3].any(1).all() and not table[1::3].any()


@pytest.mark.any_device
def test_strided_tensors_parameters_and_zero_rows():
    run_ranks(any_tensor, 2)


def refusals(rank, world):
    cgx_py.all_reduce(torch.ones(100))
    tensor = random_values(1000, seed=rank)
    before = raw(tensor)
    cases = [
        (ValueError, 'bits="9": expected 1 to 8', tensor, {"bits": 9}),
        (ValueError, 'unknown compression setting "bit": expected bits, max_', tensor, {"bit": 4}),
        (ValueError, "MAX.*only SUM and AVG", tensor, {"op": dist.ReduceOp.MAX}),
        (TypeError, "torch.int64.*use torch.distributed.all_reduce", tensor.long(), {}),
        (TypeError, "torch.float64", tensor.double(), {}),
        (TypeError, "sparse_coo", tensor.to_sparse(), {}),
        (TypeError, "cannot compress a list", [tensor], {}),
        (TypeError, "expected a ProcessGroup", tensor, {"group": "world"}),
        (ValueError, "share memory.*clone", tensor[:1].expand(100), {}),
        (ValueError, "got a tensor on meta", torch.empty(100, device="meta"), {}),
    ]
    # One rank's mistakes must not put it out of step with the other.
    for error, message, argument, keywords in cases if rank == 0 else []:
        with pytest.raises(error, match=message):
            cgx_py.all_reduce(argument, **keywords)
    assert raw(tensor) == before
    cgx_py.all_reduce(tensor, op=SUM, codec="hadamard")
    assert squared_error(tensor, sum(random_values(1000, seed=peer) for peer in range(2))) < 0.03


@pytest.mark.parametrize("backend", ["cgx", "gloo"])
def test_bad_calls_leave_the_tensor_and_the_group_alone(backend):
    run_ranks(refusals, 2, backend=backend)


def test_a_call_needs_a_group():
    with pytest.raises(RuntimeError, match=r"call torch\.distributed\.init_process_group"):
        cgx_py.all_reduce(torch.ones(100))


def threads_on_their_own_groups(rank, world):
    def work(group, results):
        for call in range(20):
            tensor = torch.full((50_000,), float(call + rank))
            cgx_py.all_reduce(tensor, op=SUM, group=group, codec="maxmin")
            results.append(tensor.unique().tolist())

    jobs = [(dist.new_group(backend=backend), []) for backend in ("cgx", "gloo", "cgx")]
    threads = [threading.Thread(target=work, args=job) for job in jobs]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert all(results == [[2.0 * call + 1] for call in range(20)] for _, results in jobs)


def test_threads_on_separate_groups():
    run_ranks(threads_on_their_own_groups, 2)


def peer_leaves(rank, world, how):
    cgx_py.all_reduce(torch.ones(100))
    store = dist.group.WORLD.get_group_store()
    if rank == 1:
        dist.recv(torch.zeros(1), 0)
        if how == "stalls":
            store.wait(["timed out"], timedelta(seconds=60))
        dist.destroy_process_group()
        return
    first, queued = (cgx_py.all_reduce(torch.ones(100_000), async_op=True) for _ in range(2))
    dist.send(torch.zeros(1), 1)
    cause = "Timed out" if how == "stalls" else "closed|reset"
    with pytest.raises(
        dist.DistBackendError, match=f"on rank 0: no exchange with rank 1.*({cause})"
    ):
        first.wait()
    store.set("timed out", "")
    with pytest.raises(RuntimeError, match="cannot be used any more"):
        queued.get_future().wait()
    with pytest.raises(dist.DistBackendError, match="cannot be used any more"):
        cgx_py.all_reduce(torch.ones(100))
    dist.destroy_process_group()


@pytest.mark.parametrize("how", ["leaves", "stalls"])
def test_without_checks_a_missing_peer_is_still_an_error_that_names_it(how):
    run_ranks(peer_leaves, 2, how, group_timeout=5, env={"CGX_CHECK_COLLECTIVES": "0"})


def barrier_without_peer(rank, world):
    if rank == 0:
        dist.all_reduce(torch.ones(1000), async_op=True)
        with pytest.raises(RuntimeError, match=r"timed out|Timed out"):
            dist.barrier(async_op=True).wait(timedelta(seconds=0.1))
        dist.send(torch.zeros(1), 1)
        with pytest.raises(RuntimeError, match=r"rank 1|closed|reset"):
            dist.barrier()
    else:
        dist.recv(torch.zeros(1), 0)
    dist.destroy_process_group()


def test_a_barrier_does_not_hide_a_failed_call():
    run_ranks(barrier_without_peer, 2, env={"CGX_COMPRESSION_QUANTIZATION_BITS": "4"})


def shorter_timeout(rank, world, how):
    group = dist.new_group()
    cgx_py.all_reduce(torch.ones(100), group=group)
    if rank == 0:
        options = dist.AllreduceOptions()
        options.timeout = timedelta(seconds=0.2)
        with pytest.raises(RuntimeError, match=r"within the timeout of 0\.2 s"):
            if how == "call":
                group.allreduce([torch.ones(100)], options).wait()
            else:
                group.set_timeout(options.timeout)
                cgx_py.all_reduce(torch.ones(100), group=group)
    dist.barrier()


@pytest.mark.parametrize(("backend", "how"), [("cgx", "call"), ("cgx", "group"), ("gloo", "group")])
def test_a_timeout_that_is_set_later_holds(backend, how):
    run_ranks(
        shorter_timeout, 2, how, backend=backend, env={"CGX_COMPRESSION_QUANTIZATION_BITS": "4"}
    )


def from_a_callback(rank, world):
    if rank == 1:
        dist.recv(torch.zeros(1), 0)
        cgx_py.all_reduce(torch.ones(100))
        return
    first = cgx_py.all_reduce(torch.ones(100), async_op=True).get_future()
    second = first.then(lambda done: cgx_py.all_reduce(torch.ones(100)))
    dist.send(torch.zeros(1), 1)
    with pytest.raises(RuntimeError, match="started from the future callback of another"):
        second.wait()


def test_a_call_from_a_callback_is_refused_rather_than_hanging():
    run_ranks(from_a_callback, 2, group_fails=True)  # only rank 0 makes the second call


def peer_dies_first(rank, world):
    store = dist.group.WORLD.get_group_store()
    if rank == 0:
        store.wait(["connected"])
    else:
        store.set("connected", "")
        with pytest.raises(RuntimeError, match=r"closed|reset"):
            cgx_py.all_reduce(torch.ones(100))
    dist.destroy_process_group()


def test_a_peer_that_leaves_before_the_first_call_is_noticed():
    run_ranks(peer_dies_first, 2, backend="gloo", group_timeout=600, timeout=60)
