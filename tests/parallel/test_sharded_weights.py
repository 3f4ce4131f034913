"""The weight cache and quantized gathers, against a twin that gathers exactly."""

import functools
import gc
import os
import signal
import threading
import weakref
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import cgx_py
from cgx_py._compression.weights import host_memory
from tests.support import devices, sockets
from tests.support.models import Model, Net, shard
from tests.support.ranks import raw, run_ranks, squared_error

BF16 = {"mp_policy": MixedPrecisionPolicy(torch.bfloat16)}
CACHE = {"weight_cache": True}
STATE_WITH_A_CACHE = Path(__file__).parents[1] / "compression" / "state_format_3_with_weights.pt"
# What the ranks' sockets carry beside the payload, for each gather and each peer.
CHECKS = 3000


def train(model, steps, first=0, lr=1e-3, optimizer=None):
    optimizer = optimizer or torch.optim.AdamW(model.parameters(), lr)
    losses = []
    for step in range(first, first + steps):
        model.zero_grad()
        losses.append(model(100 * step + dist.get_rank()))
        losses[-1].backward()
        optimizer.step()
    return list(map(raw, losses))


def shards_of(model):
    return [raw(each.to_local()) for each in model.state_dict().values()]


def gathered(module):
    """The weights that its next forward would use."""
    module.reshard()
    module.unshard()
    found = [each.detach().clone() for each in module.parameters() if type(each) is nn.Parameter]
    module.reshard()
    return found


def by_columns(parameter):
    return Shard(1) if parameter.dim() == 2 else None


def with_a_frozen_bf16_layer():
    model = Model("frozen")
    model.first.bfloat16()
    return model


def cases(world):
    yield Net, BF16
    yield Net, {"reshard_after_forward": False}
    yield (lambda: Model("tied", "frozen", "checkpoint")), {"reshard_after_forward": True}
    yield with_a_frozen_bf16_layer, {}
    if world != 3:
        yield Model, {"shard_placement_fn": by_columns}
    if world == 4:
        yield Net, {"reshard_after_forward": 2, **BF16}


def trains_as_its_twin(rank, world):
    for index, (make, options) in enumerate(cases(world)):
        twin, model = (shard(make(), (world,), **options) for _ in range(2))
        exact, state = cgx_py.compress_fsdp(twin), cgx_py.compress_fsdp(model, **CACHE)
        if index == 0:
            model.set_modules_to_forward_prefetch(list(model.body[1:]))
        assert train(model, 3) == train(twin, 3), index
        assert shards_of(model) == shards_of(twin), index
        assert state.stats()["weight_bytes_sent"] < exact.stats()["weight_bytes_sent"]


@pytest.mark.any_device
@pytest.mark.parametrize(("hosts", "backend"), [("ab", "stock"), ("aba", "cgx"), ("aabb", "stock")])
def test_the_cache_changes_no_bit(hosts, backend):
    run_ranks(trains_as_its_twin, len(hosts), hosts=hosts, backend=backend)


class PackedLinear(nn.Linear):
    """As in QLoRA, its frozen weight holds bytes, whatever its dtype says."""

    def __init__(self):
        super().__init__(64, 64, bias=False)
        codes = torch.randint(64, (64 * 64,), dtype=torch.uint8)
        self.weight = nn.Parameter(codes.view(torch.bfloat16).view(-1, 1), requires_grad=False)

    def forward(self, inputs):
        return inputs @ self.weight.view(torch.uint8).view(64, 64).bfloat16()


def beside_packed_codes(rank, world):
    torch.manual_seed(0)
    frozen, trained = (nn.Linear(64, 64, bias=False).bfloat16() for _ in range(2))
    model = nn.Sequential(PackedLinear(), frozen.requires_grad_(False), trained)
    weights = [raw(each) for each in model.parameters()]
    fully_shard(model, mesh=init_device_mesh("cpu", (world,)))
    with pytest.warns(UserWarning, match="grad_scaler has no effect under FSDP2"):
        cgx_py.register(model, weight_bits=8, grad_scaler=torch.amp.GradScaler("cpu"))
    assert [raw(each) in weights for each in gathered(model)] == [True, False, False]


def test_weight_bits_leaves_alone_what_may_not_be_weights():
    run_ranks(beside_packed_codes, 2)


def write_through_data(model):
    if dist.get_rank() == 1:
        model.body[1].weight.to_local().data[3, 5] += 0.25


def load_other_weights(model):
    model.load_state_dict({key: 1.02 * each for key, each in model.state_dict().items()})


def merge_an_adapter(model):
    model.body[2].weight.data += 0.01 * model.body[1].weight.data


def after_changes(rank, world):
    twin, model = (shard(Net().requires_grad_(False), (world,), **BF16) for _ in range(2))
    for each in (twin, model):
        each.head.requires_grad_()
        each.body[0].requires_grad_()
    cgx_py.compress_fsdp(twin), cgx_py.compress_fsdp(model, **CACHE)
    for change in (lambda model: None, write_through_data, load_other_weights, merge_an_adapter):
        results = []
        for each in (twin, model):
            each.zero_grad()
            change(each)
            loss = each(rank)
            if change is not load_other_weights:
                change(each)  # before the backward, too
            loss.backward()
            with torch.inference_mode():
                grads = [raw(x.grad.to_local()) for x in each.parameters() if x.requires_grad]
                results.append((raw(loss), grads, raw(each(rank))))
        assert results[0] == results[1], change


@pytest.mark.any_device
def test_no_weights_are_stale_whoever_changed_them():
    run_ranks(after_changes, 2, hosts="ab", backend="stock")


class Wide(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.body = nn.Sequential(nn.Identity(), nn.Linear(1024, 1024, bias=False))
        self.scale = nn.Parameter(torch.ones(1024))

    def forward(self, seed):
        x = torch.randn(4, 1024, generator=torch.Generator().manual_seed(seed))
        return self.body(x.to(self.scale.dtype) * self.scale).float().square().mean()


def count_bytes(rank, world):
    def forward_and_backward(model, state):
        """The bits per weight that this rank's sockets took, less the gradients."""
        before, counted = sockets.bytes_written(), state.stats()
        model(rank).backward()
        dist.barrier()
        after, written = state.stats(), sockets.bytes_written() - before
        written -= after["bytes_across_hosts"] - counted["bytes_across_hosts"]
        return 8 * written / 2**20, 8 * (
            after["weight_bytes_sent"] - counted["weight_bytes_sent"]
        ) / 2**20

    own = 1 / world  # of the weights, which it sends to the one other host
    slack = 8 * 6 * CHECKS * (world - 1) / 2**20
    kept = []  # a cache that is freed closes its sockets, whose bytes would leave the count
    for options, policy, is_frozen, first, later in [
        (CACHE, BF16, True, 16, 0),
        (CACHE, {}, False, 32, 32),
        ({"weight_bits": 8}, BF16, True, 2 * 8.2, 2 * 8.2),
    ]:
        model = shard(Wide(), (world,), **policy)
        weight = model.body[1].weight.requires_grad_(not is_frozen)
        state = cgx_py.compress_fsdp(model, **options)
        kept.append((model, state))
        for step, expected in enumerate([first, later, later]):
            written, counted = forward_and_backward(model, state)
            assert step == 0 or 0.97 * own * expected < written < own * expected + slack, options
            assert counted == pytest.approx(own * expected, abs=0.04) or world > 2
            if not is_frozen:
                local = weight.to_local().detach()
                local += torch.randn_like(local)
        size = (2**20 + 1024) * (2 if policy else 4)
        assert state.stats()["weight_cache_bytes"] == size * ("weight_cache" in options)


@pytest.mark.parametrize("hosts", ["ab", "aabb"])
def test_weights_cross_the_link_once_per_host_and_only_if_they_changed(hosts):
    run_ranks(count_bytes, len(hosts), hosts=hosts, backend="gloo")


def note_weights(seen, layer, inputs, output):
    seen["weights"] = [each.detach().clone() for each in layer.parameters()]


def with_fewer_bits(rank, world, options, most_error):
    seen_by_all = []
    for index, (make, policy) in enumerate(cases(world)):
        model, seen = shard(make(), (world,), **policy), {}
        cgx_py.compress_fsdp(model, layers={"embed.*": 32}, **options)
        name = "body.1" if make is Net else "first" if make is with_a_frozen_bf16_layer else "extra"
        layer = model.get_submodule(name)
        layer.register_forward_hook(functools.partial(note_weights, seen), prepend=True)
        optimizer = torch.optim.AdamW(model.parameters(), 2e-3)
        for step in range(3):
            weights = [each.full_tensor() for each in layer.parameters()]
            embedding = model.embed.weight.full_tensor()
            assert raw(got := gathered(model)[0]) == raw(embedding.to(got.dtype))
            train(model, 1, step, optimizer=optimizer)
            seen_by_all.append(raw(seen["weights"][0]))
        (matrix, bias), dtype = seen["weights"], seen["weights"][0].dtype
        assert raw(bias) == raw(weights[1].to(dtype)), index
        error = squared_error(matrix, weights[0].to(dtype))
        assert error < most_error and (error > 0 or name == "first"), (index, error)
    return seen_by_all


@pytest.mark.any_device
@pytest.mark.parametrize(
    ("hosts", "options", "most_error"),
    [
        ("aabb", {"weight_bits": 8}, 1e-4),
        ("aab", {"weight_bits": 6}, 1.5e-3),
    ],
    ids=["8", "6"],
)
def test_all_ranks_compute_with_the_same_quantized_weights(hosts, options, most_error):
    first, *others = run_ranks(with_fewer_bits, len(hosts), options, most_error, hosts=hosts)
    assert all(other == first for other in others)


def regathering(rank, world):
    model = shard(Net(), (world,), **BF16)
    cgx_py.compress_fsdp(model, weight_bits=4)
    train(model, 3, lr=3e-3)
    layer = model.body[1]
    exact = raw(layer.weight.full_tensor().bfloat16())
    assert raw(gathered(layer)[0]) == raw(gathered(layer)[0]) != exact
    with cgx_py.exact():
        assert raw(gathered(layer)[0]) == exact


@pytest.mark.any_device
def test_backward_gathers_what_forward_did():
    run_ranks(regathering, 2, hosts="ab", backend="stock")


class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.shared, self.up, self.down = nn.Linear(64, 64), nn.Linear(64, 128), nn.Linear(128, 64)

    def forward(self, seed):
        batch = torch.Generator().manual_seed(seed // 100 * 100 + seed % 100 // 2)
        x = devices.here(torch.randn(8, 64, generator=batch))
        return (self.down(self.up(self.shared(x)).tanh()) - x).square().mean()


def on_two_dimensions(rank, world):
    mesh = init_device_mesh(devices.kind(), (2, 2), mesh_dim_names=("dp", "tp"))

    def trained(make, **options):
        model = make()
        cgx_py.compress_fsdp(model, **options)
        losses = train(
            model, 4, optimizer=torch.optim.Adam(model.parameters(), 3e-3, foreach=False)
        )
        return losses, raw(model.shared.weight.to_local())

    def tensor_parallel():
        plan = {"up": ColwiseParallel(), "down": RowwiseParallel()}
        return fully_shard(
            parallelize_module(devices.here(Mlp()), mesh["tp"], plan), mesh=mesh["dp"]
        )

    def hybrid():
        return fully_shard(devices.here(Mlp()), mesh=mesh)

    exact = trained(tensor_parallel)
    assert trained(tensor_parallel, **CACHE) == exact
    replicas = trained(tensor_parallel, weight_bits=6)
    assert exact != replicas
    with pytest.warns(UserWarning, match="weight_cache has no effect .* within one host"):
        assert trained(hybrid, **CACHE) == trained(hybrid)
    return replicas, trained(hybrid, weight_bits=8)[1]


@pytest.mark.any_device
def test_tensor_parallel_and_hsdp_replicas_stay_alike():
    ranks = run_ranks(on_two_dimensions, 4, hosts="aabb", backend="stock")
    assert ranks[0][0] == ranks[1][0] and ranks[2][0] == ranks[3][0]
    assert ranks[0][1] == ranks[2][1] and ranks[1][1] == ranks[3][1]


def with_both_settings(rank, world, folder):
    twin, model = (shard(Net(), (world,), **BF16) for _ in range(2))
    exact = cgx_py.compress_fsdp(twin, **CACHE)
    with pytest.warns(UserWarning, match="weight_bits=4 has no effect beside weight_cache"):
        state = cgx_py.compress_fsdp(model, weight_bits=4, **CACHE)
    assert train(model, 3) == train(twin, 3) and shards_of(model) == shards_of(twin)
    assert state.stats()["weight_bytes_sent"] == exact.stats()["weight_bytes_sent"]

    saved = torch.load(STATE_WITH_A_CACHE, weights_only=True)
    dcp.save({"cgx": saved}, checkpoint_id=folder)
    assert saved.pop("weights")["0"]
    for load in (
        lambda state: state.load_state_dict(torch.load(STATE_WITH_A_CACHE, weights_only=True)),
        lambda state: dcp.load({"cgx": state}, checkpoint_id=folder),
    ):
        model = fully_shard(nn.Linear(32, 32, bias=False), mesh=init_device_mesh("cpu", (world,)))
        load(state := cgx_py.compress_fsdp(model, **CACHE))
        assert state.state_dict() == saved
        weight = model.weight.full_tensor()
        assert raw(gathered(model)[0]) == raw(weight)


def test_the_cache_is_lossless_beside_weight_bits_and_states_that_hold_it_load(tmp_path):
    run_ranks(with_both_settings, 2, tmp_path, hosts="ab", backend="gloo")


def honest_statistics(rank, world):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    model = shard(Wide(), (world,), **BF16)
    state = cgx_py.compress_fsdp(model)
    model.set_allocate_memory_from_process_group_for_comm(False)  # which a custom gather forbids
    train(model, 16)
    stats = state.stats()
    assert stats["weight_bytes_sent"] == stats["weight_bytes_uncompressed"] == 16 * (2**21 + 1024)
    assert stats["ratio"] > 3.7 and stats["step_ratio"] == pytest.approx(48 / 36.2, rel=0.01)

    ddp = DistributedDataParallel(Wide())
    state = cgx_py.register(ddp)
    train(ddp, 16, optimizer=ZeroRedundancyOptimizer(ddp.parameters(), torch.optim.SGD, lr=0.1))
    stats = state.stats(flat=True)
    assert stats["cgx/weight_bytes_sent"] == 16 * 2 * (2**20 + 1024)
    assert stats["cgx/ratio"] > 7 and stats["cgx/step_ratio"] == pytest.approx(2.37, rel=0.02)


def test_stats_count_the_weights_of_fsdp_and_zero():
    run_ranks(honest_statistics, 2, hosts="ab", backend="gloo")


class Packed:
    """Gathers itself as fp16, as float8 and NF4 weights gather their own formats."""

    def fsdp_pre_all_gather(self, mesh):
        return (self.half(),), None

    def fsdp_post_all_gather(self, outputs, metadata, dtype, *, out=None):
        if out is None:
            return (weight := outputs[0].float()), (weight,)
        with torch.autograd._unsafe_preserve_version_counter(out):
            out.data.copy_(outputs[0])


def misuse(rank, world):
    with pytest.raises(ValueError, match='weight_bits="auto": expected 1 to 8, or 32'):
        cgx_py.compress_fsdp(shard(Net(), (world,)), weight_bits="auto")
    with pytest.raises(ValueError, match="weight_bits is for the weights that FSDP2 gathers"):
        cgx_py.register(DistributedDataParallel(Net()), weight_bits=8)
    with pytest.raises(ValueError, match="weight_bits is for the weights of a model"):
        cgx_py.all_reduce(torch.ones(99), weight_bits=8)

    twin, model, lossy = (shard(Net(), (world,)) for _ in range(3))
    for each in (twin, model, lossy):
        local = each.body[1].weight._local_tensor
        for name in ("fsdp_pre_all_gather", "fsdp_post_all_gather"):
            setattr(local, name, getattr(Packed, name).__get__(local))
    cgx_py.compress_fsdp(twin), cgx_py.compress_fsdp(model, **CACHE)
    cgx_py.compress_fsdp(lossy, layer_min_size=10**6, weight_bits=4)
    with pytest.warns(UserWarning, match="weight_bits has no effect on modules whose tensor sub"):
        assert raw(model(rank)) == raw(lossy(rank)) == raw(twin(rank))

    os.environ["CGX_WEIGHT_CACHE"] = " 'Yes'\r"
    with pytest.warns(UserWarning, match="CGX_WEIGHT_CACHE is for the weights"):
        cgx_py.ModelAverager(1)
    model = shard(Net(), (world,))
    stock = model._get_fsdp_state()._fsdp_param_group._all_gather_comm
    cgx_py.register(model)
    real, host_memory.free_bytes = host_memory.free_bytes, lambda: 10**5 if rank else 10**12
    with pytest.raises(MemoryError, match=r"on rank 1, weight_cache needs 0.2 MB .* 0.1 MB free"):
        model.unshard()
    host_memory.free_bytes = real
    model.set_custom_all_gather(stock)
    with pytest.warns(UserWarning, match="set_custom_all_gather has turned weight_cache"):
        train(model, 1)

    alive = weakref.ref(model)
    del model, twin, each, local
    gc.collect()
    for thread in threading.enumerate():
        if thread.name == "cgx_channel":
            thread.join(10)
            assert not thread.is_alive()
    assert alive() is None


def test_misuse_too_little_memory_and_cleaning_up():
    run_ranks(misuse, 2, hosts="ab", backend="gloo")


def with_a_fault(rank, world, fault):
    model = shard(Net(), (world,), **BF16)
    cgx_py.compress_fsdp(model, **CACHE)
    train(model, 1)
    dist.barrier()
    if fault == "killed" and rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    named = "rank 1 module 2" if fault == "order" else r"rank 1\b"
    with pytest.raises(dist.DistBackendError, match=named):
        model.body[1 + (rank == 1)].unshard()
    with pytest.raises(dist.DistBackendError):
        model.unshard()


@pytest.mark.parametrize("fault", ["order", "killed"])
def test_a_fault_names_its_rank(fault):
    victim = 1 if fault == "killed" else None
    run_ranks(with_a_fault, 3, fault, hosts="abb", backend="gloo", victim=victim, timeout=40)
