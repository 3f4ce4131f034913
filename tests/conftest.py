import os
import subprocess
import tempfile

import hypothesis
import pytest
import torch

pytest.register_assert_rewrite("tests.support")

from tests.support import devices  # noqa: E402

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")
torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def no_cgx_variables(monkeypatch):
    for name in [name for name in os.environ if name.startswith("CGX_")]:
        monkeypatch.delenv(name)


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="cuda runs the tests marked any_device or gpu")
    parser.addoption("--jitter", action="store_true", help="delays threads at random, for races")


@pytest.hookimpl(tryfirst=True)
def pytest_cmdline_main(config):
    """Much of a test is one process starting or waiting, so the suite runs several at once."""
    option = config.option
    is_whole = not option.file_or_dir and getattr(option, "device", "") == "cpu"
    if (
        is_whole
        and getattr(option, "numprocesses", 0) is None
        and not hasattr(config, "workerinput")
    ):
        option.numprocesses, option.dist = min(os.cpu_count(), 4), "worksteal"


def pytest_configure(config):
    os.environ[devices.VARIABLE] = config.getoption("device")
    if config.getoption("jitter") and not hasattr(config, "workerinput"):
        folder = tempfile.TemporaryDirectory()
        config.add_cleanup(folder.cleanup)
        source, library = config.rootpath / "tests/support/native/jitter.cpp", f"{folder.name}/j.so"
        subprocess.run(["g++", "-O2", "-shared", "-fPIC", source, "-o", library], check=True)
        os.environ["LD_PRELOAD"] = library  # for every process that a test starts


def pytest_collection_modifyitems(config, items):
    def wanted(item):
        if item.get_closest_marker("gpu"):
            return devices.kind() == "cuda"
        return devices.kind() == "cpu" or item.get_closest_marker("any_device")

    config.hook.pytest_deselected(items=[item for item in items if not wanted(item)])
    items[:] = filter(wanted, items)
