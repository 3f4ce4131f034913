"""A weight cache for tensors that nobody describes ahead: gathers by name, and broadcasts."""

import warnings
from collections.abc import Mapping, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from .cache import CachedModule, Request, WeightCache
from .layout import ShardLayout, bytes_of, flat_layout
from .traffic import WeightTraffic

_MOST_MODULES = 4096


def is_plain(tensor: object) -> bool:
    """Whether its values are all in its own memory, unlike those of a sparse one or a DTensor."""
    return (
        isinstance(tensor, Tensor)
        and type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
        and tensor.layout == torch.strided
        and not (tensor.is_nested or tensor.is_quantized)
    )


class KeyedCache(WeightCache):
    """Its gathers are collective. When it is full, it starts anew, on all ranks at once."""

    SHARES_FETCHES = False  # so a gather ends whether or not anybody waits for it

    def __init__(
        self,
        group: dist.ProcessGroup,
        device: torch.device,
        hosts: list[int],
        expected: int,
        traffic: WeightTraffic,
    ) -> None:
        super().__init__(group, device, hosts, expected, traffic)
        self._by_name: dict[str, CachedModule] = {}
        self._balance = 0  # the bytes of those, less those of the ones that they have replaced

    def count_in(self, traffic: WeightTraffic) -> None:
        """From now on. Not collective."""
        self._traffic.cached -= self._memory.nbytes
        self._traffic = traffic
        traffic.cached += self._memory.nbytes

    def gather(self, name: str, output: Tensor, own: Tensor) -> dist.Work:
        """For flat tensors."""
        module = self._module(name, flat_layout(len(own), own.dtype), self._channel.size)
        if not len(own):  # which have no bytes on any device
            output = own = torch.empty(0, device="cpu")
        return self.start([Request(module, output, own)])

    @torch.inference_mode()
    def broadcast(self, parts: Mapping[str, tuple[int, Sequence[Tensor]]]) -> None:
        """For each name, gives all ranks the tensors of the rank that comes with them.

        They pass through host memory whole, since any rank may have changed its own.
        """
        requests, fetches, gpus = [], [], set[torch.device]()
        for name, (owner, given) in parts.items():
            # In this order each is aligned. Autograd takes no notice of writes to `data`.
            tensors = sorted((each.data for each in given), key=lambda each: -each.itemsize)
            layout = sum((flat_layout(each.numel(), each.dtype) for each in tensors), ())
            module, is_owner = self._module(name, layout, 1), owner == self._channel.rank
            pins = is_owner and not tensors[0].is_cpu
            size, cached = bytes_of(layout) * is_owner, module.shards[owner]
            own = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=pins)
            requests.append(Request(module, cached, own))
            if is_owner:
                _copy(_views_of(own, tensors), tensors)
            else:
                fetches.append((tensors, cached))
            gpus |= {each.device for each in tensors if not each.is_cpu}
        streams = list(map(torch.accelerator.current_stream, gpus))
        for stream in streams:
            stream.synchronize()
        self.start(requests).wait()
        for tensors, cached in fetches:
            _copy(tensors, _views_of(cached, tensors))
        for stream in streams:  # before the cache changes again
            stream.synchronize()

    def _module(self, name: str, layout: ShardLayout, rows: int) -> CachedModule:
        if old := self._by_name.get(name):
            if old.layout == layout:
                return old
            self._balance -= 2 * bytes_of(self._by_name.pop(name).layout)
            del old
        if self._balance < 0:
            self._clear()
        if len(self._by_name) == _MOST_MODULES:
            self._clear(f"has {_MOST_MODULES} keys")
        try:
            module = self._add(name, layout, rows)
        except MemoryError:
            if not self._by_name:
                raise
            self._clear("has filled the memory that it may take")
            module = self._add(name, layout, rows)
        self._by_name[name] = module
        self._balance += bytes_of(layout)
        return module

    def _clear(self, reason: str = "") -> None:
        if reason:
            warnings.warn(
                f"the weight cache {reason}, so it starts anew and sends everything again: give "
                "each tensor the same key in every step, or gather some of them with torch",
                stacklevel=1,
            )
        self._channel.submit(lambda: None).result()  # after the gathers that are under way
        self._traffic.cached -= self._memory.nbytes
        self._by_name, self._balance = {}, 0
        self._memory.clear()


def _views_of(memory: Tensor, tensors: Sequence[Tensor]) -> list[Tensor]:
    parts = memory.split_with_sizes([each.nbytes for each in tensors])
    return [
        part.view(each.dtype).view(each.shape) for part, each in zip(parts, tensors, strict=True)
    ]


def _copy(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source, non_blocking=True)
