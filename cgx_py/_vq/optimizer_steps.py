"""Updates codebooks after an optimizer's step, if neither a hook nor the program does."""

import functools
import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook

from .._distributed.groups import is_alone
from .._torch_compat.autograd import after_backward, eager, in_backward
from .._torch_compat.fsdp import fsdp_parameter_groups
from .._torch_compat.fsdp1 import flat_units, is_managed
from .sync_group import SyncGroup

# The optimizers that train a model, with the number of updates at their last step.
_Optimizers = weakref.WeakKeyDictionary[Optimizer, int]
_watched = weakref.WeakKeyDictionary[SyncGroup, tuple[weakref.ref[torch.nn.Module], _Optimizers]]()
_engines = weakref.WeakSet[Any]()  # DeepSpeed's
_engine_steps = weakref.WeakKeyDictionary[SyncGroup, tuple[int, int]]()


def watch(sync_group: SyncGroup, model: torch.nn.Module) -> None:
    _install()
    _, optimizers = _watched.get(sync_group, (None, _Optimizers()))
    _watched[sync_group] = weakref.ref(model), optimizers


def follow_deepspeed(engine: torch.nn.Module) -> None:
    """Its steps update all codebooks in its model, also those that are synced only later."""
    _engines.add(engine)


def follow_backward_passes(sync_group: SyncGroup, model: torch.nn.Module) -> None:
    """For FSDP, where all ranks run the same forwards. If no optimizer has made the update for a
    synced backward pass, the next forward does: the weights may be stepped in another way."""
    due = None

    def on_gradient(_: torch.Tensor) -> None:
        nonlocal due
        due = sync_group._updates

    @eager
    def before_forward(*_: object) -> None:
        nonlocal due
        if due == sync_group._updates and not in_backward():
            sync_group._step()
            sync_group._updates, due = due, None  # so the next optimizer makes the next update

    for unit in (units := flat_units(model)):
        unit.after_synced_gradient(on_gradient)
    for parameter in filter(lambda each: each.requires_grad, () if units else model.parameters()):
        parameter.register_post_accumulate_grad_hook(on_gradient)
    model.register_forward_pre_hook(before_forward, prepend=True)


def live_sync_groups() -> list[SyncGroup]:
    """Oldest first."""
    return list(_watched)


@functools.cache
def _install() -> None:
    """A hook before the step would come before its closure's backward pass."""
    register_optimizer_step_post_hook(_after_step)


@eager
def _after_step(optimizer: Optimizer, *_: Any) -> None:
    engine = next((each for each in _engines if each.basic_optimizer is optimizer), None)
    for sync_group, (watched, optimizers) in list(_watched.items()):
        model = sync_group._ddp() or watched()
        if model is None or sync_group._is_stepped():
            continue
        if engine is not None and not set(sync_group._modules).isdisjoint(engine.modules()):
            _step_with_deepspeed(sync_group, engine)
        elif optimizer in optimizers or (
            _is_in_step(sync_group, model) and _trains(optimizer, model)
        ):
            after_backward(functools.partial(_update, sync_group, optimizers, optimizer))


def _update(sync_group: SyncGroup, optimizers: _Optimizers, optimizer: Optimizer) -> None:
    """Of several optimizers, only the first to step makes an update."""
    if optimizers.get(optimizer, 0) == sync_group._updates:
        sync_group._is_ahead = True
        sync_group._step()
    optimizers[optimizer] = sync_group._updates


def _step_with_deepspeed(sync_group: SyncGroup, engine: Any) -> None:
    """Its optimizer holds copies of the weights, and steps once for each group of those. Ranks
    that are not all data-parallel may run other quantizers."""
    is_in_step = engine.seq_dp_world_size == dist.get_world_size()
    if is_in_step and _engine_steps.get(sync_group) != (step := (id(engine), engine.global_steps)):
        is_copied = engine.optimizer is not engine.basic_optimizer
        if is_copied and any(each._cgx_writes_parameters() for each in sync_group._accumulators()):
            raise ValueError(
                "DeepSpeed trains its own copy of a learnable codebook, and would undo the codes "
                "that CGX starts or replaces: turn off kmeans_init and the expiry of dead codes, "
                "or use learnable_codebook=False"
            )
        _engine_steps[sync_group], sync_group._is_ahead = step, True
        sync_group._step()


def _is_in_step(sync_group: SyncGroup, model: torch.nn.Module) -> bool:
    """Whether all ranks must make the same optimizer steps."""
    is_wrapped = sync_group._ddp() is not None or any(map(is_managed, model.modules()))
    return is_alone() or is_wrapped or any(fsdp_parameter_groups(model))


def _trains(optimizer: Optimizer, model: torch.nn.Module) -> bool:
    own = set(map(id, model.parameters()))
    return any(id(each) in own for group in optimizer.param_groups for each in group["params"])
