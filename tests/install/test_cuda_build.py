"""Choosing architectures, and what a CUDA tensor meets where the kernels are missing."""

import pytest
import torch

from cgx_py import _cuda, _nvcc

KNOWN = [70, 75, 80, 86, 89, 90, 100, 103, 120, 121]


@pytest.mark.parametrize(
    ("requested", "present", "chosen"),
    [
        ("", [], ["75-real", "80-real", "90-real", "100-real", "120"]),
        (" ", [90, 86, 90], ["86-real", "90"]),
        ("", [130], ["121"]),
        ("8.0;8.6+PTX", [90], ["80-real", "86"]),
        ('"7.5 9.0a"\r', [], ["75-real", "90a-real"]),
        ("Ampere, 12.0+ptx", [], ["80-real", "86", "120"]),
    ],
)
def test_architectures(requested, present, chosen):
    assert _nvcc.choose(requested, present, KNOWN) == chosen


@pytest.mark.parametrize("entry", ["sm_80", "80", "6.1"])
def test_a_bad_architecture_is_named(entry):
    with pytest.raises(ValueError, match=f"TORCH_CUDA_ARCH_LIST has '{entry}': .* 7.5 8.0 8.6"):
        _nvcc.choose(f"8.0 {entry}", [], KNOWN)


def test_without_nvcc_a_cuda_tensor_is_told_how_to_get_kernels(monkeypatch):
    monkeypatch.setattr(_cuda, "find_nvcc", lambda: None)
    monkeypatch.setattr(_cuda, "find_built", lambda name: None)
    _cuda.open_library.cache_clear()
    with pytest.raises(ImportError, match=r"found no nvcc: install the CUDA toolkit.*cgx_py build"):
        _cuda.load_kernels(torch.device("cuda", 7))


def test_other_accelerators_are_refused():
    with pytest.raises(ValueError, match="a tensor on xpu:0: use the CPU or an NVIDIA GPU"):
        _cuda.load_kernels(torch.device("xpu", 0))
