"""Measured errors, max_error, and the profiler's names."""

import gc
import io
import json
import pickle

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn.parallel import DistributedDataParallel

import cgx_py
from cgx_py._compression.adaptive.sampling import PERIOD
from tests.support.devices import here
from tests.support.ranks import random_values, raw, run_ranks, run_script, squared_error


class Given(nn.Module):
    """Its gradients are what its forward is given."""

    def __init__(self, shapes):
        super().__init__()
        self.weights = nn.ParameterList(torch.zeros(shape) for shape in shapes)

    def forward(self, gradients):
        return sum((a * here(b)).sum() for a, b in zip(self.weights, gradients, strict=True))


SHAPES = [(512, 256), (300, 128), (77,)]
# Sizes of the first layer's rows. Uneven ones need fewer bits for the same error.
UNEVEN, FEW_LARGE = 4.0 ** (torch.arange(512) % 4), 16.0 ** (torch.arange(512) % 4 == 0)
EVEN = torch.ones(512)


def gradients(rank, step, rows):
    first, *rest = (random_values(*shape, seed=100 * step + rank) for shape in SHAPES)
    return [first * rows[:, None], *rest]


def true_errors(ddp, rank, step, rows=UNEVEN):
    ddp.zero_grad()
    ddp(gradients(rank, step, rows)).backward()
    world = dist.get_world_size()
    all_ranks = zip(*(gradients(peer, step, rows) for peer in range(world)), strict=True)
    pairs = zip(ddp.module.weights, all_ranks, strict=True)
    return [squared_error(each.grad, sum(given) / world) ** 0.5 for each, given in pairs]


def start(**options):
    ddp = DistributedDataParallel(here(Given(SHAPES)), bucket_cap_mb=0.1)
    return ddp, cgx_py.register(ddp, **options)


def measured(rank, world):
    for options in ({"bits": 8}, {"bits": 4}, {"bits": 1}, {"bits": 3, "codec": "maxmin"}):
        ddp, state = start(**options)
        truth = true_errors(ddp, rank, 0)
        errors = [layer["error"] for layer in state.stats()["layers"].values()]
        assert errors[:2] == pytest.approx(truth[:2], rel=0.15) and errors[2] == 0

    ddp, state = start(bits=4)
    for step in range(2 * PERIOD):
        true_errors(ddp, rank, step)
    flat = json.loads(json.dumps(state.stats(flat=True)))
    assert all(isinstance(value, int | float) for value in flat.values())
    assert 0 < flat["cgx/bytes_measuring"] < 0.01 * flat["cgx/bytes_sent"]
    assert flat["cgx/bits/weights.0"] == 4 and "cgx/error/weights.2" not in flat
    ddp([each * torch.nan for each in gradients(rank, 0, UNEVEN)]).backward()
    assert state.stats(flat=True)["cgx/error/weights.0"] == flat["cgx/error/weights.0"]


@pytest.mark.any_device
def test_stats_has_each_layers_error_for_under_one_percent_of_the_bytes():
    run_ranks(measured, 3)


def bits_of(state):
    return [layer["bits"] for layer in state.stats()["layers"].values()]


def follows(rank, world):
    ddp, state = start(max_error=0.11)
    for step in range(PERIOD):
        assert max(true_errors(ddp, rank, step, FEW_LARGE)) < 0.11
    assert bits_of(state) == [3, 5, 32]
    # One bit less would not do.
    fewer, _ = start(layers={"*.0": 2, "*.1": 4})
    assert min(true_errors(fewer, rank, 0, FEW_LARGE)[:2]) > 0.11

    errors = [true_errors(ddp, rank, step, rows=EVEN) for step in range(PERIOD, PERIOD + 4)]
    assert errors[0][0] > 0.11 > max(errors[-1]) and bits_of(state)[0] >= 5

    ddp, state = start(max_error=0.001)
    assert max([true_errors(ddp, rank, step) for step in range(2)][1]) < 1e-6
    ddp, state = start(max_error=0.9, min_bits=3)
    for step in range(3):
        true_errors(ddp, rank, step)
    assert bits_of(state) == [3, 3, 32]


@pytest.mark.any_device
def test_max_error_takes_few_bits_and_follows_the_gradients():
    run_ranks(follows, 2)


def few_rows(rank, world):
    ddp = DistributedDataParallel(nn.Embedding(4096, 16))
    state = cgx_py.register(ddp, max_error=0.05)
    for _ in range(3):
        ddp(torch.tensor([1])).square().sum().backward()  # a row that the samples miss
    assert state.stats()["layers"]["weight"]["bits"] == 8
    assert state.stats()["layers"]["weight"]["error"] is None

    shared = cgx_py.CGXState(compression_params={"max_error": 0.1})
    models = [
        DistributedDataParallel(nn.Linear(50, 50), process_group=group)
        for group in (None, dist.new_group())
    ]
    for each in models:
        each.register_comm_hook(shared, cgx_py.cgx_hook)
    models[0](torch.ones(50)).sum().backward()
    with pytest.raises(ValueError, match="different process groups cannot share"):
        models[1](torch.ones(50)).sum().backward()


def test_a_sample_of_zeros_is_no_measurement_and_groups_do_not_share_choices():
    run_ranks(few_rows, 2)


def frees_old_buckets(rank, world):
    ddp, state, buffers = DistributedDataParallel(Given(SHAPES)), cgx_py.CGXState(), []

    def hook(state, bucket):
        buffers.append(StorageWeakRef(bucket.buffer().untyped_storage()))
        return cgx_py.cgx_hook(state, bucket)

    ddp.register_comm_hook(state, hook)
    for step in range(3):
        true_errors(ddp, rank, step)
    gc.collect()
    assert buffers[0].expired() and not buffers[-1].expired()


def test_an_unread_sample_does_not_keep_its_bucket():
    run_ranks(frees_old_buckets, 2)


def resumes(rank, world):
    ddp, state = start(max_error=0.11)
    for step in range(3):
        true_errors(ddp, rank, step)
        if rank == 0:
            state.stats()  # one rank's looking must not change a decision
        torch.save(state.state_dict(), file := io.BytesIO())
        saved = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
        resumed, fresh = start(max_error=0.11)
        fresh.load_state_dict(saved)
        unbroken = DistributedDataParallel(Given(SHAPES))
        unbroken.register_comm_hook(pickle.loads(pickle.dumps(state)), cgx_py.cgx_hook)
        replayed, _ = start(max_error=0.11)
        for earlier in range(step + 1):
            true_errors(replayed, rank, earlier)
        for later in range(2):
            results = set()
            for each in (resumed, unbroken, replayed):
                true_errors(each, rank, 9 + later)
                results.add(b"".join(raw(weight.grad) for weight in each.parameters()))
            assert len(results) == 1
    with pytest.raises(ValueError, match=r"damaged: state.max_error.0 is \(.weights.0., 9"):
        fresh.load_state_dict({**saved, "max_error": (("weights.0", 9),)})


def test_max_error_resumes_bit_for_bit():
    run_ranks(resumes, 2)


def test_max_error_holds_while_a_transformer_trains(tmp_path):
    options = ["--tasks", "gpt", "--steps", 20, "--max-error", 0.1, "--bits", 4, 6]
    command = ["error_bound.py", *options, "--json", tmp_path / "out"]
    run_ranks(run_script, 2, tmp_path / "store", *command, backend=None)
    bounded, at_4, at_6 = json.loads((tmp_path / "out").read_text())["rows"]
    assert bounded["worst_error"] < 0.1 < at_4["worst_error"]
    assert bounded["sent_MB"] < at_6["sent_MB"]


def profiled(rank, world):
    ddp, _ = start()
    true_errors(ddp, rank, 0)
    with torch.profiler.profile() as profile:
        true_errors(ddp, rank, 1)
    return {event.key for event in profile.key_averages() if event.key.startswith("cgx::")}


@pytest.mark.any_device
@pytest.mark.parametrize("hosts", ["aa", "ab"])
def test_the_profiler_names_coding_and_transfer(hosts):
    names = {f"cgx::{name}" for name in ("all_reduce", "encode", "reduce", "decode", "transfer")}
    if hosts == "ab":  # which decode as they add the two sums
        names.remove("cgx::decode")
    assert run_ranks(profiled, 2, hosts=hosts) == [names] * 2
