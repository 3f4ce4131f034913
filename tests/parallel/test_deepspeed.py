"""DeepSpeed's own engines. Cases share their ranks, since importing it takes seconds."""

import copy
import functools
import gc
import json
import os
import re
import signal
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import cgx_py
from cgx_py._compression.weights.cache import WeightCache
from cgx_py._config import RUN_VARIABLE
from cgx_py._parallel.summary import job
from cgx_py._run.attach import attach
from tests.support.deepspeed import (
    BF16,
    FP16,
    Tied,
    import_deepspeed,
    initialize,
    needs_deepspeed,
    tokens_of,
    train,
    weights_of,
)
from tests.support.ranks import raw, run_ranks, squared_error
from tests.support.sockets import bytes_written

pytestmark = [needs_deepspeed, pytest.mark.slow]

OFFLOAD = {"offload_optimizer": {"device": "cpu"}}
CLIPPED = {"gradient_accumulation_steps": 2, "gradient_clipping": 0.3}
IN_FP32 = {"data_types": {"grad_accum_dtype": "fp32"}}
AUTOCAST = {"torch_autocast": {"enabled": True, "dtype": "bfloat16"}}
# The stage, the rest of "zero_optimization", and the rest of the config.
COMMON = [
    (0, {}, {}),
    (1, {}, BF16 | CLIPPED),
    (1, {}, BF16 | IN_FP32),
    (2, {"overlap_comm": True}, FP16 | CLIPPED),
    (2, OFFLOAD | {"reduce_bucket_size": 9000}, BF16 | CLIPPED),
    (3, {}, BF16 | CLIPPED),
    (3, OFFLOAD | {"offload_param": {"device": "cpu"}, "overlap_comm": False}, FP16),
]
RARE = [
    (0, {}, BF16 | CLIPPED),
    (0, {}, FP16 | {"prescale_gradients": True}),
    (1, {"overlap_comm": True, "reduce_bucket_size": 9000}, {}),
    (1, OFFLOAD, BF16 | IN_FP32 | CLIPPED),
    (1, {"reduce_scatter": False}, FP16),
    (2, {"reduce_bucket_size": 10**6}, {}),
    (2, {"contiguous_gradients": False}, BF16),
    (2, {"use_multi_rank_bucket_allreduce": False, "round_robin_gradients": True} | OFFLOAD, {}),
    (2, {}, BF16 | IN_FP32 | {"communication_data_type": "fp32"}),
    (2, {}, AUTOCAST),
    (3, {"reduce_scatter": False}, BF16),
    (3, {"contiguous_gradients": False, "stage3_max_reuse_distance": 10**9}, {}),
    (3, {"stage3_param_persistence_threshold": 10**5}, BF16 | IN_FP32),
    (3, {}, AUTOCAST),
]


def bits_of(engine):
    return {name: raw(each) for name, each in weights_of(engine).items()}


def is_the_same_everywhere(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return all(each == value for each in values)


def check(stage, zero, config):
    stock, lossless, lossy = (initialize(stage, zero, **config) for _ in range(3))
    cache = {"weight_cache": True} if stage else {}
    exact = cgx_py.register(lossless, bits=32, **cache)
    state = cgx_py.register(lossy, layers={"down.weight": 8}, **cache)
    start = weights_of(stock)
    for engine in (stock, lossless, lossy):
        train(engine, 1, rate=30.0)  # so that rounding the weights to 16 bits hides little
    truth, got = weights_of(stock), weights_of(lossy)
    errors = {
        name: squared_error(got[name] - start[name], truth[name] - start[name])
        for name in ("embed.weight", "places.weight", "up.weight", "down.weight", "up.bias")
    }
    layers = state.stats()["layers"]
    assert 1e-3 < errors["up.weight"] < 0.04 and max(errors.values()) < 0.1, errors
    assert max(errors["down.weight"], errors["up.bias"]) < errors["up.weight"] / 2, errors
    assert [layers[name]["bits"] for name in errors] == [4, 4, 4, 8, 32]
    assert 0.03 < layers["up.weight"]["error"] < 0.25, "whichever rank owns it"
    assert raw(got["places.weight"][60:]) == raw(start["places.weight"][60:]), "zeros stay zero"
    assert raw(got["frozen.weight"]) == raw(start["frozen.weight"])
    for engine in (stock, lossless, lossy):
        train(engine, 2, first=1, rate=0.01)
    assert is_the_same_everywhere(bits_of(lossy))
    if dist.get_world_size() == 2:  # whose sums have only one order
        assert bits_of(lossless) == bits_of(stock)
    assert bool(exact.stats()["weight_cache_bytes"]) == bool(stage)


def configurations(rank, world, cases):
    for case in cases:
        try:
            check(*case)
        except Exception as error:
            raise AssertionError(f"with {case}") from error


def overflowing(rank):
    """In one value of one rank, which only another rank owns."""
    for stage in range(4):
        engine = initialize(stage, **FP16)
        cgx_py.register(engine)
        train(engine, 1)
        before = bits_of(engine)

        def spoil(gradient):
            return gradient.index_put((torch.tensor(0),) * 2, gradient.new_tensor(torch.inf))

        hook = engine.module.up.weight.register_hook(spoil if rank == 1 else lambda _: None)
        train(engine, 1)
        assert engine.skipped_steps == 1 and bits_of(engine) == before
        hook.remove()
        train(engine, 1)
        assert engine.skipped_steps == 1 and bits_of(engine) != before


def resuming(folder):
    """From DeepSpeed's own checkpoint, also into an engine whose cache has other weights."""
    for stage in (2, 3):
        first, second = (initialize(stage, optimizer=None, **BF16) for _ in range(2))
        states = [cgx_py.register(each, weight_cache=True) for each in (first, second)]
        train(first, 2), train(second, 1, first=7)
        first.save_checkpoint(folder / str(stage), client_state={"cgx": states[0].state_dict()})
        states[1].load_state_dict(second.load_checkpoint(folder / str(stage))[1]["cgx"])
        train(first, 2, first=2), train(second, 2, first=2)
        assert bits_of(first) == bits_of(second)


def counting():
    """The bytes of both ranks. For ZeRO-3, gloo's reduce-scatter sends twice what NCCL's does."""

    def wire_bytes(engine):
        train(engine, 2)
        before, state = bytes_written(), getattr(engine, "state", None)
        counted = state.stats() if state else {}
        train(engine, 4, first=2)
        numbers = [bytes_written() - before]
        for key in ("bytes_sent", "bytes_uncompressed") if state else ():
            numbers += [state.stats()[each] - counted[each] for each in (key, f"weight_{key}")]
        dist.all_reduce(total := torch.tensor(numbers))
        return total.tolist()

    def make(stage):
        model = Tied()
        model.up, model.down = nn.Linear(47, 8192), nn.Linear(8192, 47)
        optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 2e-5)
        return initialize(stage, {"reduce_bucket_size": 10**6}, model, optimizer, **BF16)

    for stage in (2, 3):
        [stock], engine = wire_bytes(make(stage)), make(stage)
        engine.state = cgx_py.register(engine, weight_cache=True)
        wire, *sent, gradients, weights = wire_bytes(engine)
        assert sum(sent) == pytest.approx(wire, rel=0.1) and stock > 5 * wire
        assert (stage - 1) * gradients + weights == pytest.approx(stock, rel=0.03)


def refusing():
    deepspeed = import_deepspeed()
    with pytest.raises(ValueError, match="weight_bits is for FSDP2, and under DeepSpeed"):
        cgx_py.register(initialize(2), weight_bits=8)
    engine = initialize(3, {"stage3_use_all_reduce_for_fetch_params": True})
    with pytest.raises(RuntimeError, match="stage3_use_all_reduce_for_fetch_params=True: remove"):
        cgx_py.register(engine)
    train(engine, 1)
    engine, other, version = initialize(1), initialize(1), deepspeed.__version__
    deepspeed.__version__ = "0.21.0"
    del other.expert_data_parallel_group  # as that version might
    with pytest.raises(RuntimeError, match=r"does not know DeepSpeed 0\.21\.0.*CGX_DISABLE"):
        cgx_py.register(other)
    os.environ["CGX_DISABLE"] = "1"
    cgx_py.register(other)
    deepspeed.__version__ = version
    del os.environ["CGX_DISABLE"]
    assert cgx_py.register(engine) is cgx_py.register(engine)
    with pytest.warns(UserWarning, match="weight_cache has no effect .* at ZeRO's stage 0"):
        cgx_py.register(engine := initialize(0), weight_cache=True)
        train(engine, 1)


def destroying():
    """As Accelerate does between two runs, while the model lives on."""
    engine = initialize(3)
    state = cgx_py.register(engine, weight_cache=True)
    train(engine, 1)
    [cache] = (weakref.ref(each) for each in gc.get_objects() if type(each) is WeightCache)
    before = bits_of(engine)
    engine.destroy()
    gc.collect()
    assert cache() is None and bits_of(engine) == before and state.stats()["ratio"] > 3


def with_another_thread(rank):
    """It makes its own call while each bucket is being sent."""
    engine, comm, results = initialize(2), import_deepspeed().comm, []
    cgx_py.register(engine)
    group, stock = dist.new_group(), engine.optimizer.flatten

    def flatten(bucket):
        results.append(torch.tensor(rank))
        with ThreadPoolExecutor() as pool:
            pool.submit(comm.all_reduce, results[-1], comm.ReduceOp.MAX, group).result()
        return stock(bucket)

    engine.optimizer.flatten = flatten
    train(engine, 1)
    assert {each.item() for each in results} == {1}


def waiting_for_the_last_gather():
    """As DeepSpeed 0.18 does. Only the first of these goes through the cache."""
    engine, comm = initialize(3), import_deepspeed().comm
    weight, truth = engine.module.up.weight, weights_of(engine)["up.weight"].flatten()
    shards = weight.ds_tensor.data, torch.ones(3)
    outputs = [torch.zeros(2 * len(each)) for each in shards]

    def gather(_):
        start = functools.partial(comm.all_gather_into_tensor, group=weight.ds_process_group)
        [start(*each, async_op=True) for each in zip(outputs, shards, strict=True)][-1].wait()

    weight.all_gather, stock = gather, WeightCache._gather
    cgx_py.register(engine, weight_cache=True)
    with mock.patch.object(WeightCache, "_gather", lambda *args: time.sleep(0.2) or stock(*args)):
        weight.all_gather()
    assert outputs[0][: len(truth)].equal(truth)


def with_sparse_gradients():
    def make():
        model = Tied()
        model.places.sparse = True
        return initialize(0, model=model)

    stock, lossy = make(), make()
    cgx_py.register(lossy)
    train(stock, 1), train(lossy, 1)
    truth, got = bits_of(stock), bits_of(lossy)
    assert got["places.weight"] == truth["places.weight"] and got["up.weight"] != truth["up.weight"]


def frozen():
    """An engine without an optimizer, as for a reference model, and one from `zero.Init`."""
    with import_deepspeed().zero.Init(dtype=torch.float32):
        model = Tied()
    for each in (None, model):
        engine = initialize(3, model=each, optimizer=False)
        engine.eval()
        with torch.no_grad():
            truth, state = engine(tokens_of(0)), cgx_py.register(engine, weight_cache=True)
            engine(tokens_of(0))
            before = state.stats()["weight_bytes_sent"]
            assert engine(tokens_of(0)) == truth
        assert 0 < state.stats()["weight_bytes_sent"] - before < 400
        assert re.search(r"Tied \(ZeRO-3, 0.0395M parameters\)", repr(state)), repr(state)


def as_a_user(rank, world, folder):
    overflowing(rank), resuming(folder), counting(), refusing(), frozen()
    destroying(), with_another_thread(rank), waiting_for_the_last_gather(), with_sparse_gradients()
    stock = initialize(2)
    os.environ[RUN_VARIABLE] = "compress"
    attach()
    taken_up, registered = initialize(2), initialize(2)
    cgx_py.register(registered, bits=32)
    for engine in (stock, taken_up, registered):
        train(engine, 1)
    assert bits_of(registered) == bits_of(stock) != bits_of(taken_up)
    for stage in range(4):  # whose optimizers step once for each of two groups
        train(engine := initialize(stage), 1)
        before = job._job.steps
        train(engine, 3)
        assert job._job.steps - before == 3


def measuring(rank, world, folder):
    stocks = [initialize(stage, **BF16, **CLIPPED) for stage in range(4)]
    request = {"rounds": 1, "json": str(folder / "report"), "command": [[], []]}
    os.environ[RUN_VARIABLE] = json.dumps(request)
    measurement = attach()
    for stage, stock in enumerate(stocks):
        measurement.__init__(os.environ[RUN_VARIABLE])
        engine = initialize(stage, **BF16, **CLIPPED)
        train(stock, 21, rate=0.1), train(engine, 21, rate=0.1)
        assert bits_of(engine) == bits_of(stock)
        if rank == 0:
            assert len(json.loads((folder / "report").read_text())["expected"]) == 3 + bool(stage)
            (folder / "report").unlink()
    measurement.__init__(os.environ[RUN_VARIABLE])
    train(initialize(3, {"stage3_use_all_reduce_for_fetch_params": True}), 1)  # which is left out


def everything(rank, world, folder):
    configurations(rank, world, COMMON)
    as_a_user(rank, world, folder)


def test_every_stage_through_register_and_run(tmp_path):
    run_ranks(everything, 2, tmp_path, backend="gloo", hosts="ab", timeout=300)


def test_measuring_changes_no_weight(tmp_path):
    run_ranks(measuring, 2, tmp_path, backend="gloo", hosts="ab", timeout=300)


@pytest.mark.long
@pytest.mark.parametrize(("hosts", "cases"), [("ab", RARE), ("aab", COMMON), ("abcd", COMMON)])
def test_rarer_options_and_more_ranks(hosts, cases):
    run_ranks(configurations, len(hosts), cases, backend="gloo", hosts=hosts, timeout=400)


def losing_a_rank(rank, world, stage, moment):
    engine = initialize(stage, **BF16)
    cgx_py.register(engine, weight_cache=bool(stage))
    train(engine, 2)
    dist.barrier()
    register = {
        "forward": engine.module.up.register_forward_hook,
        "backward": engine.module.up.weight.register_hook,
        "step": engine.basic_optimizer.register_step_post_hook,
    }
    if rank == 1:
        register[moment](lambda *_: os.kill(os.getpid(), signal.SIGKILL))
    with pytest.raises(dist.DistBackendError, match=r"rank 1\b"):
        train(engine, 1)


@pytest.mark.long
@pytest.mark.parametrize(
    ("stage", "moment"), [(0, "backward"), (2, "backward"), (2, "step"), (3, "forward")]
)
def test_a_rank_that_dies_is_named(stage, moment):
    run_ranks(losing_a_rank, 3, stage, moment, backend="gloo", hosts="abb", victim=1, timeout=200)


def in_a_pipeline(rank, world):
    """Both stages hold the tied layer, and ZeRO-1 cuts it at other places in each."""
    deepspeed = import_deepspeed()
    pipe = deepspeed.pipe
    for stage, config in ((0, {}), (1, {}), (1, BF16 | IN_FP32)):
        torch.manual_seed(0)
        tied = pipe.TiedLayerSpec("tied", nn.Linear, 160, 160)
        layers = [tied, nn.Linear(160, 40), nn.Linear(40, 50), nn.Linear(50, 160), copy.copy(tied)]
        model = pipe.PipelineModule(layers, 2, loss_fn=nn.MSELoss(), partition_method="uniform")
        engine = initialize(stage, {"reduce_bucket_size": 9000}, model, **config)
        state, weight = cgx_py.register(engine), model.tied_modules["tied"].weight
        start = raw(weight)
        for step in range(3):
            generator = torch.Generator().manual_seed(10 * step + rank % 2)
            inputs = torch.randn(8, 160, generator=generator).to(weight.dtype)
            engine.train_batch(iter([(inputs, inputs)]))
        assert state.stats()["ratio"] > 3 and raw(weight) != start
        assert is_the_same_everywhere(raw(weight))


@pytest.mark.long
def test_tied_layers_stay_identical_across_the_stages_of_a_pipeline():
    run_ranks(in_a_pipeline, 4, backend="gloo", hosts="abab", timeout=400)


class WithExperts(Tied):
    def __init__(self):
        super().__init__()
        expert = nn.Linear(47, 47)
        self.experts = import_deepspeed().moe.layer.MoE(47, expert, 2, ep_size=2, use_rts=False)
        self.frozen.register_forward_hook(lambda _, __, x: x + self.experts(x)[0])


def with_experts(rank, world):
    split = import_deepspeed().moe.utils.split_params_into_different_moe_groups_for_optimizer
    for stage in (0, 2):
        results = []
        for options in (None, {"bits": 32}, {"bits": 8}):
            model = WithExperts()
            trained = {"params": [p for p in model.parameters() if p.requires_grad], "name": "all"}
            engine = initialize(stage, {}, model, torch.optim.SGD(split(trained), 1.0))
            if options:
                cgx_py.register(engine, **options, weight_cache=bool(stage))
            train(engine, 2)
            results.append(weights_of(engine))
        for name, truth in results[0].items():
            assert squared_error(results[1][name], truth) < 1e-10
            assert squared_error(results[2][name], truth) < 1e-3
        [expert] = (name for name in results[0] if name.endswith("experts.0.weight"))
        assert squared_error(results[2][expert], results[0][expert]) > 1e-10


def with_secondary_partitions(rank, world):
    engines = [initialize(3, {"zero_hpz_partition_size": 2}) for _ in range(2)]
    cgx_py.register(engines[1], bits=32, weight_cache=True)
    for engine in engines:
        train(engine, 3)
    stock, cached = map(weights_of, engines)
    assert all(squared_error(cached[name], stock[name]) < 1e-10 for name in stock)


@pytest.mark.long
@pytest.mark.parametrize("case", [with_experts, with_secondary_partitions])
def test_groups_of_some_ranks(case):
    run_ranks(case, 4, backend="gloo", hosts="aabb", timeout=400)
