"""Builds the native code into the wheel.

The CPU kernels are always built. The module that faces torch is built too when the
interpreter that runs the install has a usable torch. Otherwise the first import builds it from the
sources, which the wheel carries for that, for later torch upgrades and for the CUDA kernels.
"""

import json
import os
import runpy
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).resolve().parent
BUILD_SCRIPT = ROOT / "cgx_py" / "_native" / "build.py"


def find_users_torch() -> dict[str, object] | None:
    # pip hides the user's packages from the build with these two variables alone.
    hidden = ("PYTHONPATH", "PYTHONNOUSERSITE")
    env = {name: value for name, value in os.environ.items() if name not in hidden}
    code = f"import runpy; runpy.run_path({str(BUILD_SCRIPT)!r}, run_name='__main__')"
    probe = subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, text=True)
    if probe.returncode != 0:
        print(f"cgx_py: the first import will finish the build ({probe.stderr.splitlines()[-1:]})")
        return None
    found: dict[str, object] = json.loads(probe.stdout.splitlines()[-1])
    return found


class BuildNative(build_ext):
    def run(self) -> None:
        if self.editable_mode or self.inplace:
            return  # importing from a checkout builds whatever is out of date
        build = runpy.run_path(str(BUILD_SCRIPT))
        native = Path(self.build_lib) / "cgx_py" / "_native_files"
        shutil.rmtree(native, ignore_errors=True)
        for source in build["source_files"](ROOT):
            copy = native / source.relative_to(ROOT)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(source, copy)

        shutil.copy(ROOT / "cgx_py" / "_run" / "startup" / "cgx_run.pth", self.build_lib)

        found = find_users_torch()
        target = build["Torch"](**found) if found else None
        with tempfile.TemporaryDirectory() as folder:
            build["compile_native"](ROOT, Path(folder), target)
            shutil.copy(Path(folder, "libcgx_core.a"), native / build["core_name"](ROOT))
            if target:
                shutil.copy(Path(folder, "_C.so"), native / build["module_name"](ROOT, target))


# The extension is only declared, so that the wheel is marked as platform-specific.
setup(ext_modules=[Extension("cgx_py._C", sources=[])], cmdclass={"build_ext": BuildNative})
