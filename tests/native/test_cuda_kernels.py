"""The CUDA kernels without a GPU: what nvcc makes of them, and their source on a simulator."""

import re

import pytest

from cgx_py import _cuda, _loader, _nvcc
from tests.native.programs import SANITIZE, build, check_cases, cuda_include, nvcc
from tests.ranks import run_command

pytestmark = pytest.mark.slow


def test_the_source_gives_the_bytes_of_the_cpu_under_sanitizers(tmp_path):
    options = {"CMAKE_CXX_FLAGS": SANITIZE, "CMAKE_CXX_FLAGS_RELEASE": "-O1"}
    build(tmp_path, "run_cases", CGX_CUDA_INCLUDE=cuda_include(), **options)
    check_cases([tmp_path / "run_cases", "simt"])


def test_no_spills_wide_accesses_and_no_fused_multiply_adds(tmp_path, monkeypatch):
    """Through the product's own build, so that its flags are the ones checked."""
    nvcc()
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path))
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "8.0 9.0")
    strict = "-Werror=all-warnings -Xptxas=-warn-spills,-warn-lmem-usage,-Werror"
    monkeypatch.setenv("CUDAFLAGS", f"{strict} --keep --keep-dir={tmp_path}")
    assert _loader.cache_folder() in _cuda.ensure_built(force=True).parents
    kernels = (tmp_path / "library.compute_90.ptx").read_text().split(".entry ")[1:]
    assert len(kernels) == 18
    for kernel in kernels:
        assert re.search(r"ld(\.global)?(\.nc)?\.v4\.[fub]32", kernel)
        assert re.search(r"st(\.global)?\.v4\.[fub]32", kernel)
        # Without a rounding mode, the assembler is free to fuse or approximate.
        assert not re.search(r"\b(fma\.\w+|(add|sub|mul)|\w+\.(approx|full|ftz))\.f32", kernel)


def test_the_default_architectures_are_all_from_sm_75(monkeypatch):
    monkeypatch.delenv("TORCH_CUDA_ARCH_LIST", raising=False)
    compiler = nvcc()
    if "GPU" in run_command("sh", "-c", "nvidia-smi -L", check=False).stdout:
        pytest.skip("this host's GPU is the default")
    *real, newest = _nvcc.architectures(compiler)
    assert real[:2] == ["75-real", "80-real"] and newest.isdigit()
