"""What `cgx run --measure` expects of a transformer's step, beside the step that CGX takes.

The measured job and the compressed ones take turns step by step, so that a machine whose speed
drifts affects all alike.
"""

import argparse
import dataclasses
import itertools
import json
import os
import statistics
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from harness import language, launch, sharding, tasks
from harness.report import Report, make_parser
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import cgx_py
from cgx_py._config import RUN_VARIABLE
from cgx_py._run.attach import attach
from cgx_py._run.measure.measurement import Measurement
from cgx_py._run.measure.peers import Peers

_WARM_UP, _FOREVER = 3, 10**6


def _steps(
    words: tasks.Task, options: dict[str, Any] | None, args: argparse.Namespace
) -> Iterator[int]:
    """Without `options`, the model is left to the measurement."""
    torch.manual_seed(0)
    sizes = args.vocabulary, args.width, args.layers
    model: nn.Module
    if args.fsdp:
        model = own = sharding.Bfloat16Transformer(*sizes).to(args.device)
        sharding.under_fsdp2(own, list(own.blocks), sharding.Method(), args.device, args.ranks)
    else:
        model = DistributedDataParallel(language.WordTransformer(*sizes).to(args.device))
    if options:
        cgx_py.register(model, **options)
    optimizer = torch.optim.AdamW(model.parameters(), 2e-5, fused=True)
    return dataclasses.replace(words, make_optimizers=lambda _: [optimizer], warmup=1).steps(
        model, 0, _FOREVER
    )


def main(args: argparse.Namespace) -> None:
    windows = language.word_windows(language.standard_library(), args.vocabulary)
    words = tasks.Task(nn.Module, lambda _: [], (windows,), (), args.batch).to(args.device)
    cases = [(bits, False) for bits in args.bits] + [(4, True)] * args.fsdp
    jobs = {case: _steps(words, {"bits": case[0], "weight_cache": case[1]}, args) for case in cases}
    for _, steps in itertools.product(range(_WARM_UP), jobs.values()):
        next(steps)
    seconds: dict[tuple[int, bool], list[float]] = {case: [] for case in cases}
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "report.json")
        request = {"rounds": args.rounds, "json": str(path), "command": [[], []]}
        os.environ[RUN_VARIABLE] = json.dumps(request)
        measurement = attach()
        assert isinstance(measurement, Measurement) and dist.group.WORLD
        measured, turns = _steps(words, None, args), itertools.cycle(cases)
        device = torch.device(args.device)
        clock = measurement.clock_for(Peers([dist.group.WORLD], device))
        while not clock.has_ended:
            next(measured)
            with clock.stopped(dist.group.WORLD, device):
                case, start = next(turns), launch.now(args)
                next(jobs[case])
                seconds[case].append(launch.now(args) - start)
        if dist.get_rank() != 0:
            return
        expected = json.loads(path.read_text())["expected"]
    columns = {"bits": "4", "weight_cache": "12", "expected_ms": "11.1f", "step_ms": "8.1f"}
    report = Report("prediction", args, columns | {"error": "7.1%"})
    for each in expected:
        if times := seconds.get((each["bits"], each["weight_cache"])):
            step, said = statistics.median(times), each["step_seconds"]
            report.add(
                each["bits"], str(each["weight_cache"]), said * 1e3, step * 1e3, said / step - 1
            )


def prepare(args: argparse.Namespace) -> None:
    if not set(args.bits) <= {8, 4, 2}:
        raise SystemExit(f"--bits {args.bits}: --measure tries only 8, 4 and 2")


def make_prediction_parser() -> argparse.ArgumentParser:
    parser, default = make_parser(__doc__, bits=[8, 4, 2]), "default: %(default)s"
    parser.add_argument("--fsdp", action="store_true", help="in bf16 under FSDP2, instead of DDP")
    sizes = {"--vocabulary": 2048, "--width": 256, "--layers": 4, "--batch": 2, "--rounds": 10}
    for flag, size in sizes.items():
        parser.add_argument(flag, type=launch.positive, default=size, help=default)
    return parser


if __name__ == "__main__":
    launch.run(make_prediction_parser(), main, prepare=prepare)
