"""The adapter for DDP and `replicate()`, which gives them `cgx_hook`."""

import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.post_localSGD_hook import post_localSGD_hook
from torch.nn.parallel import DistributedDataParallel

from .. import _C
from .._compression.preload import Call
from .._config import Settings
from .._distributed import wrappers
from .._distributed.groups import resolve_group
from .._torch_compat.ddp import (
    Hook,
    Origin,
    ddp_of_replicated,
    group_of_replicated,
    hook_states,
    hooks_of,
    is_replicated,
    reduced_parameters,
    replicated_by,
    set_hook,
)
from .._vq.library import warn_about_stock_layers
from .._vq.optimizer_steps import live_sync_groups
from . import broadcasts, summary
from .adapter import Adapter, Options
from .buckets import taper_buckets
from .ddp_hook import cgx_hook, may_be_last
from .state import CGXState


class DdpAdapter(Adapter):
    """Its parts are the wrappers, and the modules under `replicate()`."""

    KIND, LIBRARY, TAKES_GRAD_SCALER = "DDP", DistributedDataParallel.__module__, True
    parts: Sequence[nn.Module]

    @classmethod
    def find(cls, root: nn.Module) -> "DdpAdapter | None":
        parts = [
            each
            for each in root.modules()
            if isinstance(each, DistributedDataParallel) or is_replicated(each)
        ]
        return DdpAdapter(parts[0] if len(parts) == 1 else root, parts) if parts else None

    @classmethod
    def watch(cls, on_model: Callable[[Adapter], None]) -> None:
        def on_new(ddp: DistributedDataParallel, origin: Origin) -> None:
            if hasattr(ddp, "reducer"):  # which it lacks if it delays all its gradients
                on_model(NewDdp(ddp, origin))

        wrappers.watch()
        wrappers.on_new.append(on_new)

    def new_state(self, options: Options) -> CGXState:
        made = [each for each in self._targets() if isinstance(each, DistributedDataParallel)]
        if any(post_localSGD_hook in hooks_of(ddp) for ddp in made):
            raise RuntimeError(
                "this model has torch's post_localSGD_hook, and DDP takes only one hook: instead "
                "of registering that, call cgx_py.register(ddp, post_local_sgd=its_state)"
            )
        if len(groups := {ddp.process_group for ddp in made}) > 1:
            raise ValueError(
                "this model has DDP wrappers on different groups: register each by itself"
            )
        for ddp in made:
            wrappers.remember(ddp)
        named = self.model if options.model is None else options.model
        return CGXState(next(iter(groups), None), **vars(options) | {"model": named})

    def calls(self, settings: Settings) -> Iterator[Call]:
        for target in self._targets():
            yield from calls_of(target)

    def install(self, state: CGXState) -> None:
        for target in self._targets():
            taper_buckets(target)
            target.register_comm_hook(state, cgx_hook)

    def _targets(self) -> list[Any]:
        """`replicate()` makes its DDP in the first forward, and keeps hooks for it until then."""
        return [(is_replicated(each) and ddp_of_replicated(each)) or each for each in self.parts]


class NewDdp(DdpAdapter):
    """A wrapper that has just been made. The program may yet replace the hook that it gets."""

    model: DistributedDataParallel

    def __init__(self, ddp: DistributedDataParallel, origin: Origin) -> None:
        super().__init__(ddp, [ddp])
        self._origin = origin

    @property
    def title(self) -> str:
        return summary.title_of(self.model.module, self.KIND)

    @property
    def has_peers(self) -> bool:
        return bool(self.model.process_group.size() > 1)

    def obstacle(self) -> str:
        return next((own_hook_of(self.model, hook) for hook in hooks_of(self.model)), "")

    def new_state(self, options: Options) -> CGXState:
        if (replicated := replicated_by(self.model)) is not None:
            warn_about_stock_layers(replicated)  # which its wrapper does not hold
        return super().new_state(options)

    def calls(self, settings: Settings) -> Iterator[Call]:
        """Loading their kernels is collective, and one rank alone may make a copy."""
        return super().calls(settings) if self._origin == Origin.CONSTRUCTED else iter(())

    def install(self, state: CGXState) -> None:
        taper_buckets(self.model)
        replace_hook(self.model, state, cgx_hook)


def own_hook_of(ddp: DistributedDataParallel, hook: Hook) -> str:
    name = getattr(hook, "__name__", type(hook).__name__)
    return f"the script has its own hook for {summary.title_of(ddp.module, 'DDP')}, {name}"


def replace_hook(
    ddp: DistributedDataParallel,
    state: object,
    hook: Hook,
    *before: Callable[[dist.GradBucket], None],
) -> None:
    """As `set_hook`. The model's codebooks learn alike under every such hook."""
    broadcasts.note_hook(state)
    set_hook(ddp, state, hook, *before, functools.partial(_step_codebooks, weakref.ref(ddp)))


def _step_codebooks(
    wrapper: "weakref.ref[DistributedDataParallel]", bucket: dist.GradBucket
) -> None:
    """Those that the hook does not know."""
    for codebooks in live_sync_groups():
        if (ddp := wrapper()) and codebooks._ddp() is ddp:
            [state] = hook_states(ddp)
            if not (isinstance(state, CGXState) and codebooks in state._codebooks):
                first = bucket.parameters()[0]
                codebooks._on_bucket(ddp, first, may_be_last(ddp, bucket.is_last()))


def calls_of(target: nn.Module) -> Iterator[Call]:
    """Of a wrapper, or of a module under `replicate()` that has not run yet."""
    if isinstance(target, DistributedDataParallel):
        group, parameters = target.process_group, reduced_parameters(target)
    elif dist.is_initialized():
        group, parameters = resolve_group(group_of_replicated(target)), list(target.parameters())
    else:
        return
    for each in filter(lambda each: each.requires_grad, parameters):
        yield Call(_C.Collective.all_reduce, group, each.device, each.dtype.to_real(), each.dtype)
