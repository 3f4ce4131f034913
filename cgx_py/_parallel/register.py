"""The one way in: the table of adapters, and the record of what is registered."""

import functools
import os
import weakref
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.post_localSGD_hook import PostLocalSGDState

from .. import _C, _config
from .._arguments import whole_number
from .._compression.compressor import Compressor
from .._compression.layers import Layers
from .._compression.policy import LAYER_MIN_SIZE, Patterns
from .._compression.preload import preload
from .._distributed.launchers import find_place
from .._torch_compat.modules import behind_fabric, uncompiled
from .._vq.sync_group import SyncGroup
from . import summary
from .adapter import Adapter, Options
from .ddp import DdpAdapter
from .deepspeed import DeepSpeedAdapter
from .fsdp1 import Fsdp1Adapter
from .fsdp2 import Fsdp2Adapter
from .state import CGXState

ADAPTERS: tuple[type[Adapter], ...] = (
    DdpAdapter,
    Fsdp1Adapter,
    Fsdp2Adapter,
    DeepSpeedAdapter,
)


class _Registration(NamedTuple):
    arguments: str
    state: "weakref.ref[CGXState]"  # which the model holds, and which may hold the model


# By the adapters' parts. None if CGX has taken one up by itself, so the program may replace that.
_record: weakref.WeakKeyDictionary[object, _Registration | None] = weakref.WeakKeyDictionary()


def register(
    ddp: nn.Module,
    *,
    layer_min_size: int = LAYER_MIN_SIZE,
    model: nn.Module | None = None,
    layers: Patterns | None = None,
    grad_scaler: torch.amp.GradScaler | None = None,
    codebooks: SyncGroup | None = None,
    post_local_sgd: PostLocalSGDState | None = None,
    **compression_params: object,
) -> CGXState:
    """Compresses a model's gradients from its next step on, and returns its state.

    Calling it again with the same arguments returns the same state. In a job of one process it
    changes nothing, and returns a state that works all the same.

    On GPUs it is collective: it loads the kernels that the model needs, and if one rank cannot, all
    raise a RuntimeError with the remedy, and leave the model as it was.

    Args:
        ddp: a model under DDP, FSDP1, FSDP2 or `replicate()`, or a DeepSpeed engine. It may be
            compiled, or inside what Fabric, Accelerate or PEFT returned.
        layer_min_size: parameters with fewer values stay exact (1024 by default), as do 1-D ones.
        model: names the parameters. None is the module that `ddp` wraps.
        layers: bits by name pattern, such as `{"*.embed*": 8}`. The first match wins.
        grad_scaler: the loop's GradScaler, so that residuals and histories follow the loss scale.
        codebooks: what `sync_codebooks` returned, for the hook to update with each step.
        post_local_sgd: the state of torch's `post_localSGD_hook`, whose place CGX's hook then
            takes. It compresses the steps before the local ones.
        **compression_params: `bits` and the other keys of `CGXState`'s `compression_params`, or for
            sharded training those of `compress_fsdp`. `weight_cache=True` sends only the weights
            that have changed, and only FSDP2 takes `weight_bits`.
    """
    options = Options(
        layer_min_size, model, layers, grad_scaler, codebooks, post_local_sgd, compression_params
    )
    if adapter := adapter_for(ddp):
        return _register(adapter, options)
    # It is not recorded, since the model may yet be wrapped.
    return _idle_state(_unwrapped(ddp) if model is None else model, options)


def compress_fsdp(
    model: torch.nn.Module,
    *,
    layer_min_size: int = LAYER_MIN_SIZE,
    layers: Patterns | None = None,
    **compression_params: object,
) -> CGXState:
    """Compresses the traffic of a model that `fully_shard` has been applied to.

    On GPUs it is collective, since it loads the kernels as `register` does.

    By default it compresses the gradients alone. Two keywords add the all-gather of the weights:

    - `weight_cache=True` sends only what changed since the last gather, without loss. Each host
      keeps one copy of the gathered weights in its memory, and the GPUs keep none.
    - `weight_bits=8` quantizes the gathered weights, which takes no memory. The sharded weights
      stay exact. It has no effect beside the cache.

    Args:
        model: the root of the sharded modules.
        layer_min_size: parameters with fewer values stay exact (1024 by default), as do 1-D ones.
        layers: the gradients' bits by name pattern, such as `{"*.embed*": 8}`. The first match
            wins, and 32 keeps the weights exact too.
        **compression_params: the two above, and for the gradients `bits` (a number), `codec`,
            `bucket_size`, `stochastic` or `seed`.
    """
    adapter = Fsdp2Adapter.find(model) if isinstance(model, nn.Module) else None
    if adapter is None:
        raise TypeError(
            f"compress_fsdp found no sharded parameters in this {type(model).__name__}: call "
            "torch.distributed.fsdp.fully_shard on it first. For DDP, FSDP1 or DeepSpeed, use "
            "cgx_py.register"
        )
    if any(map(_record.get, adapter.parts)):
        raise ValueError(
            "compress_fsdp was called on this model already: change the bits with its state's "
            "set_bits()"
        )
    options = Options(layer_min_size, layers=layers, compression_params=compression_params)
    return _register(adapter, options)


def adapter_for(model: nn.Module) -> Adapter | None:
    """None if it is under no kind of parallelism."""
    root = _unwrapped(model)
    found = list(filter(None, (kind.find(root) for kind in ADAPTERS)))
    if len(found) > 1:
        raise TypeError(
            f"this model has parts under {found[0].KIND} and parts under {found[1].KIND}: register "
            "each part by itself, or pass the model to compress_fsdp for those under FSDP2"
        )
    return found[0] if found else None


def take_up(adapter: Adapter, start: Callable[[Adapter], bool]) -> None:
    """For a model from `Adapter.watch`. `start` returns whether it has taken over its traffic."""
    if any(map(_record.get, adapter.parts)):
        say_that_the_script_registers(adapter.title)
    elif obstacle := adapter.obstacle():
        summary.explain(f"{obstacle}, which is left alone")
    elif start(adapter):
        _record.update(dict.fromkeys(adapter.parts))


def release(part: object) -> bool:
    """For a program that sets up a part's traffic itself. Returns whether CGX had taken it up."""
    if was_taken_up := _is_taken_up(part):
        del _record[part]
    return was_taken_up


def compress(adapter: Adapter) -> bool:
    """For `take_up`. Missing kernels end the job only once it trains, as it may just evaluate."""
    state = adapter.new_state(Options())
    try:
        _load_kernels(adapter, state)
    except _C.KernelsMissing as error:
        if adapter.WATCHES_FORWARDS and torch.is_grad_enabled():
            raise
        summary.explain(f"training will fail, since {str(error).removeprefix('cgx: ')}")
        adapter.model.register_forward_pre_hook(functools.partial(_refuse_to_train, str(error)))
    adapter.install(state)
    return True


def say_that_the_script_registers(title: str) -> None:
    if _config.run_mode():
        summary.say(f"the script registers {title} itself, so its arguments beat these options")


def _register(adapter: Adapter, options: Options) -> CGXState:
    objects = options.model, options.grad_scaler, options.codebooks, options.post_local_sgd
    values = options.layer_min_size, options.layers, sorted(options.compression_params.items())
    arguments = repr((values, [id(each) for each in (*objects, *adapter.parts)]))
    for earlier in filter(None, map(_record.get, adapter.parts)):
        if earlier.arguments == arguments and (state := earlier.state()):
            return state
        raise RuntimeError(
            "this model is registered already, with other arguments, and it takes only one "
            "hook: change the bits with its state's set_bits(), or wrap the model again"
        )
    state = adapter.new_state(options)
    _load_kernels(adapter, state)
    adapter.install(state)
    if any(map(_is_taken_up, adapter.parts)):
        say_that_the_script_registers(adapter.title)
    _record.update(dict.fromkeys(adapter.parts, _Registration(arguments, weakref.ref(state))))
    return state


def _is_taken_up(part: object) -> bool:
    return part in _record and _record[part] is None


def _load_kernels(adapter: Adapter, state: CGXState) -> None:
    preload(state._compressor, adapter.calls(state._compressor.policy.settings))


def _refuse_to_train(problem: str, model: nn.Module, _: object) -> None:
    adapters = filter(None, (kind.find(model) for kind in ADAPTERS))
    if torch.is_grad_enabled() and any(_is_taken_up(each.parts[0]) for each in adapters):
        raise _C.KernelsMissing(problem)


def _unwrapped(model: object) -> nn.Module:
    root = uncompiled(behind_fabric(uncompiled(model)))
    if not isinstance(root, nn.Module):
        raise TypeError(f"cgx_py.register got a {type(model).__name__}: expected a torch.nn.Module")
    return root


def _idle_state(model: nn.Module, options: Options) -> CGXState:
    ranks = dist.get_world_size() if dist.is_initialized() else find_place(os.environ).size
    if ranks > 1:
        raise TypeError(
            f"cgx_py.register got a {type(model).__name__} that nothing keeps in sync on this "
            f"job's {ranks} ranks: wrap the model in DistributedDataParallel first, or in FSDP "
            "or DeepSpeed, and pass the result. With a Trainer, use CGXCallback"
        )
    size = whole_number("layer_min_size", options.layer_min_size, 0)
    settings = _config.read(_config.Use.hook, options.compression_params)
    compressor = Compressor(settings, Layers(model), size, options.layers)
    alone = dist.ProcessGroup(dist.HashStore(), 0, 1)
    return CGXState._around(compressor, summary.title_of(model, "one process"), alone)
