"""Finds the native module that fits this torch, and builds it into a cache if there is none."""

import fcntl
import importlib.util
import os
import sys
import tempfile
import time
from pathlib import Path
from types import ModuleType

from ._build import BuildError, Torch, compile_native, core_name, module_name

_PACKAGE = Path(__file__).resolve().parent
_SHIPPED = "_native_files"


def source_root() -> Path:
    """The folder of CMakeLists.txt: inside an installed package, or above a checkout's."""
    shipped = _PACKAGE / _SHIPPED
    return shipped if shipped.is_dir() else _PACKAGE.parent


def cache_folder() -> Path:
    if chosen := os.environ.get("TORCH_EXTENSIONS_DIR"):
        return Path(chosen) / "cgx_py"
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "cgx_py"


def _find_shipped(name: str) -> Path | None:
    # From a checkout's root, its cgx_py/ shadows the installed package, whose binaries may fit.
    packages = [_PACKAGE, *(Path(entry, "cgx_py") for entry in sys.path)]
    paths = (package / _SHIPPED / name for package in packages)
    return next((path for path in paths if os.path.isfile(path)), None)


def _say(message: str) -> None:
    print(f"cgx_py: {message}", file=sys.stderr, flush=True)


def _build(target: Path, torch: Torch, core: Path | None) -> None:
    _say(f"building the native module for torch {torch.version}; this takes about a minute, once")
    start = time.monotonic()
    with tempfile.TemporaryDirectory(dir=target.parent, prefix="build-") as folder:
        compile_native(source_root(), Path(folder), torch, core)
        os.replace(Path(folder, "_C.so"), target)
    _say(f"built {target} in {time.monotonic() - start:.0f} s")


def ensure_built(force: bool = False) -> Path:
    """Returns the module's path. Of several ranks that call this at once, one builds."""
    torch = Torch.installed()
    name = module_name(source_root(), torch)
    cached = cache_folder() / name
    if not force and (found := cached if os.path.isfile(cached) else _find_shipped(name)):
        return found
    try:
        cached.parent.mkdir(parents=True, exist_ok=True)
        lock = cached.with_suffix(".lock").open("w")
    except OSError as error:
        raise BuildError(
            f"cgx_py must build its native module for torch {torch.version}, and cannot write to "
            f"{cached.parent} ({error.strerror}): set TORCH_EXTENSIONS_DIR to a writable folder"
        ) from error
    with lock:
        # The system releases this lock when its holder dies, so a killed build blocks nobody.
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            _say("waiting for another process to build the native module")
            fcntl.flock(lock, fcntl.LOCK_EX)
        except OSError:
            pass  # no locks on this file system; parallel builds are wasteful but safe
        if force or not cached.is_file():
            _build(cached, torch, None if force else _find_shipped(core_name(source_root())))
    return cached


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
        _say(f"{path} does not load here ({error})")  # damaged, or built on a newer system
        return _import(ensure_built(force=True))
