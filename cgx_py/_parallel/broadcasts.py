"""Counts DDP's broadcasts of buffers and ZeroRedundancyOptimizer's of weights, or caches them."""

import functools
import sys
import warnings
import weakref
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from .. import _C
from .._compression.weights.host_memory import ALIGNMENT
from .._compression.weights.keyed import KeyedCache, is_plain
from .._distributed.groups import engine_for
from .._distributed.wrappers import states_of
from .._torch_compat.autograd import eager
from .._torch_compat.broadcasts import Parts, patch_buffer_broadcasts, patch_zero_broadcasts
from .._torch_compat.ddp import hook_states
from .state import CGXState

# Fewer bytes take 2 ms at 1 Gbit/s, which the cache's round trips would not win back.
_FEWEST_BYTES = 1 << 18


# By their wrappers or optimizers, and then by the groups that those have had.
_caches: weakref.WeakKeyDictionary[object, dict[dist.ProcessGroup, KeyedCache | None]]
_caches = weakref.WeakKeyDictionary()


def note_hook(state: object) -> None:
    """For each that DDP gets. The buffers are broadcast before the hook first runs."""
    if isinstance(state, CGXState):
        _patch_buffers()


def watch_zero() -> None:
    """From now on. A program that has not imported that optimizer is left alone."""
    if "torch.distributed.optim" in sys.modules:
        _patch_zero()


@functools.cache
def _patch_buffers() -> None:
    patch_buffer_broadcasts(_take_buffers)


@functools.cache
def _patch_zero() -> None:
    patch_zero_broadcasts(_take_weights)


@eager
def _take_buffers(ddp: DistributedDataParallel, parts: Parts) -> bool:
    return _take(ddp, hook_states(ddp), parts)


@eager
def _take_weights(optimizer: Any, parts: Parts) -> bool:
    parameters = [each for group in optimizer.param_groups for each in group["params"]]
    states = [state for state, own in states_of(parameters) if own]
    return _take(optimizer, reversed(states), parts)  # an earlier wrapper may be garbage


def _take(sender: Any, states: Iterable[object], parts: Parts) -> bool:
    """Collective. Returns whether the cache has made the broadcasts."""
    state = next((each for each in states if isinstance(each, CGXState)), None)
    if state is None:
        return False
    group, compressor = sender.process_group, state._compressor
    tensors = [each for _, own in parts.values() for each in own]
    size = sum(each.numel() * each.itemsize for each in tensors)
    if (
        compressor.policy.settings.weight_cache
        and size >= _FEWEST_BYTES
        and group.size() > 1
        and all(map(is_plain, tensors))
        and not _C.is_capturing(tensors[0].device)
        and (cache := _cache_of(sender, state, tensors[0].device, size + ALIGNMENT * len(parts)))
    ):
        cache.count_in(compressor.weights)  # the program may have replaced the state
        cache.broadcast({name: part for name, part in parts.items() if part[1]})
        return True
    mean = size * (group.size() - 1) // group.size()  # over the ranks, as the cache counts
    compressor.weights.count(mean, mean)
    return False


def _cache_of(sender: Any, state: CGXState, device: torch.device, size: int) -> KeyedCache | None:
    """Collective the first time. None within one host."""
    group, caches = sender.process_group, _caches.setdefault(sender, {})
    if group not in caches:
        if any(hosts := engine_for(group, device, state._compressor.policy.settings).hosts):
            caches[group] = KeyedCache(group, device, hosts, size, state._compressor.weights)
        else:
            caches[group] = None
            warnings.warn(
                "weight_cache has no effect on broadcasts within one host, since they cross no "
                "network: leave it out",
                stacklevel=1,
            )
    return caches[group]
