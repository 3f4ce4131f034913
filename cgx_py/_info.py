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


def _describe_value(variable: str, use: _C.Use, settings: _C.Settings) -> str:
    value = settings[variable]
    text = settings.codec.name if variable == "CGX_COMPRESSION_CODEC" else value.text
    if variable == "CGX_COMPRESSION_QUANTIZATION_BITS" and use != _C.Use.hook:
        text = str(settings.coding(2**63 - 1).bits)  # only the hook has auto
    return (text or "unset") + ("*" if value.source == _C.Source.environment else "")


def report() -> str:
    """Raises ValueError if a variable is bad."""
    uses = {use: read(use, {}) for use in (_C.Use.hook, _C.Use.call, _C.Use.backend)}
    rows = [["setting (* from the environment)", "hook", "all_reduce", "backend"]]
    for setting in _C.declarations:
        rows.append(
            [setting.variable, *(_describe_value(setting.variable, *each) for each in uses.items())]
        )
    return "\n".join(
        f"{name:42}{'  '.join(f'{v:10}' for v in rest)}".rstrip() for name, *rest in rows
    )
