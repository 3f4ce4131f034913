"""The single calls, the broadcasts and the weight cache on the simulated device."""

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import cgx_py
from cgx_py._compression.weights import cache, host_memory
from cgx_py._compression.weights.layout import flat_layout
from cgx_py._compression.weights.traffic import WeightTraffic
from tests.support.native.simulation import STOCK_NCCL, upload
from tests.support.native.training import backward, make_model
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


def broadcasts_as_torch(fake, rank, world):
    """Writes to the buffers and the weights are still queued when each broadcast begins."""
    from torch.distributed.optim import ZeroRedundancyOptimizer

    results = []
    for caches in (False, True):
        model, seen = make_model(), []
        model.register_buffer("table", random_values(300, 300, seed=0).T)
        model.register_buffer("count", torch.zeros(3, dtype=torch.int8))
        ddp = DistributedDataParallel(model.to("fake"))
        state = cgx_py.register(ddp, weight_cache=caches)
        zero = ZeroRedundancyOptimizer(ddp.parameters(), torch.optim.SGD, lr=0.01, foreach=False)
        for step in range(3):
            model.table[step].add_(rank + 1), model.count.add_(rank + 1)
            backward(ddp, rank, step)
            zero.step()
            seen += [each.clone() for each in model.state_dict().values()]
        results.append((list(map(raw, seen)), state.stats()))
    (stock, exact), (cached, stats) = results
    assert stock == cached and stats["weight_bytes_sent"] < 0.8 * exact["weight_bytes_sent"]
    assert stats["weight_cache_bytes"] > sum(each.nbytes for each in model.state_dict().values())


def broadcasts_from_callbacks(fake, rank, world):
    """As ZeRO does when it steps during the backward pass, which is safe only on a device."""
    from torch.distributed.algorithms.ddp_comm_hooks import ddp_zero_hook
    from torch.distributed.optim import ZeroRedundancyOptimizer

    results = [[raw(each) for each in make_model().parameters()]]
    for caches in (False, True):
        ddp = DistributedDataParallel(make_model().to("fake"))
        zero = ZeroRedundancyOptimizer(ddp.parameters(), torch.optim.SGD, overlap_with_ddp=True)
        state = cgx_py.CGXState(compression_params={"weight_cache": caches})
        hook = ddp_zero_hook.hook_with_zero_step_interleaved(cgx_py.cgx_hook, ddp, zero)
        ddp.register_comm_hook(state, hook)
        for step in range(4):
            backward(ddp, rank, step)
        results.append([raw(each) for each in ddp.parameters()])
    assert results[0] != results[1] == results[2] and state.stats()["weight_cache_bytes"]


def is_left_to_torch_in_a_graph(fake, rank, world):
    output, own = upload(torch.zeros(world)), upload(torch.zeros(1))
    cgx_py.all_gather(output, own, "captured")
    fake.synchronize(), fake.use_new_stream(), fake.begin_capture()
    cgx_py.all_gather(output, own, "captured")
    replay = fake.end_capture()
    own.fill_(rank + 1)
    replay()
    assert output.tolist() == list(range(1, world + 1))


def single_calls(fake, rank, world, hosts):
    host_memory.pin = lambda memory, device: fake.pin(memory)
    if world == 2:  # where both devices take the same routes
        scatters_as_the_cpu(fake, rank, world)
        broadcasts_from_callbacks(fake, rank, world)
    gathers_without_a_wait(fake, rank, world)
    gathers_several_modules(fake, rank, world, [ord(each) - ord("a") for each in hosts])
    broadcasts_as_torch(fake, rank, world)
    is_left_to_torch_in_a_graph(fake, rank, world)


@pytest.mark.parametrize(("hosts", "backend"), [("ab", "cgx"), ("aba", STOCK_NCCL)])
def test_single_calls_broadcasts_and_gathers_of_several_modules(run, hosts, backend):
    run(single_calls, hosts, world=len(hosts), hosts=hosts, backend=backend)
