"""when="forward": the library's own updates and collectives, exact and on the side group."""

import contextlib
import functools
import inspect
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..._distributed.exact import exact, side_group
from ..._distributed.groups import is_alone
from ..._reroute import rerouted
from ..._torch_compat.autograd import eager, in_backward
from ..statistics import usable
from . import layers, sharded


class _OnGroup:
    """Stands in for `torch.distributed`, as if `group` were the default one."""

    def __init__(self, group: dist.ProcessGroup | None) -> None:
        self._group = group

    def get_rank(self) -> int:
        return self._group.rank() if self._group else 0

    def get_world_size(self) -> int:
        return self._group.size() if self._group else 1

    def all_reduce(self, tensor: Tensor) -> None:
        if self._group:
            with exact():
                dist.all_reduce(tensor, group=self._group)

    def all_gather(self, outputs: list[Tensor], tensor: Tensor) -> None:
        dist.all_gather(outputs, tensor, group=self._group)

    def broadcast(self, tensor: Tensor, src: int, async_op: bool = False) -> None:
        """Always waits, which is all that the library's barrier is for."""
        if tensor.numel():
            dist.broadcast(tensor, group=self._group, group_src=src)

    def barrier(self) -> None:
        pass

    def is_empty_everywhere(self, tensor: Tensor) -> bool:
        """The library lets a rank without vectors skip collectives that the others make."""
        count = torch.tensor(tensor.numel(), device=tensor.device)
        self.all_reduce(count)
        return not count


class _Routed(layers.Layer):
    def _cgx_peers(self) -> _OnGroup:
        if sync_group := self._cgx.sync_group:
            return _OnGroup(sync_group._group())
        return _OnGroup(None if is_alone() else side_group())

    def _cgx_names(self) -> dict[str, object]:
        peers = self._cgx_peers()
        return {
            "dist": peers,
            "distributed": peers,
            "is_distributed": lambda: peers.get_world_size() > 1,
            "is_empty": peers.is_empty_everywhere,
        }


class Communicating(_Routed, layers.Communicating):
    def _cgx_seed(self, device: torch.device) -> int:
        seed: int = rerouted(self._cgx_global(layers.SEED), self._cgx_names())(device)
        return seed

    def _cgx_mean(self, local: Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
        """LFQ's code probabilities over the tokens of all ranks. The library drops its result."""
        peers = self._cgx_peers()
        given = inspect.signature(self._cgx_library_class.forward).bind(self, *args, **kwargs)
        x, mask = given.arguments["x"], given.arguments.get("mask")
        tokens = torch.full((1,), x.numel() / self.dim, dtype=torch.float32, device=x.device)
        if mask is not None:
            tokens *= mask.float().mean()
        weighted = torch.where(tokens > 0, local, 0) * tokens  # an empty mean is NaN
        total = torch.cat([weighted.detach().flatten(), tokens])
        peers.all_reduce(total)
        # All ranks compute the same loss from the mean, so backward needs no collective. The factor
        # undoes DDP's averaging of each rank's share of the gradient.
        own = (weighted - weighted.detach()) * peers.get_world_size()
        return ((total[:-1].view_as(local) + own) / total[-1]).to(local.dtype)


class Quantize(_Routed, layers.Quantize):
    def update_in_place_optimizer(self) -> None:
        if self.in_place_codebook_optimizer is None:
            return
        codebook = self._codebook
        if codebook._cgx.shards is not None:  # FSDP has replaced the parameters that it was given
            self.in_place_codebook_optimizer.param_groups[0]["params"] = list(codebook.parameters())
        for parameter in codebook.parameters():
            if parameter.grad is not None:
                parameter.grad.nan_to_num_(0.0, 0.0, 0.0)
        with sharded.written_through(codebook):
            self._cgx_call("update_in_place_optimizer", self._cgx_names())


def _finite_part(vectors: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
    """The library needs as many vectors in each head, so one bad head masks all."""
    vectors = vectors.detach().flatten(1, -2)
    valid = usable(vectors.float(), mask).all(0).expand(len(vectors), -1)
    return vectors.masked_fill(~valid[..., None], 0), valid


class Codebook(_Routed, layers.Codebook):
    """The properties hide attributes that the library binds to the default group."""

    @property
    def use_ddp(self) -> bool:
        return True

    @property
    def all_reduce_fn(self) -> Any:
        return self._cgx_peers().all_reduce

    @property
    def sample_fn(self) -> Any:
        if self._cgx_peers().get_world_size() == 1:
            return self._cgx_global("batched_sample_vectors")
        sample = rerouted(self._cgx_global("sample_vectors_distributed"), self._cgx_names())
        return functools.partial(_for_each_head, sample)

    kmeans_all_reduce_fn = all_reduce_fn
    replace_sample_fn = sample_fn

    @eager
    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        is_found = self._cgx.is_found
        if self.training and in_backward() and not is_found:
            raise RuntimeError(
                'activation checkpointing would repeat the update of a codebook with when="forward"'
                ': use when="step", or keep the quantizer out of the checkpointed part'
            )
        sync_group = self._cgx.sync_group
        if sync_group and "forward" not in sync_group._aligned and (self.training or not is_found):
            # Not the other layers, whose buffers the backward pass may need by now.
            sync_group._align(sync_group._group(), ["forward"])
        return super().forward(x, *args, **kwargs)

    def init_embed_(self, data: Tensor, mask: Tensor | None = None) -> None:
        if not self.initted:
            with sharded.written_through(self):
                self._cgx_unless_empty("init_embed_", data, mask)

    def update_ema(self) -> None:
        with self._cgx_changing_codes():
            super().update_ema()  # type: ignore[misc]

    def _cgx_changing_codes(self) -> contextlib.AbstractContextManager[None]:
        """The program may ask for an update between forwards."""
        is_outside = sharded.is_sharded(self.embed)
        return sharded.gathered(self) if is_outside else sharded.written_through(self)

    def update_affine(self, data: Tensor, embed: Tensor, mask: Tensor | None = None) -> None:
        self._cgx_unless_empty("update_affine", data, mask, embed)

    def _cgx_unless_empty(self, name: str, data: Tensor, mask: Tensor | None, *rest: Any) -> None:
        data, valid = _finite_part(data, mask)
        if not self._cgx_peers().is_empty_everywhere(data[valid]):
            names = {**self._cgx_names(), "is_empty": lambda _: False}
            self._cgx_call(name, names, data, *rest, mask=valid)

    def update_codebook(
        self, flatten: Tensor, embed_onehot: Tensor, mask: Tensor | None = None, **options: Any
    ) -> None:
        flatten, valid = _finite_part(flatten, mask)
        with torch.autocast(flatten.device.type, enabled=False):
            self._cgx_library_class.update_codebook(
                self, flatten, embed_onehot.detach(), mask=valid, **options
            )

    def replace(
        self, batch_samples: Tensor, batch_mask: Tensor, seq_mask: Tensor | None = None
    ) -> None:
        samples, valid = _finite_part(batch_samples, seq_mask)
        # The library compares its local sampler by identity, so it must not be copied.
        local = {"batched_sample_vectors": self._cgx_global("batched_sample_vectors")}
        with self._cgx_changing_codes():
            self._cgx_replace({**self._cgx_names(), **local}, samples, batch_mask, valid)


def _for_each_head(sample: Any, vectors: Tensor, count: int) -> Tensor:
    return torch.cat([sample(head, count) for head in vectors.split(1)])
