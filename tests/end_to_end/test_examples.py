"""The examples run and learn."""

import re

import pytest

from tests.support.ranks import ROOT, torchrun


def test_example():
    out = torchrun(ROOT / "examples" / "train_ddp.py", "--steps", 50).stdout
    first, last = (tuple(map(float, row)) for row in re.findall(r"loss ([\d.]+) +([\d.]+)x", out))
    assert last[0] < first[0] / 2 and last[1] > 7


@pytest.mark.long
def test_vqvae_example(tmp_path):
    picture = tmp_path / "out.png"
    out = torchrun(ROOT / "examples" / "vqvae.py", "--steps", 40, "--picture", picture).stdout
    error, used, ratio = re.search(r"error ([\d.]+), (\d+) of .* ([\d.]+)x", out).groups()
    assert float(error) < 0.03 and int(used) > 50 and float(ratio) > 6  # the mean colour has 0.11
    assert picture.read_bytes().startswith(b"\x89PNG")


@pytest.mark.long
def test_wgan_example(tmp_path):
    picture = tmp_path / "out.png"
    out = torchrun(ROOT / "examples" / "wgan_gp.py", "--steps", 200, "--picture", picture).stdout
    first, *_, last = (tuple(map(int, row)) for row in re.findall(r"(\d+)% on (\d) blobs", out))
    assert first == (0, 0) and last[0] > 15 and last[1] >= 7
    assert picture.read_bytes().startswith(b"\x89PNG")


@pytest.mark.long
def test_diloco_example():
    out = torchrun(ROOT / "examples" / "diloco.py", "--steps", 50).stdout
    first, last = (tuple(map(float, row)) for row in re.findall(r"loss ([\d.]+) +([\d.]+) MB", out))
    assert last[0] < first[0] / 2 and last[1] - first[1] < 5 * first[1] / 10


@pytest.mark.long
def test_muon_example():
    def last_loss(**env):
        script = ROOT / "examples" / "sharded_muon.py"
        done = torchrun(script, "--steps", 50, "--pretend-hosts", env=env)
        return float(re.findall(r"loss ([\d.]+)", done.stdout)[-1]), done.stderr

    (loss, log), (exact, _) = last_loss(CGX_LOG_LEVEL="INFO"), last_loss(CGX_DISABLE="1")
    assert loss < 2.5 and loss == pytest.approx(exact, rel=0.02) and loss != exact
    assert float(re.search(r"([\d.]+)x fewer", log)[1]) > 2


@pytest.mark.long
def test_lora_example():
    pytest.importorskip("peft")
    script = ROOT / "examples" / "finetune_lora_fsdp.py"
    out = torchrun(script, "--steps", 6, "--pretend-hosts", timeout=400).stdout
    before, after, ratio = re.search(r"([\d.]+) before, ([\d.]+) after; ([\d.]+)x", out).groups()
    assert float(after) < float(before) and float(ratio) > 8
