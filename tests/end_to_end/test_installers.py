"""Real installs into new environments, used from outside the checkout. They need PyPI."""

import concurrent.futures
import os
import shutil
import sys
import sysconfig
import venv
from pathlib import Path

import pytest
import torch

from tests.support.ranks import ROOT, run_command

pytestmark = [pytest.mark.slow, pytest.mark.long]

USE = """
import torch, torch.distributed as dist, cgx_py
dist.init_process_group("cgx", store=dist.HashStore(), rank=0, world_size=1)
cgx_py.all_reduce(torch.ones(100))
print(torch.__version__, cgx_py._C.__file__)
"""


def link_or_copy(source, target):
    try:
        os.link(source, target)
    except OSError:
        shutil.copy2(source, target)


class Environment:
    """A new virtual environment that already has this one's torch."""

    def __init__(self, folder):
        self.folder = folder
        venv.create(folder / "env", with_pip=True)
        self.python = folder / "env" / "bin" / "python"
        [self.site] = folder.glob("env/lib/*/site-packages")
        for entry in Path(sysconfig.get_path("purelib")).iterdir():
            own = entry.name.startswith(("cgx_", "__editable__", "cmake", "ninja", "pip"))
            if not own and not (self.site / entry.name).exists():
                # Not symbolic links: uv would not see them, and would write through them.
                if entry.is_dir():
                    shutil.copytree(entry, self.site / entry.name, copy_function=link_or_copy)
                else:
                    link_or_copy(entry, self.site / entry.name)

    def run(self, *command):
        env = {"PYTHONPATH": "", "TORCH_EXTENSIONS_DIR": str(self.folder / "cache")}
        env["CMAKE_BUILD_TYPE"] = "None"  # unoptimized kernels build much sooner
        return run_command(*command, env=env, cwd=self.folder, timeout=900)

    def use(self):
        """Returns the module's path and the messages."""
        result = self.run(self.python, "-c", USE)
        version, module = result.stdout.split()
        assert version == torch.__version__, "the install replaced torch"
        return Path(module), result.stderr


@pytest.fixture
def source(tmp_path):
    junk = shutil.ignore_patterns(".*", "build", "dist", "*.egg-info", "__pycache__")
    return shutil.copytree(ROOT, tmp_path / "source", ignore=junk)


def test_pip_from_a_git_url_builds_everything_at_install(source, tmp_path):
    git = ["git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init"], ["add", "."], ["commit", "-m", "test"]):
        run_command(*git, *command)
    environment = Environment(tmp_path)
    environment.run(environment.python, "-m", "pip", "install", f"git+file://{source}")
    module, messages = environment.use()
    assert environment.site in module.parents and "cgx_py:" not in messages

    # Only the installed .pth file reaches a Python whose PYTHONPATH has been replaced.
    script = 'PYTHONPATH=elsewhere "$0" -c "import sys, torch; print(*sys.modules)"'
    cgx = environment.python.with_name("cgx")
    done = environment.run(cgx, "run", "--", "bash", "-c", script, environment.python)
    assert "cgx_py" in done.stdout.split()

    # The checkout's own package shadows the installed one, and borrows its binary.
    shadowed = run_command(
        environment.python,
        "-c",
        USE,
        cwd=source,
        env={"PYTHONPATH": "", "XDG_CACHE_HOME": str(tmp_path), "TORCH_EXTENSIONS_DIR": ""},
    )
    assert shadowed.stdout.split()[1] == str(module)


def test_uv_with_a_wheel_made_from_the_sdist_builds_once_at_import(source, tmp_path):
    environment = Environment(tmp_path)
    uv = [sys.executable, "-m", "uv"]
    environment.run(*uv, "build", "--python", sys.executable, source)
    [wheel] = source.glob("dist/*.whl")
    environment.run(*uv, "pip", "install", "--python", environment.python, wheel)
    shutil.rmtree(source)
    with concurrent.futures.ThreadPoolExecutor() as pool:
        uses = list(pool.map(lambda _: environment.use(), range(3)))
    assert sum("building the native module" in messages for _, messages in uses) == 1
    module, messages = environment.use()
    assert tmp_path / "cache" in module.parents and "cgx_py:" not in messages
