"""The step's one all-reduce, its group, and how codebooks meet DDP and the hook."""

import copy
import functools
import gc
import warnings
import weakref

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.join import Join
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import cgx_py
from tests.support.devices import here
from tests.support.ranks import run_ranks
from tests.support.vq.models import CODES, DIM, AutoEncoder, as_bytes, batch, buffers, library
from tests.support.vq.training import BITS


class Recording(cgx_py.SyncedCodebook):
    """Somebody else's quantizer."""

    def __init__(self):
        super().__init__(4, 64, samples=6)
        self.scale = nn.Parameter(torch.ones(()))
        self.updates = []
        here(self)

    def forward(self, x):
        self.accumulate(x, torch.arange(x.size(1), device=x.device)[None] % 5 - 1)
        return (self.scale * x).sum()

    def update(self, totals):
        self.updates.append(totals)


def spy_on_all_reduces():
    """Returns the list to which this process adds each one's size and group."""
    calls, original = [], dist.all_reduce

    def spy(tensor, *args, group=None, **kwargs):
        calls.append((tensor.numel(), group))
        return original(tensor, *args, group=group, **kwargs)

    dist.all_reduce = spy
    return calls


def group_count():
    return len(dist.distributed_c10d._world.pg_map)


def custom_quantizer(rank, world):
    model = Recording()
    model.register_buffer("wide", here(torch.zeros(3, dtype=torch.float64)))
    ddp = DistributedDataParallel(model)
    cgx_py.register(ddp, bits=2)
    ddp(batch(rank, 10)).backward()
    assert model.wide.dtype == torch.float64
    ((counts, sums, samples, weights),) = model.updates
    everyone = torch.cat([batch(peer, 10) for peer in range(world)]).view(-1, 5, 64)[:, 1:]
    assert counts.tolist() == [2 * world] * 4 and weights.sum() == 8 * world
    torch.testing.assert_close(sums, everyone.sum(0))
    places = [(everyone.flatten(0, 1) == sample).all(1).nonzero().item() for sample in samples]
    assert len(set(places)) == 6 and {place // 8 for place in places} == set(range(world))


@pytest.mark.any_device
@pytest.mark.parametrize("world", [2, 3])
def test_anyones_quantizer_gets_exact_totals_and_samples(world):
    run_ranks(custom_quantizer, world, env=BITS)


class Two(nn.Module):
    def __init__(self):
        super().__init__()
        self.own = AutoEncoder("own", dead_code_ratio=0.1)
        self.theirs = AutoEncoder("dropout")

    def forward(self, x):
        return self.own(x) + self.theirs(x)


def count_all_reduces(rank, world):
    model = Two()
    sync_group = cgx_py.sync_codebooks(model)
    ddp = DistributedDataParallel(model, bucket_cap_mb=0.004)
    ddp.register_comm_hook(cgx_py.CGXState(codebooks=sync_group), cgx_py.cgx_hook)
    calls = spy_on_all_reduces()
    for step in range(3):
        with ddp.no_sync():
            ddp(batch(step, 5 + rank)).backward()
        ddp(batch(step, 50 * step + 1)).backward()
        sync_group.step()  # the hook has done it
    assert sync_group.steps == 3 and all(group is cgx_py.side_group() for _, group in calls)
    assert "cgx" not in dist.get_backend(cgx_py.side_group())
    return [size for size, _ in calls]


@pytest.mark.any_device
def test_one_all_reduce_per_step_whose_size_ignores_the_world_and_the_batch():
    sizes = [run_ranks(count_all_reduces, world)[0] for world in (2, 4)]
    assert sizes[0] == sizes[1] == [6 * CODES * (DIM + 1) + 4 * 3] * 3


def groups(rank, world):
    cgx_py.register(DistributedDataParallel(nn.Linear(4, 4)))
    model = AutoEncoder("fsq")
    sync_group = cgx_py.sync_codebooks(model)
    DistributedDataParallel(model)(batch(0)).backward()
    sync_group.step()
    assert group_count() == 1

    calls = spy_on_all_reduces()
    own, pair = dist.new_group(), dist.new_group([1, 2])  # both would compress
    with pytest.raises(TypeError, match="expected a ProcessGroup"):
        cgx_py.sync_codebooks(Recording(), group="gloo")
    for ranks, given, of_ddp in (([0, 1, 2], own, None), ([1, 2], None, pair)):
        if rank in ranks:
            model = Recording()
            sync_group = cgx_py.sync_codebooks(model, group=given)
            ddp = DistributedDataParallel(model, process_group=of_ddp)
            ddp(batch(rank, 5)).backward()
            sync_group.step()
            assert calls[-1][1] is (given or of_ddp)
            expected = sum(batch(peer, 5)[0, 1:] for peer in ranks)
            torch.testing.assert_close(model.updates[0].sums, expected)
    assert group_count() == 2 + (rank > 0)
    first = dist.new_group([0])
    cgx_py.sync_codebooks(model := Recording(), group=pair if rank else first)
    with pytest.raises(ValueError, match=r"ranks \[(0|1, 2)\], and DDP's has \[0, 1, 2\]"):
        DistributedDataParallel(model)


def test_a_side_group_is_made_only_when_needed_and_can_be_the_users():
    run_ranks(groups, 3, env=BITS)


def wrapped_in_other_ways(rank, world):
    def nested(model):
        cgx_py.sync_codebooks(model.quantizer)
        return DistributedDataParallel(nn.Sequential(model))

    def compiled_inside(model):
        cgx_py.sync_codebooks(model)
        return DistributedDataParallel(torch.compile(model, backend="eager"))

    def compiled_outside(model):
        cgx_py.sync_codebooks(model)
        return torch.compile(DistributedDataParallel(model), backend="aot_eager")

    def afterwards(model):
        ddp = DistributedDataParallel(model)
        cgx_py.sync_codebooks(ddp)
        return ddp

    def skipping_unused(model):
        cgx_py.sync_codebooks(model)
        model.unused = nn.Parameter(torch.zeros(300_000))
        options = {"find_unused_parameters": True, "skip_all_reduce_unused_params": True}
        return DistributedDataParallel(model, bucket_cap_mb=0.004, **options)

    results = []
    for wrap in (nested, compiled_inside, compiled_outside, afterwards, skipping_unused):
        for kind in ("own", "shared"):
            if wrap is afterwards and kind == "own":
                continue
            model = AutoEncoder(kind, seed=rank)
            ddp = wrap(model)
            cgx_py.register(ddp)
            for step in range(2):
                if rank == 0:
                    with torch.no_grad():
                        ddp.eval()(batch(9))
                ddp.train()(batch(2 * step + rank)).backward()
            results.append((kind, as_bytes(buffers(model))))
    assert len(set(map(str, results))) == 2
    return results


def test_nesting_compiling_and_other_wrappings():
    first, second = run_ranks(wrapped_in_other_ways, 2, backend="gloo", group_timeout=60)
    assert first == second


def sharing_a_state(rank, world):
    model = Recording()
    sync_group = cgx_py.sync_codebooks(model)
    generator, critic = (DistributedDataParallel(each) for each in (model, nn.Linear(1, 1)))
    state = cgx_py.CGXState(codebooks=sync_group)
    for each in (generator, critic):
        each.register_comm_hook(state, cgx_py.cgx_hook)
    for _ in range(2):
        critic(torch.ones(1)).sum().backward()
        critic(generator(batch(rank))[None]).sum().backward()
    assert len(model.updates) == 2


def test_only_the_codebooks_own_model_makes_a_step():
    run_ranks(sharing_a_state, 2)


def joining(rank, world):
    model = Recording()
    sync_group = cgx_py.sync_codebooks(model)
    with Join([sync_group]):  # no DDP
        for _ in range(rank):
            model(batch(0, 5))
            sync_group.step()
    assert [totals.counts[0] for totals in model.updates] == [2, 1]

    ddp = DistributedDataParallel(model)
    with pytest.raises(ValueError, match=r"use Join\(\[ddp, codebooks\]\)"):
        Join([sync_group, ddp])
    with ddp.join():  # and a step() after every backward, synced or not
        for _ in range(rank):
            with ddp.no_sync():
                ddp(batch(0, 5)).backward()
            sync_group.step()
            ddp(batch(0, 5)).backward()
            sync_group.step()
    assert [totals.counts[0] for totals in model.updates[2:]] == [4, 2]

    assert isinstance(copy.deepcopy(ddp).join(), Join)
    gc.disable()
    dropped = weakref.ref(ddp)
    del ddp
    assert dropped() is None


def test_join_without_ddp_and_with_needless_steps():
    run_ranks(joining, 3, group_timeout=20)


def forgetting(rank, world):
    ddp = DistributedDataParallel(AutoEncoder("own"))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        with ddp.no_sync():
            for _ in range(60):
                ddp(batch(0, 2))
    with pytest.warns(UserWarning, match=r"nothing has reduced.*register\(ddp\)") as caught:
        for _ in range(60):
            ddp(batch(0, 2)).backward()
    assert len(caught) == 1

    with pytest.warns(UserWarning, match=r"quantizer is a layer.*sync_codebooks"):
        cgx_py.CGXState(model=AutoEncoder("euclidean"))


def test_warnings_for_unsynced_forwards_and_for_stock_layers():
    library()
    run_ranks(forgetting, 2)


def test_second_calls_and_misuse():
    model = Two()
    sync_group = cgx_py.sync_codebooks(model)
    assert cgx_py.sync_codebooks(model) is sync_group
    with pytest.raises(ValueError, match='synced already, with when="step"'):
        cgx_py.sync_codebooks(model, when="forward")
    with pytest.raises(ValueError, match="once, on the whole model"):
        cgx_py.sync_codebooks(model.own)
    with pytest.warns(UserWarning, match="found no quantizer in this Linear"):
        cgx_py.sync_codebooks(nn.Linear(1, 1)).step()
    with pytest.raises(TypeError, match="codebooks is a Two"):
        cgx_py.CGXState(codebooks=model)
    loss = model(batch(0))
    loss.register_hook(lambda _: sync_group.step())
    with pytest.raises(RuntimeError, match="call it after backward"):
        loss.backward()


def without_a_wrapper(rank, world):
    results = []
    for kind, hooked in (("own", False), ("own", True), ("euclidean", False)):
        model = AutoEncoder(kind, seed=rank)
        sync_group = cgx_py.sync_codebooks(model)
        if hooked:
            model.encoder = DistributedDataParallel(model.encoder)
            cgx_py.register(model.encoder, codebooks=sync_group)
        for step in range(3):
            model(batch(2 * step + rank, 5)).backward()
            sync_group.step()
            results.append(as_bytes(buffers(model)))
        assert sync_group.steps == 3
    return results


@pytest.mark.any_device
def test_codebooks_outside_ddp_start_from_the_first_rank():
    first, second = run_ranks(without_a_wrapper, 2)
    assert first == second


def evaluating_before_the_step(rank, world):
    model = Recording()
    sync_group = cgx_py.sync_codebooks(model)
    ddp = DistributedDataParallel(model)
    for enable in (True, False):
        with ddp.join(enable=enable):
            ddp.train()(batch(rank)).backward()
            if enable or rank == 0:
                with torch.no_grad():
                    ddp.eval()(batch(9))
            sync_group.step()
    assert sync_group.steps == 2


def test_an_evaluation_between_backward_and_step():
    run_ranks(evaluating_before_the_step, 2, group_timeout=10)


def changing_wrappers_and_groups(rank, world, path):
    model = Recording()
    sync_group = cgx_py.sync_codebooks(model, group=dist.new_group())
    ddp = DistributedDataParallel(model)
    cgx_py.register(ddp)
    ddp(batch(rank)).backward()
    del ddp
    gc.collect()
    sync_group.step()
    dist.barrier()
    dist.destroy_process_group()
    dist.init_process_group("gloo", f"file://{path}", rank=rank, world_size=world)
    cgx_py.sync_codebooks(model, group=dist.new_group())
    DistributedDataParallel(model)(batch(rank)).backward()
    sync_group.step()
    assert [int(totals.counts[0]) for totals in model.updates] == [16, 0, 16]

    cgx_py.sync_codebooks(both := Two())
    first = DistributedDataParallel(both.own)
    with pytest.raises(ValueError, match="on each wrapped module"):
        DistributedDataParallel(both.theirs)
    assert first.module is both.own


def test_codebooks_outlive_their_wrapper_and_their_group(tmp_path):
    run_ranks(changing_wrappers_and_groups, 2, tmp_path / "store")


@pytest.mark.parametrize("kind", ["own", "residual"])
def test_selective_checkpointing_and_a_step_between_forward_and_backward(kind):
    saved = [
        torch.ops.aten.addmm.default,
        torch.ops.aten.bmm.default,
        torch.ops.aten.sum.dim_IntList,
    ]
    selective = functools.partial(create_selective_checkpoint_contexts, saved)
    model, twin = (AutoEncoder(kind, sampled=True) for _ in range(2))
    sync_group = cgx_py.sync_codebooks(nn.ModuleList([model, twin]))
    for step in range(3):
        checkpoint(model, batch(step), use_reentrant=False, context_fn=selective).backward()
        twin(batch(step)).backward()
        sync_group.step()
        assert torch.equal(model.encoder.weight.grad, twin.encoder.weight.grad)

    first, second = (model(batch(step), reentrant=False) for step in range(2))
    first.backward()
    sync_group.step()
    with pytest.raises(RuntimeError, match=r"before its codebook's last update.*add the losses"):
        second.backward()
