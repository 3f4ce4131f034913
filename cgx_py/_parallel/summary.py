"""Shows that CGX is on: a line at a model's first step and one at its end, or else a warning.

These lines are made in the middle of a step, so nothing that makes or writes one may raise.
"""

import dataclasses
import functools
import logging
import os
import sys
from collections.abc import Callable, Iterable
from multiprocessing.util import Finalize  # unlike atexit, it also runs in forked ranks
from typing import ParamSpec, TypeVar

import torch
import torch.distributed as dist

from .. import _config
from .._compression.compressor import Compressor
from .._config import EXACT_BITS, Settings, Transport, logger
from .._distributed.groups import engine_for
from .._torch_compat.groups import backends_of
from .._torch_compat.modules import uncompiled

_P = ParamSpec("_P")
_T = TypeVar("_T")

_NAMES = {"SHM": "shared memory", "GLOO": "gloo", "MPI": "MPI", "NCCL": "gloo"}  # on the CPU


@dataclasses.dataclass
class _Process:
    first_rank: int = 0  # its id, once it is known to be rank 0 of several
    has_compressed: bool = False
    explanation: str = ""  # of why it will not compress, which has been given


_process = _Process()


def _or_else(fallback: _T) -> Callable[[Callable[_P, _T]], Callable[_P, _T]]:
    def guard(function: Callable[_P, _T]) -> Callable[_P, _T]:
        @functools.wraps(function)
        def guarded(*args: _P.args, **kwargs: _P.kwargs) -> _T:
            try:
                return function(*args, **kwargs)
            except Exception:
                logger.debug("%s failed", function.__name__, exc_info=True)
                return fallback

        return guarded

    return guard


@_or_else(None)
def show(message: str) -> None:
    """Whatever the rank and the log level."""
    print(f"cgx: {message}", file=sys.stderr, flush=True)


@_or_else(None)
def say(message: str) -> None:
    """On rank 0. Under `cgx run` it shows by default, and otherwise at level INFO."""
    if dist.is_initialized() and dist.get_rank() != 0:
        return
    if _config.run_mode() and logger.level == logging.NOTSET:
        show(message)
    else:
        logger.info("%s", message)


@_or_else("a model")
def title_of(model: torch.nn.Module | None, kind: str, size: int = 0) -> str:
    if model is None:
        return f"a {kind} model"
    name = type(uncompiled(model)).__name__.removeprefix("FSDP")
    size = size or sum(each.numel() for each in model.parameters())
    return f"{name} ({kind}, {size / 1e6:.3g}M parameters)"


@_or_else("unknown settings")
def bits_of(compressor: Compressor) -> str:
    settings = compressor.policy.settings
    if settings.disable:
        return "everything exact, since CGX_DISABLE is set"
    bits = settings.coding().bits
    parts = ["exact gradients" if bits == EXACT_BITS else f"gradients at {bits} bits"]
    if settings.adaptive:
        parts = [f"gradients by {settings.adaptive}"]
    if settings.weight_cache:
        parts.append("cached weights")
    elif settings.weight_bits != EXACT_BITS:
        parts.append(f"weights at {settings.weight_bits} bits")
    options = [each for each in ("error_feedback", "precondition") if getattr(settings, each)]
    return ", ".join(parts + options)


@_or_else("an unknown route")
def route_of(group: dist.ProcessGroup, device: torch.device, settings: Settings) -> str:
    """For a group that has made a compressed call."""
    hosts = max(engine_for(group, device, settings).hosts) + 1
    asked = [settings.inner_communicator_type] * (hosts < group.size())
    asked += [settings.cross_communicator_type or Transport.NCCL] * (hosts > 1)
    names = [_NAMES[each.name] for each in asked]
    is_on_nccl = device.type != "cpu" and backends_of(group)[device.type].name() != "gloo"
    if is_on_nccl and not {Transport.GLOO, Transport.MPI} & set(asked):
        names = ["NCCL"]
    place = f"{_count(group.size(), 'rank')} on {_count(hosts, 'host')}"
    return f"{place} over {' and '.join(dict.fromkeys(names))}" if names else place


@_or_else("its traffic is unknown")
def savings(compressor: Compressor) -> str:
    stats = compressor.stats(flat=False)
    if not stats["calls"]:
        return "nothing sent yet"
    sent = stats["bytes_sent"] + stats["bytes_measuring"] + stats["weight_bytes_sent"]
    exact = stats["bytes_uncompressed"] + stats["weight_bytes_uncompressed"]
    text = f"sent {_size(sent)} instead of {_size(exact)} ({stats['step_ratio']:.1f}x fewer)"
    text += f", and reduced gradients for {stats['seconds']:.1f} s"
    errors = {name: each["error"] for name, each in stats["layers"].items() if each["error"]}
    if errors:
        worst = max(errors, key=lambda name: errors[name])
        text += f"; the worst layer's error was {errors[worst]:.2g} ({worst})"
    return text


@_or_else(None)
def report_on(
    owner: object,
    title: str,
    compressor: Compressor,
    groups: Iterable[dist.ProcessGroup],
    device: torch.device,
) -> None:
    """Says the first line now, and the last when `owner` or the process ends."""

    def end() -> None:
        note_compression(compressor.has_compressed)
        say(f"{title}: {savings(compressor)}")

    if not dist.is_initialized() or dist.get_rank() == 0:
        Finalize(owner, end, exitpriority=1)
        routes = (route_of(group, device, compressor.policy.settings) for group in groups)
        say(f"{title}: {bits_of(compressor)}; {', then '.join(routes)}")


def note_compression(has_compressed: bool = True) -> None:
    _process.has_compressed |= has_compressed


def explain(reason: str) -> None:
    """Why something stays as the program made it, which then needs no warning at the end."""
    _process.explanation = reason
    say(reason)


def note_rank(rank: int | None = None, size: int = 0) -> None:
    """For a process that trains. The default is its place in the default group."""
    if rank is None and dist.is_initialized():
        rank, size = dist.get_rank(), dist.get_world_size()
    if rank == 0 and size > 1 and _process.first_rank != os.getpid():
        _process.first_rank = os.getpid()
        Finalize(None, _warn_if_idle, exitpriority=0)


def _warn_if_idle() -> None:
    if _process.has_compressed or _process.explanation:
        return
    try:
        settings = _config.parse(_config.Use.hook, {})
    except ValueError:
        return  # whoever used them has been told
    if settings.coding().bits == EXACT_BITS:
        return
    if _config.run_mode():
        logger.warning(
            "cgx: nothing was compressed, since no DDP or FSDP2 model sent large gradients over a "
            "slow link. FSDP1 and DeepSpeed are not supported: use FSDP2's fully_shard"
        )
    elif settings.is_given("bits"):
        logger.warning(
            'cgx: CGX_COMPRESSION_QUANTIZATION_BITS=%s, but nothing was compressed. The "cgx" '
            "backend alone compresses only all_reduce, and other backends nothing: start the "
            "script with `python -m cgx_py run`, or call cgx_py.register(model)",
            settings.spelling("bits"),
        )


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def _size(size: int) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e10 else f"{size / 1e6:,.1f} MB"
