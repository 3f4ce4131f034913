"""Describes the build and the settings in effect."""

import platform

import torch

from . import _C, __version__, _cuda
from ._settings import read


def describe_build() -> dict[str, str]:
    best, *others = _C.supported_isas()
    return {
        "cgx_py": f"{__version__}, wire format {_C.wire_version}",
        "torch": torch.__version__,
        "python": f"{platform.python_version()} on {platform.system()} {platform.machine()}",
        "module": _C.__file__,
        "CPU kernels": best + (f" (also runs {', '.join(others)})" if others else ""),
        "CUDA kernels": _cuda.describe(),
    }


def _describe_value(variable: str, settings: _C.Settings) -> str:
    value = settings[variable]
    text = settings.codec.name if variable == "CGX_COMPRESSION_CODEC" else value.text
    return (text or "unset") + ("*" if value.source == _C.Source.environment else "")


def report() -> str:
    """Raises ValueError if a variable is bad."""
    uses = [read(use, {}) for use in (_C.Use.hook, _C.Use.call, _C.Use.backend)]
    rows = [["setting (* from the environment)", "hook", "all_reduce", "backend"]]
    for setting in _C.declarations:
        given = uses[0][setting.variable].source == _C.Source.environment
        if setting.support == _C.Support.full or given:
            rows.append(
                [setting.variable, *(_describe_value(setting.variable, use) for use in uses)]
            )
    return "\n".join(
        f"{name:42}{'  '.join(f'{v:10}' for v in rest)}".rstrip() for name, *rest in rows
    )
