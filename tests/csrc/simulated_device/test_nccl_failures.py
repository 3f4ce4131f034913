"""After a failed check, no result of a CUDA call may pass for a good one."""

import os
import signal
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.multiprocessing.reductions import StorageWeakRef

import cgx_py
from tests.support.native.simulation import LEAVE_ALONE, LENGTH, STOCK_NCCL, logged, upload

pytestmark = pytest.mark.slow

HANDLING = "TORCH_NCCL_ASYNC_ERROR_HANDLING"
TURNED_OFF = [{HANDLING: "0"}, {HANDLING: "2"}, {"TORCH_NCCL_BLOCKING_WAIT": "1"}]


def connected(**options):
    group = dist.new_group(**options)
    cgx_py.all_reduce(tensor := upload(torch.ones(LENGTH)), group=group, codec="maxmin")
    assert (tensor.cpu() == 1).all()
    return group


def exact_all_reduce(tensor, **options):
    with cgx_py.exact():
        return dist.all_reduce(tensor, **options)


def mismatch(kind, rank, group):
    tensor = upload(torch.ones(LENGTH + (kind != "seeds") * 9000 * rank))
    if kind == "exact":
        exact_all_reduce(tensor, group=group)
    else:
        cgx_py.all_reduce(tensor, group=group, seed=rank * (kind == "seeds"))
    return tensor


def goes_on(fake, rank, world, kind):
    group = connected()
    time.sleep(0.5 * rank)
    operations = fake.operations_run()
    tensor = mismatch(kind, rank, group)
    assert rank == 1 or fake.operations_run() == operations, "the host waited"
    tensor.cpu()
    time.sleep(10)


@pytest.mark.parametrize(
    ("backend", "kind", "env"),
    [
        ("cgx", "seeds", {}),
        ("cgx", "exact", {HANDLING: "1"}),
        (STOCK_NCCL, "sizes", {HANDLING: "3"}),
    ],
)
def test_a_mismatch_ends_the_process_after_the_diagnosis(run, backend, kind, env, tmp_path):
    log = tmp_path / "log"
    with pytest.raises(AssertionError, match=rf"exit codes .*-{signal.SIGABRT:d}"):
        run(logged, log, goes_on, kind, backend=backend, env=env, timeout=30)
    diagnosis, ending = log.read_text().splitlines()[:2]
    assert diagnosis.startswith("cgx: CUDA collective #2: rank 0 called") and "rank 1" in diagnosis
    assert "ending this process" in ending and f"{HANDLING}=0" in ending


def raises_at_once(fake, rank, world, kind, is_first):
    group = dist.new_group() if is_first else connected()
    calls = fake.made[-1].calls
    with pytest.raises(dist.DistBackendError, match=f"CUDA collective #{2 - is_first}: rank 0"):
        mismatch(kind, rank, group)
    assert fake.made[-1].calls == calls
    with pytest.raises(dist.DistBackendError, match="cannot be used any more"):
        cgx_py.all_reduce(upload(torch.ones(100)), group=group)


@pytest.mark.parametrize(
    ("kind", "env"), list(zip(["seeds", "sizes", "exact"], TURNED_OFF, strict=True))
)
def test_with_handling_off_a_mismatch_raises_and_launches_nothing(run, kind, env):
    run(raises_at_once, kind, False, env=env, timeout=30)


@pytest.mark.parametrize(("backend", "kind"), [("cgx", "exact"), (STOCK_NCCL, "sizes")])
def test_a_mismatch_in_the_first_call_raises_before_nccl_connects(run, backend, kind):
    run(raises_at_once, kind, True, backend=backend, timeout=30)


def absent_at_first(fake, rank, world):
    group = dist.new_group()
    group.set_timeout(timedelta(seconds=1))
    if rank == 0:
        with pytest.raises(
            dist.DistBackendError, match=r"(?s)#1 .*timeout of 1 s.*rank 1: (running|waiting)"
        ):
            exact_all_reduce(upload(torch.ones(5)), group=group)


def test_a_rank_that_misses_the_first_call_is_named(run):
    run(absent_at_first, timeout=30)


def far_ahead(fake, rank, world, folder):
    group, tensor, works, seen = connected(), upload(torch.zeros(1)), [], []

    def watch():
        while len(works) < 1024:
            time.sleep(0.01)
        time.sleep(0.3)
        seen.append(len(works))
        (folder / "seen").touch()

    if rank == 0:
        threading.Thread(target=watch, daemon=True).start()
    while rank == 1 and not (folder / "seen").exists():
        time.sleep(0.05)
    for _ in range(1100):
        works.append(exact_all_reduce(tensor, group=group, async_op=True))
    works[-1].wait()
    assert tensor.cpu() == 0
    return seen


def test_the_host_runs_only_so_far_ahead_of_the_checks(run, tmp_path):
    assert run(far_ahead, tmp_path, timeout=60)[0] == [1024]


def fail_on_the_cpu(rank, group):
    with pytest.raises(dist.DistBackendError, match="rank 0 called"):
        exact_all_reduce(torch.ones(1 + rank), group=group)


def after_a_cpu_failure(fake, rank, world):
    group = connected()
    cgx_py.all_reduce(
        tensor := upload(torch.full((LENGTH,), 2.0 * rank)), group=group, codec="maxmin"
    )
    time.sleep(1)  # for its check
    fail_on_the_cpu(rank, group)
    assert (tensor.cpu() == 1).all() and not fake.made[-1].aborts


def test_calls_that_all_agreed_on_outlive_a_later_failure(run):
    run(after_a_cpu_failure, timeout=30)


def aborts_of(fake):
    while not fake.made[-1].aborts:
        time.sleep(0.05)
    return fake.made[-1].aborts


def half_done(fake, rank, world):
    """The device has yet to run any of these calls when the group fails."""
    group = connected()
    tensors = [upload(torch.ones(LENGTH)) for _ in range(5)]
    counts, source = upload(torch.ones(9, dtype=torch.long)), upload(torch.ones(9))
    cgx_py.all_reduce(tensors[0], group=group)
    cgx_py.all_reduce(tensors[1], group=group, async_op=True).get_future().wait()
    exact_all_reduce(tensors[2], group=group)
    exact_all_reduce(tensors[3], group=group, async_op=True).get_future().wait()
    moves = [dist.P2POp(dist.isend, source, 1 - rank, group)]
    for work in dist.batch_isend_irecv(
        [*moves, dist.P2POp(dist.irecv, tensors[4], 1 - rank, group)]
    ):
        work.wait()
    dist.broadcast(source, 0, group)
    works = [exact_all_reduce(counts, group=group, async_op=True)]
    works.append(cgx_py.all_reduce(upload(torch.ones(99)), group=group, async_op=True))
    fail_on_the_cpu(rank, group)
    aborts_of(fake)
    for work in works:
        with pytest.raises(dist.DistBackendError, match="rank 0 called"):
            work.wait()
    assert [each.cpu().isnan().all() for each in tensors] == [True] * 5
    assert source.cpu().isnan().tolist() == [rank == 1] * 9


def test_with_handling_off_what_an_abort_cut_short_is_nan_or_raises(run):
    run(half_done, env={HANDLING: "0"}, timeout=30)


def unharmed(fake, rank, world):
    tensors = [upload(torch.ones(99)), upload(torch.ones(99)), upload(torch.tensor([1]))]
    operations = fake.operations_run()
    cgx_py.all_reduce(tensors[0], op=dist.ReduceOp.SUM, codec="maxmin")
    exact_all_reduce(tensors[1], async_op=True).wait()
    assert fake.operations_run() == operations, "the host waited"
    assert tensors[1]._version == 0
    dist.all_reduce(tensors[2])
    assert [each.cpu().unique().tolist() for each in tensors] == [[2]] * 3


def test_with_handling_off_good_results_stay_and_floats_need_no_wait_for_the_device(run):
    run(unharmed, env={HANDLING: "0"})


def drops_a_result(fake, rank, world):
    tensor = upload(torch.ones(LENGTH))
    memory = StorageWeakRef(tensor.untyped_storage())
    exact_all_reduce(tensor, group=connected(), async_op=True).wait()
    assert (tensor.cpu() == world).all()
    del tensor
    while not memory.expired():
        time.sleep(0.01)


def test_with_handling_off_a_result_is_freed_without_a_further_call(run):
    run(drops_a_result, env={HANDLING: "0"}, timeout=30)


def fails_during_a_launch(fake, rank, world, compressed):
    group = connected()
    nccl = fake.made[-1]

    def fail():
        thread = threading.Thread(target=fail_on_the_cpu, args=(rank, group))
        thread.start()
        thread.join()
        time.sleep(1)

    nccl.during_next_launch = fail
    reduce = cgx_py.all_reduce if compressed else exact_all_reduce
    with pytest.raises(dist.DistBackendError):
        reduce(upload(torch.ones(LENGTH)), group=group, async_op=True).wait()
    return aborts_of(fake)


@pytest.mark.parametrize("compressed", [False, True])
def test_an_abort_waits_for_the_launch_that_is_under_way(run, compressed):
    aborts = run(fails_during_a_launch, compressed, env={HANDLING: "0"}, timeout=30)
    assert aborts == [["while idle"]] * 2


def stock_group_fails(fake, rank, world):
    group = connected()
    with pytest.raises(dist.DistBackendError):
        mismatch("sizes", rank, group)
    return fake.made[-1].aborts


def test_a_stock_group_is_aborted_while_the_program_waits_and_so_launches_nothing(run):
    assert run(stock_group_fails, backend=STOCK_NCCL, env={HANDLING: "0"}) == [["while idle"]] * 2


def peer_dies_after_agreeing(fake, rank, world):
    cgx_py.all_reduce(tensor := upload(torch.ones(LENGTH)))
    if rank == 1:
        time.sleep(0.3)
        os.kill(os.getpid(), signal.SIGKILL)
    assert tensor.cpu().isnan().all()
    return LEAVE_ALONE


def test_with_handling_off_a_death_frees_a_host_that_waits_for_the_device(run):
    run(peer_dies_after_agreeing, env={HANDLING: "0"}, victim=1, timeout=30)


def refused_on_one_rank(fake, rank, world):
    group, tensor = connected(), upload(torch.ones(4, 4))
    if rank == 1:
        with pytest.raises(RuntimeError, match="is_contiguous"):
            exact_all_reduce(tensor.T, group=group)
    else:
        exact_all_reduce(tensor, group=group)
        aborts_of(fake)
    with pytest.raises(dist.DistBackendError, match="had a bad argument on rank 1"):
        exact_all_reduce(tensor, group=group)


def test_a_call_that_nccl_refuses_on_one_rank_fails_the_group(run):
    run(refused_on_one_rank, env={HANDLING: "0"}, timeout=30)


def aborted_on_request(fake, rank, world):
    group = connected()
    if rank == 0:
        exact_all_reduce(upload(torch.ones(5)), group=group)
        group.abort()
        assert fake.made[-1].aborts == ["while idle"]


def test_the_programs_own_abort_does_not_end_it(run):
    run(aborted_on_request, timeout=30)
