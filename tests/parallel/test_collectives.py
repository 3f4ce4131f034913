"""`reduce_scatter` and `all_gather`, as hand-written optimizers call them."""

import gc
import logging
import os
import re
import threading
import warnings
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn

import cgx_py
from cgx_py._compression.weights import host_memory, keyed
from tests.support import devices
from tests.support.ranks import random_values, raw, run_ranks, squared_error
from tests.support.sockets import sent_by_all

SUM = dist.ReduceOp.SUM


def values(*shape, seed, dtype=torch.float32):
    return devices.here(random_values(*shape, seed=seed, dtype=dtype))


def cached_bytes():
    """As Linux sees them."""
    lines = Path("/proc/self/maps").read_text().splitlines()
    ranges = (line.split()[0].split("-") for line in lines if "cgx weight cache" in line)
    return sum(int(end, 16) - int(start, 16) for start, end in ranges)


def scatters_every_form(rank, world):
    given = [values(world * 64, 96, seed=peer) for peer in range(world)]
    own, truth = given[rank], sum(given).chunk(world)[rank] / world
    for whole, shard in [
        (own, (64, 96)),
        (own.view(world, 64, 96), (64, 96)),
        (own.view(-1), (64 * 96,)),
        (own.T.contiguous().T, (64, 96)),
        (nn.Parameter(own.bfloat16()), (64, 96)),
    ]:
        for is_async in (False, True):
            before, output = raw(whole), nn.Parameter(whole.new_zeros(shard))
            work = cgx_py.reduce_scatter(output, whole, async_op=is_async)
            assert work.wait() and work.is_completed() if is_async else work is None
            assert 1e-3 < squared_error(output.view(64, 96), truth) < 0.03
            assert raw(whole) == before and output._version == 0

    whole = own.clone()
    cgx_py.reduce_scatter(whole.chunk(world)[rank], whole, SUM, bits=8)
    assert 0 < squared_error(whole.chunk(world)[rank], truth * world) < 2e-4
    assert raw(whole.chunk(world)[rank - 1]) == raw(own.chunk(world)[rank - 1])

    output = own.new_empty(96, 64).T
    with cgx_py.exact():
        cgx_py.reduce_scatter(output, own)
    assert squared_error(output, truth) < 1e-13
    cgx_py.reduce_scatter(scalar := own.new_empty(()), own.new_ones(world), SUM)
    assert scalar == world
    cgx_py.reduce_scatter(own.new_empty(0, 3), own.new_empty(0, 3), async_op=True).wait()


def rounds_anew_with_many_in_flight(rank, world):
    own = values(world * 64, 96, seed=0)
    outputs = own.new_empty(32, 64, 96)
    works = [cgx_py.reduce_scatter(each, own, async_op=True) for each in outputs]
    futures = torch.futures.collect_all([each.get_future() for each in works]).wait()
    assert [each.wait()[0].data_ptr() for each in futures] == [x.data_ptr() for x in outputs]
    truth = own.chunk(world)[rank]
    assert squared_error(outputs.mean(0), truth) < squared_error(outputs[0], truth) / 20


def protects_small_columns(rank, world):
    own = values(world * 256, 64, seed=0)
    own[:, 5] *= 1e-4
    truth = own.chunk(world)[rank][:, 5]
    for whole, shard in [(own, (256, 64)), (own, (256 * 64,)), (own.view(-1), (256, 64))]:
        cgx_py.reduce_scatter(output := own.new_empty(shard), whole)
        assert squared_error(output.view(256, 64)[:, 5], truth) < 0.1


def gathers_every_form(rank, world):
    def check(key, make):
        """Twice, so that the second time goes by the changes."""
        for step in range(2):
            shards = [make(100 * step + peer) for peer in range(world)]
            own, truth = shards[rank], torch.stack(shards)
            for output in (torch.zeros_like(truth), torch.zeros_like(truth).flatten()):
                assert cgx_py.all_gather(output, own, key) is None
                assert raw(output) == raw(truth) and raw(torch.stack(shards)) == raw(truth), key

    for dtype in (
        *(torch.bfloat16, torch.float64, torch.int64, torch.bool, torch.uint8),
        *(torch.complex64, torch.float8_e4m3fn),
    ):
        check(
            "its dtype changes", lambda seed, dtype=dtype: (9 * values(7, 9, seed=seed)).to(dtype)
        )
    for shape in [(), (0,), (3, 0), (1,), (300_000,)]:
        check(("its shape", "changes"), lambda seed, shape=shape: values(*shape, seed=seed))
    check(0, lambda seed: values(8, 6, seed=seed)[:, ::2])
    check(1, lambda seed: values(8, seed=seed)[::8])
    check(2, lambda seed: torch.view_as_complex(values(8, 2, seed=seed)).conj())
    check(3, lambda seed: devices.here(torch.tensor([-0.0, torch.nan, torch.inf, seed])))

    truth = values(world * 4, 6, seed=0)
    output = torch.zeros_like(truth.T.contiguous()).T
    cgx_py.all_gather(output, truth.chunk(world)[rank], "strided", async_op=True).wait()
    assert raw(output) == raw(truth)
    with torch.inference_mode():
        cgx_py.all_gather(output := torch.zeros_like(truth), truth.chunk(world)[rank], "new")
    assert raw(output) == raw(truth)


def gathers_in_place_with_many_in_flight(rank, world):
    weights = [nn.Parameter(values(world * 8, 16, seed=rank)) for _ in range(40)]
    for step in range(3):
        truths = [values(world * 8, 16, seed=at + 100 * (step % 2)) for at in range(40)]
        futures = []
        for at, (each, truth) in enumerate(zip(weights, truths, strict=True)):
            own = each[8 * rank : 8 * (rank + 1)]
            own.data.copy_(truth.chunk(world)[rank])
            futures.append(cgx_py.all_gather(each, own, at % 30, async_op=True).get_future())
        torch.futures.collect_all(futures).wait()
        assert list(map(raw, weights)) == list(map(raw, truths))
        assert futures[0].wait()[0].data_ptr() == weights[0].data_ptr()
        assert not any(each._version for each in weights)


def refuses_misuse(rank, world):
    whole, shard = values(world * 4, seed=0), values(4, seed=0)
    scatter, gather = cgx_py.reduce_scatter, cgx_py.all_gather
    for error, message, call, *arguments in [
        (ValueError, r"input has the shape \(4,\), and output", scatter, whole, shard),
        (ValueError, f"output must have {world} times as many", gather, shard, shard, 0),
        (ValueError, "only SUM and AVG", scatter, shard, whole, dist.ReduceOp.MAX),
        (TypeError, "use torch.distributed.reduce_scatter", scatter, shard.long(), whole.long()),
        (TypeError, "and input torch.float16 .* alike", gather, whole, shard.half(), 0),
        (TypeError, "output is a list", gather, [shard] * world, shard, 0),
        (TypeError, "input is a Tensor .*sparse", gather, whole, shard.to_sparse(), 0),
        (TypeError, "the key is or holds a Tensor", gather, whole, shard, ("weight", shard)),
    ]:
        with pytest.raises(error, match=message):
            call(*arguments)
    for name in ("error_feedback", "weight_cache", "colour"):
        with pytest.raises(ValueError, match=name):
            scatter(shard, whole, **{name: True})
    for variable, value in [("PRECONDITION", "1"), ("QUANTIZATION_BITS", "auto")]:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv(f"CGX_COMPRESSION_{variable}", value)
            with pytest.warns(UserWarning, match="is not for reduce_scatter"):
                scatter(shard, whole)


def all_forms(rank, world):
    for check in (
        *(scatters_every_form, rounds_anew_with_many_in_flight, protects_small_columns),
        *(gathers_every_form, gathers_in_place_with_many_in_flight, refuses_misuse),
    ):
        check(rank, world)


@pytest.mark.any_device
@pytest.mark.parametrize(
    ("hosts", "backend"), [pytest.param("aabb", "cgx", marks=pytest.mark.long), ("aba", "stock")]
)
def test_the_calls_take_what_torchs_do(hosts, backend):
    run_ranks(all_forms, len(hosts), hosts=hosts, backend=backend)


def without_a_cache(rank, world):
    with warnings.catch_warnings():
        warnings.simplefilter("error", FutureWarning)
        gathers_every_form(rank, world)
    gathers_in_place_with_many_in_flight(rank, world)
    assert not cached_bytes() and "cgx_channel" not in {x.name for x in threading.enumerate()}
    if world == 1 or "CGX_DISABLE" in os.environ:
        own = values(world * 64, 96, seed=0)
        cgx_py.reduce_scatter(output := own.new_empty(64, 96), own)
        assert raw(output) == raw(own.chunk(world)[rank])


@pytest.mark.any_device
@pytest.mark.parametrize(("hosts", "env"), [("a", {}), ("aa", {}), ("ab", {"CGX_DISABLE": "1"})])
def test_torch_gathers_where_the_cache_cannot_help(hosts, env):
    run_ranks(without_a_cache, len(hosts), hosts=hosts, env=env, backend="stock")


class Lines(logging.Handler):
    def __init__(self):
        super().__init__()
        self.lines = []
        logging.getLogger("cgx_py").addHandler(self)

    def emit(self, record):
        self.lines.append(record.getMessage())


def counts_and_frees(rank, world):
    log, group = Lines(), dist.new_group()
    weights = random_values(8, 512, 256, seed=0, dtype=torch.bfloat16)
    gradients, size = random_values(1024, 512, seed=rank), weights.nbytes

    def gather(group):
        for at, each in enumerate(weights):
            cgx_py.all_gather(each, each.chunk(world)[rank], at, group)

    def scatter(group):
        cgx_py.reduce_scatter(torch.empty(512, 512), gradients, group=group)

    sent = [sent_by_all(lambda: gather(group))]
    sent.append(sent_by_all(lambda: gather(group)))
    weights[:, ::100] *= 1.01
    sent += [sent_by_all(lambda: gather(group)), sent_by_all(lambda: scatter(group))]
    assert 0.9 * size < sent[0] < 1.05 * size and sent[1] < size / 200 and sent[2] < size / 40
    assert 7 < gradients.nbytes / sent[3] < 8
    assert size <= cached_bytes() < 1.25 * size

    dist.destroy_process_group(group)
    group = None
    assert not cached_bytes() and "cgx_channel" not in {x.name for x in threading.enumerate()}
    return [each for each in log.lines if "kernels" not in each], sum(sent)


def test_bytes_on_the_wire_in_the_report_and_in_memory():
    env = {"CGX_LOG_LEVEL": "INFO"}
    (lines, sent), _ = run_ranks(counts_and_frees, 2, hosts="ab", backend="gloo", env=env)
    assert sum("the weight cache takes 2.1 MB" in each for each in lines) == 1
    text = "\n".join(lines)
    assert "all_gather: only what has changed;" in text and "reduce_scatter: gradients at 4" in text
    [(gathered, _), (scattered, _)] = found = [
        re.search(rf"{name}, on rank 0 alone: sent ([\d.]+) {unit} instead of (\S+)", text).groups()
        for name, unit in (("all_gather", "MB"), ("reduce_scatter", "kB"))
    ]
    assert [stock for _, stock in found] == ["3.1", "1.0"]
    assert float(gathered) + float(scattered) / 1e3 == pytest.approx(sent / 2e6, abs=0.06)


def with_ever_new_keys(rank, world):
    gc.disable()
    truth = random_values(world, 1 << 14, seed=0)

    def gather(key, length=1 << 14):
        output = torch.zeros(world, length)
        cgx_py.all_gather(output, truth[rank, :length], key)
        assert raw(output) == raw(truth[:, :length])
        return cached_bytes() / truth.nbytes

    gather("constant")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert max(gather("growing", 16_000 + step) for step in range(12)) < 5

    keyed._MOST_MODULES = 8
    with pytest.warns(UserWarning, match="has 8 keys, so it starts anew"):
        assert max(map(gather, range(20))) < 10
    keyed._MOST_MODULES = 100
    host_memory.free_bytes = lambda: 10**12 if rank == 0 else 20 * truth.nbytes - cached_bytes()
    with pytest.warns(UserWarning, match="has filled the memory that it may take"):
        assert max(map(gather, range(20, 50))) < 13
    with pytest.raises(MemoryError, match=r"on rank 1, weight_cache needs 8.0 MB"):
        cgx_py.all_gather(torch.empty(world, 10**6), torch.ones(10**6), "huge")
    gather("constant")


def test_the_cache_stays_bounded():
    run_ranks(with_ever_new_keys, 2, hosts="ab", backend="gloo")


def disagreeing(rank, world):
    def gather(group, key="a", length=64, dtype=torch.float16):
        own = torch.ones(length, dtype=dtype)
        return cgx_py.all_gather(own.repeat(world), own, key, group, async_op=True)

    for odd, message in [
        ({"key": "b"}, r"the key 'a' .* rank 2 the key 'b' \(128 bytes .* layers\):"),
        ({"key": "c"}, r"rank 2 the key 'c' .* for the first time"),
        ({"length": 0}, r"\(128 bytes .* rank 2 the key 'a' \(0 bytes"),
        ({"dtype": torch.bfloat16}, "torch.float16 .* rank 2 .* torch.bfloat16"),
    ]:
        group = dist.new_group()
        gather(group).wait(), gather(group, "b").wait()
        with pytest.raises(RuntimeError, match=message):
            torch.futures.collect_all(
                [gather(group, **odd if rank == 2 else {}).get_future()]
            ).wait()
        with pytest.raises(dist.DistBackendError, match="must make the same gathers"):
            gather(group).wait()

    gather(None).wait()
    if rank == 0:
        with pytest.raises(TimeoutError):
            (work := gather(None)).wait(timedelta(milliseconds=10))
        assert not work.is_completed()
    dist.barrier()
    (work if rank == 0 else gather(None)).wait()

    own = torch.ones(world * (64 + rank // 2))
    work = cgx_py.reduce_scatter(own.chunk(world)[rank], own, group=dist.new_group(), async_op=True)
    for wait in (work.wait, work.get_future().wait):
        with pytest.raises(RuntimeError, match="rank 2"):
            wait()


def test_ranks_that_differ_get_an_error():
    run_ranks(disagreeing, 3, hosts="abb", backend="gloo", timeout=60)
