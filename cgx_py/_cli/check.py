"""Runs the smoke test on local ranks, with timeouts, and says whether this machine is ready."""

import contextlib
import dataclasses
import json
import multiprocessing
import os
import tempfile
import time
import traceback
from collections.abc import Iterator
from datetime import timedelta
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path

import torch

from . import gpus, smoke
from .info import describe_build

# Seconds for each step. Compiling gets a multiple of it.
TIMEOUT, _BUILD_FACTOR = 60, 5
# Raise this when a field changes its meaning; docs/gpu_check.md describes the fields.
_FORMAT_VERSION = 1


@dataclasses.dataclass(frozen=True)
class _Outcome:
    passed: bool
    detail: str
    timed_out: bool = False


def _serve(number: int, kind: str, store: str, timeout: timedelta, parent: Connection) -> None:
    """One rank, which answers each step that it is sent with the outcome."""
    for name in [name for name in os.environ if name.startswith("CGX_")]:
        del os.environ[name]  # the steps' bounds are for the default settings
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    torch.set_num_threads(1)
    while step := parent.recv():
        try:
            rank = smoke.Rank(number, gpus.seat(kind, number, smoke.RANKS), store, timeout)
            parent.send(_Outcome(True, step.run(rank)))
        except Exception as error:
            traceback.print_exc()
            parent.send(_Outcome(False, f"rank {number}: {str(error).strip() or repr(error)}"))


@contextlib.contextmanager
def _started(kind: str, timeout: timedelta) -> Iterator[dict[Connection, BaseProcess]]:
    """The ranks, by their pipes."""
    context, ranks = multiprocessing.get_context("spawn"), dict[Connection, BaseProcess]()
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as running:
        for number in range(smoke.RANKS):
            ours, theirs = context.Pipe()
            job = number, kind, f"file://{folder}/store", timeout, theirs
            ranks[ours] = process = context.Process(target=_serve, args=job)
            process.start()
            running.callback(process.join)
            running.callback(process.kill)
            theirs.close()
        yield ranks


def _run_step(step: smoke.Step, ranks: dict[Connection, BaseProcess], seconds: int) -> _Outcome:
    """Returns the first failure, or else rank 0's outcome."""
    deadline, outcomes = time.monotonic() + seconds, dict[Connection, _Outcome]()
    try:
        for pipe in ranks:
            pipe.send(step)
        while waiting := ranks.keys() - outcomes:
            if not (ready := wait(waiting, deadline - time.monotonic())):
                return _Outcome(False, f"it did not end within {seconds} s", timed_out=True)
            pipe = next(each for each in ranks if each in ready)
            outcomes[pipe] = pipe.recv()
            if not outcomes[pipe].passed:
                return outcomes[pipe]
    except (EOFError, ConnectionError):
        ranks[pipe].join(5)
        return _Outcome(False, f"a rank died with exit code {ranks[pipe].exitcode}")
    return outcomes[next(iter(ranks))]


def run(device: str | None, timeout: int, path: Path | None) -> bool:
    """Returns whether the machine is ready. Without a `device`, a GPU that it has must work."""
    kind = device or ("cuda" if gpus.are_usable() else "cpu")
    header = {"version": _FORMAT_VERSION, "benchmark": "smoke", "device": kind}
    rows: list[dict[str, object]] = []

    def record(line: str, **fields: object) -> None:
        print(line, flush=True)
        if path:
            report = {**header, "machine": describe_build(), **fields, "rows": rows}
            path.write_text(json.dumps(report, indent=1))

    def conclude(ready: bool, verdict: str) -> bool:
        record(f"\n{verdict}", ready=ready, verdict=verdict)
        return ready

    if kind == "cuda" and not gpus.are_usable():
        return conclude(False, f"Not ready for GPUs: {gpus.why_unusable()}.")
    print(f"Checking with {gpus.describe_ranks(kind, smoke.RANKS)}.", flush=True)
    with _started(kind, timedelta(seconds=timeout)) as ranks:
        for step in smoke.steps_for(kind):
            factor = _BUILD_FACTOR if step.name == "build" else 1
            outcome = _run_step(step, ranks, factor * timeout)
            rows.append({"step": step.name, **vars(outcome)})
            record(f"{step.name:9}{'ok' if outcome.passed else 'FAILED':8}{outcome.detail}")
            if not outcome.passed:
                wait_longer = "If the machine is busy, raise --timeout. If not: "
                advice = (wait_longer if outcome.timed_out else "") + step.remedy
                return conclude(False, f'Not ready: the step "{step.name}" failed. {advice}.')
    if kind == "cuda":
        return conclude(True, "This machine is ready to train with CGX on its GPUs.")
    if device is None and (obstacle := gpus.obstacle()):
        return conclude(False, f"Not ready for GPUs: {obstacle}. CGX works on its CPU.")
    unseen = "" if device else " No GPU is visible."
    return conclude(True, f"This machine is ready to train with CGX on its CPU.{unseen}")
