"""What `_torch_compat/ddp.py` relies on, tried against the installed torch."""

import copy
import pickle

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.algorithms.join import Join
from torch.distributed.device_mesh import DeviceMesh
from torch.nn.parallel import DistributedDataParallel

from cgx_py._torch_compat import ddp as compat
from tests.support.trials import tries


@tries("ddp_in", "hook_states", "reduced_parameters", "list_buffers_again")
def test_the_parts_of_ddp():
    model = nn.BatchNorm1d(2)
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, ["bias"])
    ddp, state = DistributedDataParallel(model), object()
    assert compat.ddp_in(torch.compile(ddp, backend="eager")) is compat.ddp_in(ddp) is ddp
    assert compat.ddp_in(model) is None
    assert compat.hook_states(ddp) == []
    ddp.register_comm_hook(state, noop_hook)
    assert compat.hook_states(ddp) == [state]
    assert list(map(id, compat.reduced_parameters(ddp))) == [id(model.weight)]
    assert len(ddp.modules_buffers) == 3
    ddp.parameters_to_ignore.add("running_mean")
    compat.list_buffers_again(ddp)
    assert len(ddp.modules_buffers) == 2


@tries("can_resize_buckets", "resize_buckets")
def test_resizing_buckets():
    def wrap(**options):
        return DistributedDataParallel(
            nn.Sequential(*(nn.Linear(4, 4) for _ in range(3))), **options
        )

    ddp, frozen, hooked = wrap(), wrap(), wrap()
    frozen.module[0].requires_grad_(False)
    hooked._register_builtin_comm_hook(dist.BuiltinCommHookType.ALLREDUCE)
    assert not any(map(compat.can_resize_buckets, (frozen, hooked, wrap(bucket_cap_mb=25))))
    if compat.can_resize_buckets(ddp) or torch.__version__ >= "2.13":
        compat.resize_buckets(ddp, [160, 16])
        for _ in range(2):
            ddp(torch.ones(4)).sum().backward()
        assert [each.buffer().nbytes for each in ddp.reducer._get_zeros_like_grad_buckets()] == [
            160,
            16,
            64,
        ]
        assert not compat.can_resize_buckets(ddp)


@tries("has_python_reducer")
def test_the_python_reducer():
    assert not compat.has_python_reducer(DistributedDataParallel(nn.Linear(1, 1)))
    with torch._dynamo.config.patch(optimize_ddp="python_reducer"):
        assert compat.has_python_reducer(DistributedDataParallel(nn.Linear(1, 1)))


@tries("divides_by_active_ranks", "is_join_enabled", "is_first_in_join")
def test_joining():
    first, second = (DistributedDataParallel(nn.Linear(1, 1)) for _ in range(2))
    assert not compat.is_join_enabled(first) and not compat.divides_by_active_ranks(first)
    Join([first, second])
    assert compat.is_join_enabled(second) and not compat.divides_by_active_ranks(second)
    assert compat.is_first_in_join(first) and not compat.is_first_in_join(second)
    first.join(divide_by_initial_world_size=False)
    assert compat.divides_by_active_ranks(first)


@tries("Hook", "hooks_of", "set_hook", "Origin", "patch_ddp")
def test_replacing_hooks():
    made, hooked, calls = [], [], []

    def hook(state, bucket):
        calls.append(state)
        return noop_hook(None, bucket)

    compat.patch_ddp(
        lambda *new: made.append(new),
        lambda ddp, state, hook: hooked.append(hook) or ddp is made[0][0],
    )
    ddp = DistributedDataParallel(nn.Linear(1, 1))
    ddp.register_comm_hook(None, hook)
    ddp._register_builtin_comm_hook(dist.BuiltinCommHookType.ALLREDUCE)
    assert hooked == [hook, allreduce_hook] and not compat.hooks_of(ddp)
    compat.set_hook(ddp, "first", hook, lambda bucket: calls.append("before"))
    ddp(torch.ones(1)).backward()
    compat.set_hook(ddp, "second", hook)
    ddp(torch.ones(1)).backward()
    assert calls == ["before", "first", "second"] and compat.hooks_of(ddp) == [hook]
    assert b"second" not in pickle.dumps(ddp)
    copied = copy.deepcopy(ddp)
    assert not compat.hooks_of(copied)
    copied.register_comm_hook(None, hook)
    assert compat.hooks_of(copied) == [hook]
    DistributedDataParallel(nn.Linear(1, 1), init_sync=False)
    assert [origin.name for _, origin in made] == ["CONSTRUCTED", "COPIED", "WITHOUT_INIT_SYNC"]


@tries("is_replicated", "ddp_of_replicated", "group_of_replicated", "replicated_by")
def test_replicate():
    from torch.distributed._composable.replicate import replicate

    model = nn.Linear(1, 1)
    assert not compat.is_replicated(model)
    assert compat.is_replicated(replicate(model)) and compat.ddp_of_replicated(model) is None
    model(torch.ones(1))
    assert compat.replicated_by(compat.ddp_of_replicated(model)) is model
    assert compat.replicated_by(DistributedDataParallel(nn.Linear(1, 1))) is None
    group = dist.new_group()
    for given in ({"process_group": group}, {"device_mesh": DeviceMesh.from_group(group, "cpu")}):
        assert compat.group_of_replicated(replicate(nn.Linear(1, 1), **given)) is group
