"""An all-gather that sends only what changed, to one rank of each other host.

A message's size is known only once it is made, and a GPU's stream cannot wait for that. So a
thread does this work in host memory, over gloo. `host` and `device` move the program's tensors.
"""

import collections
import functools
import itertools
import zlib
from collections.abc import Iterable, Sequence
from concurrent.futures import Future
from datetime import timedelta
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ... import _C
from ..._config import logger
from ..._distributed.channel import Channel
from .device import DeviceModule, HostGpus
from .host import BroadcastModule, HostModule
from .host_memory import HostMemory, in_megabytes
from .layout import ShardLayout, bytes_of
from .traffic import WeightTraffic

# Changes travel in parts, so that copying, coding and sending overlap. Sizes are a shard's bytes.
_PARTS, _SMALLEST_PART, _LARGEST_PART = 4, 1 << 20, 8 << 20
_TITLE_BYTES, _NEGLIGIBLE_MEMORY = 300, 1 << 20


class CachedModule:
    """One module's weights as they were last gathered.

    Args:
        title: names it to the user and to the other ranks.
        rows: the bytes of each rank's shard, which the ranks of this host share. With only one row
            it is broadcast: in each gather one rank, which may be any, has a shard.
    """

    def __init__(
        self, title: str, layout: ShardLayout, rows: Tensor, channel: Channel, gpus: HostGpus | None
    ) -> None:
        self.title, self.digest, self.layout = title, zlib.crc32(title.encode()), layout
        self.shards, self.is_broadcast = rows.expand(channel.size, -1), len(rows) < channel.size
        self.coder = _C.ShardCoder([_C.ShardLayer(each.length, each.dtype) for each in layout])
        self.tensors: DeviceModule | HostModule
        if self.is_broadcast:
            self.tensors = BroadcastModule(self.coder, rows, len(layout))
        elif gpus and rows.numel():
            self.tensors = DeviceModule(gpus, layout, rows)
        else:
            self.tensors = HostModule(self.coder, rows, channel.rank)
        self.last_gather: dist.Work | None = None


class Request(NamedTuple):
    module: CachedModule
    output: Tensor  # for each rank's shard in turn
    own: Tensor  # which may lie in `output`


_Layers = dict[CachedModule, list[int]]


class _Gather(dist.Work):
    """Its wait blocks the host, and then makes the current stream wait for the weights.

    Args:
        outcome: the layers that changed in each of its modules on a GPU.
        unfinished: those modules, if the program's thread has a part in their gather.
    """

    def __init__(self, outcome: Future[list[list[int]]], unfinished: list[DeviceModule]) -> None:
        super().__init__()
        self._outcome, self._unfinished = outcome, unfinished
        self._done: list[torch.Event] = []

    def wait(self, timeout: timedelta | None = None) -> bool:
        changed = self._outcome.result(timeout.total_seconds() if timeout else None)
        unfinished, self._unfinished = self._unfinished, []
        self._done += map(DeviceModule.finish, unfinished, changed)
        for event in self._done:
            event.wait(torch.accelerator.current_stream(event.device))
        return True

    def is_completed(self) -> bool:
        return self._outcome.done() and not self._unfinished

    def get_future(self) -> torch.futures.Future[bool]:
        """Only an error that a callback raises reaches the caller of `collect_all`."""
        assert not self._unfinished
        ended: torch.futures.Future[None] = torch.futures.Future()
        self._outcome.add_done_callback(lambda _: ended.set_result(None))
        return ended.then(lambda _: self.wait())


class WeightCache:
    """Of one model on one group. Making it is collective.

    Args:
        hosts: each rank's.
        expected: the bytes of all its modules, so that too little memory shows at once, or 0.
    """

    # Whether a host's GPUs share the fetching. Their ranks must then wait in one order.
    SHARES_FETCHES = True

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
        self._traffic, self._hosts, self._mentioned = traffic, hosts, 0
        sharing = channel.neighbours if self.SHARES_FETCHES else []
        self._gpus = None if device.type == "cpu" else HostGpus(group, device, sharing)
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
        return self._add(f"module {number}", layout, self._channel.size)

    def _add(self, name: str, layout: ShardLayout, rows: int) -> CachedModule:
        channel, before, size = self._channel, self._memory.nbytes, bytes_of(layout)
        dtypes = ", ".join(dict.fromkeys(str(each.dtype) for each in layout))
        title = f"{name} ({size} bytes of {dtypes} in {len(layout)} layers)"
        # A rank that gathers another module would never come to share the memory.
        announcement = zlib.crc32(title.encode()), f"{title} for the first time", False
        channel.submit(functools.partial(self._announce, *announcement)).result()
        memory = self._memory.take(rows * size).view(rows, size)
        self._traffic.cached += self._memory.nbytes - before
        return CachedModule(title, layout, memory, channel, self._gpus)

    def start(self, requests: Sequence[Request], lends: bool = False) -> dist.Work:
        """Collective. The tensors must be left alone until the wait.

        If it `lends`, a CPU's output becomes a view of the cache, to read until its next gather.
        """
        for module, output, own in requests:
            if module.last_gather:
                module.last_gather.wait()
                self._mention_memory()
            module.tensors.start(output, own, lends)
        modules = [each.module for each in requests]
        unfinished = [each.tensors for each in modules if isinstance(each.tensors, DeviceModule)]
        outcome = self._channel.submit(functools.partial(self._gather, modules))
        work = _Gather(outcome, unfinished if self.SHARES_FETCHES else [])
        for module in modules:
            module.last_gather = work
        return work

    def _mention_memory(self) -> None:
        """Once a module comes again, the cache has most likely reached its size."""
        if self._memory.nbytes > max(2 * self._mentioned, _NEGLIGIBLE_MEMORY):
            self._mentioned = size = self._memory.nbytes
            if dist.get_rank() == 0:
                logger.warning("the weight cache takes %s on each host", in_megabytes(size))

    @torch.inference_mode()
    def _gather(self, modules: Sequence[CachedModule]) -> list[list[int]]:
        channel, before, surplus = self._channel, self._channel.bytes_sent, 0
        differs = {module: module.tensors.differing_layers() for module in modules}
        own = [flag for flags in differs.values() for flag in flags]
        changed: _Layers = {module: [] for module in modules}
        title = modules[0].title + f" and {len(modules) - 1} more" * (len(modules) > 1)
        # Once all have said this, none is still reading the cache for an earlier gather.
        if self._announce(hash(tuple(each.digest for each in modules)), title, any(own)):
            anywhere = map(any, zip(*channel.all_say(*map(int, own)), strict=True))
            for module, flags in differs.items():
                changed[module] = [layer for layer in range(len(flags)) if next(anywhere)]
            surplus = self._update(_in_parts(changed), differs)
        for module, layers in changed.items():
            module.tensors.deliver(layers)
        sent, copies = channel.bytes_sent - before, len(self._receivers)
        size = copies * sum(each.shards.size(1) for each in modules)
        if modules[0].is_broadcast:  # each rank counts the mean, so that any one tells the saving
            sent, size = sent - copies * surplus, size // channel.size
        self._traffic.count(sent, size)
        self._count_across(modules, sent)
        return [changed[each] for each in modules if isinstance(each.tensors, DeviceModule)]

    def _count_across(self, modules: Sequence[CachedModule], sent: int) -> None:
        """A broadcast's ring ends before it comes back to the owner's host."""
        hosts, size = len(self._channel.hosts), sum(each.shards.size(1) for each in modules)
        times = (hosts - 1) / hosts if modules[0].is_broadcast else self._channel.size - 1
        self._traffic.count_across(self._hosts, size * times, sent, sent)

    def _update(self, parts: Sequence[_Layers], differs: dict[CachedModule, list[bool]]) -> int:
        """Brings these layers of the cache up to date. `differs` has this rank's that changed.

        Returns by how many bytes this rank's messages exceed the mean of all ranks'.
        """
        channel, surplus = self._channel, 0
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
            surplus += sum(sizes[channel.rank]) - sum(map(sum, sizes)) // channel.size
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
        return surplus

    def _announce(self, digest: int, title: str, has_changes: bool) -> bool:
        """Returns whether any rank has changes. Raises unless all give the same `digest`."""
        digests, changes = zip(*self._channel.all_say(digest, has_changes), strict=True)
        if len(set(digests)) == 1:
            return any(changes)
        said = self._channel.all_say(*title.encode()[:_TITLE_BYTES].ljust(_TITLE_BYTES))
        rank = next(rank for rank, theirs in enumerate(digests) if theirs != digests[0])
        first, other = (bytes(said[at]).decode(errors="ignore").strip() for at in (0, rank))
        raise dist.DistBackendError(
            f"cgx: rank 0 of the weight cache's group gathers {first}, and rank {rank} {other}: "
            "all ranks must make the same gathers in the same order"
        )


def _in_parts(changed: _Layers) -> list[_Layers]:
    """Of about equal size. Broadcasts go side by side, since their owners differ."""
    totals, ends = collections.Counter[CachedModule | None](), []
    for module, layers in changed.items():
        owner = module if module.is_broadcast else None
        for layer in layers:
            totals[owner] += module.layout[layer].nbytes
            ends.append((module, layer, totals[owner]))
    size = min(max(-(-max(totals.values()) // _PARTS), _SMALLEST_PART), _LARGEST_PART)
    parts: dict[int, _Layers] = {}
    for module, layer, end in ends:
        parts.setdefault(max(end - 1, 0) // size, {}).setdefault(module, []).append(layer)
    return [parts[number] for number in sorted(parts)]
