"""FSDP1, which is `FullyShardedDataParallel`.

Its public hook is not told what a flat gradient holds, is refused under hybrid sharding, and sees
no weights. So CGX stands in for single collectives, and leaves FSDP its casts, streams and memory.
"""

import contextlib
import functools
import inspect
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .autograd import eager
from .fsdp import ShardedParameter

FSDP1_MODULE = "torch.distributed.fsdp.fully_sharded_data_parallel"
_RUNTIME_MODULE = "torch.distributed.fsdp._runtime_utils"
_SCATTERS = ("reduce_scatter_tensor", "reduce_scatter_single")  # before and since torch 2.13
# Functions of the runtime, and the names that each must use.
_RELIED_ON = {
    "_post_backward_hook": "_reduce_grad _reduce_grad_no_shard",
    "_reduce_grad": "dist all_reduce _comm_hook _inter_node_pg _get_reduce_scatter_tensors",
    "_reduce_grad_no_shard": "dist all_reduce _comm_hook",
    "_pre_forward_unshard": "_prefetch_handle",
    "_pre_backward_hook": "_prefetch_handle",
}
_OF_A_HANDLE = "_all_gather_flat_param _get_padded_unsharded_flat_param _offload_params"
_OF_A_FLAT_PARAMETER = (
    "_param_infos _shared_param_infos _shapes _strides _params _numels_with_padding "
    "_is_padding_mask _sharded_size"
)


class FlatReroute(NamedTuple):
    """What takes a unit's calls."""

    # Gets the unit's reduction, to call with stand-ins for its reduce-scatter and its all-reduce.
    reduce: Callable[[Callable[..., None]], None]
    # Gets the output, this rank's shard, and FSDP's own gather, which is done once it returns.
    gather: Callable[[Tensor, Tensor, Callable[[], None]], dist.Work | None]
    may_cache: bool  # if not, `gather` returns no work
    before_hook: Callable[[], None]  # of the program's own
    undo: Callable[[], None]


class _Collectives(threading.local):
    """Stands in for `torch.distributed` in FSDP's runtime. A thread may override its functions."""

    is_prefetching = False

    def __getattr__(self, name: str) -> Any:
        return getattr(dist, name)

    @contextlib.contextmanager
    def replaced(self, **attributes: object) -> Iterator[None]:
        vars(self).update(attributes)
        try:
            yield
        finally:
            vars(self).clear()


_collectives = _Collectives()


def stock_reduce_scatter(output: Tensor, whole: Tensor, group: dist.ProcessGroup) -> None:
    name = next(each for each in reversed(_SCATTERS) if hasattr(dist, each))
    getattr(dist, name)(output, whole, group=group)


class FlatUnit:
    """The parameters that one wrapper has joined into a flat one, which it cuts into equal shards.

    Attributes:
        shard_group: None under NO_SHARD.
        replica_group: None if it only shards.
        wholes: meta tensors with the parameters' shapes from before.
        places: those under each module and name that has one. A tied parameter has several.
        stretches: the flat parameter's lengths, each with its index in `wholes` or None as padding.
    """

    def __init__(self, wrapper: Any) -> None:
        self._wrapper, self._handle = wrapper, (handle := wrapper._handle)
        self._flat = flat = handle.flat_param
        _require(handle, _OF_A_HANDLE)
        _require(flat, _OF_A_FLAT_PARAMETER)
        self.device: torch.device = handle.device
        self.shard_group: dist.ProcessGroup | None = wrapper.process_group
        self.replica_group: dist.ProcessGroup | None = None
        if not handle.uses_sharded_strategy:
            self.shard_group, self.replica_group = None, wrapper.process_group
        elif "HYBRID" in wrapper.sharding_strategy.name:
            self.replica_group = wrapper._inter_node_pg
        self.shard_length: int = flat._sharded_size.numel()
        self.wholes = [
            torch.empty_strided(*sizes, dtype=flat.dtype, device="meta")
            for sizes in zip(flat._shapes, flat._strides, strict=True)
        ]
        names = ((each.module, each.param_name) for each in flat._param_infos)
        self.places: dict[tuple[nn.Module, str], Tensor]
        self.places = dict(zip(names, self.wholes, strict=True))
        for each in flat._shared_param_infos:
            first = self.places[each.prim_module, each.prim_param_name]
            self.places[each.module, each.param_name] = first
        indices = iter(range(len(self.wholes)))
        self.stretches: list[tuple[int, int | None]] = [
            (length, None if is_padding else next(indices))
            for length, is_padding in zip(
                flat._numels_with_padding, flat._is_padding_mask, strict=True
            )
        ]
        self.rerouted: FlatReroute | None = None
        self._prefetch: dist.Work | None = None

    @property
    def flat_shard(self) -> tuple[int, torch.dtype]:
        """As a forward gathers it. The program may cast the model until its first."""
        return self.shard_length, self._wrapper.mixed_precision.param_dtype or self._flat.dtype

    @property
    def parameters(self) -> list[Tensor]:
        """What an optimizer holds."""
        return self._flat._params or [self._flat]

    @property
    def trained(self) -> tuple[bool, ...]:
        """For each of `wholes`, whether it needs a gradient now."""
        own = self._flat._params or [self._flat] * len(self.wholes)
        return tuple([each.requires_grad for each in own])

    @property
    def has_hook(self) -> bool:
        return self._wrapper._comm_hook is not None

    def describe(self) -> list[ShardedParameter]:
        gathered = self.flat_shard[1]
        reduced = self._wrapper.mixed_precision.reduce_dtype or gathered
        own = zip(self._flat._param_infos, self.wholes, self.trained, strict=True)
        return [
            ShardedParameter(
                place.module, whole.requires_grad_(is_trained), torch.Size([0]), gathered, reduced
            )
            for place, whole, is_trained in own
        ]

    def after_synced_gradient(self, action: Callable[[Tensor], None]) -> None:
        """Calls it in each backward pass outside `no_sync`. `parameters` get no hooks called."""
        if self._flat.requires_grad:
            self._flat.register_post_accumulate_grad_hook(
                lambda flat: action(flat) if self._wrapper._sync_gradients else None
            )

    def reroute(self, to: FlatReroute | None) -> None:
        """None leaves its calls to FSDP again."""
        _intercept()
        self._wait_for_prefetch()
        self.rerouted, self._prefetch = to, None
        for name, method in (
            ("_all_gather_flat_param", self._gather),
            ("_get_padded_unsharded_flat_param", self._gathered),
        ):
            vars(self._handle).pop(name, None)
            if to:
                setattr(self._handle, name, method)

    @eager
    def _gather(self, output: Tensor) -> Tensor:
        """A work's wait blocks the host, so that of a prefetch is left until its module runs."""
        assert self.rerouted
        handle, own, self._prefetch = self._handle, self._flat.data, None
        if handle._offload_params and not own.is_cpu:  # it was made on another stream
            own.record_stream(torch.accelerator.current_stream(own.device))

        def stock() -> None:
            type(handle)._all_gather_flat_param(handle, output)

        if _collectives.is_prefetching and self.rerouted.may_cache:
            # FSDP frees a cast shard as soon as this returns.
            own = output.data.view(-1, len(own))[handle.rank].copy_(own)
            self._prefetch = self.rerouted.gather(output, own, stock)
        elif work := self.rerouted.gather(output, own, stock):
            work.wait()
        return output

    @eager
    def _gathered(self) -> Tensor:
        """All of FSDP's other uses of a gather's output begin here, such as freeing it."""
        self._wait_for_prefetch()
        output: Tensor = type(self._handle)._get_padded_unsharded_flat_param(self._handle)
        return output

    def _wait_for_prefetch(self) -> None:
        if self._prefetch:
            self._prefetch.wait()


def _wrappers_in(model: nn.Module) -> list[Any]:
    kind = getattr(sys.modules.get(FSDP1_MODULE), "FullyShardedDataParallel", ())
    return [each for each in model.modules() if isinstance(each, kind)]


def flat_units(model: nn.Module) -> list[FlatUnit]:
    """The same objects at each call. Raises RuntimeError for an FSDP that CGX does not know."""
    units = []
    for wrapper in _wrappers_in(model):
        _check_runtime()
        _require(wrapper, "_handle _comm_hook _sync_gradients")
        if handle := wrapper._handle:
            if not hasattr(handle, "cgx_unit"):
                handle.cgx_unit = FlatUnit(wrapper)
            units.append(handle.cgx_unit)
    return units


def without_fsdp1(model: nn.Module) -> Any:
    """The module inside, if it is a wrapper."""
    return model._modules.get("_fsdp_wrapped_module", model)


def is_managed(module: nn.Module) -> bool:
    """Whether FSDP1 or FSDP2 is around it. A module has no link to its wrapper."""
    return "_is_fsdp_managed_module" in vars(module)


def is_flattened(module: nn.Module, name: str) -> bool:
    """Whether that attribute is a flat parameter, or a part of one."""
    value = getattr(module, name)
    is_view = name not in module._buffers and not isinstance(value, nn.Parameter)
    return is_managed(module) and (is_view or hasattr(value, "_fsdp_flattened"))


def before_fsdp1_starts(action: Callable[[nn.Module], None]) -> None:
    """Calls `action` with each outermost wrapper at its first forward."""
    module: Any = sys.modules[FSDP1_MODULE]
    if not (stock := getattr(module, "_root_pre_forward", None)):
        return

    @eager
    @functools.wraps(stock)
    def root_pre_forward(wrapper: Any, *args: Any) -> Any:
        if wrapper._is_root is not False and "cgx_has_started" not in vars(wrapper):
            wrapper.cgx_has_started = True
            action(wrapper)
        return stock(wrapper, *args)

    module._root_pre_forward = root_pre_forward


def _unknown(what: str) -> RuntimeError:
    return RuntimeError(
        f"cgx does not know the FSDP1 of torch {torch.__version__}, where {what}: upgrade cgx_py"
    )


def _require(owner: object, names: str) -> None:
    for name in names.split():
        if not hasattr(owner, name):
            raise _unknown(f"{type(owner).__name__} has no {name}")


def _check_runtime() -> None:
    for name, needed in _RELIED_ON.items():
        function = inspect.unwrap(getattr(sys.modules.get(_RUNTIME_MODULE), name, _unknown))
        used = set(function.__code__.co_names)
        if not used >= set(needed.split()) or (name == "_reduce_grad" and not used & {*_SCATTERS}):
            raise _unknown(f"{name} has changed")


@functools.cache
def _intercept() -> None:
    runtime: Any = sys.modules[_RUNTIME_MODULE]
    kind = sys.modules[FSDP1_MODULE].FullyShardedDataParallel
    stock_prefetch, stock_register = runtime._prefetch_handle, kind.register_comm_hook

    @eager
    def reduce(stock: Callable[..., None], wrapper: Any, handle: Any) -> None:
        def run(reduce_scatter: Callable[..., None], all_reduce: Callable[..., None]) -> None:
            scatters = dict.fromkeys(_SCATTERS, reduce_scatter)
            with _collectives.replaced(all_reduce=all_reduce, **scatters):
                stock(wrapper, handle)

        unit = getattr(handle, "cgx_unit", None)
        if unit and unit.rerouted:
            unit.rerouted.reduce(run)
        else:
            stock(wrapper, handle)

    @eager
    @functools.wraps(stock_prefetch)
    def prefetch(wrapper: Any, handle: Any, mode: object) -> None:
        """FSDP calls it just before `handle`'s module runs, forward or backward."""
        with _collectives.replaced(is_prefetching=True):
            stock_prefetch(wrapper, handle, mode)
        if unit := getattr(handle, "cgx_unit", None):
            unit._wait_for_prefetch()

    @functools.wraps(stock_register)
    def register_comm_hook(wrapper: nn.Module, *args: Any, **kwargs: Any) -> None:
        for unit in flat_units(wrapper):
            if unit.rerouted:
                unit.rerouted.before_hook()
        stock_register(wrapper, *args, **kwargs)

    for name in ("_reduce_grad", "_reduce_grad_no_shard"):
        stock = getattr(runtime, name)
        setattr(runtime, name, functools.wraps(stock)(functools.partial(reduce, stock)))
    runtime.dist, runtime._prefetch_handle = _collectives, prefetch
    kind.register_comm_hook = register_comm_hook
