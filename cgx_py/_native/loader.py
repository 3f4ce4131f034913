"""Finds the native module that fits this torch, and builds it into a cache if there is none."""

import contextlib
import fcntl
import importlib.util
import os
import sys
import tempfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType

from .build import BuildError, Torch, compile_native, core_name, module_name, source_files

_PACKAGE = Path(__file__).resolve().parent.parent
_SHIPPED = "_native_files"


class CacheError(BuildError):
    """The cache cannot be written."""


def source_root() -> Path:
    """The folder of CMakeLists.txt: inside an installed package, or above a checkout's."""
    shipped = _PACKAGE / _SHIPPED
    return shipped if shipped.is_dir() else _PACKAGE.parent


def cache_folder() -> Path:
    if chosen := os.environ.get("TORCH_EXTENSIONS_DIR"):
        return Path(chosen) / "cgx_py"
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "cgx_py"


def say(message: str) -> None:
    print(f"cgx_py: {message}\n", end="", file=sys.stderr, flush=True)  # in one write, for threads


def find_built(name: str) -> Path | None:
    # From a checkout's root, its cgx_py/ shadows the installed package, whose binaries may fit.
    packages = [_PACKAGE, *(Path(entry, "cgx_py") for entry in sys.path)]
    paths = [cache_folder() / name, *(package / _SHIPPED / name for package in packages)]
    return next(filter(os.path.isfile, paths), None)


def _version_of(path: Path) -> int | None:
    return path.stat().st_mtime_ns if os.path.isfile(path) else None


@contextlib.contextmanager
def _locked(target: Path, waiting: str = "") -> Iterator[None]:
    """Held by one process at a time, to make `target`. The others say `waiting`."""
    target.parent.mkdir(parents=True, exist_ok=True)
    with target.with_suffix(".lock").open("w") as lock:
        # The system releases this lock when its holder dies, so a killed build blocks nobody.
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            if waiting:
                say(waiting)
            fcntl.flock(lock, fcntl.LOCK_EX)
        except OSError:
            pass  # no locks on this file system; parallel builds are wasteful but safe
        yield


def make_once(target: Path, make: Callable[[Path], Path], waiting: str = "") -> None:
    """Replaces `target` by the file that `make(folder)` returns. Of ranks that call this at once,
    one does so, and the others say `waiting`."""
    rejected = _version_of(target)
    try:
        with _locked(target, waiting):
            if _version_of(target) in (rejected, None):
                with tempfile.TemporaryDirectory(dir=target.parent, prefix="build-") as folder:
                    os.replace(make(Path(folder)), target)
    except OSError as error:
        raise CacheError(
            f"cgx_py cannot make {target} ({error}): set TORCH_EXTENSIONS_DIR to a writable folder"
        ) from error


def _compile_changes(root: Path, folder: Path, torch: Torch) -> None:
    """For a checkout. Leaves _C.so in `folder`, and keeps the object files for the next time."""
    facts = torch, *map(os.environ.get, ("CXX", "CXXFLAGS", "CMAKE_CXX_COMPILER_LAUNCHER"))
    kept = cache_folder() / f"objects-{zlib.crc32(repr(facts).encode()):x}"
    with _locked(kept):
        # ninja goes by the files' times, which only a copy of our own makes reliable.
        for source in source_files(root):
            copy, text = kept / "sources" / source.relative_to(root), source.read_bytes()
            if not copy.exists() or copy.read_bytes() != text:
                copy.parent.mkdir(parents=True, exist_ok=True)
                copy.write_bytes(text)
        compile_native(kept / "sources", kept, torch)
        os.replace(kept / "_C.so", folder / "_C.so")


def ensure_built(force: bool = False) -> Path:
    """Returns the module's path."""
    root, torch = source_root(), Torch.installed()
    name = module_name(root, torch)
    if not force and (found := find_built(name)):
        return found

    def build(folder: Path) -> Path:
        say(f"building the native module for torch {torch.version}; it takes about a minute")
        if force or root.name == _SHIPPED:
            compile_native(root, folder, torch, None if force else find_built(core_name(root)))
        else:
            _compile_changes(root, folder, torch)
        return folder / "_C.so"

    make_once(cache_folder() / name, build, "waiting for another process to build the module")
    return cache_folder() / name


def _import(path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location("cgx_py._C", path)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def load() -> ModuleType:
    """Imports the native module as cgx_py._C."""
    path = ensure_built()
    try:
        return _import(path)
    except ImportError as error:
        say(f"{path} does not load here ({error})")  # damaged, or built on a newer system
        return _import(ensure_built(force=True))
