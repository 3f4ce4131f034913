"""Codebooks learn alike however CGX was started, also in a script that never mentions them."""

import copy
import functools
import json
import logging
import os
import pickle
import warnings

import pytest
import torch
import torch.distributed as dist
from torch.distributed._composable.replicate import replicate
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.nn.parallel import DistributedDataParallel

import cgx_py
from cgx_py._config import RUN_VARIABLE
from cgx_py._run.attach import attach
from tests.support.models import shard
from tests.support.ranks import run_ranks
from tests.support.vq.models import (
    CODES,
    DIM,
    AutoEncoder,
    as_bytes,
    assert_close,
    batch,
    buffers,
    library,
)

library()
EXACT = {"CGX_COMPRESSION_QUANTIZATION_BITS": "32"}
MODES = {
    "compress": "compress",
    "off": "off",
    "measure": json.dumps({"rounds": 1, "json": None, "command": [[], []]}),
}
IN_PLACE = {"learnable_codebook": True, "ema_update": False}
IN_PLACE["in_place_codebook_optimizer"] = functools.partial(torch.optim.SGD, lr=0.5)


def start(mode):
    os.environ[RUN_VARIABLE] = MODES[mode]
    if mode == "off":
        os.environ["CGX_DISABLE"] = "1"
    attach()


def unsynced(kind="euclidean", **options):
    """As if it were built before init_process_group."""
    return AutoEncoder(kind, sync_codebook=False, **options)


def train(model, wrapped, steps=3, optimizers=None, before=list, after=list, **options):
    """Without `optimizers`, it steps by hand. Returns the quantizer's buffers."""
    for step in range(steps):
        model.zero_grad()
        wrapped(batch(10 * step + dist.get_rank()), **options).backward()
        before()
        for optimizer in optimizers or ():
            optimizer.step()
        with torch.no_grad():
            for each in () if optimizers else model.parameters():
                each.add_(each.grad, alpha=-0.05)
        after()
    return buffers(model.quantizer)


def two_optimizers(model):
    return [torch.optim.SGD(each.parameters(), 0.05) for each in (model.encoder, model.decoder)]


def reference(kind="euclidean", group=None):
    codebooks = cgx_py.sync_codebooks(model := unsynced(kind, sampled=False))
    start, ddp = buffers(model.quantizer), DistributedDataParallel(model, process_group=group)
    end = train(model, ddp, before=codebooks.step)
    assert as_bytes(end) != as_bytes(start)
    return end


def assert_same_on_all_ranks(state):
    states = [None] * dist.get_world_size()
    dist.all_gather_object(states, as_bytes(state))
    assert all(each == states[0] for each in states)


def without_a_hook(rank, world):
    expected = reference()
    for place in (None, "before", "after"):
        codebooks = cgx_py.sync_codebooks(model := unsynced())
        calls = {place: codebooks.step} if place else {}
        got = train(model, DistributedDataParallel(model), 3, two_optimizers(model), **calls)
        assert as_bytes(got) == as_bytes(expected) and codebooks.steps == 3

    codebooks = cgx_py.sync_codebooks(model := unsynced())
    ddp, optimizers = DistributedDataParallel(model), two_optimizers(model)
    for _ in range(2):
        with ddp.join():
            train(model, ddp, 2 * rank, optimizers)
    assert codebooks.steps == 4
    assert_same_on_all_ranks(buffers(model.quantizer))


def test_the_optimizer_makes_the_step_if_nothing_else_does():
    run_ranks(without_a_hook, 2, backend="gloo")


def on_each_hosts_own_group(rank, world):
    own, _ = dist.new_subgroups(2)
    torch.manual_seed(0)
    model = AutoEncoder("euclidean", sync_codebook=True)
    cgx_py.register(ddp := DistributedDataParallel(model, process_group=own))
    return as_bytes(train(model, ddp, steps=1))


def test_a_layer_that_sums_over_the_whole_job_keeps_doing_so_under_local_sgd():
    first, *others = run_ranks(on_each_hosts_own_group, 4, backend="gloo")
    assert all(other == first for other in others)


def asked_for(rank, world, mode):
    alone, _ = dist.new_subgroups(1)
    expected, expected_alone = reference(), reference(group=alone)
    start(mode)
    for way in ("plain", "own hook", "own state", "alone"):
        cgx_py.sync_codebooks(model := unsynced())
        ddp = DistributedDataParallel(model, process_group=alone if way == "alone" else None)
        if way == "own hook":
            ddp.register_comm_hook(None, default_hooks.allreduce_hook)
        if way == "own state":
            ddp.register_comm_hook(cgx_py.CGXState(), cgx_py.cgx_hook)
        got = train(model, ddp)
        assert as_bytes(got) == as_bytes(expected_alone if way == "alone" else expected), way
    ddp = DistributedDataParallel(unsynced())
    is_stock = type(ddp.module.quantizer) is library().VectorQuantize
    assert is_stock == (mode != "compress")


@pytest.mark.parametrize("mode", MODES)
def test_synced_codebooks_learn_the_same_in_each_mode_of_run(mode):
    run_ranks(asked_for, 2, mode, backend="gloo", env=EXACT)


def unedited(rank, world):
    expected = {kind: reference(kind) for kind in ("euclidean", "grouped")}
    said = []
    logging.getLogger("cgx_py").addFilter(lambda record: said.append(record.getMessage()))
    warnings.filterwarnings("error", ".*(quantiz|CGX leaves)")
    cgx_py.register(ddp := DistributedDataParallel(model := unsynced()))
    assert as_bytes(train(model, ddp)) == as_bytes(expected["euclidean"])
    assert len(said) == (rank == 0) and all("quantizer are kept" in each for each in said)

    start("compress")
    for kind, codes in expected.items():
        ddp = DistributedDataParallel(model := unsynced(kind))
        assert as_bytes(train(model, ddp)) == as_bytes(codes)
    if rank == 0:  # which must not wait for the others
        assert b"cgx" not in pickle.dumps(ddp)
        assert ddp.parameters_to_ignore and not copy.copy(ddp.parameters_to_ignore)
        assert type(copy.deepcopy(model).quantizer) is library().GroupedResidualVQ
        copy.deepcopy(ddp).eval()

    for options, when in (({"sampled": True}, "step"), ({"sampled": True, **IN_PLACE}, "forward")):
        model = shard(unsynced(**options), (world,))
        got = train(model, model, optimizers=[torch.optim.SGD(model.parameters(), 0.05)])
        assert got["_codebook.cluster_size"].any() and (rank or f'"{when}"' in "".join(said[-2:]))
        assert_same_on_all_ranks(got)

    model = shard(unsynced(), (world,))
    train(model, model)  # by hand
    with torch.no_grad():
        model.eval()(batch(0))
    assert_close(buffers(model.quantizer), expected["euclidean"])

    for when in ("step", "forward"):  # the script's own call comes late
        ddp = DistributedDataParallel(model := unsynced())
        cgx_py.sync_codebooks(model, when=when)
        assert_close(train(model, ddp), expected["euclidean"])

    model = unsynced()
    model._ddp_params_and_buffers_to_ignore = [name for name, _ in model.named_buffers()]
    assert type(DistributedDataParallel(model).module.quantizer) is library().VectorQuantize
    with pytest.warns(UserWarning, match="CGX leaves quantizer as it is.*sync_affine_param=True"):
        DistributedDataParallel(unsynced(affine_param=True))
    with pytest.warns(UserWarning, match="quantizer is a layer of vector-quantize-pytorch"):
        replicate(unsynced())(batch(rank)).backward()
    what_the_library_allows(rank, expected["euclidean"])


def what_the_library_allows(rank, expected):
    def wrapped(**options):
        model = unsynced(**options)
        return model, DistributedDataParallel(model)

    model, ddp = wrapped()
    model.quantizer.forward = functools.partial(model.quantizer.forward, ema_update_weight=1.0)
    assert_close(train(model, ddp), expected)

    model, other = unsynced(), unsynced(manual_ema_update=True).quantizer  # one of each timing
    model.encoder = torch.nn.Sequential(model.encoder, other)
    other.register_forward_hook(lambda _, inputs, output: inputs[0])
    assert_close(train(model, DistributedDataParallel(model)), expected)
    assert other._codebook.cluster_size.sum() > CODES
    assert_same_on_all_ranks(buffers(other))

    model = unsynced(sampled=True, codebook_diversity_loss_weight=0.1)  # which keeps its codes
    model.decoder = torch.nn.Sequential(
        other := unsynced(manual_ema_update=True).quantizer, model.decoder
    )
    other.register_forward_hook(lambda _, inputs, output: inputs[0])
    assert_same_on_all_ranks(train(model, DistributedDataParallel(model)))

    model, ddp = wrapped(sampled=True)
    expire = functools.partial(model.quantizer.expire_codes_, torch.randn(1, 9, DIM) + rank)
    assert_same_on_all_ranks(train(model, ddp, after=expire))
    model.quantizer._codebook.embed.data[0, 3] = rank  # a restart of the script's own
    assert_same_on_all_ranks(train(model, ddp, 2))

    model, ddp = wrapped(manual_ema_update=True)
    update = model.quantizer._codebook.update_ema
    assert_same_on_all_ranks(train(model, ddp, after=update, reentrant=False))
    # The library's buffer `zero` requires a gradient, which fails a joined rank's broadcast.
    ddp = DistributedDataParallel(model, broadcast_buffers=False)
    with pytest.warns(UserWarning, match="Join cannot follow"), ddp.join():
        train(model, ddp, rank + 1)


def test_found_layers_are_synced_in_the_mode_that_they_allow():
    run_ranks(unedited, 2, backend="gloo", env=EXACT, group_timeout=20)


def test_the_distortion_that_decides_on_expiry_matches_the_librarys():
    if not hasattr(unsynced().quantizer._codebook, "dead_code_distance_ratio"):
        pytest.skip("needs vector-quantize-pytorch 1.34")
    options = {"dead_code_distance_ratio": 0.5, "dead_code_threshold_ratio": 1e-9}
    stock, synced = (unsynced(**options) for _ in range(2))
    codebooks = cgx_py.sync_codebooks(synced)
    for model in (stock, synced):
        model.quantizer._codebook.cluster_size.fill_(1)  # so that no random draw replaces a code
        for step in range(3):
            model(batch(step))
            codebooks.step()
    assert synced.quantizer._codebook.codebook_distortion.any()
    assert_close(buffers(synced), buffers(stock))
