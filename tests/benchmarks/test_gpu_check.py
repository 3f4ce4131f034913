"""benchmarks/gpu_check.py, with commands that stand in for those that need a GPU."""

import argparse
import importlib
import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.support.ranks import ROOT, run_command

RELEASED = ROOT / "tests" / "support" / "reports" / "gpu_check_format_1.json"
RELEASED_STAGES = """machine build kernel_benchmark allreduce_benchmark codec_tests memcheck
racecheck synccheck all_reduce_tests backend_tests hook_tests loop_tests codebook_tests
autocast_tests""".split()  # noqa: SIM905


@pytest.fixture
def gpu_check(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return importlib.import_module("gpu_check")


def read(path):
    return json.loads(path.read_text())


def kernel_row(share, bucket_us=99):
    row = {"codec": "maxmin", "bits": 4, "bucket_us": bucket_us}
    return row | {"encode/copy": share, "decode/copy": share - 0.01, "reduce/copy": 0.9}


def test_it_carries_on_and_reports_every_stage_in_the_released_format(gpu_check, tmp_path):
    def stage(name, code, seconds=60, writes_json=False):
        return gpu_check.Stage(name, [sys.executable, "-c", code], seconds, writes_json)

    rows = [kernel_row(0.85, bucket_us=100)]
    write = f"import json, sys; json.dump({{'rows': {rows}}}, open(sys.argv[2], 'w'))"
    skips = stage(
        "skips", "from benchmarks.harness.stages import cannot_run; cannot_run('no\\nmodel')"
    )
    groups = [
        [
            stage("fails", "raise SystemExit('why')"),
            stage("hangs", "import time; time.sleep(99)", 1.1),
            gpu_check.Stage("absent", [str(tmp_path / "no_such_tool")], 60),
        ],
        [stage("kernel_benchmark", write, writes_json=True), skips],
    ]
    assert not gpu_check.run([groups], 100, [gpu_check.Report(tmp_path / "out")], tmp_path / "log")
    report, released = read(tmp_path / "out"), read(RELEASED)
    stages = report["stages"]
    assert {name: each["status"] for name, each in stages.items()} == {
        "fails": "failed",
        "hangs": "timed out",
        "absent": "failed",
        "kernel_benchmark": "passed",
        "skips": "not run",
    }
    assert (stages["fails"]["output"], stages["skips"]["skipped"]) == ("why\n", "no model")
    assert "fails: why\n" in (tmp_path / "log").read_text()
    assert [check["met"] for check in report["targets"]] == [True, False, True, False]
    assert report.keys() >= released.keys() and report["version"] == released["version"]
    assert report["targets"][0].keys() >= released["targets"][0].keys()
    assert all(each.keys() >= released["stages"]["build"].keys() for each in stages.values())
    assert gpu_check.run([[[skips]]], 100, [])


def test_a_parts_stages_share_its_time(gpu_check, monkeypatch, tmp_path):
    monkeypatch.setattr(gpu_check, "PART_SECONDS", 3)
    build = gpu_check.Stage("build", ["sleep", "99"], 99)
    late, following = (gpu_check.Stage(name, ["true"], 99) for name in ("late", "following"))
    gpu_check.run([[[build], [late]], [[following]]], 99, [gpu_check.Report(tmp_path / "out")])
    statuses = [each["status"] for each in read(tmp_path / "out")["stages"].values()]
    assert statuses == ["timed out", "not run", "passed"]


def test_a_run_that_is_cut_off_still_tells_and_leaves_no_process(tmp_path):
    """The sanitizer is a script that hangs, and the folder has a report of the released format."""
    tool = tmp_path / "compute-sanitizer"
    tool.write_text("#!/bin/sh\necho $$\nexec sleep 99\n")
    tool.chmod(0o755)
    report = Path(shutil.copy(RELEASED, tmp_path / "gpu_check.json"))
    code = "import gpu_check as g; s = g.select; g.select = lambda *a: [s(*a)[0][1:]]; g.main()"
    command = [sys.executable, "-c", code, "--only", "memcheck", "--out", tmp_path]
    env = {**os.environ, "PATH": f"{tmp_path}:{os.environ['PATH']}"}
    with subprocess.Popen(command, cwd=ROOT / "benchmarks", env=env) as process:
        try:
            deadline = time.monotonic() + 30
            while not read(report).get("running", {}).get("memcheck", {}).get("output"):
                assert time.monotonic() < deadline and process.poll() is None
                time.sleep(0.05)
        finally:
            process.terminate()
        assert process.wait(30) == 143
    pid = int(read(report)["running"]["memcheck"]["output"])
    assert not Path(f"/proc/{pid}").exists()
    assert (tmp_path / "gpu_check.log").read_text() == f"memcheck: {pid}\n"
    earlier = read(RELEASED)["stages"]
    del earlier["memcheck"]
    assert read(report)["stages"] == earlier


def test_the_released_flags(tmp_path):
    script = [sys.executable, ROOT / "benchmarks" / "gpu_check.py"]
    flags = ["--json", "out", "--seconds", 0, "--only", *RELEASED_STAGES]
    assert run_command(*script, *flags, cwd=tmp_path, check=False).returncode == 1
    statuses = {name: each["status"] for name, each in read(tmp_path / "out")["stages"].items()}
    assert statuses == dict.fromkeys(RELEASED_STAGES, "not run")
    assert os.listdir(tmp_path) == ["out"]

    (tmp_path / "gpu_check.json").write_text("[]")
    for flags, words in (
        (["--out", "."], "gpu_check.json is no report of format 1"),
        (["--out", "out"], "--out out: File exists"),
        (["--only", "smoke", "--model", "gpt2"], "--model gpt2 is for the stage finetune"),
        (["--seconds", "nan"], "--seconds nan: expected"),
    ):
        assert words in run_command(*script, *flags, cwd=tmp_path, check=False).stderr


def test_any_stage_can_run_alone_after_the_build(gpu_check):
    def chosen(*names):
        return list(gpu_check.stages_of(*gpu_check.select(gpu_check.plan(), names)))

    assert chosen(*gpu_check.plan())[:4] == ["machine", "build", "smoke", "kernel_benchmark"]
    assert chosen("smoke") == ["build", "smoke"] and chosen("machine") == ["machine"]
    assert chosen("racecheck", "training") == ["build", "finetune", "fsdp_benchmark", "racecheck"]


def test_targets_follow_the_dtype_and_leave_out_times_on_a_shared_gpu(gpu_check):
    def judge(stage, rows):
        checks = gpu_check.judge({stage: {"results": {"rows": rows}}})
        return [check["met"] for check in checks]

    assert judge("kernel_benchmark_unaligned", [kernel_row(0.7)]) == [False, False, True, True]
    assert judge("kernel_benchmark_bf16_unaligned", [kernel_row(0.7)]) == [True, False, True, True]
    with_sum = kernel_row(0.9) | {"sum/copy": 0.5, "pair_us": 100}
    assert judge("kernel_benchmark", [with_sum]) == [True, True, True, False, True, False]
    rows = [
        {"size": 256 << 20, "method": method, "time_us": time_us, "wire_bytes": sent}
        for method, time_us, sent in (("nccl", 9, 32), ("bf16 hook", 4, 16), ("maxmin 4", 3, 5))
    ]
    for shares_gpu, expected in ((True, [False]), (False, [False, True, False])):
        marked = [row | {"shares_gpu": shares_gpu} for row in rows]
        assert judge("allreduce_benchmark", marked) == expected


def test_native_links_need_a_gpu_each_and_get_no_socket_variables(gpu_check, monkeypatch, capsys):
    launch = importlib.import_module("harness.launch")
    args = argparse.Namespace(ranks=None, device="cuda", link=None, native_links=True)
    monkeypatch.setattr(launch.torch.cuda, "device_count", lambda: 1)
    with pytest.raises(SystemExit, match="77"):
        launch._ranks_on_native_links(None, args)
    assert "a GPU for each of 2 ranks, and found 1" in capsys.readouterr().err
    monkeypatch.setattr(launch.torch.cuda, "device_count", lambda: 4)
    args.ranks = launch._ranks_on_native_links(None, args)
    assert launch._rank_environment(1, args) == {"RANK": "1", "WORLD_SIZE": "4"}
    args.native_links = False
    env = launch._rank_environment(1, args)
    assert env["CGX_HOST_ID"] == env["NCCL_HOSTID"] == "rank1"


@pytest.mark.long
def test_it_selects_every_test_that_runs_on_a_gpu(gpu_check):
    def collected(*selection):
        command = ["-m", "pytest", "--collect-only", "-q", "--device", "cuda", *selection]
        out = run_command(sys.executable, *command, env={"PYTEST_ADDOPTS": ""}).stdout
        return {line for line in out.splitlines() if "::" in line}

    stages = gpu_check.stages_of(*gpu_check.plan().values()).values()
    paths = {part for stage in stages for part in stage.command if part.startswith("tests/")}
    assert collected(*(path for path in paths if "::" not in path)) == collected() != set()
