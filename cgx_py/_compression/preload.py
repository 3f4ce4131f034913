"""Loads a job's GPU kernels before its first step, and makes one rank's failure that of all."""

import socket
from collections.abc import Iterable
from typing import NamedTuple

import torch
import torch.distributed as dist

from .. import _C
from .._config import EXACT_BITS
from .._distributed.groups import engine_for, share_problem
from .compressor import Compressor

_SEGMENT = 8192  # values; a plan with one for each rank has all the passes of a longer one


class Call(NamedTuple):
    """A kind of call that a job will make, on the parameters of one dtype or their gradients."""

    collective: _C.Collective
    group: dist.ProcessGroup
    device: torch.device
    dtype: torch.dtype  # of its buffers
    parameter_dtype: torch.dtype


def preload(compressor: Compressor, calls: Iterable[Call]) -> None:
    """Collective for calls on a GPU. A kernel that it misses is loaded by the call that needs it.

    If a rank fails, all ranks of the calls' groups raise KernelsMissing. The groups stay usable.
    """
    needs = [
        (call, *_needs_of(compressor, call))
        for call in dict.fromkeys(calls)
        if call.device.type not in ("cpu", "meta")
        and call.group.size() > 1
        and _C.is_compressible(torch.empty(0, dtype=call.dtype))
    ]
    problem = ""
    for call, engine, kernels in needs:
        try:
            engine.load_kernels(call.device, kernels)
        except _C.KernelsMissing as error:
            rank = dist.get_rank() if dist.is_initialized() else call.group.rank()
            problem = f"rank {rank} on {socket.gethostname()} has no kernels: {error}"
            break
    if problem := share_problem(dict.fromkeys(call.group for call, *_ in needs), problem):
        raise _C.KernelsMissing(f"cgx: {problem}")


def _needs_of(compressor: Compressor, call: Call) -> tuple[_C.Engine, set[str]]:
    """The planner knows, since the passes depend on the codec, the hosts and the transport."""
    policy, settings = compressor.policy, compressor.policy.settings
    engine = engine_for(call.group, call.device, settings)
    if call.collective == _C.Collective.all_gather:
        plan = _plan(engine, call, _C.Coding(_C.Codec.hadamard, bits=settings.weight_bits))
        return engine, engine.kernels_for(plan, 1, False, False) if plan.compresses else set()
    layers = (each for each in compressor.layers if each.parameter.dtype == call.parameter_dtype)
    codings = {each.codec: each for each in map(policy.coding, layers)}.values()
    extras = bool(settings.error_feedback), bool(settings.precondition)
    kernels: set[str] = set()
    for coding in codings:
        kernels |= engine.kernels_for(_plan(engine, call, coding), 1, *extras)
    if any(each.bits != EXACT_BITS for each in codings):  # whose errors are measured on samples
        samples = call._replace(collective=_C.Collective.all_reduce, dtype=torch.float32)
        kernels |= engine.kernels_for(_plan(engine, samples, _C.Coding()), 1, False, False)
    return engine, kernels


def _plan(engine: _C.Engine, call: Call, coding: _C.Coding) -> _C.Plan:
    is_owned = call.collective != _C.Collective.all_reduce
    spans = [
        _C.Span(_SEGMENT, 0, each, number=rank, owner=rank if is_owned else -1)
        for rank in range(call.group.size())
        for each in (coding, _C.Coding())  # as a weight and its bias
    ]
    return engine.plan(spans, torch.empty(0, dtype=call.dtype, device=call.device), call.collective)
