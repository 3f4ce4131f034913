"""Registers the backend "cgx" with torch.distributed."""

import copy
import functools
from typing import Any

import torch.distributed as dist
from torch._C._distributed_c10d import _DistributedBackendOptions

from . import _C
from ._connect import Connection, Members
from ._cuda import can_use_nccl
from ._settings import read


def _is_nccl_options(options: object) -> bool:
    return can_use_nccl() and isinstance(options, dist.ProcessGroupNCCL.Options)


def _make_nccl(store: dist.Store, members: Members, given: Any) -> Any:
    """It connects at its first call, as on a stock NCCL group."""
    options = copy.deepcopy(given) if _is_nccl_options(given) else dist.ProcessGroupNCCL.Options()
    options._timeout = members.timeout
    options.global_ranks_in_group = members.global_ranks
    options.group_name = members.name
    store = dist.PrefixStore("nccl", store)
    return dist.ProcessGroupNCCL(store, members.rank, members.size, options)


def _make(store: dist.Store, members: Members, options: object) -> _C.Backend:
    settings = read(_C.Use.backend, {})
    connection = Connection(store, members, settings)
    gloo = connection.gloo("exact")
    gloo.options.global_ranks_in_group = members.global_ranks
    gloo.options.group_name = members.name
    nccl = _make_nccl(connection.store, members, options) if can_use_nccl() else None
    return _C.Backend(
        _C.Route(gloo, connection.engine_through_host()),
        _C.Route(nccl, connection.engine_beside(nccl)) if nccl else None,
        settings,
        functools.partial(_split, members),
    )


def _split(parent: Members, store: dist.Store, ranks: list[int], options: Any) -> _C.Backend:
    members = [parent.global_ranks[rank] for rank in ranks] if parent.global_ranks else ranks
    group = Members(
        options.group_name, ranks.index(parent.rank), len(ranks), members, options._timeout
    )
    return _make(dist.PrefixStore(f"split from {ranks[0]}", store), group, options)


def _create(given: _DistributedBackendOptions, options: object) -> _C.Backend:
    if options is not None and not _is_nccl_options(options):
        raise ValueError(
            f'the "cgx" backend takes no pg_options but NCCL\'s, and got {options!r}: remove them'
        )
    _keep_new_groups_from_splitting_cgx()
    ranks = given.global_ranks_in_group
    group = Members(given.group_id, given.group_rank, given.group_size, ranks, given.timeout)
    return _make(given.store, group, options)


@functools.cache
def _keep_new_groups_from_splitting_cgx() -> None:
    """With device_id=, torch takes any default backend that can split for a ProcessGroupNCCL.

    DeviceMesh needs "cgx" to split, but new_group(backend="nccl") would then fail on its type, and
    torch offers no way to ask for the one without the other.
    """
    find_source = dist.distributed_c10d._get_split_source

    def find_stock_source(*arguments: Any, **keywords: Any) -> Any:
        source = find_source(*arguments, **keywords)
        return None if isinstance(source, _C.Backend) else source

    dist.distributed_c10d._get_split_source = find_stock_source


def register_backend() -> None:
    """Also torch's entry point, with which 2.14 and later find "cgx" without an import."""
    dist.Backend.register_backend("cgx", _create, extended_api=True, devices=["cpu", "cuda"])
