"""Carries `cgx run`'s variables to the hosts on which DeepSpeed's launcher starts ranks.

That launcher exports only some variables, and quotes them too loosely for JSON. So ours travel
packed in one, which the first Python on each host unpacks. This must not import torch or cgx_py.
"""

from __future__ import annotations

import os
import sys
from typing import Any

_PACKED, _FOLDER = "_CGX_RUN_PACKED", os.path.dirname(__file__)


def _is_ours(name: str) -> bool:
    return name.startswith(("CGX_", "_CGX_RUN"))


def _without_folder(path: str) -> list[str]:
    return [entry for entry in path.strip().split(os.pathsep) if entry not in ("", _FOLDER)]


def unpack() -> None:
    for entry in filter(None, bytes.fromhex(os.environ.pop(_PACKED, "")).split(b"\0")):
        name, _, value = os.fsdecode(entry).partition("=")
        os.environ[name] = value


def export_through_deepspeed() -> None:
    """It exports PYTHONPATH for every job, and again if the user's .deepspeed_env has one."""
    runner: Any = sys.modules["deepspeed.launcher.multinode_runner"].MultiNodeRunner
    stock = runner.add_export

    def add_export(self: object, key: str, var: str) -> None:
        if key.split()[-1:] == ["PYTHONPATH"]:  # which may follow "export"
            var = os.pathsep.join([_FOLDER, *_without_folder(var)])
            names = set(filter(_is_ours, os.environ)) - {"CGX_HOST_ID"}
            ours = (f"{name}={os.environ[name]}" for name in names)
            stock(self, _PACKED, os.fsencode("\0".join(ours)).hex())
        stock(self, key, var)

    runner.add_export = add_export


def keep_out_of_deepspeed_env() -> None:
    """Accelerate appends its variables to that file, where ours would reach all later jobs too."""
    module: Any = sys.modules["accelerate.utils.environment"]
    if stock := getattr(module, "convert_dict_to_env_variables", None):

        def convert(current_env: dict[str, str]) -> Any:
            kept = {name: value for name, value in current_env.items() if not _is_ours(name)}
            if "PYTHONPATH" in kept:
                kept["PYTHONPATH"] = os.pathsep.join(_without_folder(kept["PYTHONPATH"]))
            return stock(kept)

        module.convert_dict_to_env_variables = convert
