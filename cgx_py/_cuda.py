"""Loads the CUDA kernels when the first CUDA tensor comes, and builds them if it must."""

import ctypes
import functools
from pathlib import Path

import torch
import torch.distributed as dist

from ._build import BuildError, compile_cuda, cuda_name
from ._loader import build_into_cache, find_built, source_root
from ._nvcc import architectures, find_nvcc

_HOW_TO_GET_THEM = (
    "install the CUDA toolkit, put nvcc on PATH or set CUDA_HOME, and run: python -m cgx_py build"
)


def can_use_nccl() -> bool:
    return dist.is_nccl_available() and torch.cuda.device_count() > 0


def is_wanted() -> bool:
    """Whether to build the kernels ahead of their first use."""
    return torch.version.cuda is not None and find_nvcc() is not None


def describe() -> str:
    if found := find_built(cuda_name(source_root())):
        return str(found)
    if torch.version.cuda is None:
        return "not built; this torch has no CUDA"
    return "not built yet" if find_nvcc() else f"not built; {_HOW_TO_GET_THEM}"


def ensure_built(force: bool = False) -> Path:
    root = source_root()
    if not force and (found := find_built(cuda_name(root))):
        return found
    nvcc = find_nvcc()
    if nvcc is None:
        raise BuildError(f"cgx_py has no CUDA kernels, and found no nvcc: {_HOW_TO_GET_THEM}")
    targets = architectures(nvcc)

    def build(folder: Path) -> Path:
        compile_cuda(root, folder, nvcc, targets)
        return folder / "libcgx_cuda.so"

    return build_into_cache(cuda_name(root), f"the CUDA kernels for {', '.join(targets)}", build)


@functools.cache
def open_library() -> ctypes.CDLL:
    library = ctypes.CDLL(str(ensure_built()))
    library.cgx_prepare.restype = ctypes.c_char_p
    return library


@functools.cache
def load_kernels(device: torch.device) -> int:
    """Returns the address of the function that launches kernels on `device`."""
    if device.type != "cuda" or torch.version.hip:
        raise ValueError(f"cgx cannot compress a tensor on {device}: use the CPU or an NVIDIA GPU")
    library = open_library()
    with torch.cuda.device(device):
        problem = library.cgx_prepare(device.index)
    if problem:
        major, minor = torch.cuda.get_device_capability(device)
        raise RuntimeError(
            f"cgx_py's CUDA kernels cannot run on {device} ({problem.decode()}). With an nvcc no "
            f"newer than the driver, run: TORCH_CUDA_ARCH_LIST={major}.{minor} "
            "python -m cgx_py build --force"
        )
    address = ctypes.cast(library.cgx_launch, ctypes.c_void_p).value
    assert address
    return address
