"""What the "cgx" backend compresses by itself, once its bits are set.

- A DDP model on the group gets `cgx_hook`, and the script's other calls on that group stay exact.
- A hook of the script's own takes that one's place, and its all-reduces are compressed.
- A group without a DDP model compresses every large all-reduce.
"""

import atexit
import functools
import os
import sys
import threading
import weakref
from typing import Any

import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from .. import _C, _config
from .._distributed import backend, wrappers
from .._distributed.claims import claim
from .._distributed.connection import GroupInfo
from .._distributed.groups import cgx_backend
from .._torch_compat.ddp import Hook, has_python_reducer, hook_states, hooks_of
from .._vq.library.checks import PACKAGE
from . import broadcasts, register, summary
from .adapter import Adapter
from .ddp import DdpAdapter, NewDdp, own_hook_of, replace_hook
from .ddp_hook import cgx_hook
from .state import CGXState


class _ScriptHooks:
    """Tells the calls of a group's hooks from the script's others, alike on all ranks.

    A future's callback runs inside the hook on a rank that is late, and otherwise on another
    thread. So both count, the latter until the hook's own future is done.
    """

    def __init__(self) -> None:
        self._thread, self._is_running = 0, False
        self._futures: list[Any] = []

    def wrap(self, hook: Hook) -> Hook:
        @functools.wraps(hook)
        def wrapped(state: object, bucket: dist.GradBucket) -> Any:
            self._thread, self._is_running = threading.get_ident(), True
            try:
                future = hook(state, bucket)
                self._futures = [future, *(each for each in self._futures if not each.done())]
                return future
            finally:
                self._is_running = False

        return wrapped

    def are_calling(self) -> bool:
        if self._is_running:
            return True
        is_elsewhere = threading.get_ident() != self._thread
        return is_elsewhere and not all(each.done() for each in self._futures)


# By the groups' names, which is all that a backend knows.
_script_hooks: dict[str, _ScriptHooks] = {}
_wrapped_without_bits: set[str] = set()


def follow_the_rule() -> None:
    """It changes nothing in torch until the program uses CGX, or sets its bits."""
    _C.choose_settings = _choose_settings
    _C.Backend.ask_before_compressing(True)
    atexit.register(_C.Backend.ask_before_compressing, False)
    backend.on_new_group.append(_on_new_group)
    wrappers.on_hook.append(_on_hook)
    wrappers.on_new.append(lambda *_: summary.note_rank())
    if _config.DECLARATIONS["bits"].variable in os.environ:
        wrappers.watch()  # to warn a program that then trains on another backend


def _on_new_group(group: GroupInfo) -> None:
    _script_hooks.pop(group.name, None)  # a destroyed group's name can come again
    _wrapped_without_bits.discard(group.name)
    if not group.global_ranks:
        summary.note_rank(group.rank, group.size)
    _watch_models()


@functools.cache
def _watch_models() -> None:
    DdpAdapter.watch(_on_model)


def _on_model(adapter: Adapter) -> None:
    assert isinstance(adapter, NewDdp)
    ddp = adapter.model
    if not _is_left_to_backend(ddp):
        _wrapped_without_bits.add(ddp.process_group.group_name)
    elif not hooks_of(ddp):
        register.take_up(adapter, register.compress)
        _follow_variables(ddp, *hook_states(ddp))


def _is_left_to_backend(ddp: DistributedDataParallel) -> bool:
    if _config.run_mode() or not cgx_backend(ddp.process_group) or ddp.process_group.size() == 1:
        return False
    settings = _config.parse(_config.Use.backend, {})
    return not settings.disable and (bool(settings.adaptive) or settings.bits != _config.EXACT_BITS)


def _follow_variables(ddp: DistributedDataParallel, state: object) -> None:
    """The backend reads the bits and the bucket size at each call, and its hook at each step."""
    names = [_config.DECLARATIONS[name].variable for name in ("bits", "bucket_size")]
    known, wrapper = list(map(os.environ.get, names)), weakref.ref(ddp)

    def follow(bucket: dist.GradBucket) -> None:
        if bucket.index() == 0 and list(map(os.environ.get, names)) != known and (ddp := wrapper()):
            settings = _config.parse(_config.Use.backend, {})
            bits = {} if settings.adaptive else {"bits": settings.bits}
            _follow_variables(ddp, CGXState(compression_params=bits, model=ddp))

    replace_hook(ddp, state, cgx_hook, follow)


def _on_hook(ddp: DistributedDataParallel, state: object, hook: Hook) -> bool:
    """Returns whether it has registered the script's hook."""
    broadcasts.note_hook(state)
    is_ours, replaces = isinstance(state, CGXState), register.release(ddp)
    if isinstance(state, CGXState) and dist.is_initialized():
        state._group_for(ddp)
    if not is_ours and (replaces or not hooks_of(ddp)) and _is_left_to_backend(ddp):
        replace_hook(ddp, state, hook if has_python_reducer(ddp) else _compressing(ddp, hook))
        return True
    if replaces:
        replace_hook(ddp, state, hook)
        if hook is cgx_hook:
            register.say_that_the_script_registers(summary.title_of(ddp.module, "DDP"))
        else:
            summary.explain(f"{own_hook_of(ddp, hook)}, which is left alone")
    return replaces


def _compressing(ddp: DistributedDataParallel, hook: Hook) -> Hook:
    group = ddp.process_group
    hooks = _script_hooks.setdefault(group.group_name, _ScriptHooks())
    claim(group)
    if ours := cgx_backend(group):
        ours.serve_script_hook()
    return hooks.wrap(hook)


def _choose_settings(group_name: str, settings: _C.Settings) -> _C.Settings | None:
    """For a large all-reduce on a group that is not claimed, or that has a script's hook."""
    hooks = _script_hooks.get(group_name)
    if _config.run_mode() or (hooks and not hooks.are_calling()):
        return None
    summary.note_compression()
    if hooks:
        return _for_gradients(settings)
    _say_that_it_is_on(settings.coding(sys.maxsize).bits)
    if PACKAGE in sys.modules:
        _warn(
            "on a group without a DDP model, it quantizes the statistics of "
            "vector-quantize-pytorch's layers too: call cgx_py.sync_codebooks(model)"
        )
    if group_name not in _wrapped_without_bits:
        return settings
    _warn(
        "its bits were set after DDP had wrapped the model, so it quantizes the script's own "
        "all_reduce calls too: set them earlier, or call cgx_py.register(ddp)"
    )
    return _for_gradients(settings)


def _for_gradients(settings: _C.Settings) -> _C.Settings:
    """The backend sees no rows in a bucket, so only hadamard can keep those that are zero."""
    variables = (
        _config.DECLARATIONS[name].variable for name in ("codec", "bucket_size", "stochastic")
    )
    if all(settings[each].source == _C.Source.default for each in variables):
        settings = settings.with_arguments({"codec": "hadamard"})
    if not (coding := settings.coding(sys.maxsize)).keeps_zeros:
        _warn(
            f"with {coding.codec.name} at {coding.bits} bits, it adds noise to gradients that are "
            "zero, so Adam moves unused embedding rows: call cgx_py.register(ddp) instead"
        )
    return settings


@functools.cache
def _say_that_it_is_on(bits: int) -> None:
    summary.say(f'the "cgx" backend compresses every large all_reduce to {bits} bits')


@functools.cache
def _warn(problem: str) -> None:
    _config.logger.warning('cgx: the "cgx" backend is on, and %s', problem)
