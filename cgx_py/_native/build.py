"""Compiles the native code with CMake and ninja, and names the results.

A binary's name holds a hash of all that it depends on, so a mismatched one is never found.
setup.py runs this file on its own: it must import nothing else from the package.
"""

import contextlib
import dataclasses
import hashlib
import importlib
import json
import os
import platform
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

OLDEST_TORCH = (2, 11)


class BuildError(ImportError):
    """The native code is missing and could not be built. The message says what to do."""


@dataclasses.dataclass(frozen=True)
class Torch:
    """The torch and the Python that a module is built for."""

    version: str
    commit: str
    cuda: str | None
    config: str
    cxx11_abi: bool
    python_abi: str
    folder: str
    python_include: str

    @classmethod
    def installed(cls) -> "Torch":
        import torch

        release = tuple(int(part) for part in re.findall(r"\d+", torch.__version__)[:2])
        if release < OLDEST_TORCH:
            oldest = ".".join(map(str, OLDEST_TORCH))
            raise BuildError(
                f"cgx_py needs torch {oldest} or newer, and found {torch.__version__}: "
                f'upgrade it with pip install "torch>={oldest}"'
            )
        if not torch.distributed.is_available():
            raise BuildError(
                f"torch {torch.__version__} was built without torch.distributed: "
                "install a build that has it, such as PyPI's"
            )
        return cls(
            version=str(torch.__version__),
            commit=torch.version.git_version,
            cuda=torch.version.cuda,
            config=f"hip {torch.version.hip} debug {torch.version.debug}",
            cxx11_abi=bool(torch.compiled_with_cxx11_abi()),
            python_abi=sysconfig.get_config_var("SOABI"),
            folder=str(Path(torch.__file__).parent),
            python_include=sysconfig.get_path("include"),
        )


def source_files(root: Path) -> list[Path]:
    sources = (path for path in (root / "csrc").rglob("*") if path.suffix in (".h", ".cpp", ".cuh"))
    return [root / "CMakeLists.txt", *sorted(sources)]


def with_includes(root: Path, names: list[str]) -> dict[str, str]:
    """The texts of these files of csrc/, and of all that they include there."""
    texts: dict[str, str] = {}
    while names:
        if (name := names.pop()) not in texts:
            texts[name] = (root / "csrc" / name).read_text(encoding="utf-8")
            names += re.findall(r'^#include "(.+)"', texts[name], re.MULTILINE)
    return dict(sorted(texts.items()))


def _digest(root: Path, *facts: object) -> str:
    """Leaves out the CUDA kernels, which are compiled apart."""
    units = [path.relative_to(root / "csrc").as_posix() for path in root.glob("csrc/**/*.cpp")]
    sources = (root / "CMakeLists.txt").read_bytes(), with_includes(root, units)
    return hashlib.sha256(repr((platform.machine(), *facts, sources)).encode()).hexdigest()[:16]


def core_name(root: Path) -> str:
    return f"libcgx_core-{_digest(root)}.a"


def module_name(root: Path, torch: Torch) -> str:
    *facts, _, _ = dataclasses.astuple(torch)  # its two folders may move
    return f"_C-torch{torch.version}-{_digest(root, *facts)}.so"


def find_tool(name: str) -> str:
    # This environment's scripts are not on PATH unless it was activated.
    folders = [sysconfig.get_path("scripts"), *os.get_exec_path()]
    with contextlib.suppress(ImportError, AttributeError):  # pip install --user or --target
        package = importlib.import_module(name)
        folders.append(package.CMAKE_BIN_DIR if name == "cmake" else package.BIN_DIR)
    found = shutil.which(name, path=os.pathsep.join(folders))
    if found is None:
        raise BuildError(
            f"cgx_py needs {name} to build: run {sys.executable} -m pip install {name}"
        )
    return found


def compile_native(root: Path, folder: Path, torch: Torch | None, core: Path | None = None) -> None:
    """Leaves libcgx_core.a in `folder`, unless `core` supplies it, and _C.so if given a torch."""
    cmake = find_tool("cmake")
    options = {"CGX_PREBUILT_CORE": str(core or ""), "CMAKE_MAKE_PROGRAM": find_tool("ninja")}
    if torch:
        options["CGX_TORCH_DIR"] = torch.folder
        options["CGX_PYTHON_INCLUDE"] = torch.python_include
        options["CGX_CXX11_ABI"] = str(int(torch.cxx11_abi))
    flags = [f"-D{name}={value}" for name, value in options.items()]
    for command in (
        [cmake, "-G", "Ninja", "-S", str(root), "-B", str(folder), *flags],
        [cmake, "--build", str(folder)],
    ):
        result = subprocess.run(
            command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        )
        if result.returncode != 0:
            raise BuildError(
                f"{' '.join(command)}\n{result.stdout[-8000:]}\n"
                "cgx_py could not build its native code; the compiler's output is above. It needs "
                "GCC 11 or Clang 14 or newer (CXX chooses one) and Python's headers. On Debian or "
                "Ubuntu: apt install g++ python3-dev. Then run: python -m cgx_py build"
            )


if __name__ == "__main__":
    print(json.dumps(dataclasses.asdict(Torch.installed())))
