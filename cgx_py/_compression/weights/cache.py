"""An all-gather that sends only what changed, to one rank of each other host.

A message's size is known only once it is made, and a GPU's stream cannot wait for that. So a
thread does this work in host memory, over gloo. `host` and `device` move the program's tensors.
"""

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ... import _C
from ..._config import logger
from ..._distributed.channel import Channel
from .device import DeviceModule, HostGpus
from .host import HostModule
from .host_memory import HostMemory, in_megabytes
from .layout import ShardLayout, bytes_of
from .traffic import WeightTraffic

# Changes travel in parts, so that copying, coding and sending overlap. Sizes are a shard's bytes.
_PARTS, _SMALLEST_PART, _LARGEST_PART = 4, 1 << 20, 8 << 20


class CachedModule:
    """One module's weights as they were last gathered.

    Args:
        number: names it to the other ranks.
        shards: the bytes of each rank's shard, which the ranks of this host share.
    """

    def __init__(
        self, number: int, layout: ShardLayout, shards: Tensor, rank: int, gpus: HostGpus | None
    ) -> None:
        self.number, self.layout, self.shards = number, layout, shards
        self.coder = _C.ShardCoder([_C.ShardLayer(each.length, each.dtype) for each in layout])
        self.tensors: DeviceModule | HostModule = (
            DeviceModule(gpus, layout, shards) if gpus else HostModule(self.coder, shards, rank)
        )
        self.last_gather: dist.Work | None = None


class Request(NamedTuple):
    module: CachedModule
    output: Tensor  # for each rank's shard in turn
    own: Tensor  # which may lie in `output`


_Layers = dict[CachedModule, list[int]]


class _Gather(dist.Work):
    """Its wait blocks the host, and then makes the current stream wait for the weights.

    Args:
        outcome: the bytes sent, and the layers that changed in each of its modules.
    """

    def __init__(self, outcome: Future[tuple[int, _Layers]], count: Callable[[int], None]) -> None:
        super().__init__()
        self._outcome, self._count = outcome, count
        self._done: list[torch.Event | None] | None = None

    def wait(self, timeout: object = None) -> bool:
        sent, changed = self._outcome.result()
        if self._done is None:
            self._done = []
            self._count(sent)
            self._done = [module.tensors.finish(layers) for module, layers in changed.items()]
        for event in filter(None, self._done):
            event.wait(torch.accelerator.current_stream(event.device))
        return True


class WeightCache:
    """Of one model on one group. Making it is collective.

    Args:
        hosts: each rank's.
        expected: the bytes of all its modules, so that too little memory shows at once.
    """

    def __init__(
        self,
        group: dist.ProcessGroup,
        device: torch.device,
        hosts: list[int],
        expected: int,
        traffic: WeightTraffic,
    ) -> None:
        self._channel = channel = Channel(group, hosts, "the weight cache")
        self._memory = HostMemory(channel, device, expected)
        self._traffic = traffic
        self._gpus = None if device.type == "cpu" else HostGpus(group, device, channel.neighbours)
        # The ranks of a host take turns to receive the shards of other hosts.
        self._senders: list[int] = []
        self._receivers: list[int] = []
        for members in channel.hosts:
            others = [rank for rank in range(channel.size) if rank not in members]
            if channel.rank in members:
                self._senders = others[members.index(channel.rank) :: len(members)]
            else:
                self._receivers.append(members[others.index(channel.rank) % len(members)])

    def add(self, number: int, layout: ShardLayout) -> CachedModule:
        """Collective."""
        channel, before = self._channel, self._memory.nbytes
        shards = self._memory.take(channel.size * bytes_of(layout)).view(channel.size, -1)
        self._traffic.cached += self._memory.nbytes - before
        if self._memory.nbytes > before and dist.get_rank() == 0:
            size = in_megabytes(self._memory.nbytes)
            logger.warning("the weight cache takes %s of memory on each host", size)
        return CachedModule(number, layout, shards, channel.rank, self._gpus)

    def start(self, requests: Sequence[Request], lends: bool = False) -> dist.Work:
        """Collective. The tensors must be left alone until the wait.

        If it `lends`, a CPU's output becomes a view of the cache, to read until its next gather.
        """
        for module, output, own in requests:
            if module.last_gather:
                module.last_gather.wait()
            module.tensors.start(output, own, lends)
        modules = [each.module for each in requests]
        size = sum(each.own.nbytes for each in requests) * len(self._receivers)
        work = _Gather(
            self._channel.submit(functools.partial(self._gather, modules)),
            functools.partial(self._traffic.count, uncompressed=size),
        )
        for module in modules:
            module.last_gather = work
        return work

    @torch.inference_mode()
    def _gather(self, modules: Sequence[CachedModule]) -> tuple[int, _Layers]:
        channel, before = self._channel, self._channel.bytes_sent
        differs = {module: module.tensors.differing_layers() for module in modules}
        own = [flag for flags in differs.values() for flag in flags]
        changed: _Layers = {module: [] for module in modules}
        # Once all have said this, none is still reading the cache for an earlier gather.
        if self._announce(modules, any(own)):
            anywhere = map(any, zip(*channel.all_say(*map(int, own)), strict=True))
            for module, flags in differs.items():
                changed[module] = [layer for layer in range(len(flags)) if next(anywhere)]
            self._update(_in_parts(changed), differs)
        for module in modules:
            module.tensors.deliver()
        return channel.bytes_sent - before, changed

    def _update(self, parts: Sequence[_Layers], differs: dict[CachedModule, list[bool]]) -> None:
        """Brings these layers of the cache up to date. `differs` has this rank's that changed."""
        channel = self._channel
        own = [
            {
                module: [at for at in layers if differs[module][at]]
                for module, layers in each.items()
            }
            for each in parts
        ]
        shards = {
            module: module.tensors.download([part[module] for part in own if module in part])
            for module in dict.fromkeys(itertools.chain(*own))
        }
        arriving: list[tuple[CachedModule, int, Tensor]] = []

        def apply(messages: Iterable[tuple[CachedModule, int, Tensor]]) -> None:
            for module, sender, message in messages:
                module.coder.apply(message, module.shards[sender], None)

        for part in own:
            live = {module: next(shards[module]) for module in part}
            messages = [
                module.coder.encode(live[module], module.shards[channel.rank], set(layers))
                for module, layers in part.items()
            ]
            sizes = channel.all_say(*map(len, messages))  # and the last part has arrived
            inbox = channel.start_exchange(
                dict.fromkeys(self._receivers, torch.cat(messages)),
                {sender: sum(sizes[sender]) for sender in self._senders},
            )
            for module, message in zip(part, messages, strict=True):
                module.coder.apply(message, module.shards[channel.rank], live[module])
            apply(arriving)
            arriving = [
                (module, sender, message)
                for sender, joined in inbox.items()
                for module, message in zip(part, joined.split(sizes[sender]), strict=True)
            ]
        channel.all_say(0)
        apply(arriving)
        channel.all_say(0)  # the neighbours have applied theirs

    def _announce(self, modules: Sequence[CachedModule], has_changes: bool) -> bool:
        """Returns whether any rank has changes."""
        said = self._channel.all_say(
            modules[0].number,
            sum(each.shards.numel() for each in modules),
            sum(len(each.layout) for each in modules),
            hash(tuple(each.number for each in modules)),
            has_changes,
        )
        for rank, theirs in enumerate(said):
            if theirs[:-1] != said[0][:-1]:
                first, other = (
                    "module {} ({} bytes in {} layers)".format(*each) for each in (said[0], theirs)
                )
                raise dist.DistBackendError(
                    f"cgx: rank 0 of the weight cache's group gathers {first}, and rank "
                    f"{rank} {other}: all ranks must run the same modules in the same order"
                )
        return any(each[-1] for each in said)


def _in_parts(changed: _Layers) -> list[_Layers]:
    """Of about equal size."""
    layers = [(module, layer) for module, own in changed.items() for layer in own]
    ends = list(itertools.accumulate(module.layout[layer].nbytes for module, layer in layers))
    size = min(max(-(-ends[-1] // _PARTS), _SMALLEST_PART), _LARGEST_PART)
    parts: dict[int, _Layers] = {}
    for (module, layer), end in zip(layers, ends, strict=True):
        parts.setdefault(max(end - 1, 0) // size, {}).setdefault(module, []).append(layer)
    return list(parts.values())
