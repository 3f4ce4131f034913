"""What the adapted layers of both timings share."""

import contextlib
import copy
import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor

from ..._reroute import rerouted
from ..._torch_compat.autograd import eager
from ..._torch_compat.fsdp1 import is_flattened
from ..._torch_compat.modules import own_buffers
from ..synced_module import SyncedModule
from .sharded import is_sharded

SEED = "get_maybe_sync_seed"
MEAN = "maybe_distributed_mean"


@contextlib.contextmanager
def _autocast_with_cpu(device_type: str, enabled: bool) -> Iterator[None]:
    """The library turns autocast off for CUDA alone."""
    with torch.autocast(device_type, enabled=enabled), torch.autocast("cpu", enabled=enabled):
        yield


def _in_fp32(function: Any) -> Any:
    def call(source: Tensor, target: Tensor) -> Tensor:
        with torch.autocast(source.device.type, enabled=False):
            result: Tensor = function(source.float(), target.float())
        return result.to(torch.promote_types(source.dtype, target.dtype))

    return call


class Layer(SyncedModule):
    """Mixed into the class of one instance, whose own attributes stay as they were."""

    _cgx_class: ClassVar[type]  # the instance's own, which may be the user's subclass
    _cgx_library_class: ClassVar[Any]

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...  # the library's attributes

    def _cgx_call(self, name: str, names: Mapping[str, object], *args: Any, **kwargs: Any) -> Any:
        """Calls the library's own method, with other meanings for some of its global names."""
        return rerouted(getattr(self._cgx_library_class, name), names)(self, *args, **kwargs)

    def _cgx_global(self, name: str) -> Any:
        return vars(sys.modules[self._cgx_library_class.__module__])[name]

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """A pickle holds the stock layer, and loads without CGX."""
        state = self.__getstate__()
        del state["_cgx"]
        return object.__new__, (self._cgx_class,), state

    def __deepcopy__(self, memo: dict[int, object]) -> "Layer":
        twin = memo[id(self)] = object.__new__(type(self))
        twin.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        if self._cgx.is_found:  # nothing would make the copy's steps
            twin._cgx_restore()
        return twin

    def _cgx_restore(self) -> None:
        """Makes it the stock layer again."""
        del self._cgx
        self.__class__ = self._cgx_class


class Communicating(Layer):
    """A layer that agrees on a dropout seed, or on a mean, over the default group."""

    def _cgx_seed(self, device: torch.device) -> int:
        raise NotImplementedError

    def _cgx_mean(self, local: Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
        raise NotImplementedError


def rerouted_method(name: str) -> Any:
    """Stands in for a method of a `Communicating` layer that uses the seed or the mean."""

    @eager
    def method(self: Communicating, *args: Any, **kwargs: Any) -> Any:
        names = {
            SEED: self._cgx_seed,
            MEAN: lambda local: self._cgx_mean(local, args, kwargs),
            "autocast": _autocast_with_cpu,
        }
        return self._cgx_call(name, names, *args, **kwargs)

    return method


class Quantize(Layer):
    """`VectorQuantize`."""

    @eager
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        # The rotation trick divides by norms, which overflows fp16 for a vector near zero.
        names = {"rotate_to": _in_fp32(self._cgx_global("rotate_to"))}
        return self._cgx_call("forward", names, *args, **kwargs)


def refuse_flattened_codes(codebook: torch.nn.Module) -> None:
    if is_flattened(codebook, "embed"):
        raise ValueError(
            "a learnable codebook is a part of one of FSDP1's flat parameters, where CGX cannot "
            "start or replace its codes: to sync it, shard the model with FSDP2's fully_shard"
        )


class Codebook(Layer):
    def __setattr__(self, name: str, value: Any) -> None:
        """FSDP sets `embed` whenever it shards or gathers it."""
        super().__setattr__(name, value)
        if name == "embed":
            self._cgx_note_codes()

    def _cgx_note_codes(self) -> None:
        codes, sync_state = self.embed, self._cgx
        if is_sharded(codes):
            # After a forward, FSDP may keep a second copy, on another mesh of the same ranks.
            mesh = codes.device_mesh
            known = mesh if sync_state.shards is None else sync_state.shards.device_mesh
            if mesh == known or mesh.size() > known.size():
                sync_state.shards = codes
        elif sync_state.shards is not None and sync_state.provisional is not None:
            codes.data.copy_(sync_state.provisional)

    def _cgx_after_cast(self, buffers_before: dict[str, Tensor | None]) -> None:
        super()._cgx_after_cast(buffers_before)
        self._cgx_note_codes()

    def _cgx_fp32_buffers(self) -> Iterable[str]:
        # The codes follow the model's dtype, since decoding hands them to its layers.
        return [name for name in own_buffers(self) if name != "embed"]

    def _cgx_replace(self, names: Mapping[str, object], *args: Tensor) -> None:
        """The library's `replace`, which needs codes and statistics of one dtype."""
        codes = self.embed.data
        self.embed.data = codes.float()
        try:
            self._cgx_call("replace", names, *args)
        finally:
            self.embed.data = codes.copy_(self.embed.data)

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        refuse_flattened_codes(self)  # FSDP may have come after `sync_codebooks`
        self._cgx_return_to_fp32()
        with torch.autocast(x.device.type, enabled=False):
            return super().forward(x, *args, **kwargs)
