"""Builds, tests and measures the CUDA path on this machine, and writes one JSON report.

It needs a checkout, torch, nvcc, cmake, ninja, numpy, pytest and hypothesis, but no network and no
install. One GPU is enough. A stage that fails or runs out of time does not stop the others.
"""

import argparse
import concurrent.futures
import contextlib
import dataclasses
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
# Raise this when a field changes its meaning; docs/benchmarks.md describes the fields.
FORMAT_VERSION = 1

_MACHINE = """
import torch
print(torch.__version__, "CUDA", torch.version.cuda, "NCCL", torch.cuda.nccl.version())
print(torch.cuda.device_count(), "x", torch.cuda.get_device_properties(0))
"""


@dataclasses.dataclass
class Stage:
    name: str
    command: list[str]
    seconds: int
    writes_json: bool = False


def _sanitizer() -> str:
    homes = [os.environ.get("CUDA_HOME", "/usr/local/cuda")]
    folders = [*os.get_exec_path(), *(f"{home}/bin" for home in homes)]
    return shutil.which("compute-sanitizer", path=os.pathsep.join(folders)) or "compute-sanitizer"


def plan() -> list[list[Stage]]:
    """The stages of one inner list run at once. Benchmarks come early and run alone."""

    def script(name: str, *arguments: str) -> list[str]:
        return [sys.executable, f"benchmarks/{name}.py", *arguments]

    def tests(*selection: str) -> list[str]:
        options = ["-q", "--tb=short", "-p", "no:cacheprovider", "--device", "cuda"]
        return [sys.executable, "-m", "pytest", *options, *selection]

    def sanitize(tool: str) -> Stage:
        # torch's own allocator would hide an overrun inside its large blocks.
        command = ["env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1", _sanitizer(), "--tool", tool]
        command += ["--error-exitcode", "1", "--kernel-name", "kns=cgx"]
        small_cases = "tests/codec/test_format.py::test_small_cases_of_every_path"
        return Stage(tool, [*command, *tests(small_cases)], 120)

    # The 4 KiB row shows the latency that ranks add by taking turns on one GPU.
    sizes = ["-b", "4K", "-e", "256M", "-f", "256", "-n", "4", "-w", "1"]
    return [
        [
            Stage("machine", [sys.executable, "-c", _MACHINE], 60),
            Stage("build", [sys.executable, "-m", "cgx_py", "build"], 200),
        ],
        [Stage("kernel_benchmark", script("cuda_kernels", "--bits", "4", "2", "8"), 50, True)],
        [Stage("allreduce_benchmark", script("allreduce", "--device", "cuda", *sizes), 80, True)],
        # Apart from the ranks, whose waiting NCCL kernels would slow every synchronization.
        [
            Stage("codec_tests", tests("tests/codec"), 120),
            *map(sanitize, ("memcheck", "racecheck", "synccheck")),
        ],
        [
            Stage("all_reduce_tests", tests("tests/collective"), 300),
            Stage("backend_tests", tests("tests/backend", "tests/watch", "tests/test_gpu.py"), 300),
            Stage("hook_tests", tests("tests/test_hook.py", "tests/tuning"), 300),
            Stage("loop_tests", tests("tests/loops"), 300),
            Stage("codebook_tests", tests("tests/codebooks"), 300),
            Stage("autocast_tests", tests("tests/test_amp.py"), 300),
        ],
    ]


def _execute(command: list[str], seconds: float, log: Path) -> str:
    if seconds < 1:
        return "not run"
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    env = {**os.environ, "PYTHONPATH": path, "PYTHONUNBUFFERED": "1"}
    with log.open("w") as output:
        process = subprocess.Popen(
            command, cwd=ROOT, env=env, stdout=output, stderr=output, start_new_session=True
        )
    try:
        return "passed" if process.wait(seconds) == 0 else "failed"
    except subprocess.TimeoutExpired:
        return "timed out"
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # the stage and the ranks that it started
        process.wait()


def run_stage(stage: Stage, deadline: float) -> dict[str, Any]:
    start = time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        log, results = Path(folder, "log"), Path(folder, "results.json")
        command = stage.command + (["--json", str(results)] if stage.writes_json else [])
        status = _execute(command, min(stage.seconds, deadline - start), log)
        outcome = {
            "status": status,
            "seconds": round(time.monotonic() - start, 1),
            "command": stage.command,
            "output": log.read_text(errors="replace")[-20000:] if log.exists() else "",
            "results": json.loads(results.read_text()) if results.exists() else None,
        }
    print(f"{stage.name:28}{status:10}{outcome['seconds']:6} s", flush=True)
    return outcome


def judge(stages: dict[str, Any]) -> list[dict[str, object]]:
    """The project's targets, which are set for an H100: 256 MiB of fp32 at 4 bits."""

    def rows(name: str) -> list[dict[str, Any]]:
        found: list[dict[str, Any]] = (stages.get(name, {}).get("results") or {}).get("rows", [])
        return found

    checks = []
    for row in (row for row in rows("kernel_benchmark") if row["bits"] == 4):
        for name in ("encode/copy", "decode/copy", "reduce/copy"):
            checks.append((f"{row['codec']} {name} >= 0.8", row[name], row[name] >= 0.8))
        checks.append((f"{row['codec']} bucket_us < 100", row["bucket_us"], row["bucket_us"] < 100))
    times = {
        row["method"]: row["time_us"]
        for row in rows("allreduce_benchmark")
        if row["size"] == 256 << 20
    }
    for method in sorted({"hadamard 4", "maxmin 4"} & set(times)):
        for peer, least in (("nccl", 3), ("bf16 hook", 1.5)):
            ratio = times[peer] / times[method]
            checks.append((f"{method} against {peer} >= {least}", ratio, ratio >= least))
    return [{"target": name, "measured": value, "met": met} for name, value, met in checks]


def run(groups: list[list[Stage]], seconds: float, path: Path) -> bool:
    """Returns whether every stage passed. The report is rewritten as stages end."""
    deadline = time.monotonic() + seconds
    stages: dict[str, Any] = {}
    for group in groups:
        with concurrent.futures.ThreadPoolExecutor(len(group)) as pool:
            outcomes = pool.map(lambda stage: run_stage(stage, deadline), group)
            for stage, outcome in zip(group, outcomes, strict=True):
                stages[stage.name] = outcome
                report = {"version": FORMAT_VERSION, "benchmark": "gpu_check", "stages": stages}
                path.write_text(json.dumps({**report, "targets": judge(stages)}, indent=1))
    for check in judge(stages):
        print(
            f"{check['target']:40}{check['measured']:8.2f}  {'met' if check['met'] else 'MISSED'}"
        )
    print(f"The report is in {path}")
    return all(outcome["status"] == "passed" for outcome in stages.values())


def main() -> None:
    groups = plan()
    names = [stage.name for group in groups for stage in group]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path, default="gpu_check.json", help="default: %(default)s")
    parser.add_argument("--seconds", type=float, default=465, help="in all; default: %(default)s")
    parser.add_argument(
        "--only", nargs="+", choices=names, default=names, metavar="STAGE", help=", ".join(names)
    )
    args = parser.parse_args()
    if args.json.is_dir() or not os.access(args.json.parent, os.W_OK):
        parser.error(f"cannot write {args.json}: name a file in a writable folder")
    chosen = [[stage for stage in group if stage.name in args.only] for group in groups]
    sys.exit(0 if run([group for group in chosen if group], args.seconds, args.json) else 1)


if __name__ == "__main__":
    main()
