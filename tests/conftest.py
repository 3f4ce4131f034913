import os

import hypothesis
import pytest
import torch

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")
torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def no_cgx_variables(monkeypatch):
    for name in [name for name in os.environ if name.startswith("CGX_")]:
        monkeypatch.delenv(name)
