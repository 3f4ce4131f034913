"""Moves a cached module between its host and that host's GPUs, as little of it as may be.

A gather starts as if nothing had changed: each GPU fetches a share of the cache, and the GPUs
exchange their shares. Meanwhile each compares its shard with the cached one. Only layers that
differ go to the host, and are fetched again once the cache has them.

The exchange uses the group's own communicator, from the program's thread and in its order, so it
cannot deadlock with other calls. It starts early, since later it would queue behind the gradients.
"""

import collections
import itertools
from collections.abc import Iterator, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from ..._torch_compat.autograd import unrecorded
from ..._torch_compat.groups import backends_of
from .layout import ShardLayout


def _pinned(*shape: int, dtype: torch.dtype = torch.uint8) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=True)


def _runs(numbers: Sequence[int]) -> Iterator[slice]:
    """Of those that follow one another."""
    for _, pairs in itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0]):
        run = [number for _, number in pairs]
        yield slice(run[0], run[-1] + 1)


class HostGpus:
    """This rank's streams, and the shards that each rank of its host fetches. It is collective.

    Args:
        neighbours: the ranks of this host. Without any it is alone, and never uses the group.
    """

    def __init__(
        self, group: dist.ProcessGroup, device: torch.device, neighbours: list[int]
    ) -> None:
        self.rank, self.is_alone = group.rank(), not neighbours
        self._group = None if self.is_alone else group
        # With one stream, a module's transfers would hold up those of the next.
        self.early, self.to_host, self.late = (torch.Stream(device, priority=-1) for _ in range(3))
        if neighbours and backends_of(group)[device.type].supports_coalescing:
            # A communicator's first call needs all ranks.
            dist.all_reduce(torch.zeros(1, device=device), group=group)
        else:  # as with gloo, which cannot send from a GPU
            neighbours = [self.rank]
        others = [rank for rank in range(group.size()) if rank not in neighbours]
        self.count = count = len(neighbours)
        self._others_of = {
            rank: list(_runs(others[len(others) * at // count : len(others) * (at + 1) // count]))
            for at, rank in enumerate(neighbours)
        }

    def fetch_others(self, rows: Tensor, cached: Tensor) -> None:
        """Collective within the host. Fills all `rows` but this rank's, which it passes on."""
        for run in self._others_of[self.rank]:
            rows[run].copy_(cached[run], non_blocking=True)
        messages = [
            dist.P2POp(move, rows[run], group=self._group, group_peer=peer)
            for peer in self._others_of
            for move, source in ((dist.irecv, peer), (dist.isend, self.rank))
            for run in (slice(source, source + 1), *self._others_of[source])
            if peer != self.rank
        ]
        for work in dist.batch_isend_irecv(messages) if messages else ():
            work.wait()


class DeviceModule:
    """Takes part in one gather at a time. `start` and `finish` are for the program's thread.

    Args:
        cached: each rank's shard, as a row of bytes.
    """

    _output: Tensor
    _rows: Tensor  # the output, or a contiguous stand-in
    _own: Tensor  # this rank's shard, which the program may drop while it is being copied
    _live: Tensor  # that copy

    def __init__(self, gpus: HostGpus, layout: ShardLayout, cached: Tensor) -> None:
        self._gpus, self._cached = gpus, cached
        self._sizes = [layer.nbytes for layer in layout]
        self._offsets = [0, *itertools.accumulate(self._sizes)]
        self._differs = _pinned(len(layout), dtype=torch.bool)
        self._done: torch.Event | None = None
        # Whether much changed in the last two gathers. Forward's and backward's take turns.
        self._much_changed = collections.deque([True, False], 2)

    @torch.inference_mode()
    def start(self, output: Tensor, own: Tensor, lends: bool) -> None:
        gpus, caller = self._gpus, torch.accelerator.current_stream(output.device)
        gpus.early.wait_stream(caller)
        with gpus.early, unrecorded():
            self._output = self._rows = output.data.view(torch.uint8).view(self._cached.shape)
            if not self._output.is_contiguous():  # which NCCL needs
                self._rows = self._output.new_empty(self._cached.shape)
                self._rows.record_stream(gpus.late)
            self._own, self._live = own, own.view(torch.uint8).clone()
            row = self._rows[gpus.rank].copy_(self._cached[gpus.rank], non_blocking=True)
            differences = (row ^ self._live).split_with_sizes(self._sizes)
            differs = torch.stack([each.any() for each in differences])
            self._differs.copy_(differs, non_blocking=True)
            self._compared = gpus.early.record_event()
            if not self._much_changed[0]:
                gpus.fetch_others(self._rows, self._cached)
            self._started = gpus.early.record_event()

    def differing_layers(self) -> list[bool]:
        """After this, the GPU no longer reads the cache for an earlier gather."""
        # Otherwise this thread would open a context on the host's first GPU.
        torch.accelerator.set_stream(self._gpus.to_host)
        if self._done:
            self._done.synchronize()
        self._compared.synchronize()
        return self._differs.tolist()

    def download(self, parts: Sequence[Sequence[int]]) -> Iterator[Tensor]:
        """Starts to copy. Yields a shard on the host for each part, once it has those layers."""
        with self._gpus.to_host as stream:
            shard, events = _pinned(len(self._live)), []
            for layers in parts:
                for place in self._places(layers):
                    shard[place].copy_(self._live[place], non_blocking=True)
                events.append(stream.record_event())

        def arrived(event: torch.Event) -> Tensor:
            event.synchronize()
            return shard

        return map(arrived, events)

    def deliver(self, changed: Sequence[int]) -> None:
        """Unless it is alone, that is left to the program's thread, which may use the group."""
        if self._gpus.is_alone:
            self.finish(changed).synchronize()

    @torch.inference_mode()
    def finish(self, changed: Sequence[int]) -> torch.Event:
        """Collective within the host, once the cache has the `changed` layers of all ranks.

        Returns the event after which the output is complete.
        """
        gpus, rows, cached = self._gpus, self._rows, self._cached
        # Few changes are cheaper for each GPU to fetch by itself.
        is_much = sum(self._sizes[each] for each in changed) * (gpus.count + 1) > cached.size(1)
        gpus.late.wait_event(self._started)
        with gpus.late, unrecorded():
            if is_much or self._much_changed[0]:
                if changed:
                    rows[gpus.rank].copy_(cached[gpus.rank], non_blocking=True)
                gpus.fetch_others(rows, cached)
            elif places := list(self._places(changed)):
                widths = [place.stop - place.start for place in places]
                packed = _pinned(len(cached), sum(widths))
                torch.cat([cached[:, place] for place in places], dim=1, out=packed)
                parts = packed.to(rows.device, non_blocking=True).split_with_sizes(widths, dim=1)
                for place, part in zip(places, parts, strict=True):
                    rows[:, place].copy_(part)
            if rows is not self._output:
                self._output.copy_(rows)
        self._much_changed.append(is_much and self._done is not None)  # the first fills the cache
        self._done = gpus.late.record_event()
        del self._output, self._rows, self._own, self._live
        return self._done

    def _places(self, layers: Sequence[int]) -> Iterator[slice]:
        return (slice(self._offsets[run.start], self._offsets[run.stop]) for run in _runs(layers))
