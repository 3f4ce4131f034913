"""What CGX uses of torch's NCCL backend, checked on any CUDA build of torch, even without a GPU."""

import copy
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from cgx_py import _backend, _cuda

pytestmark = pytest.mark.skipif(not dist.is_nccl_available(), reason="needs a CUDA build of torch")


def test_options_reach_the_real_constructor_and_the_users_stay_unchanged(monkeypatch):
    if torch.cuda.is_available():
        pytest.skip("tests/test_gpu.py makes real groups")
    real, seen = dist.ProcessGroupNCCL, []

    def construct(*arguments):
        seen.append(arguments[-1])
        return real(*arguments)

    construct.Options = real.Options
    monkeypatch.setattr(dist, "ProcessGroupNCCL", construct)
    monkeypatch.setattr(_backend, "can_use_nccl", lambda: True)
    given = real.Options(is_high_priority_stream=True)
    group = _backend._Group("name", 0, 2, [3, 5], timedelta(seconds=7))
    # The constructor takes the arguments, and gets as far as looking for a GPU.
    with pytest.raises((ValueError, RuntimeError), match=r"GPU|CUDA|driver"):
        _backend._make_nccl(dist.HashStore(), group, given, None)
    [options] = seen
    assert (options.group_name, options.global_ranks_in_group) == ("name", [3, 5])
    assert options._timeout == group.timeout != given._timeout
    assert copy.deepcopy(options).is_high_priority_stream


def test_the_kernel_library_loads_beside_torch_and_reports_a_missing_driver():
    if not _cuda.is_wanted():
        pytest.skip("needs nvcc")
    problem = _cuda.open_library().cgx_prepare(0)
    assert problem is None if torch.cuda.is_available() else b"CUDA" in problem
