"""Codebooks under DDP with 2-bit gradients: identical, exact and free of hangs."""

import functools
import math

import pytest
import torch
from torch.nn.parallel import DistributedDataParallel

from tests.support.ranks import raw, run_ranks
from tests.support.vq.models import AutoEncoder, as_bytes, assert_close, batch, library
from tests.support.vq.training import any_setup, assert_matches_one_process, every_setup, run, train

WITH_CODEBOOKS = [
    *("own", "euclidean", "cosine", "heads", "separate"),
    *("residual", "shared", "dropout", "grouped"),
]
WITHOUT_CODEBOOKS = ["lfq", "fsq", "residual_lfq", "residual_fsq"]


def check(world, way, runs):
    results = train(world, way, runs)
    for (kind, _, sampled, *_), ranks in zip(runs, results, strict=True):
        if kind in WITH_CODEBOOKS and not sampled:
            assert_matches_one_process(kind, ranks)
    return results


@pytest.mark.any_device
@any_setup
def test_every_kind_matches_one_process(world, way):
    check(world, way, [run(kind) for kind in WITH_CODEBOOKS + WITHOUT_CODEBOOKS])


def uneven_inputs(rank, world):
    return [[{}]] * (5, 0, 2)[rank]


def uneven_inputs_with_accumulation(rank, world):
    return [[{}, {}]] * (1, 4, 0)[rank]


def uneven_no_sync(rank, world):
    return [[{}] * (1 + (rank + step) % 3) for step in range(4)]


def skipping(rank, world):
    """In the third step, all skip."""
    return [[{"skip": rank == step or step == 2}] for step in range(5)]


def masked(rank, world):
    return [[{"masked": 40 if rank == step or step == 2 else 7}] for step in range(5)]


def unequal_batches(rank, world):
    return [[{"length": (3, 90, 17)[rank]}]] * 4


def poisoned(rank, world):
    return [[{"poison": bad if rank == 1 else None}] for bad in (math.nan, None, math.inf, None)]


HAZARDS = {
    "join": {"script": uneven_inputs, "join": "ddp"},
    "join_listing_the_codebooks": {"script": uneven_inputs_with_accumulation, "join": "both"},
    "no_sync": {"script": uneven_no_sync},
    "skipping": {"script": skipping},
    "masks": {"script": masked},
    "unequal_batches": {"script": unequal_batches},
    "evaluation_on_rank_0": {"evaluate": True},
    "inf_and_nan": {"script": poisoned},
}


@pytest.mark.any_device
@every_setup
def test_ranks_that_differ_neither_hang_nor_drift(world, way):
    runs = [
        run(kind, sampled=sampled, **hazard)
        for hazard in HAZARDS.values()
        for kind in ("own", "cosine", "grouped")
        for sampled in (False, True)
    ]
    runs += [run(kind, uneven_inputs, join="ddp") for kind in WITHOUT_CODEBOOKS]
    runs += [run("own", uneven_inputs, join="ddp", find_unused_parameters=True)]
    skip_unused = {"find_unused_parameters": True, "skip_all_reduce_unused_params": True}
    runs += [run("own", uneven_inputs, join="ddp", **skip_unused)]
    runs += [run("own", static_graph=True), run("own", broadcast_buffers=False)]
    for (kind, _, sampled, *_), ranks in zip(runs, check(world, way, runs), strict=True):
        flags = [value for name, value in ranks[0]["end"].items() if "init" in name]
        assert not sampled or (flags and all(flags)), kind


def stock_join(rank, world, extra_steps):
    ddp = DistributedDataParallel(AutoEncoder("euclidean"), broadcast_buffers=False)
    with ddp.join():
        for step in range(1 + extra_steps * rank):
            ddp(batch(step)).backward()


def test_the_stock_library_fails_under_join():
    library()
    run_ranks(stock_join, 2, 0, backend="gloo")
    # gloo aborts the process on the mismatch, or waits for a message that never comes.
    with pytest.raises(AssertionError, match=r"exit codes .*-6|Timed out|(closed|reset) by peer"):
        run_ranks(stock_join, 2, 2, backend="gloo", group_timeout=5)


def far_apart(rank, world):
    return [[{"length": (12, 90, 30)[rank], "shift": 40 * (rank - 1)}]]


@every_setup
def test_kmeans_covers_the_vectors_of_every_rank(world, way):
    runs = [run(kind, far_apart, True) for kind in ("own", "euclidean", "separate", "residual")]
    for (kind, *_), ranks in zip(runs, train(world, way, runs), strict=True):
        layer = AutoEncoder(kind, sampled=True).quantizer.cpu().eval()
        layer.load_state_dict(ranks[0]["end"], strict=False)
        for rank in ranks:
            ((vectors,),) = rank["vectors"]
            # Without a code in this rank's cluster, the error would be in the hundreds.
            assert (layer(vectors[None])[0] - vectors).square().mean() < 0.5


@any_setup
def test_dropout_agrees_between_ranks_and_varies_between_steps(world, way):
    def depths(rank):
        return [int((indices[0, 0] >= 0).sum()) for indices in rank["indices"]]

    (ranks,) = train(world, way, [run("dropout", functools.partial(repeated, {}, 12))])
    assert all(depths(rank) == depths(ranks[0]) for rank in ranks)
    assert len(set(depths(ranks[0]))) > 2


def repeated(options, steps, rank, world, forwards=1):
    return [[options] * forwards] * steps


@pytest.mark.any_device
@any_setup
def test_activation_checkpointing_changes_nothing(world, way):
    def results(reentrant):
        """On a new group, since the backend's rounding depends on how many calls came before."""
        script = functools.partial(repeated, {"reentrant": reentrant}, 3, forwards=2)
        runs = [run(kind, script, sampled=True) for kind in ("own", "euclidean", "grouped")]
        return [ranks[0] for ranks in train(world, way, runs)]

    def bits(result):
        return as_bytes(result["end"]), list(map(raw, result["gradients"]))

    plain, checkpointed, reentrant = map(results, (None, False, True))
    assert list(map(bits, checkpointed)) == list(map(bits, plain))
    assert list(map(bits, reentrant[:2])) == list(map(bits, plain[:2]))
    # The reentrant form first runs without autograd, where the library rounds its residuals
    # differently. At 2 bits, that soon flips a gradient's code.
    assert_close(reentrant[2]["states"][1], plain[2]["states"][1])
    torch.testing.assert_close(reentrant[2]["gradients"][0], plain[2]["gradients"][0])


@pytest.mark.any_device
@any_setup
def test_low_precision_trains_with_fp32_statistics(world, way):
    kinds = WITH_CODEBOOKS + WITHOUT_CODEBOOKS
    runs = [
        run(kind, functools.partial(repeated, {"autocast": dtype}, 3))
        for dtype in (torch.float16, torch.bfloat16)
        for kind in ("own", "euclidean", "separate", "lfq", "fsq")
    ]
    exact = len(runs)
    runs += [run("own", cast=torch.bfloat16)]
    runs += [run(kind, sampled=True, cast=torch.bfloat16) for kind in kinds]
    runs += [run("grouped", functools.partial(repeated, {"autocast": torch.float16}, 3), True)]
    results = train(world, way, runs)
    for (kind, *_), ranks in zip(runs[: exact + 1], results, strict=False):
        if kind in WITH_CODEBOOKS:
            assert_matches_one_process(kind, ranks)  # so nothing was summed in 16 bits
    for settings, ranks in zip(runs, results, strict=True):
        assert all(each.isfinite().all() and each.any() for each in ranks[0]["gradients"]), settings
        for name, value in ranks[0]["end"].items():
            if name.endswith(("cluster_size", "embed_avg", "counts", "sums", "codes")):
                assert value.dtype == torch.float32
