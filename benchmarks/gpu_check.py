"""Builds, tests and measures the CUDA path on this machine, the most telling stages first.

It needs a checkout, torch, cmake, ninja, numpy, pytest and hypothesis, but no network and no
install. One GPU is enough. The stages form parts, each of which ends within 5 minutes, build
included. A stage that fails or runs out of time does not stop the others.
"""

import argparse
import json
import math
import os
import shutil
import signal
import sys
import time
from collections.abc import Collection
from pathlib import Path

from harness.gpu_targets import judge
from harness.stages import Outcome, Stage, run_together

# Raise this when a field changes its meaning; docs/gpu_check.md describes the fields.
FORMAT_VERSION = 1
# Five minutes, less the time to end what still runs.
PART_SECONDS = 295

_MACHINE = """
import torch
print("torch", torch.__version__, "CUDA", torch.version.cuda)
print(torch.cuda.device_count(), "x", torch.cuda.get_device_properties(0))
print("NCCL", torch.cuda.nccl.version())
"""

# A part's groups run in turn, and the stages of a group at once.
Part = list[list[Stage]]


def _sanitizer() -> str:
    homes = [os.environ.get("CUDA_HOME", "/usr/local/cuda")]
    folders = [*os.get_exec_path(), *(f"{home}/bin" for home in homes)]
    return shutil.which("compute-sanitizer", path=os.pathsep.join(folders)) or "compute-sanitizer"


def _benchmark(name: str, seconds: int, script: str, options: str, *variables: str) -> list[Stage]:
    """A group of one, since a benchmark must have the GPU to itself."""
    command = [sys.executable, f"benchmarks/{script}.py", *options.split()]
    return [Stage(name, ["env", *variables, *command] if variables else command, seconds, True)]


def _tests(name: str, *selection: str) -> Stage:
    # With -v, the log of a stage that is cut off still names each test that failed.
    options = ["-v", "--tb=short", "-p", "no:cacheprovider", "--device", "cuda"]
    options += ["-m", "not slow and not sanitized"]  # with those that CI leaves to its long run
    return Stage(name, [sys.executable, "-m", "pytest", *options, *selection], PART_SECONDS)


def _files(folder: str, *names: str) -> list[str]:
    return [f"tests/{folder}/test_{name}.py" for name in names]


def _sanitize(tool: str) -> Stage:
    # torch's own allocator would hide an overrun inside its large blocks.
    command = ["env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1", _sanitizer(), "--tool", tool]
    command += ["--error-exitcode", "1", "--kernel-name", "kns=cgx"]
    tests = _tests(tool, "tests/csrc/codec/test_format.py::test_small_cases_of_every_path")
    return Stage(tool, command + tests.command, tests.seconds)


def plan() -> dict[str, Part]:
    cgx_py = [sys.executable, "-m", "cgx_py"]
    # The 4 KiB row shows the latency that ranks add by taking turns on one GPU.
    sizes = "--device cuda -b 4K -e 256M -f 256 -n 4 -w 1"
    own_links, bf16, unaligned = f"{sizes} --native-links", "-d bfloat16", "--offset 1"
    return {
        "basics": [
            [
                Stage("machine", [sys.executable, "-c", _MACHINE], 60),
                Stage("build", [*cgx_py, "build"], 235),
            ],
            [Stage("smoke", [*cgx_py, "info", "--check", "--device", "cuda"], 120, True)],
        ],
        "kernels": [
            _benchmark("kernel_benchmark", 60, "cuda_kernels", "--bits 4 2 8"),
            _benchmark("kernel_benchmark_bf16", 60, "cuda_kernels", bf16),
            _benchmark("kernel_benchmark_unaligned", 60, "cuda_kernels", unaligned),
            _benchmark(
                "kernel_benchmark_bf16_unaligned", 60, "cuda_kernels", f"{bf16} {unaligned}"
            ),
            _benchmark("kernel_benchmark_fp16", 60, "cuda_kernels", "-d half"),
            _benchmark("kernel_benchmark_precondition", 60, "cuda_kernels", "--precondition"),
        ],
        "links": [
            _benchmark("allreduce_benchmark", 120, "allreduce", sizes),
            _benchmark("native_benchmark", 80, "allreduce", own_links),
            _benchmark(
                "native_benchmark_coded", 80, "allreduce", own_links, "CGX_INTRA_COMPRESS=1"
            ),
        ],
        "training": [
            _benchmark("finetune", 175, "finetune", "--device cuda"),
            _benchmark("fsdp_benchmark", 120, "fsdp_step", "--device cuda --steps 10"),
        ],
        "tests": [
            [
                _tests("all_reduce_tests", "tests/csrc/collective"),
                _tests(
                    "backend_tests", "tests/csrc/backend", "tests/csrc/monitor", "tests/distributed"
                ),
                _tests(
                    "hook_tests",
                    *_files("parallel", "ddp"),
                    *_files("compression", "auto", "errors", "used_rows"),
                ),
                _tests(
                    "loop_tests",
                    *_files("parallel", "ddp_modes", "fsdp2", "several_models"),
                    *_files("compression", "checkpoints", "feedback", "policy"),
                ),
                _tests(
                    "adam_tests",
                    *_files("end_to_end", "adam"),
                    *_files("compression", "precondition"),
                ),
                _tests("weight_tests", *_files("parallel", "sharded_weights", "averager")),
                _tests("sharding_tests", *_files("parallel", "fsdp1", "collectives", "broadcasts")),
                _tests("codebook_tests", "tests/vq"),
                _tests("autocast_tests", "tests/parallel/test_amp.py"),
            ]
        ],
        # Apart from the ranks, whose waiting NCCL kernels would slow every synchronization.
        "sanitizers": [
            [
                _tests("codec_tests", "tests/csrc/codec"),
                *map(_sanitize, ("memcheck", "racecheck", "synccheck")),
            ]
        ],
    }


def stages_of(*parts: Part) -> dict[str, Stage]:
    return {stage.name: stage for part in parts for group in part for stage in group}


def select(parts: dict[str, Part], names: Collection[str]) -> list[Part]:
    """The named stages and parts. If they need the build, it counts against the first's time."""
    chosen = []
    for title, part in parts.items():
        groups = [
            [each for each in group if title in names or each.name in names] for group in part
        ]
        if any(groups):
            chosen.append([group for group in groups if group])
    if "build" not in stages_of(*chosen) and stages_of(*chosen).keys() != {"machine"}:
        chosen[0].insert(0, [stages_of(*parts.values())["build"]])
    return chosen


class Report:
    """A JSON file that is whole at every moment."""

    def __init__(self, path: Path, earlier: dict[str, Outcome] | None = None) -> None:
        self.path, self.stages = path, dict(earlier or {})

    @classmethod
    def continued(cls, path: Path) -> "Report":
        """Keeps the stages of earlier runs. Raises ValueError if the file is something else."""
        if not path.exists():
            return cls(path)
        try:
            old = json.loads(path.read_text())
            if (old["benchmark"], old["version"]) == ("gpu_check", FORMAT_VERSION):
                return cls(path, old["stages"])
        except (ValueError, KeyError, TypeError):
            pass
        raise ValueError(f"{path} is no report of format {FORMAT_VERSION}: move it away")

    def update(self, ended: dict[str, Outcome], running: dict[str, Outcome]) -> None:
        self.stages = {
            name: outcome for name, outcome in (self.stages | ended).items() if name not in running
        }
        report = {"version": FORMAT_VERSION, "benchmark": "gpu_check", "stages": self.stages}
        report |= {"running": running, "targets": judge(self.stages | running)}
        unfinished = Path(f"{self.path}.part")
        unfinished.write_text(json.dumps(report, indent=1))
        unfinished.replace(self.path)


def run(parts: list[Part], seconds: float, reports: list[Report], log: Path | None = None) -> bool:
    """Returns whether every stage passed or was skipped."""
    outcomes: dict[str, Outcome] = {}

    def record(ended: dict[str, Outcome], running: dict[str, Outcome]) -> None:
        for report in reports:
            report.update(ended, running)
        outcomes.update(ended)
        for name, outcome in ended.items():
            status = "skipped" if "skipped" in outcome else outcome["status"]
            last_line = outcome["output"].strip().rpartition("\n")[2]
            why = "" if status == "passed" else last_line[:300]
            print(f"{name:32}{status:10}{outcome['seconds']:6} s  {why}".rstrip(), flush=True)

    end = time.monotonic() + seconds
    for part in parts:
        deadline = min(end, time.monotonic() + PART_SECONDS)
        for group in part:
            run_together(group, deadline, log, record)
    for check in judge(outcomes):
        verdict = "met" if check["met"] else "MISSED"
        print(f"{check['target']:48}{check['measured']:8.2f}  {verdict}")
    print(f"The report is in {' and '.join(str(report.path) for report in reports)}")
    return all(each["status"] == "passed" or "skipped" in each for each in outcomes.values())


def _open_reports(file: Path | None, folder: Path | None) -> list[Report]:
    reports = []
    if folder:
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise ValueError(f"--out {folder}: {error.strerror}; name a writable folder") from error
        reports.append(Report.continued(folder / "gpu_check.json"))
    if file or not folder:
        reports.append(Report(file or Path("gpu_check.json")))
    for path in (report.path for report in reports):
        if path.is_dir() or not os.access(path.parent, os.W_OK):
            raise ValueError(f"cannot write {path}: name a file in a writable folder")
    return reports


def main() -> None:
    parts = plan()
    listing = "\n".join(f"  {name}: {', '.join(stages_of(part))}" for name, part in parts.items())
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog=f"the parts and their stages:\n{listing}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument(
        "--out", type=Path, metavar="FOLDER", help="add to gpu_check.json and gpu_check.log there"
    )
    parser.add_argument(
        "--json", type=Path, help="this run's report; default without --out: gpu_check.json"
    )
    parser.add_argument("--seconds", type=float, default=math.inf, help="a limit for the whole run")
    parser.add_argument(
        "--only",
        nargs="+",
        choices=[*parts, *stages_of(*parts.values())],
        default=list(parts),
        metavar="NAME",
        help="the stages or parts to run",
    )
    parser.add_argument("--model", help="a name or a folder, for the stage finetune")
    args = parser.parse_args()
    if not args.seconds >= 0:
        parser.error(f"--seconds {args.seconds}: expected a number from 0")
    chosen = select(parts, args.only)
    if args.model:
        if "finetune" not in stages_of(*chosen):
            parser.error(f"--model {args.model} is for the stage finetune: add that to --only")
        model = os.path.abspath(args.model) if os.path.exists(args.model) else args.model
        stages_of(*chosen)["finetune"].command += ["--model", model]
    try:
        reports = _open_reports(args.json, args.out)
    except ValueError as error:
        parser.error(str(error))
    # The stages have sessions of their own, which these signals would not reach.
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, lambda number, frame: sys.exit(128 + number))
    log = args.out / "gpu_check.log" if args.out else None
    sys.exit(0 if run(chosen, args.seconds, reports, log) else 1)


if __name__ == "__main__":
    main()
