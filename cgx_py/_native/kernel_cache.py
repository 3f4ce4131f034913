"""Compiles CUDA kernels one by one, and keeps each in a file.

A file's folder holds a hash of the kernels' sources and options. Its name has the kernel, the
target and NVRTC's version, so hosts with different GPUs or torches can share one cache.
"""

import contextlib
import functools
import hashlib
import itertools
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from .architectures import dotted, is_ptx, running_on, target_for
from .build import BuildError, with_includes
from .loader import CacheError, cache_folder, make_once, say, source_root
from .nvrtc import cuda_majors, find_nvrtc

# Fused multiply-adds would change the bytes.
OPTIONS = ("-std=c++17", "-default-device", "--fmad=false")
_MAIN_HEADER = "codec/cuda/kernels.cuh"
_MOST_THREADS = 8  # each takes some hundred MB
# A file ends with the hash of the rest. The driver is not told an image's size, and trusts it.
_HASH_BYTES = hashlib.sha256().digest_size


@functools.cache
def headers() -> dict[str, str]:
    """All that the kernels include, by name. NVRTC gets these texts, and reads no file."""
    return with_includes(source_root(), [_MAIN_HEADER])


def source_of(kernel: str) -> str:
    return f'#include "{_MAIN_HEADER}"\nCGX_KERNEL({kernel.replace("_", ", ")})\n'


def folder() -> Path:
    digest = hashlib.sha256(repr((headers(), OPTIONS)).encode()).hexdigest()
    return cache_folder() / f"kernels-{digest[:16]}"


def files_of(kernel: str) -> dict[str, Path]:
    """By target. They are from this host's NVRTC, or without one from any that suits torch."""
    try:
        versions = [find_nvrtc().version]
    except BuildError:
        versions = [f"{major}.*" for major in cuda_majors()]
    with contextlib.suppress(OSError):
        found = (path for each in versions for path in folder().glob(f"{kernel}-*-{each}.bin"))
        return {path.name.split("-")[1]: path for path in sorted(found)}
    return {}


def _read(path: Path) -> bytes | None:
    """None if it is missing or damaged."""
    try:
        content = path.read_bytes()
    except OSError:
        return None
    image, digest = content[:-_HASH_BYTES], content[-_HASH_BYTES:]
    return image if hashlib.sha256(image).digest() == digest else None


def _compile(kernel: str, target: str) -> bytes:
    say(f"compiling the CUDA kernel {kernel} for {target}; this takes some seconds")
    return find_nvrtc().compile(source_of(kernel), headers(), OPTIONS, target)[0]


def _keep(kernel: str, target: str, force: bool = False) -> Path:
    """Returns its file, which it makes unless that is intact."""
    path = folder() / f"{kernel}-{target}-{find_nvrtc().version}.bin"

    def write(drafts: Path) -> Path:
        image = _compile(kernel, target)
        (drafts / path.name).write_bytes(image + hashlib.sha256(image).digest())
        return drafts / path.name

    if force or not _read(path):
        make_once(path, write)
    return path


def _image_for(gpu: int, kernel: str) -> bytes:
    files = files_of(kernel)
    try:
        best, obstacle = target_for(gpu, find_nvrtc().known_gpus), None
    except BuildError as error:
        best, obstacle = None, error
    for target in running_on(gpu, list(files)):
        # PTX needs a driver as new as its compiler, so machine code is worth making.
        if (not best or is_ptx(best) or not is_ptx(target)) and (image := _read(files[target])):
            return image
    if not best:
        others = f" (it has files for {', '.join(files)})" if files else ""
        raise BuildError(
            f"{folder()} has no intact kernel {kernel} for compute capability {dotted(gpu)}"
            f"{others}. {obstacle}"
        )
    try:
        if image := _read(_keep(kernel, best)):
            return image
    except CacheError as error:
        say(f"{error}, or every start compiles it again".removeprefix("cgx_py "))
    return _compile(kernel, best)


def _threads() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), _MOST_THREADS))


def images_for(gpu: int, kernels: Sequence[str]) -> list[bytes]:
    """What the driver can load on that GPU, for each kernel. It compiles those that it lacks."""
    with _threads() as threads:
        return list(threads.map(functools.partial(_image_for, gpu), kernels))


def build(kernels: Sequence[str], targets: Sequence[str], force: bool) -> None:
    """Leaves a file for each kernel and target."""
    with _threads() as threads:
        tasks = itertools.product(kernels, targets)
        list(threads.map(lambda task: _keep(task[0], task[1], force), tasks))
