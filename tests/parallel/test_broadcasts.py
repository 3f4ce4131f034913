"""DDP's buffers and ZeroRedundancyOptimizer's weights, against a twin that torch broadcasts."""

import copy
import gc
import os
import threading
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.join import Join
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parallel.distributed import _BufferCommHookLocation

import cgx_py
from cgx_py._config import RUN_VARIABLE
from cgx_py._run.attach import attach
from tests.support import devices
from tests.support.ranks import random_values, raw, run_ranks
from tests.support.sockets import sent_by_all


class Net(nn.Module):
    def __init__(self, width=256, table=100_000):
        super().__init__()
        torch.manual_seed(0)
        self.body = nn.Sequential(
            nn.Linear(width, width), nn.BatchNorm1d(width), nn.Linear(width, width)
        )
        self.register_buffer("table", torch.randn(table))

    def forward(self, seed):
        x = random_values(8, self.body[0].in_features, seed=seed).to(self.table)
        return (self.body(x) - x * self.table[0]).float().square().mean()


class Restless(Net):
    """Each rank changes buffers of all kinds in its own way."""

    def __init__(self):
        super().__init__()
        for name, buffer in {
            "mask": torch.zeros(3, dtype=torch.bool),
            "halves": torch.zeros(5, dtype=torch.bfloat16),
            "turned": torch.zeros(6, 4, dtype=torch.float64).T,
            "spaced": torch.zeros(8)[::2],
            "phases": torch.zeros(3, dtype=torch.complex128),
            "nothing": torch.zeros(0, 2),
            "growing": torch.zeros(1),
        }.items():
            self.register_buffer(name, buffer)
        self.seen = []

    def forward(self, seed):
        self.seen.append(list(map(raw, self.buffers())))
        self.mask[seed % 3].logical_not_()
        for each in (self.turned[1], self.spaced, self.phases, self.table[seed::999]):
            each += seed
        self.halves = self.halves + seed
        if self.grows and len(self.seen) in (2, 3):
            self.growing = self.growing.repeat(2) + seed
        return super().forward(seed)


def twins(make, **options):
    """Returns a wrapper whose broadcasts are torch's, one with the cache, and their states."""
    models = [DistributedDataParallel(devices.here(make()), **options) for _ in range(2)]
    states = [cgx_py.register(ddp, weight_cache=at > 0) for at, ddp in enumerate(models)]
    return models, states


def train(ddp, steps, optimizer=None):
    optimizer = optimizer or torch.optim.SGD(ddp.parameters(), 0.01)
    for step in range(steps):
        ddp.zero_grad()
        ddp(10 * step + dist.get_rank()).backward()
        optimizer.step()


def assert_alike_for_less(models, states):
    stock, cached = ([*map(raw, each.state_dict().values())] for each in models)
    assert stock == cached
    stock, cached = (each.stats() for each in states)
    assert not stock["weight_cache_bytes"] and cached["weight_cache_bytes"]
    assert 0 < cached["weight_bytes_sent"] < stock["weight_bytes_sent"]


def with_buffers(rank, world):
    def plainly(ddp):
        train(ddp, 5)
        with ddp.no_sync():
            ddp(rank).backward()
        if torch.__version__ >= "2.13":  # whose broadcasts leave saved buffers usable
            (ddp(rank) + ddp(rank + 1)).backward()
        with torch.inference_mode():
            ddp.eval()(rank)

    def compiled(ddp):
        train(torch.compile(ddp, backend="eager"), 3)

    def joining(ddp):
        with ddp.join():
            train(ddp, 2 * (world - rank))  # the last rank that is left is the source

    def with_a_buffer_hook(ddp):
        def hook(state, buffers):
            ddp._default_broadcast_coalesced([buffers["table"]], authoritative_rank=1)

        ddp._register_buffer_comm_hook(None, hook, _BufferCommHookLocation.POST_FORWARD)
        train(ddp, 3)

    for loop in (*[compiled] * (world > 3), plainly, joining, with_a_buffer_hook):
        Restless.grows = loop is plainly
        models, states = twins(Restless)
        for ddp in models:
            loop(ddp)
        assert models[0].module.seen == models[1].module.seen, loop
        assert_alike_for_less(models, states)
    assert states[1].stats()["weight_cache_bytes"] < 1.01 * models[1].module.table.nbytes


def with_zero(rank, world):
    from torch.distributed.algorithms.ddp_comm_hooks.ddp_zero_hook import hook_with_zero_step
    from torch.distributed.optim import ZeroRedundancyOptimizer

    def make():
        return Net(384, table=1).bfloat16()

    def zero(parameters, **options):
        return ZeroRedundancyOptimizer(parameters, torch.optim.Adam, lr=1e-4, **options)

    for is_view in (False, True):
        models, states = twins(make)
        for ddp in models:
            first, *others = ddp.parameters()  # so that a rank owns nothing at first
            optimizer = zero([first], parameters_as_bucket_view=is_view)
            train(ddp, 2, optimizer)
            optimizer.add_param_group({"params": others})
            first.data += rank
            with Join([ddp, optimizer]):
                train(ddp, 2 + rank, optimizer)
            first.data += rank
            optimizer.step()
        assert_alike_for_less(models, states)

    if dist.get_backend() != "cgx":  # torch refuses to overlap on gloo
        return
    models = [DistributedDataParallel(devices.here(make()), bucket_cap_mb=0.2) for _ in range(2)]
    states = [cgx_py.CGXState(compression_params={"weight_cache": x}) for x in (False, True)]
    for ddp, state in zip(models, states, strict=True):
        optimizer = zero(ddp.parameters(), overlap_with_ddp=True)
        hook = hook_with_zero_step(cgx_py.cgx_hook, ddp, optimizer, shard_buckets=True)
        ddp.register_comm_hook(state, hook)
        for step in range(6):
            ddp.zero_grad()
            ddp(10 * step + rank).backward()
    assert raw(models[0].module.body[0].weight) != raw(make().body[0].weight)
    assert_alike_for_less(models, states)


def with_both(rank, world):
    with_buffers(rank, world)
    with_zero(rank, world)


@pytest.mark.any_device
@pytest.mark.parametrize(
    ("hosts", "backend"), [pytest.param("aabb", "stock", marks=pytest.mark.long), ("aba", "cgx")]
)
def test_the_cache_changes_no_bit(hosts, backend):
    run_ranks(with_both, len(hosts), hosts=hosts, backend=backend)


def savings(rank, world):
    """On the wire and as claimed, for 2 MB of weights with 4 MB of buffers, and then under ZeRO."""
    from torch.distributed.optim import ZeroRedundancyOptimizer

    def totals(state):
        stats = state.stats()
        sent = stats["bytes_sent"] + stats["bytes_measuring"] + stats["weight_bytes_sent"]
        return torch.tensor(
            [stats["bytes_uncompressed"] + stats["weight_bytes_uncompressed"], sent]
        )

    found, kept = [], []  # a cache that is freed closes its sockets, whose bytes leave the count
    for is_zero in (False, True):
        for caches in (None, False, True):
            ddp = DistributedDataParallel(Net(512, 1).bfloat16() if is_zero else Net(512, 10**6))
            state = None if caches is None else cgx_py.register(ddp, weight_cache=caches)
            adam = torch.optim.Adam(ddp.parameters(), 2e-5)
            if is_zero:
                adam = ZeroRedundancyOptimizer(ddp.parameters(), torch.optim.Adam, lr=2e-5)
            kept.append((ddp, adam))
            train(ddp, 2, adam)
            before = state and totals(state)
            sent = sent_by_all(lambda ddp=ddp, adam=adam: train(ddp, 6, adam))
            if state is None:
                stock = sent
            else:
                exact, claimed = (totals(state) - before).tolist()
                found.append((stock / sent, exact / claimed))
    return found


def test_the_claimed_saving_is_that_of_the_wire():
    for found in run_ranks(savings, 2, hosts="ab", backend="gloo"):
        for (wire, claimed), least in zip(found, (1.7, 12, 1.9, 4.5), strict=True):
            assert wire > least and claimed == pytest.approx(wire, rel=0.1)


def connections():
    return [each for each in threading.enumerate() if each.name == "cgx_channel"]


def only_where_it_helps(rank, world):
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        for model, options, counted in [
            (Net(table=1), {}, 2 * (2 * 256 * 4 + 8 + 4) * 2 // 3),
            (Net(), {"broadcast_buffers": False}, 0),
        ]:
            state = cgx_py.register(
                ddp := DistributedDataParallel(model, **options), weight_cache=1
            )
            train(ddp, 2)
            assert state.stats()["weight_bytes_sent"] == pytest.approx(counted, abs=2)
    group = dist.new_group([0, 1])
    if rank < 2:
        cgx_py.register(ddp := DistributedDataParallel(Net(), process_group=group), weight_cache=1)
        with pytest.warns(UserWarning, match="no effect on broadcasts within one host"):
            train(ddp, 2)
    assert not connections()

    os.environ.update({RUN_VARIABLE: "compress", "CGX_WEIGHT_CACHE": "1"})
    attach()
    train(ddp := DistributedDataParallel(Net()), 1)
    [thread] = connections()
    state = cgx_py.CGXState(model=ddp)  # which takes the place of the one from `cgx run`
    ddp.register_comm_hook(state, cgx_py.cgx_hook)
    train(ddp, 2)
    stats = state.stats()
    assert stats["weight_bytes_sent"] < stats["weight_bytes_uncompressed"] / 50
    assert 400_000 < stats["weight_cache_bytes"] < 403_000 and connections() == [thread]
    train(copy.deepcopy(ddp), 1)
    del ddp
    gc.collect()
    assert not connections()


def test_the_cache_is_made_only_where_it_helps_and_goes_with_its_model():
    run_ranks(only_where_it_helps, 3, hosts="aab", backend="gloo")
