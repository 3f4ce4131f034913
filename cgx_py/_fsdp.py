"""Compresses FSDP2's gradient reduce-scatter, and HSDP's all-reduce across replicas.

FSDP's public hook for a reduce-scatter is not told which parameters the buffer holds, and that
varies with which of them got gradients. It has none for the all-reduce. So each parameter group's
`post_backward` runs with a stand-in for `foreach_reduce`, which sees both and passes them on.
"""

import functools
import inspect
import warnings
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

from . import _C
from ._autograd import eager
from ._collectives import exact
from ._engines import cgx_backend
from ._layers import Layer
from ._reroute import rerouted
from ._settings import parse, refuse_tuning
from ._state import LAYER_MIN_SIZE, CGXState
from ._traffic import Shape, can_compress
from ._widths import Patterns

_REDUCE = "foreach_reduce"
_ITS_ARGUMENTS = {
    "fsdp_params",
    "reduce_scatter_comm",
    "all_reduce_group",
    "gradient_divide_factor",
}


class _ReduceScatter:
    """Stands in for FSDP's `ReduceScatter` in one call."""

    def __init__(self, state: CGXState, shape: Shape, stock: Any, factor: float | None) -> None:
        self._state, self._shape, self._stock, self._factor = state, shape, stock, factor
        self.allocate = stock.allocate

    def __call__(
        self, output_tensor: torch.Tensor, input_tensor: torch.Tensor, group: Any, op: Any
    ) -> None:
        traffic, widths = self._state._traffic, self._state._tuner.widths
        if can_compress(input_tensor):
            traffic.start(group, input_tensor, self._shape, widths, op == dist.ReduceOp.AVG).wait()
            output_tensor.copy_(input_tensor.view(group.size(), -1)[group.rank()])
            if self._factor and op == dist.ReduceOp.PREMUL_SUM:
                output_tensor.div_(self._factor)
        else:
            self._stock(output_tensor=output_tensor, input_tensor=input_tensor, group=group, op=op)
            traffic.count_exact(group.size(), input_tensor, self._shape)


class _Replicas:
    """Stands in for the group of HSDP's all-reduce in one call."""

    def __init__(self, state: CGXState, shape: Shape, group: dist.ProcessGroup) -> None:
        self._state, self._shape, self._group = state, shape, group

    def __getattr__(self, name: str) -> Any:
        return getattr(self._group, name)

    def allreduce(self, tensors: list[torch.Tensor], options: Any) -> dist.Work:
        (tensor,), traffic = tensors, self._state._traffic
        if can_compress(tensor):
            average = options.reduceOp == dist.ReduceOp.AVG
            return traffic.start(
                self._group, tensor, self._shape, self._state._tuner.widths, average
            )
        traffic.count_exact(self._group.size(), tensor, self._shape)
        with exact():
            return self._group.allreduce(tensors, options)


def _shard_of(fsdp_param: Any) -> tuple[int, int]:
    size = fsdp_param.padded_sharded_param_size
    return size.numel(), size[1:].numel() if len(size) >= 2 else 0


def _reduce(
    state: CGXState, layers: dict[int, Layer], stock: Any, *args: Any, **kwargs: Any
) -> Any:
    call = inspect.signature(stock).bind(*args, **kwargs)
    given = call.arguments
    shape = Shape(
        tuple(layers[id(each)] for each in given["fsdp_params"]),
        tuple(map(_shard_of, given["fsdp_params"])),
    )
    replicas = given["all_reduce_group"]
    if replicas is not None:
        given["all_reduce_group"] = _Replicas(state, shape, replicas)
    # Each replica rounds in its own way, so that their errors average out.
    scattered = shape._replace(scatter=True, seed_offset=1 + (replicas.rank() if replicas else 0))
    comm, factor = given["reduce_scatter_comm"], given["gradient_divide_factor"]
    given["reduce_scatter_comm"] = _ReduceScatter(state, scattered, comm, factor)
    result = stock(*call.args, **call.kwargs)
    for layer in shape.layers:
        layer.uses += 1
    return result


def _parameter_groups(model: torch.nn.Module) -> Iterator[Any]:
    from torch.distributed.fsdp import FSDPModule  # slow to import

    for module in model.modules():
        if isinstance(module, FSDPModule):
            state: Any = module._get_fsdp_state()
            several = getattr(state, "_fsdp_param_groups", None)
            yield from several if several is not None else filter(None, [state._fsdp_param_group])


def _check(group: Any) -> None:
    if "post_backward" in vars(group):
        raise ValueError(
            "compress_fsdp was called on this model already: change the bits with its state's "
            "set_bits()"
        )
    method = inspect.unwrap(type(group).post_backward)
    stock = method.__globals__.get(_REDUCE) if _REDUCE in method.__code__.co_names else None
    if stock is None or not set(inspect.signature(stock).parameters) >= _ITS_ARGUMENTS:
        raise RuntimeError(
            f"compress_fsdp does not know the FSDP of torch {torch.__version__}: upgrade cgx_py"
        )


def compress_fsdp(
    model: torch.nn.Module,
    *,
    layer_min_size: int = LAYER_MIN_SIZE,
    layers: Patterns | None = None,
    **compression_params: object,
) -> CGXState:
    """Compresses the gradients of a model that `fully_shard` has been applied to. Not collective.

    The keywords and the result are those of `register`, without error feedback, `auto` and
    `max_error`. The all-gather of the weights stays exact.
    """
    groups = list(dict.fromkeys(_parameter_groups(model))) if hasattr(model, "modules") else []
    if not groups:
        raise TypeError(
            f"compress_fsdp found no sharded parameters in this {type(model).__name__}: call "
            "torch.distributed.fsdp.fully_shard on it first. For DDP, use cgx_py.register"
        )
    for group in groups:
        _check(group)
    settings = parse(_C.Use.hook, compression_params)
    feedback = settings["CGX_COMPRESSION_ERROR_FEEDBACK"]
    if feedback.text == "1":
        why = "is not for FSDP, where each rank would keep a residual of the whole model"
        if feedback.source == _C.Source.argument:
            raise ValueError(f"error_feedback {why}: leave it out")
        warnings.warn(f"CGX_COMPRESSION_ERROR_FEEDBACK {why}: it has no effect", stacklevel=2)
    parameters = {**compression_params, "error_feedback": False}
    refuse_tuning(settings, "FSDP")
    if settings.adaptive:
        warnings.warn(f"{settings.adaptive} is not for FSDP, which uses 4 bits", stacklevel=2)
        parameters["bits"] = 4
    state = CGXState(None, layer_min_size, parameters, model=model, layers=layers)
    state._is_for_fsdp = True
    for group in groups:
        _compress_group(state, group)
    state._layers.forget_values()  # FSDP swaps its parameters for others, and frees them
    return state


def _compress_group(state: CGXState, group: Any) -> None:
    places = ((id(each), each._module_info) for each in group.fsdp_params)
    layers = {key: state._layers.find(getattr(at.module, at.param_name)) for key, at in places}
    method = inspect.unwrap(type(group).post_backward)
    stand_in = functools.partial(_reduce, state, layers, method.__globals__[_REDUCE])
    group.post_backward = functools.partial(eager(rerouted(method, {_REDUCE: stand_in})), group)
    for name in ("shard_process_group", "replicate_process_group"):
        peers = getattr(group.mesh_info, name, None)
        if peers is not None and (backend := cgx_backend(peers)):
            backend.leave_compression_to_hooks()
