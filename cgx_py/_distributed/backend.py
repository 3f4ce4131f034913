"""Registers the backend "cgx" with torch.distributed."""

import functools
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from .. import _C, _config
from .._native.cuda import can_use_nccl
from .._torch_compat.groups import BackendRequest, timeout_in, when_backend_is_named
from .connection import Connection, GroupInfo
from .nccl import is_nccl_options, make_nccl
from .patches import patch_torch

# Called for each new group.
on_new_group: list[Callable[[GroupInfo], None]] = []


def _make(store: dist.Store, group: GroupInfo, options: object) -> _C.Backend:
    settings = _config.read(_config.Use.backend, {})
    for notice in on_new_group:
        notice(group)
    connection = Connection(store, group, settings)
    gloo = connection.gloo("exact")
    gloo.options.global_ranks_in_group, gloo.options.group_name = group.global_ranks, group.name
    nccl = make_nccl(connection.store, group, options) if can_use_nccl() else None
    return connection.backend(gloo, nccl, functools.partial(_split, group))


def _split(parent: GroupInfo, store: dist.Store, ranks: list[int], options: Any) -> _C.Backend:
    global_ranks = [parent.global_ranks[rank] for rank in ranks] if parent.global_ranks else ranks
    timeout = timeout_in(options) or parent.timeout
    group = GroupInfo(
        options.group_name, ranks.index(parent.rank), len(ranks), global_ranks, timeout
    )
    return _make(dist.PrefixStore(f"split from {ranks[0]}", store), group, options)


def _create(given: BackendRequest, options: object) -> _C.Backend:
    if options is not None and not is_nccl_options(options):
        raise ValueError(
            f'the "cgx" backend takes no pg_options but NCCL\'s, and got {options!r}: remove them'
        )
    if any(getattr(each, "enable_reconfigure", False) for each in (given, options)):
        raise ValueError(
            'enable_reconfigure=True: the "cgx" backend cannot change a group\'s ranks in place. '
            "Leave it out, and after a failure destroy the group and make a new one"
        )
    ranks = given.global_ranks_in_group
    group = GroupInfo(given.group_id, given.group_rank, given.group_size, ranks, given.timeout)
    return _make(given.store, group, options)


def register_backend() -> None:
    """Also torch's entry point, with which 2.14 and later find "cgx" without an import."""
    dist.Backend.register_backend("cgx", _create, extended_api=True, devices=["cpu", "cuda"])
    when_backend_is_named("cgx", patch_torch)
