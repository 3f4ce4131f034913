"""A DDP hook that gives the bits of stock DDP, and makes the trials beside that."""

import functools
import weakref
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future
from torch.nn.parallel import DistributedDataParallel

from ..._compression.compressor import Compressor
from ..._compression.layers import Layers
from ..._compression.layout import BucketLayout
from ..._compression.step import Reduction
from ..._config import EXACT_BITS
from ..._parallel.ddp import calls_of
from ..._torch_compat.autograd import after_backward, in_backward
from ..._torch_compat.ddp import divides_by_active_ranks, is_join_enabled, reduced_parameters
from ..._torch_compat.modules import plain_name, stored_values
from .clock import Clock
from .peers import Peers
from .shadows import Compressors, set_up

_Key = tuple[int, ...]
_PASSES_TO_SETTLE = 3  # after which DDP has rebuilt its buckets, also with a static graph


class DdpTrials:
    """Each of its collectives starts inside the hook, since that is all that a joined rank runs."""

    def __init__(self, ddp: DistributedDataParallel, peers: Peers, clock: Clock) -> None:
        self._ddp, self._peers = weakref.ref(ddp), peers
        self._clock, self._sender = clock, clock.new_sender()
        self._compressors: Compressors | None = None  # until they are set up
        self._passes, self._bits = 0, clock.trial.gradients
        self._buckets: dict[_Key, tuple[Tensor, list[Tensor]]] = {}  # of the last pass, no values
        self._copies: dict[_Key, Tensor] = {}  # of each bucket in an earlier step
        self._shadows: list[Reduction] = []
        self._deferred: list[tuple[Tensor, list[Tensor], Future[Tensor]]] = []
        self._started: list[Future[Tensor]] = []
        self._end_pass: Callable[[], None] | None = None
        self._active_ranks = peers.size
        self._storages: dict[int, int] = {}  # of the gradients, before DDP moved them
        if ddp.gradient_as_bucket_view and peers.size > 2:
            note = functools.partial(_note_storage, self._storages)
            for parameter in filter(lambda each: each.requires_grad, reduced_parameters(ddp)):
                parameter.register_post_accumulate_grad_hook(note)

    def reduce(self, bucket: dist.GradBucket) -> Future[Tensor]:
        """The hook, whose state is `self`."""
        buffer, parameters, ddp = bucket.buffer(), bucket.parameters(), self._ddp()
        assert ddp
        if bucket.index() == 0 and divides_by_active_ranks(ddp):
            count = torch.full((1,), int(in_backward()), dtype=torch.int32, device=buffer.device)
            dist.all_reduce(count, group=ddp.process_group)
            self._active_ranks = int(count)
        if not self._started and not self._begin_pass(ddp, buffer.device):
            return self._average(ddp, buffer, parameters)
        if self._bits == EXACT_BITS or not Compressor.takes(buffer):
            future = self._average(ddp, buffer, parameters)
        else:
            future = Future(devices=None if buffer.is_cpu else [buffer.device])
            self._deferred.append((buffer, parameters, future))
            if self._compressors and self._bits is not None:
                self._start_shadow(ddp, self._compressors[self._bits], buffer, parameters)
        if self._compressors is None and Compressor.takes(buffer):
            like = torch.empty_like(buffer, device="meta")
            self._buckets[tuple(map(id, parameters))] = like, parameters
        self._started.append(future)
        if bucket.is_last():
            self._note_send(ddp)
        may_skip_last = ddp.skip_all_reduce_unused_params and in_backward()
        if len(self._started) == 1 if may_skip_last else bucket.is_last():
            after_backward(functools.partial(self._after_pass, ddp))
        return future

    def _begin_pass(self, ddp: DistributedDataParallel, device: torch.device) -> bool:
        """Returns whether the measurement goes on."""
        clock = self._clock
        clock.give_up_in_capture(device)
        if clock.has_ended or [ddp.process_group] != self._peers.groups:
            self._compressors, self._buckets, self._copies = {}, {}, {}
            return False
        is_settled, self._passes = self._passes >= _PASSES_TO_SETTLE, self._passes + 1
        if self._compressors is None and is_settled and clock.compresses:
            self._set_up(ddp, device)
        self._bits, self._buckets = clock.trial.gradients if is_settled else EXACT_BITS, {}
        return True

    def _set_up(self, ddp: DistributedDataParallel, device: torch.device) -> None:
        # Numbered as they come, since ranks may differ in the parameters that DDP ignores.
        layers = Layers(None)
        names = {id(each): plain_name(name) for name, each in ddp.module.named_parameters()}

        def allocate() -> None:
            for key, (like, parameters) in self._buckets.items():
                self._copies[key] = torch.zeros_like(like, device=parameters[0].device)
                for parameter in parameters:
                    layers.find(parameter, lambda each: names.get(id(each)))

        peers, calls = self._peers, calls_of(ddp)
        self._compressors = set_up(self._clock, peers, peers.groups, layers, allocate, calls)
        if not self._compressors:
            self._copies = {}

    def _start_shadow(
        self,
        ddp: DistributedDataParallel,
        compressor: Compressor,
        buffer: Tensor,
        parameters: list[Tensor],
    ) -> None:
        if (key := tuple(map(id, parameters))) not in self._copies:
            self._copies[key] = buffer.clone()
        layout = BucketLayout(tuple(map(compressor.layers.find, parameters)))
        copy = self._copies[key]
        self._shadows.append(
            compressor.reduce(ddp.process_group, copy, layout, leaves_rows_out=True)
        )

    def _send_deferred(self, ddp: DistributedDataParallel) -> None:
        deferred, self._deferred = self._deferred, []
        if not deferred:
            return
        for compressor in (self._compressors or {}).values():
            compressor.send_used_rows(ddp.process_group)
        while self._shadows:
            self._shadows.pop().wait()
        group, device = ddp.process_group, deferred[0][0].device
        size = 2 * sum(buffer.nbytes for buffer, *_ in deferred) * (1 - 1 / group.size())
        with self._clock.stopped(group, device):
            for buffer, parameters, _ in deferred:
                if (copy := self._copies.get(tuple(map(id, parameters)))) is not None:
                    copy.copy_(buffer)
                self._divide(ddp, buffer, parameters)
            with self._clock.sending("gradients", size, device):
                sums = [_sum(ddp, buffer) for buffer, *_ in deferred]
                for (*_, future), total in zip(deferred, sums, strict=True):
                    future.set_result(total.wait())

    def _note_send(self, ddp: DistributedDataParallel) -> Callable[[], None]:
        if self._end_pass is None:
            self._send_deferred(ddp)
            parameters = reduced_parameters(ddp)
            size = sum(each.numel() for each in parameters)
            has_joined = is_join_enabled(ddp) and not in_backward()
            self._end_pass = self._clock.note_send(
                self._sender, self._peers, size, None if has_joined else parameters
            )
        return self._end_pass

    def _after_pass(self, ddp: DistributedDataParallel) -> None:
        end_pass, self._end_pass = self._note_send(ddp), None
        while self._started:
            self._started.pop().wait()
        end_pass()

    def _average(
        self, ddp: DistributedDataParallel, buffer: Tensor, parameters: list[Tensor]
    ) -> Future[Tensor]:
        self._divide(ddp, buffer, parameters)
        return _sum(ddp, buffer)

    def _divide(
        self, ddp: DistributedDataParallel, buffer: Tensor, parameters: list[Tensor]
    ) -> None:
        """DDP divides a gradient that lives in its bucket, and multiplies one that it copies in."""
        ranks = self._active_ranks if divides_by_active_ranks(ddp) else ddp.process_group.size()
        if buffer.is_sparse:
            stored_values(buffer).div_(ranks)
        elif not self._storages or ranks & (ranks - 1) == 0:  # where both give the same
            buffer.mul_(1 / ranks)
        else:
            own = buffer.untyped_storage().data_ptr()
            lengths = [each.numel() * (1 + each.is_complex()) for each in parameters]
            for parameter, part in zip(parameters, buffer.split(lengths), strict=True):
                is_in_bucket = self._storages.get(id(parameter), own) == own
                part.div_(ranks) if is_in_bucket else part.mul_(1 / ranks)


def _note_storage(storages: dict[int, int], parameter: Tensor) -> None:
    if parameter.grad is not None and not parameter.grad.is_sparse:
        storages[id(parameter)] = parameter.grad.untyped_storage().data_ptr()


def _sum(ddp: DistributedDataParallel, buffer: Tensor) -> Future[Tensor]:
    work = dist.all_reduce(buffer, group=ddp.process_group, async_op=True)
    total: Future[Tensor] = work.get_future().then(lambda done: done.value()[0])
    return total
