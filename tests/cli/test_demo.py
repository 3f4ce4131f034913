"""`python -m cgx_py demo`."""

import re
import sys

import pytest

from cgx_py._cli.main import main
from tests.support.ranks import python


def test_demo():
    out = python("-m", "cgx_py", "demo", "--steps", 16, "--device", "cpu").stdout
    rows = re.findall(r"(exact|4 bits) +([\d.]+) +([\d.]+) MB +[\d.]+ s", out)
    (exact_loss, exact_sent), (loss, sent) = (map(float, row[1:]) for row in rows)
    assert exact_loss < 4 and loss == pytest.approx(exact_loss, rel=0.02)
    assert exact_sent > 7 * sent


def test_bad_bits_are_refused(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["cgx_py", "demo", "--bits", "9"])
    with pytest.raises(SystemExit, match='error: bits="9": expected 1 to 8'):
        main()
