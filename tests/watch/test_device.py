"""Mismatched calls on a GPU, where the host does not wait and the error comes with a later call."""

import time

import pytest
import torch
import torch.distributed as dist

import cgx_py
from tests.ranks import run_ranks

pytestmark = pytest.mark.gpu


def mismatch(rank, world, compressed):
    reduce = cgx_py.all_reduce if compressed else dist.all_reduce
    reduce(torch.ones(999, device="cuda"))
    with pytest.raises(dist.DistBackendError, match=r"CUDA collective #2: .*rank 1 on 2000000"):
        reduce(torch.ones(1_000_000 * (rank + 1), device="cuda"))
        torch.cuda.synchronize()  # ends, if only because NCCL is aborted
        for _ in range(100):
            time.sleep(0.1)
            reduce(torch.ones(999, device="cuda"))


@pytest.mark.parametrize(("backend", "compressed"), [("cgx", False), ("cgx", True), ("nccl", True)])
def test_a_mismatch_is_raised_and_frees_the_gpu(backend, compressed):
    run_ranks(mismatch, 2, compressed, backend=backend, timeout=60)
