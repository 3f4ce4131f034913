"""Chooses what to compile the CUDA kernels for, and knows where the result runs.

A GPU is given by its compute capability without the dot, such as 86. A target has NVRTC's name:
sm_86 is machine code, and compute_86 is PTX, which the driver compiles for any GPU from 8.6 on.
"""

import re
import subprocess
from collections.abc import Sequence

# Jetson's GPUs share no machine code with the others of their generation.
_JETSON = {72, 87, 88, 101}
_NAMED = {
    "turing": "7.5+PTX",
    "ampere": "8.0 8.6+PTX",
    "ada": "8.9+PTX",
    "hopper": "9.0+PTX",
    "blackwell": "10.0 12.0+PTX",
}


def dotted(gpu: int) -> str:
    return f"{gpu // 10}.{gpu % 10}"


def is_ptx(target: str) -> bool:
    return target.startswith("compute_")


def _runs_on(gpu: int, target: str) -> bool:
    match = re.fullmatch(r"(?:sm|compute)_(\d+)([af]?)", target)
    if not match or gpu < (number := int(match[1])):
        return False
    is_related = gpu // 10 == number // 10 and match[2] != "a" and not _JETSON & {gpu, number}
    return gpu == number or is_related or (is_ptx(target) and not match[2])


def running_on(gpu: int, targets: Sequence[str]) -> list[str]:
    """The best first: machine code, which needs no recent driver, and then the nearest."""
    fitting = (each for each in targets if _runs_on(gpu, each))
    return sorted(fitting, key=lambda each: (is_ptx(each), -int(re.sub(r"\D", "", each)), each))


def target_for(gpu: int, known: Sequence[int]) -> str:
    """`known` has the GPUs that NVRTC knows. PTX serves a newer generation."""
    targets = [f"{kind}_{each}" for each in known for kind in ("sm", "compute")]
    if fitting := running_on(gpu, targets):
        return fitting[0]
    raise ValueError(
        f"this GPU has compute capability {dotted(gpu)}, and torch's NVRTC compiles the kernels "
        f"for {dotted(min(known))} and newer: use a newer GPU, or a torch for an older CUDA"
    )


def parse_list(text: str, known: Sequence[int]) -> list[str]:
    """The targets of a TORCH_CUDA_ARCH_LIST."""
    targets = []
    for entry in filter(None, re.split(r"[\s;,'\"]+", text)):
        if entry.lower() in _NAMED:
            targets += parse_list(_NAMED[entry.lower()], known)
            continue
        match = re.fullmatch(r"(\d+)\.(\d)([af]?)(\+ptx)?", entry.lower())
        if not match or int(match[1] + match[2]) not in known:
            raise ValueError(
                f"TORCH_CUDA_ARCH_LIST has {entry!r}: this NVRTC takes any of "
                f"{' '.join(map(dotted, known))}, each with or without +PTX"
            )
        kinds = ("sm", "compute") if match[4] else ("sm",)
        targets += [f"{kind}_{match[1]}{match[2]}{match[3]}" for kind in kinds]
    return list(dict.fromkeys(targets))


def present_gpus() -> list[int]:
    """Asks the driver, which leaves CUDA uninitialized in this process."""
    command = ["nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader"]
    try:
        result = subprocess.run(command, capture_output=True, text=True, timeout=60, check=True)
    except (OSError, subprocess.SubprocessError):
        return []
    return [int(major + minor) for major, minor in re.findall(r"(\d+)\.(\d)", result.stdout)]
