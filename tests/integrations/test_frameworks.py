"""The callbacks and `register`, on the real packages."""

import importlib.util
import re
import sys
from pathlib import Path

import pytest

from tests.support.deepspeed import needs_deepspeed
from tests.support.ranks import ROOT, torchrun


def require(*packages):
    if not all(map(importlib.util.find_spec, packages)):
        pytest.skip('needs pip install ".[frameworks]"')


@pytest.mark.parametrize("part", ["others", pytest.param("fsdp1", marks=pytest.mark.long)])
def test_each_framework_sends_fewer_bytes_logs_and_resumes_bit_for_bit(part, tmp_path):
    require("lightning", "accelerate", "transformers", "vector_quantize_pytorch")
    two_hosts = ["--no-python", "bash", "-c", 'CGX_HOST_ID=$RANK exec "$@"', "-", sys.executable]
    torchrun(*two_hosts, Path(__file__).with_name("frameworks.py"), tmp_path, part)


@pytest.mark.slow
@pytest.mark.long
def test_the_fine_tuning_example():
    require("accelerate", "transformers")
    out = torchrun(ROOT / "examples" / "finetune_trainer.py", "--steps", 4, timeout=400).stdout
    before, after, ratio = re.search(r"([\d.]+) before, ([\d.]+) after; ([\d.]+)x", out).groups()
    assert float(after) < float(before) and float(ratio) > 7


@pytest.mark.slow
@pytest.mark.long
@needs_deepspeed
def test_both_callbacks_under_deepspeed(tmp_path):
    require("lightning", "accelerate", "transformers")
    torchrun(Path(__file__).with_name("with_deepspeed.py"), tmp_path, timeout=300)
