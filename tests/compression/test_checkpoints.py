"""Saving and resuming a state."""

import copy
import dataclasses
import gc
import io
import os
import pickle
import signal
import warnings
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.futures import Future
from torch.nn.parallel import DistributedDataParallel

import cgx_py
from cgx_py._compression import checkpoint
from cgx_py._compression.sender import Sender
from cgx_py._compression.step import Reduction
from tests.support.models import Model, Net, gradients
from tests.support.ranks import raw, run_ranks, squared_error
from tests.support.vq.models import AutoEncoder, batch

FEEDBACK = {"bits": 2, "error_feedback": True}
RELEASED = Path(__file__).with_name("state_format_1.pt")


class Run:
    def __init__(self, named=True, features=("channels_last", "tied", "dtypes"), **options):
        self.model = Model(*features)
        # DDP's first layout, which a resumed run goes through again, has a single bucket per dtype.
        self.ddp = DistributedDataParallel(self.model, bucket_cap_mb=0.02)
        self.state = cgx_py.CGXState(None, 1024, options, model=self.model if named else None)
        self.ddp.register_comm_hook(self.state, cgx_py.cgx_hook)

    def train(self, steps):
        for step in steps:
            if step == 1:
                self.state.set_bits(3)
            self.ddp(10 * step + dist.get_rank()).backward()
            with torch.no_grad():
                for each in self.model.parameters():
                    each -= 0.1 * each.grad
            self.model.zero_grad()
        return b"".join(raw(each.detach().resolve_conj()) for each in self.model.parameters())


def through_a_file(value, weights_only=True):
    torch.save(value, file := io.BytesIO())
    file.seek(0)
    return torch.load(file, weights_only=weights_only)


def resumes(rank, world, folder):
    warnings.filterwarnings("error", "loaded the CGX")
    ways = ["file", "unnamed", "dcp", "pickle", "unnamed pickle"]
    for index, (options, way) in enumerate((x, way) for x in ({}, FEEDBACK) for way in ways):
        options = {**options, "named": "unnamed" not in way}
        if world > 2:  # torch sums fp64 itself, in an order that depends on the bucket
            options["features"] = ("channels_last", "tied")
        expected = Run(**options).train(range(6))
        first, second, forgetful = (Run(**options) for _ in range(3))
        first.train(range(3))
        for run in (second, forgetful):
            run.model.load_state_dict(first.model.state_dict())
        if way == "dcp":
            dcp.save({"cgx": first.state}, checkpoint_id=folder / str(index))
            dcp.load({"cgx": second.state}, checkpoint_id=folder / str(index))
        elif "pickle" in way:
            second.state = through_a_file(first.state, weights_only=False)
            second.ddp = DistributedDataParallel(second.model, bucket_cap_mb=0.02)
            second.ddp.register_comm_hook(second.state, cgx_py.cgx_hook)
        else:
            second.state.load_state_dict(through_a_file(first.state.state_dict()))
        assert second.train(range(3, 6)) == expected, (options, way)
        assert first.train(range(3, 6)) == expected != forgetful.train(range(3, 6))


@pytest.mark.any_device
@pytest.mark.parametrize(("world", "backend"), [(2, "cgx"), (3, "stock")])
def test_a_resumed_run_matches_an_unbroken_one(world, backend, tmp_path):
    run_ranks(resumes, world, tmp_path, backend=backend)


def shared_and_toggled(rank, world, folder):
    def pair():
        state, models = cgx_py.CGXState(compression_params=FEEDBACK), [Net(), Net()]
        wrappers = [DistributedDataParallel(model) for model in models]
        for ddp in wrappers:
            ddp.register_comm_hook(state, cgx_py.cgx_hook)
        return state, wrappers

    def steps(wrappers, order):
        return [raw(gradients(wrappers[index], rank)[1]) for index in order]

    (state, wrappers), (resumed, others) = pair(), pair()
    start = state.state_dict()
    steps(wrappers, [0, 1, 0])
    resumed.load_state_dict(state.state_dict())
    assert {"embed.weight", "1/embed.weight"} < resumed.state_dict()["layers"].keys()
    assert steps(others, [1, 0]) == steps(wrappers, [1, 0])
    state.load_state_dict(start)
    assert summary(state.state_dict()) == summary(start)

    run, frozen_now, frozen_early = (Run(features=x, **FEEDBACK) for x in ((), (), ("frozen",)))
    run.train(range(2))
    dcp.save({"cgx": run.state}, checkpoint_id=folder)
    frozen_now.model.requires_grad_(False)
    dcp.load({"cgx": frozen_now.state}, checkpoint_id=folder)
    assert summary(frozen_now.state.state_dict()["ranks"]) == summary(
        run.state.state_dict()["ranks"]
    )
    with pytest.warns(UserWarning, match="1 are for layers that were frozen"):
        dcp.load({"cgx": frozen_early.state}, checkpoint_id=folder)


def test_a_shared_state_without_names_and_layers_that_are_frozen_for_a_while(tmp_path):
    run_ranks(shared_and_toggled, 2, tmp_path)


def with_a_teacher(rank, world, folder):
    def run(width):
        model = torch.nn.Sequential(torch.nn.Identity(), Net())
        if width:  # first, so that it moves the others' numbers
            model[0].teacher = torch.nn.Linear(width, 64).requires_grad_(False)
        ddp = DistributedDataParallel(model)
        return ddp, cgx_py.register(ddp, precondition=True, **FEEDBACK)

    warnings.filterwarnings("error", "loaded the CGX")
    for then, now in ((0, 64), (64, 0), (64, 32)):
        ddp, state = run(then)
        ddp(rank).backward()
        saved, place = state.state_dict(), folder / f"{then}-{now}"
        dcp.save({"cgx": state}, checkpoint_id=place)
        for through_dcp in (False, True):
            ddp, state = run(now)
            if through_dcp:
                planner = dcp.DefaultLoadPlanner(allow_partial_load=now > then)
                dcp.load({"cgx": state}, checkpoint_id=place, planner=planner)
            else:
                state.load_state_dict(saved)
            for key in ("ranks", "history"):
                assert repr(state.state_dict()[key]) == repr(saved[key])
            ddp(rank).backward()
            state.load_state_dict(later := state.state_dict())
            assert later["layers"]["1.embed.weight"]["uses"] == 2


def test_frozen_layers_may_come_and_go(tmp_path):
    run_ranks(with_a_teacher, 2, tmp_path)


def saves(rank, world, folder):
    run = Run(**FEEDBACK)
    run.train(range(2))
    dcp.save({"cgx": run.state}, checkpoint_id=folder / "dcp")
    torch.save(run.state.state_dict(), folder / f"rank{rank}")


def loads(rank, world, folder):
    def load(run, warning):
        if warning is None:
            run.state.load_state_dict(torch.load(folder / "rank0", weights_only=True))
        else:
            with pytest.warns(UserWarning, match=f"without error-feedback residuals.*{warning}"):
                load(run, None)
        return run.state.state_dict()

    def kept(saved):
        assert all(layer["uses"] == 2 for layer in saved["layers"].values())
        return saved["ranks"][str(rank)]["residuals"]["embed.weight"].any()

    run = Run(**FEEDBACK)
    if world == 3:
        assert kept(load(run, None if rank == 0 else f"let rank {rank} save")) == (rank == 0)
        load(Run(), "error feedback is off now")
        with pytest.warns(UserWarning, match="saved without error feedback"):
            Run(**FEEDBACK).state.load_state_dict(Run().state.state_dict())
        with pytest.raises(ValueError, match="CGXState with another model= or none"):
            dcp.load({"cgx": Run(named=False).state}, checkpoint_id=folder / "dcp")
    else:
        message = f"saved with 3 ranks, and there are {world} now"
        assert not kept(load(run, message))
        run = Run(**FEEDBACK)
        planner = dcp.DefaultLoadPlanner(allow_partial_load=world > 3)
        with pytest.warns(UserWarning, match=message):
            dcp.load({"cgx": run.state}, checkpoint_id=folder / "dcp", planner=planner)
        assert not kept(run.state.state_dict())
    return run.train(range(2, 4))


def test_other_world_sizes_and_the_state_of_rank_0_say_what_is_lost(tmp_path):
    run_ranks(saves, 3, tmp_path)
    for world in (2, 3, 4):
        assert len(set(run_ranks(loads, world, tmp_path))) == 1


def summary(saved):
    return pickle.dumps(torch.utils._pytree.tree_map_only(torch.Tensor, raw, saved))


def refuses(rank, world):
    run, other = Run(**FEEDBACK), Run(**FEEDBACK)
    run.train(range(1))
    other.train(range(3))
    before = summary(run.state.state_dict())

    def damaged(*path, value):
        saved = entry = other.state.state_dict()
        for key in path[:-1]:
            entry = entry[key]
        entry[path[-1]] = value(entry[path[-1]]) if callable(value) else value
        return saved

    residual = "ranks", str(rank), "residuals", "extra.weight"
    for saved, message in [
        (run.model.state_dict(), "with the keys .*expected what CGXState.state_dict"),
        (None, "got a NoneType"),
        (damaged("version", value=4), "format version 4.*upgrade"),
        (damaged("layers", "extra.weight", "uses", value=-1), "extra.weight.uses is -1"),
        (damaged("layers", "first.bias", "shape", value=(49,)), r"\(49,\), not \(48,\)"),
        (damaged("set_bits", value=("9", None)), 'bits="9"'),
        (damaged("set_bits", value=(None, None, ("first.weight", 2.0))), "has the entry"),
        (damaged(*residual, value=lambda x: x[1:]), "damaged: a residual of"),
        (damaged(*residual, value=lambda x: x / 0), "extra.weight is not finite"),
        (Run(features=()).state.state_dict(), "for another model: it lacks rotation"),
    ]:
        with pytest.raises(ValueError, match=message):
            run.state.load_state_dict(saved)
        assert summary(run.state.state_dict()) == before

    unnamed = Run(named=False)
    unnamed.train(range(1))
    saved = unnamed.state.state_dict()
    for features, problem in (
        ((), "it has rotation"),
        (("tied", "dtypes", "unused"), "it lacks unused"),
    ):
        foreign = Run(named=False, features=features)
        with pytest.raises(ValueError, match=f"for another model: .*{problem}"):
            foreign.state.load_state_dict(saved)
    early = cgx_py.CGXState()
    early.load_state_dict(saved)
    ddp = DistributedDataParallel(Net())
    ddp.register_comm_hook(early, cgx_py.cgx_hook)
    with pytest.raises(ValueError, match=r"shape \(90, 48\) for embed\.weight, and this model"):
        gradients(ddp, 0)


def test_a_damaged_or_foreign_state_is_refused_and_changes_nothing():
    run_ranks(refuses, 2)


@settings(max_examples=300)
@given(st.data())
def test_any_damage_is_a_value_error_or_harmless(data):
    saved = entry = torch.load(RELEASED, weights_only=True)["states"][0]
    key = data.draw(st.sampled_from(list(entry)))
    while isinstance(entry[key], dict) and data.draw(st.booleans()):
        entry = entry[key]
        key = data.draw(st.sampled_from(list(entry)))
    original = entry.pop(key)
    junk = st.sampled_from([None, -1, 1.5, "x", {}, {1: 2}, (), ("x",), (1, 2), torch.ones(3)])
    if data.draw(st.booleans()):
        entry[key] = data.draw(junk.filter(lambda value: type(value) is not type(original)))
    try:
        checkpoint.read(saved, dist.ProcessGroup(0, 2))
    except ValueError:
        return
    assert key not in entry and key in ("ranks", "0", "weight")  # only residuals are optional


def small_run(group=None, **options):
    ddp = DistributedDataParallel(torch.nn.Linear(32, 32), process_group=group)
    return ddp, cgx_py.register(ddp, **FEEDBACK, **options)


def next_gradient(ddp, seed):
    ddp.zero_grad()
    x = (torch.arange(32.0) * (seed + ddp.process_group.rank() + 3) % 11)[None]
    ddp(x).backward(x - 5)
    return ddp.module.weight.grad


def assert_holds(ddp, state, released):
    stored, now = released["states"][ddp.process_group.rank()], state.state_dict()
    for key in ("world_size", "error_feedback", "layers", "layer_count", "set_bits"):
        assert now[key] == stored[key], key
    torch.testing.assert_close(
        *([*each["ranks"].values()] for each in (now, stored)), rtol=0, atol=0
    )


def assert_goes_on(ddp, state, released):
    """With all that was stored. It rounds otherwise than the wire format of that time did."""
    assert_holds(ddp, state, released)
    assert squared_error(next_gradient(ddp, 2), released["next_gradient"]) < 0.1
    assert state.stats()["layers"]["weight"]["bits"] == 3


def resumes_a_released_state(rank, world):
    released = torch.load(RELEASED, weights_only=True)
    ddp, state = small_run()
    state.load_state_dict(released["states"][rank])
    assert_goes_on(ddp, state, released)


def test_format_1_still_loads():
    """The file has both ranks' states after two steps and set_bits(3), and the third's gradient."""
    run_ranks(resumes_a_released_state, 2)


def resumes_format_2(rank, world):
    stored = torch.load(RELEASED.with_name("state_format_2.pt"), weights_only=True)
    ddp, state = small_run(precondition=True)
    state.load_state_dict(stored["states"][rank])
    history = stored["states"][rank]["history"]["weight"]
    assert history.any() and torch.equal(state.state_dict()["history"]["weight"], history)
    assert_goes_on(ddp, state, stored)


def test_format_2_loads():
    """The file was made like that of format 1, and with precondition."""
    run_ranks(resumes_format_2, 2)


def format_1_through_dcp(rank, world, folder):
    warnings.filterwarnings("error", "loaded the CGX")
    released = torch.load(RELEASED, weights_only=True)
    dcp.save({"cgx": released["states"][rank]}, checkpoint_id=folder)
    ddp, state = small_run()
    dcp.load({"cgx": state}, checkpoint_id=folder)
    assert_goes_on(ddp, state, released)


def test_format_1_still_loads_through_dcp(tmp_path):
    run_ranks(format_1_through_dcp, 2, tmp_path)


def format_1_of_a_subgroup(rank, world, folder):
    warnings.filterwarnings("error", "loaded the CGX")
    group = dist.new_group([1, 2])
    if rank == 0:
        return
    released = torch.load(RELEASED, weights_only=True)
    place = {"checkpoint_id": folder / "dcp", "process_group": group}
    dcp.save({"cgx": released["states"][group.rank()]}, **place)
    ddp, state = small_run(group)
    dcp_to_torch_save(folder / "dcp", folder / f"whole{rank}")
    state.load_state_dict(torch.load(folder / f"whole{rank}", weights_only=True)["cgx"])
    assert list(state.state_dict()["ranks"]) == [str(rank)]
    assert_holds(ddp, state, released)
    # A subgroup has other random bits than the group that made the stored gradient.
    twin, direct = small_run(group)
    direct.load_state_dict(released["states"][group.rank()])
    assert raw(next_gradient(ddp, 2)) == raw(next_gradient(twin, 2))
    assert state.stats()["layers"]["weight"]["bits"] == 3


def test_a_subgroups_dcp_checkpoint_of_format_1_loads_once_it_is_one_file(tmp_path):
    run_ranks(format_1_of_a_subgroup, 3, tmp_path)


def hooked(group=None, skips=False, **options):
    ddp = DistributedDataParallel(
        Net(), process_group=group, bucket_cap_mb=0.02, skip_all_reduce_unused_params=skips
    )
    return ddp, cgx_py.register(ddp, **options)


def two_groups_in_one_checkpoint(rank, world, folder):
    warnings.filterwarnings("error", "loaded the CGX")
    group, _ = dist.new_subgroups(2)
    (ddp, state), (resumed_ddp, resumed) = (hooked(group, **FEEDBACK) for _ in range(2))
    for step in range(2):
        gradients(ddp, 10 * step + rank)
    dcp.save({"cgx": state}, checkpoint_id=folder)
    dcp.load({"cgx": resumed}, checkpoint_id=folder)
    assert summary(resumed.state_dict()["ranks"]) == summary(state.state_dict()["ranks"])
    [own] = resumed.state_dict()["ranks"].values()
    assert list(map(raw, gradients(resumed_ddp, rank))) == list(map(raw, gradients(ddp, rank)))
    return raw(own["residuals"]["embed.weight"])


def test_two_groups_that_save_together_each_get_their_own_residuals(tmp_path):
    assert len(set(run_ranks(two_groups_in_one_checkpoint, 4, tmp_path))) == 4


def without_history(saved):
    for history in saved.get("history", {}).values():
        assert history.any()
        history.zero_()
    return saved


def step_fails(rank, world, fault, options):
    """In its last bucket, after the others have arrived."""
    ddp, state = hooked(dist.new_group(), **options)
    for step in range(2):
        gradients(ddp, 10 * step + rank)
    if fault in ("mismatch", "late future"):
        state.set_bits(layers={"embed.*": 3 + rank})
    before, calls = without_history(state.state_dict()), state.stats()["calls"]

    def before_the_last_bucket(grad):
        cgx_py.all_reduce(torch.ones(99), group=ddp.process_group)  # queues behind the buckets
        assert state.stats()["calls"] > calls
        dist.barrier()
        if fault == "kill" and rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        if fault == "out of memory":
            raise torch.OutOfMemoryError("no room for the gradients on rank 0 and rank 1")
        if fault == "late future":  # as when a bucket's first call has failed, but not yet its last
            send = Sender.send
            Sender.send = lambda *a, **k: dataclasses.replace(send(*a, **k), future=Future())

    ddp.module.embed.weight.register_hook(before_the_last_bucket)
    with pytest.raises(RuntimeError, match=r"(?s)gradients.*rank 1|rank 1.*gradients"):
        gradients(ddp, rank)
    for _ in range(2):
        after = state.state_dict()
        assert after["layers"] == before["layers"]
        assert summary(after) == summary(before)


KEEPING = {
    "feedback": FEEDBACK,
    "plain": {},
    "precondition": {"precondition": True},
    "max_error": {"max_error": 0.2},
    "skipping buckets": {"skips": True},
}


@pytest.mark.parametrize("options", KEEPING.values(), ids=KEEPING)
@pytest.mark.parametrize("fault", ["mismatch", "late future", "kill", "out of memory"])
def test_the_state_after_a_failed_step_is_the_last_good_one(fault, options):
    run_ranks(step_fails, 2, fault, options, victim=1 if fault == "kill" else None)


def goes_on_after_a_failure(rank, world):
    def wrap(model, state):
        ddp = DistributedDataParallel(model, process_group=dist.new_group(), bucket_cap_mb=0.02)
        ddp.register_comm_hook(state, cgx_py.cgx_hook)
        return ddp

    models = Net(), Net()
    state, twin = (cgx_py.CGXState(None, 1024, {"max_error": 0.2}, model=each) for each in models)
    ddp, unbroken = wrap(models[0], state), wrap(models[1], twin)
    for step in range(2):
        gradients(ddp, 10 * step + rank), gradients(unbroken, 10 * step + rank)

    def mismatch(_):
        cgx_py.all_reduce(torch.ones(99 + rank), group=ddp.process_group, async_op=True)

    with ddp.module.embed.weight.register_hook(mismatch), pytest.raises(RuntimeError):
        gradients(ddp, rank)
    dist.destroy_process_group(ddp.process_group)
    del ddp
    gc.collect()
    ddp = wrap(models[0], state)
    for step in range(3):
        assert list(map(raw, gradients(ddp, step))) == list(map(raw, gradients(unbroken, step)))
    assert state.state_dict()["layers"] == twin.state_dict()["layers"]


def test_a_state_goes_on_in_a_new_group_as_if_the_failed_step_had_not_been():
    run_ranks(goes_on_after_a_failure, 2)


def saves_within_a_step(rank, world, options):
    """On one rank, as a handler of SIGTERM does: before the last bucket, and in the wait for it."""
    (ddp, state), (twin, _), saved = hooked(**options), hooked(**options), []
    wait = Reduction.wait

    def save(_):
        if rank == 0 and step == 2:
            saved.append(state.state_dict())

    ddp.module.embed.weight.register_hook(save)
    for step in range(4):
        if rank == 0 and step == 2:
            before = state.state_dict()
        with mock.patch.object(Reduction, "wait", lambda self: (save(self), wait(self))):
            found = gradients(ddp, 10 * step + rank)
        assert list(map(raw, found)) == list(map(raw, gradients(twin, 10 * step + rank)))
        assert {each["uses"] for each in state.state_dict()["layers"].values()} == {step + 1}
    if rank == 0:
        assert list(map(summary, saved)) == 2 * [summary(without_history(before))]


@pytest.mark.parametrize("options", KEEPING.values(), ids=KEEPING)
def test_the_state_within_a_step_is_the_one_before_it_and_the_step_goes_on(options):
    run_ranks(saves_within_a_step, 2, options)


def copies(rank, world):
    model = AutoEncoder("dropout")
    sync_group = cgx_py.sync_codebooks(model)
    ddp = DistributedDataParallel(model)
    state = cgx_py.register(ddp, layers={"decoder.*": 8}, **FEEDBACK)
    ddp(batch(rank)).backward()
    saved = state.state_dict()
    ddp(batch(rank)).backward()
    state.load_state_dict(saved)
    assert sync_group.steps == 1

    both = ddp, state
    for twin, twins_state in (copy.deepcopy(both), through_a_file(both, weights_only=False)):
        assert summary(twins_state.state_dict()["ranks"]) == summary(saved["ranks"])
        cgx_py.sync_codebooks(twin)
        twins_state = cgx_py.register(twin)
        twin(batch(rank)).backward()
        assert twins_state.stats()["ratio"] > 4 and sync_group.steps == 1


def test_a_hooked_model_can_be_copied_and_pickled():
    run_ranks(copies, 2)
