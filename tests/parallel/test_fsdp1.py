"""FSDP1, against a twin without compression."""

import contextlib
import copy
import functools
import json
import os
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.algorithms._comm_hooks.default_hooks import (
    DefaultState,
    reduce_scatter_hook,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import (
    BackwardPrefetch,
    FullyShardedDataParallel,
    MixedPrecision,
    StateDictType,
)
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import cgx_py
from cgx_py._config import RUN_VARIABLE
from cgx_py._run.attach import attach
from tests.support import sockets
from tests.support.devices import here, kind
from tests.support.models import Model, Net, flatten
from tests.support.ranks import raw, run_ranks, squared_error

summon = FullyShardedDataParallel.summon_full_params
ORIGINAL = {"use_orig_params": True}
BF16 = {"mixed_precision": MixedPrecision(torch.bfloat16)}


def layout_of(strategy):
    is_hybrid = "HYBRID" in strategy
    mesh = {"device_mesh": init_device_mesh(kind(), (2, 2))} if is_hybrid else {}
    return {"strategy": strategy, **mesh}


def whole_weights(model):
    with summon(model, writeback=False):
        return {name: each.detach().cpu().clone() for name, each in model.named_parameters()}


def whole_gradients(model):
    """By way of the weights, which FSDP can show whatever its options."""
    with torch.no_grad():
        for each in model.parameters():
            each.zero_() if each.grad is None else each.copy_(each.grad)
    return whole_weights(model)


def one_backward(model, rank):
    model(rank).backward()


def accumulating(model, rank):
    for seed, context in enumerate(
        [contextlib.nullcontext, model.no_sync] * 2 + [torch.enable_grad]
    ):
        with context():
            model(10 * seed + rank).backward()


def clipped(model, rank):
    model(rank).backward()
    assert model.clip_grad_norm_(0.01) > 0.1


def unfreezing(model, rank):
    model(rank).backward()
    model.zero_grad()
    model.first.requires_grad_(True), model.second.requires_grad_(False)
    model(rank).backward()


def reducing_in(dtype, **others):
    return {"mixed_precision": MixedPrecision(reduce_dtype=dtype, **others)}


ALONE = {"wraps": ()}
CASES = [
    (one_backward, ("channels_last",), {}),
    (one_backward, ("tied", "frozen"), ALONE | ORIGINAL),
    (one_backward, ("tied",), ALONE | reducing_in(torch.float16)),
    (accumulating, ("reentrant",), {"forward_prefetch": True}),
    (accumulating, ("checkpoint", "frozen"), {"wraps": nn.Embedding} | ORIGINAL),
    (clipped, (), ORIGINAL | reducing_in(torch.bfloat16, keep_low_precision_grads=True)),
    (unfreezing, ("frozen",), ALONE | ORIGINAL),
    (one_backward, (), reducing_in(torch.float64)),
]


def against_a_twin(rank, world, strategy):
    results, layout = [], layout_of(strategy)
    for index, (loop, features, options) in enumerate(CASES):
        twin, model = (flatten(Model(*features), **layout, **options) for _ in range(2))
        state = cgx_py.register(model, bits=6, layers={"extra.weight": 7})
        for each in (twin, model):
            loop(each, rank)
        got, expected = whole_gradients(model), whole_gradients(twin)
        dtype = getattr(options.get("mixed_precision"), "reduce_dtype", torch.float32)
        rounding = 20 * max(torch.finfo(dtype).eps, torch.finfo().eps) ** 2
        layers = state.stats()["layers"]
        for name in got:
            if not expected[name].any():
                assert not got[name].any() and (loop is unfreezing or name not in layers)
                continue
            error = squared_error(got[name], expected[name])
            exact = got[name].dim() == 1 or dtype == torch.float64
            assert error < rounding if exact else 1e-6 < error < 0.01, (index, name, error)
            if loop is one_backward and not exact and "HYBRID" not in strategy:
                assert layers[name]["bits"] == 6 + (name == "extra.weight")
                assert 0.4 < layers[name]["error"] / error**0.5 < 2.5, (index, name)
        assert "tied" in features or not got["embed.weight"][60:].any()
        assert state.stats()["ratio"] > 2 or dtype == torch.float64
        results.append(list(map(raw, got.values())))
    return results


@pytest.mark.any_device
@pytest.mark.parametrize(
    ("strategy", "world", "backend"),
    [
        ("FULL_SHARD", 3, "stock"),
        ("HYBRID_SHARD", 4, "cgx"),
        ("NO_SHARD", 2, "stock"),
        pytest.param("SHARD_GRAD_OP", 2, "cgx", marks=pytest.mark.long),
        pytest.param("_HYBRID_SHARD_ZERO2", 4, "stock", marks=pytest.mark.long),
    ],
)
def test_the_gradients_under_each_option(strategy, world, backend):
    first, *others = run_ranks(against_a_twin, world, strategy, backend=backend)
    assert all(other == first for other in others)


def backward_bytes(model, seed):
    model.zero_grad()
    before = sockets.bytes_written()
    model(seed).backward()
    return sockets.bytes_written() - before


def bytes_and_resuming(rank, world):
    groups = dist.new_subgroups(2)[0], dist.new_subgroups_by_enumeration([[0, 2], [1, 3]])[0]
    make = functools.partial(flatten, strategy="HYBRID_SHARD", process_group=groups, wraps=())
    twin, model, resumed = (make(Net()) for _ in range(3))
    state = cgx_py.register(model)
    backward_bytes(twin, rank), backward_bytes(model, rank)
    cgx_py.register(resumed).load_state_dict(copy.deepcopy(state).state_dict())
    before = state.stats()
    saved = backward_bytes(twin, rank) - backward_bytes(model, rank)
    counted = [state.stats()[key] - before[key] for key in ("bytes_uncompressed", "bytes_sent")]
    assert saved > 0.95 * (counted[0] - counted[1]) and counted[0] > 6 * counted[1]
    backward_bytes(resumed, rank)
    assert [raw(each.grad) for each in resumed.parameters()] == [
        raw(each.grad) for each in model.parameters()
    ]
    assert "of Net (FSDP1, 0.0" in repr(state)

    # The first shard is all frozen.
    frozen = Net().requires_grad_(False)
    frozen.head.requires_grad_(True)
    model = make(frozen, **ORIGINAL)
    state = cgx_py.register(model)
    gathered = 4 * sum(each.numel() for each in Net().parameters()) / 2
    assert min(backward_bytes(model, rank) for _ in range(2)) < 1.1 * gathered
    assert state.stats()["ratio"] > 30 and state.stats()["layers"].keys() == {
        "head.weight",
        "head.bias",
    }


def test_hybrid_sharding_sends_fewer_bytes_resumes_and_leaves_frozen_parts_out():
    run_ranks(bytes_and_resuming, 4, hosts="abcd", backend="gloo")


def overflowing(rank, world):
    for strategy in ("FULL_SHARD", "NO_SHARD"):
        model = flatten(Net(), strategy, mixed_precision=MixedPrecision(torch.float16))
        cgx_py.register(model)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.02)
        scaler, losses = ShardedGradScaler(kind(), init_scale=256.0), []
        for step in range(4):
            optimizer.zero_grad()
            loss = model(rank)
            scaler.scale(loss * (1e6 if (step, rank) == (1, 1) else 1)).backward()
            scaler.step(optimizer), scaler.update()
            losses.append(loss.item())
        assert scaler.get_scale() == 128 and losses[0] > losses[1] == losses[2] > losses[3]


@pytest.mark.any_device
def test_one_ranks_overflow_skips_one_step_on_all():
    run_ranks(overflowing, 2, backend="stock")


def life_of(model, rank):
    """Returns all that it saw of the weights."""
    optimizer, seen = torch.optim.Adam(model.parameters(), lr=1e-4), []

    def train():
        for step in range(2):
            optimizer.zero_grad()
            with model.no_sync():
                model(rank).backward()
            (loss := model(10 * step + rank)).backward()
            optimizer.step()
            seen.append(loss)

    train()
    with summon(model), torch.no_grad():
        model.head.weight.mul_(2)
    train()
    for each in StateDictType:
        with FullyShardedDataParallel.state_dict_type(model, each):
            saved = model.state_dict()
            train()
            model.load_state_dict(saved, strict=each != StateDictType.LOCAL_STATE_DICT)
        with torch.no_grad():
            seen.append(model.eval()(rank))
        model.train()
    train()
    return list(map(raw, [*seen, *whole_weights(model).values()]))


class Skipping(Net):
    """Leaves a layer out of some backward passes, so that its prefetch is in vain."""

    def forward(self, seed):
        x = self.body[0](self.embed(here(torch.arange(32) + seed)))
        x = self.body[1](x)
        skipped = self.body[2](x)
        return self.head(self.norm(x if seed < 10 else skipped)).float().square().mean()


def checkpointed():
    model = Net()
    model.body[1] = checkpoint_wrapper(model.body[1])
    return model


CACHED = [
    (Net, BF16 | {"forward_prefetch": True}),
    (Skipping, BF16 | ORIGINAL),
    (checkpointed, ORIGINAL | {"backward_prefetch": BackwardPrefetch.BACKWARD_POST}),
    (Net, BF16 | ORIGINAL | {"strategy": "SHARD_GRAD_OP", "limit_all_gathers": False}),
]


def with_the_cache(rank, world, cases):
    os.environ["FSDP_USE_FULL_PREC_IN_EVAL"] = "1"
    for index, (make, options) in enumerate(cases):
        twin, model = (flatten(make(), **options) for _ in range(2))
        plain, state = cgx_py.register(twin), cgx_py.register(model, weight_cache=True)
        with warnings.catch_warnings(record=True) as caught:
            assert life_of(twin, rank) == life_of(model, rank), index
        assert not [each for each in caught if "cgx_py" in each.filename]
        stats, size = state.stats(), sum(map(torch.numel, Net().parameters()))
        assert stats["weight_bytes_sent"] < 0.6 * plain.stats()["weight_bytes_sent"], index
        assert stats["weight_cache_bytes"] < (3 if "mixed_precision" in options else 5) * size


@pytest.mark.any_device
def test_the_cache_changes_no_bit():
    run_ranks(with_the_cache, 2, CACHED[:2], hosts="ab", backend="stock")


@pytest.mark.long
def test_the_cache_with_several_ranks_on_a_host():
    run_ranks(with_the_cache, 3, CACHED, hosts="aab")


def each_wrapping(rank, world):
    def ignoring():
        model = Net()
        return flatten(model, ignored_modules=[model.norm], **ORIGINAL)

    def by_hand():
        model = Net()
        model.body[1] = flatten(checkpoint_wrapper(model.body[1]), wraps=())
        model.embed = flatten(model.embed, "NO_SHARD")
        return model

    compiled = functools.partial(torch.compile, backend="eager")
    for index, make in enumerate(
        [
            ignoring,
            by_hand,
            lambda: flatten(by_hand(), wraps=()),
            lambda: compiled(flatten(Net(), **ORIGINAL)),
            lambda: flatten(compiled(Net()), **ORIGINAL),
        ]
    ):
        model = make()
        state = cgx_py.register(model, layers={"body.1.weight": 3, "embed.*": 5, "norm.*": 32})
        assert state is cgx_py.register(
            model, layers={"body.1.weight": 3, "embed.*": 5, "norm.*": 32}
        )
        for _ in range(2):
            model(rank).backward()
        layers = state.stats()["layers"]
        assert [layers[name]["bits"] for name in ("body.1.weight", "embed.weight")] == [3, 5], index

    model = flatten(Net())
    state = cgx_py.register(model, weight_cache=True)
    model.bfloat16()(rank).backward()
    assert state.stats()["weight_cache_bytes"] < 3 * sum(map(torch.numel, Net().parameters()))


def test_names_are_plain_however_it_is_wrapped():
    run_ranks(each_wrapping, 2, hosts="ab")


def with_tensor_parallelism(rank, world):
    """Its ranks reduce the layers that they do not split in separate groups."""
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
    plan = {"body.1": ColwiseParallel(), "body.2": RowwiseParallel()}
    twin, model = (
        flatten(
            parallelize_module(Net(), mesh["tensor"], plan), device_mesh=mesh["data"], **ORIGINAL
        )
        for _ in range(2)
    )
    cgx_py.register(model, weight_cache=True)
    for each in (twin, model):
        each(rank // 2).backward()
    got, expected = (
        torch.cat([at.grad for at in each.parameters() if at.grad is not None])
        for each in (model, twin)
    )
    assert 1e-4 < squared_error(got, expected) < 0.05
    return raw(model.body[0].weight.grad)


@pytest.mark.long
def test_replicas_under_tensor_parallelism_stay_identical():
    results = run_ranks(with_tensor_parallelism, 4, hosts="aabb")
    assert results[0] == results[1] != results[2] == results[3]


def alone(rank, world):
    twin, model = flatten(Net()), flatten(Net())
    cgx_py.register(model, weight_cache=True)
    for each in (twin, model):
        each(0).backward()
    assert all(
        a.grad.equal(b.grad) for a, b in zip(twin.parameters(), model.parameters(), strict=True)
    )


def test_with_one_rank_it_changes_nothing():
    run_ranks(alone, 1, backend="gloo")


def with_a_hook(model, calls):
    def hook(*arguments):
        calls.append(reduce_scatter_hook(*arguments))

    model.register_comm_hook(DefaultState(dist.group.WORLD), hook)
    return model


def misuse_and_hooks(rank, world):
    with pytest.raises(RuntimeError, match="register_comm_hook both take over"):
        cgx_py.register(with_a_hook(flatten(Net()), []))
    cgx_py.register(model := flatten(Net()))
    with pytest.raises(RuntimeError, match="register_comm_hook both take over"):
        with_a_hook(model, [])
    with pytest.raises(ValueError, match="weight_bits is for FSDP2"):
        cgx_py.register(flatten(Net()), weight_bits=8)
    with pytest.raises(ValueError, match="error_feedback is not for FSDP1"):
        cgx_py.register(flatten(Net()), error_feedback=True)
    with pytest.warns(UserWarning, match="weight_cache has no effect .* under NO_SHARD"):
        cgx_py.register(model := flatten(Net(), "NO_SHARD"), weight_cache=True)
        model(rank).backward()

    def gradient(model):
        backward_bytes(model, rank)
        return next(model.parameters()).grad.clone()

    exact, calls = gradient(flatten(Net(), wraps=())), []
    os.environ[RUN_VARIABLE] = "compress"
    attach()
    before, after = with_a_hook(flatten(Net(), wraps=()), calls), flatten(Net(), wraps=())
    assert gradient(before).equal(exact) and len(calls) == 1
    assert 1e-4 < squared_error(gradient(after), exact) < 0.05
    assert gradient(with_a_hook(after, calls)).equal(exact) and len(calls) == 2
    gradient(late := flatten(Net(), wraps=()))
    cgx_py.register(late, bits=8)
    assert 0 < squared_error(gradient(late), exact) < 1e-4


def test_misuse_and_the_scripts_own_hook():
    run_ranks(misuse_and_hooks, 2, backend="gloo")


def measuring(rank, world, path, strategy):
    def train():
        model = flatten(Net(), **layout_of(strategy), **BF16, **ORIGINAL, wraps=nn.Embedding)
        model.body[0].requires_grad_(False)
        optimizer = torch.optim.Adam(model.parameters())
        for step in range(20):
            backward_bytes(model, 10 * step + rank)
            optimizer.step()
        return list(map(raw, whole_weights(model).values()))

    stock = train()
    os.environ[RUN_VARIABLE] = json.dumps({"rounds": 1, "json": str(path), "command": [[], []]})
    attach()
    assert train() == stock


@pytest.mark.parametrize(
    ("strategy", "hosts", "trials"),
    [
        ("FULL_SHARD", "ab", 4),
        pytest.param("NO_SHARD", "ab", 3, marks=pytest.mark.long),
        pytest.param("HYBRID_SHARD", "aabb", 3, marks=pytest.mark.long),
    ],
)
def test_measuring_changes_no_weight(strategy, hosts, trials, tmp_path):
    run_ranks(measuring, len(hosts), tmp_path / "out", strategy, backend="gloo", hosts=hosts)
    assert len(json.loads((tmp_path / "out").read_text())["expected"]) == trials
