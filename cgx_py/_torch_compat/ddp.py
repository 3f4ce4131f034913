"""DDP and Join, which tell their hooks almost nothing."""

import enum
import functools
import gc
import inspect
import sys
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch.distributed as dist
from torch import nn
from torch._C import _distributed_c10d
from torch.autograd.graph import get_gradient_edge
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.algorithms.join import Joinable
from torch.nn.parallel import DistributedDataParallel

from .modules import uncompiled

Hook = Callable[..., Any]
_REPLICATE = "torch.distributed._composable.replicate"


def ddp_in(model: object) -> DistributedDataParallel | None:
    model = uncompiled(model)
    return model if isinstance(model, DistributedDataParallel) else None


def hook_states(ddp: DistributedDataParallel) -> list[object]:
    """Of its communication hooks. Empty while it is being constructed."""
    return [state for _, state in getattr(ddp, "_comm_hooks", ())]


def hooks_of(ddp: DistributedDataParallel) -> list[Hook]:
    """Its communication hooks."""
    return [hook for hook, _ in getattr(ddp, "_comm_hooks", ())]


class _Replaceable(list[tuple[Hook, object]]):
    """Stands in for the wrapper's list of hooks, which the Python reducer calls by itself."""

    before: Sequence[Callable[[dist.GradBucket], None]] = ()

    def __reduce__(self) -> tuple[Any, ...]:
        return list, ()  # a copy's reducer has no hook, and a pickle should load without CGX

    def call(self, bucket: dist.GradBucket) -> Any:
        for action in self.before:
            action(bucket)
        [(hook, state)] = self
        return hook(state, bucket)


def set_hook(
    ddp: DistributedDataParallel,
    state: object,
    hook: Hook,
    *before: Callable[[dist.GradBucket], None],
) -> None:
    """Replaces what this has set. DDP's reducer takes one hook for good, so it gets one that calls
    another.

    Args:
        before: these get each bucket first, and may set another hook.
    """
    ddp._check_comm_hook(hook)
    hooks = ddp._comm_hooks
    if not isinstance(hooks, _Replaceable):
        hooks = _Replaceable()
        _distributed_c10d._register_comm_hook(ddp.reducer, hooks, _Replaceable.call)
    hooks[:], hooks.before = [(hook, state)], before
    ddp._comm_hooks = hooks


class Origin(enum.Enum):
    """Of a wrapper. Only the first is sure to be made by all of its ranks together."""

    CONSTRUCTED = enum.auto()
    WITHOUT_INIT_SYNC = enum.auto()
    COPIED = enum.auto()


def patch_ddp(
    on_new: Callable[[DistributedDataParallel, Origin], None],
    on_hook: Callable[[DistributedDataParallel, object, Hook], bool],
) -> None:
    """torch's hook for new submodules would come before the reducer exists, and misses copies.

    Args:
        on_new: follows each construction or copy.
        on_hook: first gets each state and hook, and returns whether it has registered them. For a
            built-in hook it gets the twin in Python.
    """
    cls: Any = DistributedDataParallel
    init, set_state = cls.__init__, cls.__setstate__
    register, register_built_in = cls.register_comm_hook, cls._register_builtin_comm_hook
    _, *names = inspect.signature(init).parameters
    twins = {
        "ALLREDUCE": default_hooks.allreduce_hook,
        "FP16_COMPRESS": default_hooks.fp16_compress_hook,
    }

    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        init(self, *args, **kwargs)
        syncs = (dict(zip(names, args, strict=False)) | kwargs).get("init_sync", True)
        on_new(self, Origin.CONSTRUCTED if syncs else Origin.WITHOUT_INIT_SYNC)

    def __setstate__(self: Any, state: dict[str, Any]) -> None:
        set_state(self, {**state, "_comm_hooks": []})  # its new reducer has none of them
        on_new(self, Origin.COPIED)

    def register_comm_hook(self: Any, state: object, hook: Hook) -> None:
        if not on_hook(self, state, hook):
            register(self, state, hook)

    def _register_builtin_comm_hook(self: Any, comm_hook_type: Any) -> None:
        twin = twins.get(getattr(comm_hook_type, "name", ""))
        if not (twin and on_hook(self, self.process_group, twin)):
            register_built_in(self, comm_hook_type)

    for wrapper in (__init__, __setstate__, register_comm_hook, _register_builtin_comm_hook):
        setattr(cls, wrapper.__name__, functools.wraps(getattr(cls, wrapper.__name__))(wrapper))


def is_replicated(module: nn.Module) -> bool:
    """By the composable `replicate()`, which has only a private module to import it from."""
    composable = sys.modules.get(_REPLICATE)
    return composable is not None and isinstance(module, composable.DDP)


def _state_of_replicated(module: nn.Module) -> Any:
    return sys.modules[_REPLICATE].replicate.state(module)


def ddp_of_replicated(module: nn.Module) -> DistributedDataParallel | None:
    """None before its first forward."""
    return getattr(_state_of_replicated(module), "_ddp", None)


def replicated_by(ddp: DistributedDataParallel) -> nn.Module | None:
    """The module for which `replicate()` has made this wrapper, which holds only its parameters."""
    composable = sys.modules.get(_REPLICATE)
    if composable is None or not isinstance(ddp.module, nn.ParameterList):
        return None
    states = (each for each in gc.get_objects() if type(each) is composable._ReplicateState)
    return next((each.module for each in states if each._param_list is ddp.module), None)


def group_of_replicated(module: nn.Module) -> dist.ProcessGroup | None:
    """The one that its DDP will get in the first forward. None is the default group."""
    given = _state_of_replicated(module)._init_kwargs
    mesh = given.get("device_mesh")
    group: dist.ProcessGroup | None = given.get("process_group")
    return group if mesh is None else mesh.get_group(0)


def reduced_parameters(ddp: DistributedDataParallel) -> list[nn.Parameter]:
    """Without those that it was told to ignore."""
    return ddp._module_parameters


def has_python_reducer(ddp: DistributedDataParallel) -> bool:
    """Which calls a hook for each parameter, and never marks one as the last."""
    return bool(ddp._use_python_reducer)


def list_buffers_again(ddp: DistributedDataParallel) -> None:
    """DDP reads `parameters_to_ignore` only when it lists the buffers to broadcast."""
    if hasattr(ddp, "modules_buffers"):
        ddp._assign_modules_buffers()


def divides_by_active_ranks(ddp: DistributedDataParallel) -> bool:
    """Under `join(divide_by_initial_world_size=False)`, which DDP leaves to a hook to follow."""
    return is_join_enabled(ddp) and not ddp._divide_by_initial_world_size


def is_join_enabled(joinable: Joinable) -> bool:
    """Join keeps this and the next on its members, without accessors."""
    return bool(joinable._join_config.enable)


def is_first_in_join(joinable: Joinable) -> bool:
    return bool(joinable._join_config.is_first_joinable)


def can_resize_buckets(ddp: DistributedDataParallel) -> bool:
    """Whether its reducer has the default buckets, and holds nothing that a new one would lack."""
    is_new = not (getattr(ddp, "_lazy_init_ran", True) or ddp._comm_hooks)
    if not (
        is_new and hasattr(ddp, "_bucket_config") and hasattr(ddp, "_build_params_for_reducer")
    ):
        return False
    if ddp.find_unused_parameters or ddp.static_graph or has_python_reducer(ddp):
        return False
    made_with, parameters = ddp._get_ddp_logging_data(), ddp._build_params_for_reducer()[0]
    return bool(
        ddp.bucket_bytes_cap_default
        and "comm_hook" not in made_with
        and made_with["num_parameter_tensors"] == len(parameters)
        and made_with["total_parameter_size_bytes"] == sum(each.nbytes for each in parameters)
    )


def resize_buckets(ddp: Any, caps: Sequence[int]) -> None:
    """To these bytes, in the order of the backward pass. A reducer's sizes are fixed, so this makes
    a new one, as unpickling does.

    They apply when DDP rebuilds its buckets, for which all ranks follow rank 0. So the ranks need
    not agree on whether to call this.
    """
    config, (parameters, are_sparse) = ddp._bucket_config, ddp._build_params_for_reducer()
    # The old reducer may be their only owner, and they have a stream and perhaps hooks.
    accumulators = [get_gradient_edge(each).node for each in parameters]
    ddp._remove_autograd_hooks()
    del ddp.reducer, ddp.logger
    ddp._bucket_config = types.SimpleNamespace(
        compute_bucket_size_limits=lambda **_: ([sys.maxsize], list(caps)),
        first_bucket_bytes_cap=config.first_bucket_bytes_cap,
    )
    names = ddp._build_debug_param_to_name_mapping(parameters)
    ddp._ddp_init_helper(parameters, are_sparse, names, False)
    ddp._bucket_config = config
    del accumulators
