"""The single calls, the broadcasts and the weight cache on the simulated device."""

import pytest
import torch
import torch.distributed as dist

import cgx_py
from cgx_py._compression.weights import cache, host_memory
from cgx_py._compression.weights.layout import flat_layout
from cgx_py._compression.weights.traffic import WeightTraffic
from tests.support.native.simulation import STOCK_NCCL, upload
from tests.support.ranks import random_values, raw

pytestmark = pytest.mark.slow


def scatters_as_the_cpu(fake, rank, world):
    """Each input is still being written when its call is made, and is dropped right after."""
    gloo, results = dist.new_group(backend="gloo"), []
    for move, group in ((upload, None), (torch.clone, gloo)):
        outputs, works = [move(torch.zeros(64, 96)) for _ in range(4)], []
        for at, output in enumerate(outputs):
            whole = move(random_values(world, 64, 96, seed=10 * at + rank)) * 2
            works.append(cgx_py.reduce_scatter(output, whole, group=group, async_op=at > 0))
            whole.zero_()
        works[1].wait(), works[2].get_future().wait()
        torch.futures.collect_all([works[3].get_future()]).wait()[0].wait()
        results.append(list(map(raw, outputs)))
    assert results[0] == results[1]


def gathers_without_a_wait(fake, rank, world):
    """Only the futures are awaited, and each rank takes them in its own order."""
    truths = [random_values(world, size, seed=size) for size in (0, 5, 600_000)]
    for step in range(5):
        truths[1][step % world] += 1
        truths[2][:, : 600_000 if step == 2 else 9 * (step % 2)] += 1
        outputs, futures = [upload(torch.zeros_like(each)) for each in truths], []
        for key, (output, truth) in enumerate(zip(outputs, truths, strict=True)):
            own = output[rank].copy_(upload(truth[rank])) if step % 2 else upload(truth[rank]) * 1
            futures.append(cgx_py.all_gather(output, own, key, async_op=True).get_future())
            del own
            upload(torch.ones_like(truth[rank]))  # in the memory of `own`, if that were free
        for future in futures[:: 1 if rank else -1]:
            future.wait()
        assert list(map(raw, outputs)) == list(map(raw, truths)), step


def gathers_several_modules(fake, rank, world, hosts):
    cache._SMALLEST_PART = 1
    weights = cache.WeightCache(
        dist.group.WORLD, torch.device("fake", 0), hosts, 0, WeightTraffic()
    )
    shapes = [(7, torch.bfloat16), (300_000, torch.float32), (64, torch.float16)]
    truths = [random_values(world, size, seed=size, dtype=dtype) for size, dtype in shapes]
    modules = [weights.add(at, flat_layout(*each)) for at, each in enumerate(shapes)]
    for chosen, changed in [((0, 1, 2), ()), ((2, 0), (0,)), ((1, 2), (1, 2)), ((0, 1, 2), (1,))]:
        for at in changed:
            truths[at][at % world, -3:] += 1
        outputs = {at: upload(torch.zeros_like(truths[at])).view(-1) for at in chosen}
        requests = [
            cache.Request(modules[at], outputs[at], upload(truths[at][rank])) for at in chosen
        ]
        weights.start(requests).wait()
        assert [raw(outputs[at]) for at in chosen] == [raw(truths[at]) for at in chosen]


def single_calls(fake, rank, world, hosts):
    host_memory.pin = lambda memory, device: fake.pin(memory)
    if world == 2:  # where both devices take the same routes
        scatters_as_the_cpu(fake, rank, world)
    gathers_without_a_wait(fake, rank, world)
    gathers_several_modules(fake, rank, world, [ord(each) - ord("a") for each in hosts])


@pytest.mark.parametrize(("hosts", "backend"), [("ab", "cgx"), ("aba", STOCK_NCCL)])
def test_single_calls_and_gathers_of_several_modules(run, hosts, backend):
    run(single_calls, hosts, world=len(hosts), hosts=hosts, backend=backend)
