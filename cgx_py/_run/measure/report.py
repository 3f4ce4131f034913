"""Turns the trials' times into advice. docs/run.md describes the JSON."""

import shlex
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from .clock import CACHED, COMPRESSED, STOCK, WITHOUT_GRADIENTS, WITHOUT_TRAFFIC, Trial

FORMAT_VERSION = 2
# A smaller gain is within what steps vary by.
_LEAST_SPEEDUP = 1.1
# More bits, or no cache, are worth this much time.
_CLOSE_ENOUGH = 1.03


def _options(trial: Trial) -> list[str]:
    return ["--bits", str(trial.gradients), *["--weight-cache"] * trial.caches]


def _without_rises(seconds: list[float]) -> list[float]:
    """Less traffic cannot take longer, so neighbours in the wrong order differ by noise alone.
    They get their mean, which is isotonic regression."""
    pools: list[list[float]] = []
    for each in seconds:
        pools.append([each])
        while len(pools) > 1 and statistics.mean(pools[-2]) < statistics.mean(pools[-1]):
            pools[-2:] = [pools[-2] + pools[-1]]
    return [statistics.mean(pool) for pool in pools for _ in pool]


def make_report(
    seconds: dict[Trial, float],
    rate: float | None,
    cache_bytes: int,
    command: tuple[Sequence[str], Sequence[str]],
    left_out: Mapping[Trial, str],
) -> dict[str, Any]:
    """`command` has what comes before and after the options, and `left_out` has reasons."""
    by_traffic = [
        each for each in (*COMPRESSED, WITHOUT_GRADIENTS, WITHOUT_TRAFFIC) if each in seconds
    ]
    smoothed = _without_rises([seconds[trial] for trial in by_traffic])
    seconds = seconds | dict(zip(by_traffic, smoothed, strict=True))
    step = seconds[STOCK]
    computing = min(step, seconds[WITHOUT_TRAFFIC])
    with_weights = min(step, seconds.get(WITHOUT_GRADIENTS, computing))
    tried = [trial for trial in (*COMPRESSED, CACHED) if trial in seconds]
    safe = [trial for trial in tried if trial.gradients != 2]  # which can cost quality
    best = min((seconds[trial] for trial in safe), default=step)
    chosen = next((trial for trial in safe if seconds[trial] <= _CLOSE_ENOUGH * best), STOCK)
    helps = bool(safe) and step >= _LEAST_SPEEDUP * seconds[chosen]
    return {
        "version": FORMAT_VERSION,
        "step_seconds": step,
        "gradient_wait_seconds": step - with_weights,
        "weight_wait_seconds": with_weights - computing,
        "link_bits_per_second": rate,
        "weight_cache_bytes": cache_bytes,
        "expected": [
            {"bits": trial.gradients, "weight_cache": trial.caches, "step_seconds": seconds[trial]}
            for trial in tried
        ],
        "left_out": [
            {"bits": trial.gradients, "weight_cache": trial.caches, "reason": reason}
            for trial, reason in left_out.items()
        ],
        "command": [*command[0], *_options(chosen), *command[1]] if helps else None,
    }


def _time(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 10 else f"{seconds * 1e3:.{int(seconds < 0.1)}f} ms"


def _name(case: Mapping[str, Any]) -> str:
    return f"At {case['bits']} bits" + ", with the weight cache" * bool(case["weight_cache"])


def as_text(
    report: dict[str, Any], has_weights: bool, note: str, start: tuple[bool, str] | None = None
) -> str:
    """`start` has whether a launcher has started `cgx run`, and the words before `run`."""
    step = report["step_seconds"]
    rows = [("A step takes", _time(step), "")]
    for what in ["gradient"] + ["weight"] * has_weights:
        wait = report[f"{what}_wait_seconds"]
        rows.append((f"  waiting for {what}s", _time(wait), f"{wait / step:.0%}"))
    if rate := report["link_bits_per_second"]:
        rows.append(("The link carries", f"{rate / 1e6:,.0f} Mbit/s", ""))
    for each in report["expected"]:
        remark = f"{step / each['step_seconds']:.2f}x"
        if each["weight_cache"]:
            remark += f", for {report['weight_cache_bytes'] / 1e6:,.0f} MB on each host"
        rows.append((_name(each), _time(each["step_seconds"]), remark))
    rows += [(_name(each), "not tried", "") for each in report["left_out"]]
    lines = [f"  {name:34}{value:>14}  {remark}".rstrip() for name, value, remark in rows]
    for reason in dict.fromkeys(each["reason"] for each in report["left_out"]):
        lines.append(f"Not tried: {reason.rstrip('.')}.")
    if report["command"]:
        is_launched, words = start or (True, "-m cgx_py")
        advice = "After your launcher, use:" if is_launched else "Start the job with:"
        advice += f"\n  {words} {shlex.join(report['command'][2:])}"
    elif not report["expected"]:
        advice = "Mend that and measure again, to see what CGX would gain."
    else:
        advice = f"CGX will not help this job: it would gain under {_LEAST_SPEEDUP - 1:.0%}."
    return "\n".join(
        [
            "the measurement is done, and the job goes on exact.",
            *lines,
            *filter(None, [note]),
            advice,
        ]
    )
