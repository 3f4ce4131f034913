"""FSDP2.

Its public hook for a reduce-scatter is not told which parameters the buffer holds, and it has none
for HSDP's all-reduce. So CGX works on its parameter groups, and on `foreach_reduce`.
"""

import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import _composable_state
from torch.distributed.device_mesh import DeviceMesh

from .autograd import eager

_FSDP_GROUP_MODULE = "torch.distributed.fsdp._fully_shard._fsdp_param_group"
FSDP_STATE_MODULE = "torch.distributed.fsdp._fully_shard._fsdp_state"
_ITS_ARGUMENTS = {
    *("fsdp_params", "reduce_scatter_comm", "gradient_divide_factor"),
    *("all_reduce_group", "all_reduce_grads"),
}


class ShardedParameter(NamedTuple):
    module: nn.Module
    parameter: Tensor  # that the module has now
    padded_shard: torch.Size
    gathered_dtype: torch.dtype | None  # None if a tensor subclass makes its own inputs
    reduced_dtype: torch.dtype


def _describe(fsdp_param: Any) -> ShardedParameter:
    place, policy = fsdp_param._module_info, fsdp_param.mp_policy
    dtype = fsdp_param.sharded_param.dtype
    if dtype.is_floating_point:
        dtype = policy.param_dtype or dtype
    is_plain = not hasattr(fsdp_param._sharded_local_tensor, "fsdp_pre_all_gather")
    return ShardedParameter(
        place.module,
        getattr(place.module, place.param_name),
        fsdp_param.padded_sharded_param_size,
        dtype if is_plain else None,
        policy.reduce_dtype or dtype,
    )


class ReduceCall:
    """A call to `foreach_reduce` that has yet to run.

    Attributes:
        places: of the parameters that have gradients, in their group.
        replica_group: None unless under HSDP.
    """

    def __init__(self, stock: Callable[..., Any], call: inspect.BoundArguments) -> None:
        self._stock, self._call, given = stock, call, call.arguments
        self.places: list[int] = [each.cgx_place for each in given["fsdp_params"]]
        self.shapes = tuple(tuple(each.padded_sharded_param_size) for each in given["fsdp_params"])
        self.parameters: list[Tensor] = [each.sharded_param for each in given["fsdp_params"]]
        self.reduce_scatter, self.replica_group = (
            given["reduce_scatter_comm"],
            given["all_reduce_group"],
        )
        self.divisor: float | None = given["gradient_divide_factor"]
        self.skips_replicas = self.replica_group is not None and not given["all_reduce_grads"]

    def run(self, reduce_scatter: object, replica_group: object) -> Any:
        self._call.arguments.update(
            reduce_scatter_comm=reduce_scatter, all_reduce_group=replica_group
        )
        return self._stock(*self._call.args, **self._call.kwargs)


class ParameterGroup:
    """The parameters that FSDP gathers and reduces together.

    Attributes:
        shard_group: None if it only replicates.
        replica_group: None if it only shards.
    """

    def __init__(self, group: Any) -> None:
        self._group, meshes = group, group.mesh_info
        self.mesh: DeviceMesh = meshes.mesh
        self.device: torch.device = group.device
        self.shard_group: dist.ProcessGroup | None = getattr(meshes, "shard_process_group", None)
        self.replica_group: dist.ProcessGroup | None
        self.replica_group = getattr(meshes, "replicate_process_group", None)
        self.flat_shard: tuple[int, torch.dtype] | None = None
        self.undo: Callable[[], None] | None = None  # for whoever reroutes it to set

    def describe(self) -> list[ShardedParameter]:
        return list(map(_describe, self._group.fsdp_params))

    @property
    def has_custom_reduce(self) -> bool:
        """Whether the program has set its `ReduceScatter`."""
        return not type(self._group._reduce_scatter_comm).__module__.startswith("torch.")

    def reroute_reduce(self, stand_in: Callable[[ReduceCall], Any] | None) -> None:
        """None leaves it to FSDP again. Raises RuntimeError for an FSDP that CGX does not know."""
        _intercept_reduce()
        for place, each in enumerate(self._group.fsdp_params):
            each.cgx_reduce, each.cgx_place = stand_in, place

    @property
    def all_gather(self) -> Any:
        """Its `AllGather`, which has a public setter alone."""
        return self._group._all_gather_comm

    @all_gather.setter
    def all_gather(self, comm: object) -> None:
        try:
            self._group.modules[0].set_custom_all_gather(comm)
        except ValueError:  # it refuses a module whose parameters are on several meshes
            self._group._all_gather_comm = comm

    def watch_gathers(self, action: Callable[[Tensor, dist.ProcessGroup], None] | None) -> None:
        """Shows `action` the output and the ranks of each all-gather, or with None ends that.

        A stand-in for `AllGather` would make FSDP refuse its own choices of allocator.
        """
        group = self._group

        def wait_for_unshard() -> None:
            result = group._all_gather_result
            if action and result is not None and result.all_gather_input_split_sizes:
                action(result.all_gather_output, group._all_gather_process_group)
            type(group).wait_for_unshard(group)

        if action:
            group.wait_for_unshard = eager(wait_for_unshard)
        else:
            vars(group).pop("wait_for_unshard", None)


def _own_parameter_groups(module: nn.Module) -> list[Any]:
    fsdp = sys.modules.get("torch.distributed.fsdp")  # slow to import
    if not (fsdp and isinstance(module, fsdp.FSDPModule)):
        return []
    state: Any = module._get_fsdp_state()
    several = getattr(state, "_fsdp_param_groups", None)
    return several if several is not None else list(filter(None, [state._fsdp_param_group]))


def fsdp_parameter_groups(model: nn.Module) -> Iterator[ParameterGroup]:
    """The same objects at each call. One that serves several modules comes once for each."""
    for module in model.modules():
        for group in _own_parameter_groups(module):
            if not hasattr(group, "cgx_group"):
                group.cgx_group = ParameterGroup(group)
            yield group.cgx_group


def resharded(parameters: list[Tensor]) -> list[Tensor]:
    """With their shards in place of FSDP's gathered copies, which a forward without a backward
    leaves in a module. It frees those. A parameter does not tell which module holds it."""
    given = set(map(id, parameters))
    shards: dict[int, Tensor] = {}
    for module in list(_composable_state._module_state_mapping):
        for group in _own_parameter_groups(module):
            own = {
                id(form): each.sharded_param
                for each in group.fsdp_params
                for form in (each.sharded_param, _describe(each).parameter)
            }
            if not group.is_sharded and not given.isdisjoint(own):
                shards |= own
                group.reshard()
    return [shards.get(id(each), each) for each in parameters]


def before_fsdp_starts(action: Callable[[nn.Module], None]) -> None:
    """Calls `action` with each root module at its first forward, when its sharding is complete."""
    cls = sys.modules[FSDP_STATE_MODULE].FSDPState
    stock = cls._lazy_init

    @functools.wraps(stock)
    def lazy_init(state: Any) -> None:
        if state._is_root is None:
            action(state._modules[0])
        stock(state)

    cls._lazy_init = lazy_init


@functools.cache
def _intercept_reduce() -> None:
    module: Any = sys.modules[_FSDP_GROUP_MODULE]
    stock: Any = getattr(module, "foreach_reduce", None)
    if (
        stock is None
        or not set((signature := inspect.signature(stock)).parameters) >= _ITS_ARGUMENTS
    ):
        raise RuntimeError(
            f"compress_fsdp does not know the FSDP of torch {torch.__version__}: upgrade cgx_py"
        )

    @eager
    def hand_over(stand_in: Callable[[ReduceCall], Any], *args: Any, **kwargs: Any) -> Any:
        return stand_in(ReduceCall(stock, signature.bind(*args, **kwargs)))

    @functools.wraps(stock)
    def foreach_reduce(fsdp_params: list[Any], *args: Any, **kwargs: Any) -> Any:
        if stand_in := getattr(fsdp_params[0], "cgx_reduce", None):
            return hand_over(stand_in, fsdp_params, *args, **kwargs)
        return stock(fsdp_params, *args, **kwargs)

    module.foreach_reduce = foreach_reduce
