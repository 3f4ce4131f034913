"""The DDP communication hook."""

# No `from __future__ import annotations`: DDP compares the hook's annotations with real types.
import functools
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.algorithms.ddp_comm_hooks.post_localSGD_hook import post_localSGD_hook
from torch.futures import Future
from torch.nn.parallel import DistributedDataParallel

from .. import _C
from .._compression.compressor import cannot_capture
from .._compression.layers import Layer
from .._compression.layout import BucketLayout
from .._compression.replicas import agree_on_numbers
from .._distributed.exact import exact
from .._distributed.wrappers import name_in, wrapper_of
from .._torch_compat.autograd import after_backward, eager, in_backward
from .._torch_compat.ddp import hooks_of, is_join_enabled, reduced_parameters
from . import broadcasts
from .join import ActiveRanks
from .state import CGXState


def cgx_hook(state: CGXState, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    """Averages a bucket of gradients, compressed. For `ddp.register_comm_hook(state, cgx_hook)`.

    It runs on the thread of the backward pass, and only starts the transfer.
    """
    if not isinstance(state, CGXState):
        raise TypeError(
            f"cgx_hook got the state {state!r}: register it with a cgx_py.CGXState, "
            "or call cgx_py.register(ddp)"
        )
    if isinstance(bucket, tuple):
        return _average_in_place(state, *bucket)
    if local := state._post_local_sgd:
        if local.iter >= local.start_localSGD_iter:
            return _local_step(state, bucket)
        local.maybe_increase_iter(bucket)
    return _start(state, bucket.buffer(), bucket.parameters(), bucket.is_last())


def _local_step(state: CGXState, bucket: dist.GradBucket) -> Future[Tensor]:
    assert state._post_local_sgd
    if state._codebooks:
        ddp = wrapper_of(bucket.parameters()[0], state)
        _start_codebooks(state, ddp, bucket.buffer(), bucket.parameters(), bucket.is_last())
    with exact():
        return post_localSGD_hook(state._post_local_sgd, bucket)


def _start(
    state: CGXState, buffer: Tensor, parameters: Sequence[Tensor], is_last: bool | None
) -> Future[Tensor]:
    """`is_last` is None if the reducer marks no bucket as the last of its step."""
    compressor, ddp = state._compressor, wrapper_of(parameters[0], state)
    group, name_of = state._group_for(ddp), functools.partial(name_in, ddp, state)
    layout = BucketLayout(tuple(compressor.layers.find(each, name_of) for each in parameters))
    if ddp and (new := [layer for layer in layout.layers if layer.agreed_number is None]):
        _number(ddp, group, new)
    if state._codebooks:
        _start_codebooks(state, ddp, buffer, parameters, is_last)
    active = ActiveRanks.count(ddp, group, buffer.device)
    may_wait = is_last is not None and _waits_for_last(ddp)
    leaves_rows_out = may_wait and not _replays_in_another_order(ddp)

    reduction = compressor.reduce(group, buffer, layout, may_wait and not is_last, leaves_rows_out)

    if not state._is_announced and compressor.takes(buffer):
        state._announce([group], buffer.device)
    broadcasts.watch_zero()
    if is_last:
        after_backward(functools.partial(compressor.send_used_rows, group))
    if is_last and in_backward() and buffer.is_cpu:
        after_backward(reduction.wait)  # Ctrl-C interrupts this, but not DDP's own wait after it
    if is_last is not None:
        reduction.step.last_through_this_pass()
    if is_last:
        after_backward(compressor.end_step)
    return reduction.future.then(active.rescale) if active else reduction.future


def _number(ddp: DistributedDataParallel, group: dist.ProcessGroup, layers: list[Layer]) -> None:
    """Ranks may differ in the parameters that DDP ignores, and in frozen ones."""
    trained = (each for each in reduced_parameters(ddp) if each.requires_grad)
    place_of = {id(parameter): place for place, parameter in enumerate(trained)}
    places = [place_of.get(id(layer.parameter), 0) for layer in layers]
    numbers = agree_on_numbers(group, places, [layer.key for layer in layers])
    for layer, number in zip(layers, numbers, strict=True):
        layer.agreed_number = number


def _waits_for_last(ddp: DistributedDataParallel | None) -> bool:
    """Whether the last bucket is sure to come before anybody waits. Another hook might wait."""
    return bool(ddp and hooks_of(ddp) == [cgx_hook] and not ddp.skip_all_reduce_unused_params)


def _replays_in_another_order(ddp: DistributedDataParallel | None) -> bool:
    """A joined rank ends its pass before DDP's own call about unused parameters, others after."""
    return bool(ddp and is_join_enabled(ddp) and (ddp.find_unused_parameters or ddp.static_graph))


def _start_codebooks(
    state: CGXState,
    ddp: DistributedDataParallel | None,
    buffer: Tensor,
    parameters: Sequence[Tensor],
    is_last: bool | None,
) -> None:
    if _C.is_capturing(buffer.device):
        raise cannot_capture("codebooks", "run this model without a graph")
    for codebooks in state._codebooks:
        codebooks._on_bucket(ddp, parameters[0], may_be_last(ddp, is_last))


def may_be_last(ddp: DistributedDataParallel | None, is_last: bool | None) -> bool:
    """Whether a bucket may end its step. DDP can skip the one that it marks as the last."""
    return is_last is not False or bool(ddp and ddp.skip_all_reduce_unused_params and in_backward())


@eager
def _average_in_place(state: CGXState, gradient: Tensor, parameter: Tensor) -> Future[Tensor]:
    """For the Python reducer, which passes one gradient and never looks at the future."""
    if state._post_local_sgd:
        raise ValueError(
            "post_local_sgd needs DDP's buckets: do not use the Python reducer with it"
        )
    resolved = gradient.resolve_conj()
    buffer = resolved.detach()
    if not buffer.is_sparse:  # in the order of its memory, as in a bucket
        strides = buffer.stride()
        buffer = buffer.permute(sorted(range(len(strides)), key=lambda dim: -strides[dim]))
        buffer = torch.view_as_real(buffer) if buffer.is_complex() else buffer
    future = _start(state, buffer, [parameter], is_last=None)
    average = future.wait()
    if gradient.is_sparse or resolved is not gradient:
        gradient.copy_(average if gradient.is_sparse else resolved)
    return future
