"""Follows a process's steps, and decides when to say what.

A step ends when an optimizer has stepped. A job without one hears at its end.
"""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Callable, Iterable, Sequence
from multiprocessing.util import Finalize  # unlike atexit, it also runs in forked ranks

import torch
import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_post_hook

from ... import _config
from ..._compression.compressor import Compressor
from ..._config import EXACT_BITS, Settings, logger
from ..._distributed.hosts import host_identity
from ..._distributed.launchers import find_place
from ..._torch_compat.autograd import backward_passes_so_far, mark_of_passes
from . import reasons
from .board import Board, Figures
from .models import bits_of, route_of, savings
from .output import is_heard, or_else, say
from .saving import line_for
from .sockets import Sockets
from .tally import Model, Tally, of_all_reduce, total

_WARM_UP = 2  # steps, which connect and fill the weight cache
_VERDICT_STEP = _WARM_UP + 1  # by which all ranks have posted whether they compress
_FIRST_LINE_STEP, _LINE_GROWTH = 10, 4
_FIGURES_GROWTH = 1.25


@dataclasses.dataclass
class _Job:
    place: tuple[int, int] | None = None  # its rank and the number of ranks, once it had a group
    kinds: Sequence[str] = ()  # of parallelism that `cgx run` looks for
    models: list[Model] = dataclasses.field(default_factory=list)
    # Each says why a model has not been served, or None if it has been.
    reasons: list[Callable[[], str | None]] = dataclasses.field(default_factory=list)
    single_calls: dict[str, float] = dataclasses.field(default_factory=dict)
    has_uncounted: bool = False
    has_verdict: bool = False
    steps: int = 0
    optimizers: dict[object, object] = dataclasses.field(default_factory=dict)  # this step's
    next_figures: int = _WARM_UP
    next_line: int = _FIRST_LINE_STEP
    figures_step: int = 0
    said_step: int = 0
    first_counts: dict[str, float] = dataclasses.field(default_factory=dict)
    sockets: Sockets = dataclasses.field(default_factory=Sockets)
    board: Board = dataclasses.field(default_factory=Board)
    ending: Finalize | None = None


_job = _Job()


def watch(kinds: Sequence[str]) -> None:
    """For `cgx run`, whose job may make no model that CGX notices."""
    _job.kinds = kinds
    _follow()


@or_else(None)
def report_on(
    owner: object,
    title: str,
    compressor: Compressor,
    groups: Iterable[dist.ProcessGroup],
    device: torch.device,
    what: str = "",
) -> None:
    """Says a model's first line, and counts its traffic for as long as `owner` lives.

    `what` describes that traffic, if it is not gradients.
    """
    groups, settings = list(groups), compressor.policy.settings
    _follow()
    if is_first := not dist.is_initialized() or dist.get_rank() == 0:
        routes = (route_of(group, device, settings) for group in groups)
        say(f"{title}: {what or bits_of(compressor)}; {', then '.join(routes)}")
    _job.models.append(model := Model(title, compressor, groups[0], device))

    @or_else(None)
    def end() -> None:
        model.close()
        if is_first and _job.figures_step <= _VERDICT_STEP:
            say(f"{title}, on rank 0 alone: {savings(compressor)}")

    Finalize(owner, end, exitpriority=1)


@or_else(None)
def note_all_reduce(group: dist.ProcessGroup, tensor: torch.Tensor, settings: Settings) -> None:
    """For a single call that has started."""
    _job.has_verdict = True
    if is_heard():
        if not _job.single_calls:
            _follow()
        _job.single_calls = total([_job.single_calls, of_all_reduce(group, tensor, settings)])


def note_compression() -> None:
    """For calls whose bytes are not counted here, or that may come only after many steps."""
    _job.has_uncounted = True


def note_reason(reason: Callable[[], str | None]) -> None:
    """It is asked if nothing gets compressed. None means that the job is served in another way."""
    _job.reasons.append(reason)
    _follow()


def explain(reason: str) -> None:
    """Why something stays as the program made it, which then needs no other warning."""
    _job.has_verdict = True
    say(reason)


def note_rank(rank: int | None = None, size: int = 0) -> None:
    """For a process that trains. The default is its place in the default group."""
    if rank is not None:
        _job.place = rank, size
    if _config.DECLARATIONS["bits"].variable in os.environ:
        _follow()


def _follow() -> None:
    _count_steps()
    if dist.is_initialized():
        _job.place = dist.get_rank(), dist.get_world_size()
    if not (_job.ending and _job.ending.still_active()):  # a new process drops its parent's
        _job.ending = Finalize(None, _end, exitpriority=0)


@functools.cache
def _count_steps() -> None:
    register_optimizer_step_post_hook(_after_step)


def _after_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
    """Several optimizers make one step, until one of them comes again after a further pass.
    DeepSpeed steps the same one for each group of parameters, which each count as one."""
    if torch.compiler.is_compiling():  # a compiled step must not change
        return
    first = next((each for group in optimizer.param_groups for each in group["params"]), None)
    key, mark = (id(optimizer), id(first)), mark_of_passes()
    if _job.optimizers.get(key, mark) != mark:
        _job.optimizers.clear()
    if not _job.optimizers:
        _job.steps += 1
        if _job.steps >= min(_job.next_figures, _job.next_line):
            _take_figures(_job.steps)
    _job.optimizers[key] = mark


@or_else(None)
def _take_figures(step: int) -> None:
    _job.next_figures = max(step + 1, int(step * _FIGURES_GROWTH))
    if has_line := step >= _job.next_line:
        _job.next_line *= _LINE_GROWTH
    _follow()
    rank, size = _place()
    if any(model.is_in_graph for model in _job.models) or (step > _VERDICT_STEP and not is_heard()):
        return
    tallies = [model.tally() for model in _job.models]

    @or_else(None)
    def speak() -> None:
        if rank == 0 and step >= _VERDICT_STEP:
            _say_if_idle(tallies)
        if rank == 0 and has_line:
            _say_saving(step)

    if not is_heard():
        return speak()
    counts = total(
        [*(each.counts for each in tallies), _job.single_calls, dict(_job.sockets.read())]
    )
    if step == _WARM_UP:
        _job.first_counts, counts = counts, {}
    _job.figures_step, first = step, _job.first_counts
    own = Figures(
        _config.read_one("host_id") or host_identity(),
        host_identity(),
        {name: (counts[name] - first.get(name, 0)) / (step - _WARM_UP) for name in counts},
        max((each.error for each in tallies if each.error), default=None),
        any(each.has_compressed for each in tallies),
        _job.has_uncounted,
    )
    _job.board.post(rank, size, own, speak)


def _place() -> tuple[int, int]:
    if _job.place is None:
        with contextlib.suppress(ValueError):  # variables that the script may not need
            place = find_place(os.environ)
            return place.rank, place.size
    return _job.place or (0, 1)


def _say_saving(step: int) -> None:
    figures = [each for each in _job.board.figures if each.counts]
    if step > max(_job.said_step, _VERDICT_STEP) and (line := line_for(figures, _place()[1])):
        _job.said_step = step
        say(f"up to step {step}, {line}")


def _say_if_idle(tallies: Sequence[Tally]) -> None:
    everybody = _job.board.figures
    if _job.has_verdict or _job.has_uncounted or any(each.has_uncounted for each in everybody):
        return
    _job.has_verdict = True
    if any(each.has_compressed for each in tallies) or any(e.has_compressed for e in everybody):
        return
    if reason := _why_idle(tallies):
        what = "compressed" if _config.run_mode() in ("", "compress") else "measured"
        logger.warning("cgx: nothing has been %s, since %s", what, reason)


def _why_idle(tallies: Sequence[Tally]) -> str:
    settings, (_, size) = _config.parse(_config.Use.hook, {}), _place()
    found = [reason() for reason in _job.reasons]
    if None in found or settings.disable or _config.run_mode() == "off":
        return ""
    if size > 1 and (tallies or found):
        own = [each.reason for each in tallies] or found
        return "; and ".join(dict.fromkeys(filter(None, own)))
    if settings.coding().bits == EXACT_BITS:
        return ""
    if _config.run_mode():
        return reasons.of_job(_job.kinds, size, _job.place is not None or not _job.steps)
    return reasons.of_variable(settings) if size > 1 and settings.is_given("bits") else ""


@or_else(None)
def _end() -> None:
    _job.board.finish()
    rank, size = _place()
    if rank == 0:
        _say_saving(_job.figures_step)
        # A launcher has not trained, nor has a job that failed in its first step or before.
        if not _job.has_verdict and size > 1 and backward_passes_so_far() > 1:
            _say_if_idle([model.tally() for model in _job.models])
