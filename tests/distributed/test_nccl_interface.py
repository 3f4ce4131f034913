"""What CGX uses of torch's NCCL backend, checked on any CUDA build of torch, even without a GPU."""

import copy
import re
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from cgx_py._distributed import nccl
from cgx_py._distributed.connection import GroupInfo
from cgx_py._native import kernel_cache
from cgx_py._native.nvrtc import find_nvrtc

pytestmark = pytest.mark.skipif(not dist.is_nccl_available(), reason="needs a CUDA build of torch")


def test_nccl_gets_the_options_that_it_declares_and_the_users_stay_unchanged(monkeypatch):
    """The real constructor needs a GPU, so its signature stands in for it."""
    real, calls = dist.ProcessGroupNCCL, []
    assert re.search(r"store: .*, rank: .*, size: .*, options: ", real.__init__.__doc__)

    def construct(store, rank, size, options):
        calls.append(options)
        return dist.ProcessGroupGloo(store, 0, 1)

    construct.Options = real.Options
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setattr(dist, "ProcessGroupNCCL", construct)
    monkeypatch.setattr(nccl, "can_use_nccl", lambda: True)
    given = real.Options(is_high_priority_stream=True)
    timeout = timedelta(seconds=7)
    nccl.make_nccl(dist.HashStore(), GroupInfo("name", 0, 2, [3, 5], timeout), given)
    [options] = calls
    assert (options.group_name, options.global_ranks_in_group) == ("name", [3, 5])
    assert options._timeout == timeout != given._timeout
    assert copy.deepcopy(options).is_high_priority_stream
    nccl.make_nccl(dist.HashStore(), GroupInfo("name", 0, 2, [], timeout), None)
    assert calls[1].is_high_priority_stream


def test_nccl2_takes_the_same_arguments():
    newer = getattr(dist.distributed_c10d, "ProcessGroupNCCL2", None)
    if newer is None:
        pytest.skip("needs torch 2.14")
    assert re.search(r"store: .*, rank: .*, size: .*, options: ", newer.__init__.__doc__)


def test_torchs_own_nvrtc_is_found_and_compiles():
    assert find_nvrtc().version.split(".")[0] == torch.version.cuda.split(".")[0]
    [image] = kernel_cache.images_for(75, ["decode_float16"])
    assert image.startswith(b"\x7fELF") and b"cgx_decode_float16" in image
