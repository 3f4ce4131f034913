"""Asking NVIDIA's management library how the GPUs are joined, on a library built for the test."""

import sys

import pytest

from tests.support.ranks import run_command

NVML = """
#include <stdlib.h>
#include <string.h>
// GPUs with the same letter in ISLANDS are joined.
static char* islands;
int nvmlInit_v2(void) { return (islands = getenv("ISLANDS"))[0] == '!'; }
int nvmlShutdown(void) { return 0; }
int nvmlDeviceGetCount_v2(unsigned* count) { return *count = strlen(islands), 0; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, char** gpu) { return *gpu = islands + index, 0; }
int nvmlDeviceGetP2PStatus(char* one, char* other, int capability, int* status) {
  return *status = capability == 2 && *one != *other ? 5 : 0, 0;
}
"""
ASK = """
import os
from cgx_py._distributed import hosts
for os.environ["ISLANDS"] in ("aaaa", "aabb", "a", "!!"):
    hosts._nvlink_joins_all.cache_clear()
    print(hosts.has_nvlink())
"""


@pytest.mark.slow
def test_nvlink_must_join_every_pair(tmp_path):
    (tmp_path / "nvml.c").write_text(NVML)
    run_command("gcc", "-shared", "-fPIC", "nvml.c", "-o", "libnvidia-ml.so.1", cwd=tmp_path)
    answers = run_command(sys.executable, "-c", ASK, env={"LD_LIBRARY_PATH": str(tmp_path)}).stdout
    assert answers.split() == ["True", "False", "False", "False"]
