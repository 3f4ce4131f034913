"""What DDP hands to a hook, in one form for both of its reducers."""

from typing import NamedTuple

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from ._autograd import in_backward
from ._wrappers import wrapper_of


class Bucket(NamedTuple):
    buffer: torch.Tensor
    parameters: list[torch.Tensor]
    ddp: DistributedDataParallel | None  # None if it was made before cgx_py was imported
    is_last: bool
    # Whether none may be marked as the last. Work for the step's end must then follow the running
    # backward pass, although under reentrant checkpointing that can be an inner one.
    last_is_unknown: bool


def from_reducer(bucket: dist.GradBucket, state: object) -> Bucket:
    parameters = bucket.parameters()
    ddp = wrapper_of(parameters[0], state)
    may_skip_last = ddp is not None and ddp.skip_all_reduce_unused_params and in_backward()
    return Bucket(bucket.buffer(), parameters, ddp, bucket.is_last(), may_skip_last)


def from_python_reducer(gradient: torch.Tensor, parameter: torch.Tensor, state: object) -> Bucket:
    """The buffer is a view of a dense `gradient`, in the order of its memory."""
    buffer = gradient.detach()
    if not buffer.is_sparse:
        strides = buffer.stride()
        buffer = buffer.permute(sorted(range(len(strides)), key=lambda dim: -strides[dim]))
        buffer = torch.view_as_real(buffer) if buffer.is_complex() else buffer
    return Bucket(buffer, [parameter], wrapper_of(parameter, state), False, True)
