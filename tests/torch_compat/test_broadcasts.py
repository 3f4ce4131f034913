"""What `_torch_compat/broadcasts.py` relies on, tried against the installed torch."""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel

from cgx_py._torch_compat import broadcasts as compat
from tests.support.trials import tries


def watch(patch):
    """Returns the list of what it is shown. It takes every other broadcast."""
    seen = []

    def take(sender, parts):
        seen.append((sender, [(rank, [x.numel() for x in own]) for rank, own in parts.values()]))
        return len(seen) % 2

    patch(take)
    return seen


@tries("patch_buffer_broadcasts", "Parts", "Take")
def test_the_buffers_are_seen():
    seen, ddp = watch(compat.patch_buffer_broadcasts), DistributedDataParallel(nn.BatchNorm1d(2))
    for _ in range(2):
        ddp(torch.ones(3, 2)).sum().backward()
    assert seen == [(ddp, [(0, [2, 2, 1])])] * 2


@tries("patch_zero_broadcasts")
def test_the_weights_are_seen():
    from torch.distributed.algorithms.ddp_comm_hooks.ddp_zero_hook import hook_with_zero_step
    from torch.distributed.optim import ZeroRedundancyOptimizer

    seen = watch(compat.patch_zero_broadcasts)
    for option, sizes in [("maximize", [6, 2]), ("parameters_as_bucket_view", [8])]:
        zero = ZeroRedundancyOptimizer(
            nn.Linear(3, 2).parameters(), torch.optim.SGD, **{option: True}
        )
        zero.step(), zero.step()
        assert seen[-2:] == [(zero, [(0, sizes)])] * 2

    ddp = DistributedDataParallel(nn.Linear(3, 2), process_group=dist.new_group(backend="cgx"))
    zero = ZeroRedundancyOptimizer(ddp.parameters(), torch.optim.SGD, overlap_with_ddp=True)
    ddp.register_comm_hook(None, hook_with_zero_step(allreduce_hook, ddp, zero))
    for _ in range(4):
        ddp(torch.ones(3)).sum().backward()
    assert seen[-2:] == [(zero, [(0, [8])])] * 2
