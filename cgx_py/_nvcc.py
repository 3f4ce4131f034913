"""Finds nvcc, and chooses the GPU architectures to build for.

setup.py runs this file on its own: it must import nothing else from the package.
"""

import os
import re
import shutil
import subprocess

_OLDEST = 75
_NAMED = {
    "turing": "7.5+PTX",
    "ampere": "8.0 8.6+PTX",
    "ada": "8.9+PTX",
    "hopper": "9.0+PTX",
    "blackwell": "10.0 12.0+PTX",
}


def find_nvcc() -> str | None:
    homes = [os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH")]
    places = [os.environ.get("CUDACXX"), *(f"{home}/bin/nvcc" for home in homes if home)]
    places += ["nvcc", "/usr/local/cuda/bin/nvcc"]
    return next(filter(None, (shutil.which(place) for place in places if place)), None)


def _output_of(*command: str) -> str:
    try:
        result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    except (OSError, subprocess.TimeoutExpired):
        return ""
    return result.stdout if result.returncode == 0 else ""


def _parse_list(text: str, known: list[int]) -> list[str]:
    chosen = []
    for entry in filter(None, re.split(r"[\s;,'\"]+", text)):
        if entry.lower() in _NAMED:
            chosen += _parse_list(_NAMED[entry.lower()], known)
            continue
        match = re.fullmatch(r"(\d+)\.(\d)([af]?)(\+PTX)?", entry, re.IGNORECASE)
        if not match or int(match[1] + match[2]) not in known:
            allowed = " ".join(f"{number // 10}.{number % 10}" for number in known)
            raise ValueError(
                f"TORCH_CUDA_ARCH_LIST has {entry!r}: this nvcc takes any of {allowed}, "
                "each with or without +PTX"
            )
        chosen.append(match[1] + match[2] + match[3].lower() + ("" if match[4] else "-real"))
    return chosen


def choose(requested: str, present: list[int], known: list[int]) -> list[str]:
    """In CMake's notation: 90 is machine code and PTX, and 90-real is machine code alone."""
    if chosen := _parse_list(requested, known):
        return chosen
    if present:
        # PTX serves a GPU that is newer than nvcc.
        numbers = {
            max((each for each in known if each <= gpu), default=known[0]) for gpu in present
        }
    else:
        # Machine code for x.0 runs on every x.y.
        numbers = {each for each in known if each == _OLDEST or (each > _OLDEST and each % 10 == 0)}
    *older, newest = sorted(numbers)
    return [*(f"{number}-real" for number in older), str(newest)]


def architectures(nvcc: str) -> list[str]:
    """Those of TORCH_CUDA_ARCH_LIST, or of this host's GPUs, or else all from sm_75 on."""
    known = sorted(map(int, re.findall(r"compute_(\d+)\b", _output_of(nvcc, "--list-gpu-arch"))))
    if not known:
        raise ValueError(f"{nvcc} --list-gpu-arch failed: set CUDA_HOME to CUDA 12 or newer")
    gpus = _output_of("nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader")
    present = [int(major + minor) for major, minor in re.findall(r"(\d+)\.(\d)", gpus)]
    return choose(os.environ.get("TORCH_CUDA_ARCH_LIST", ""), present, known)
