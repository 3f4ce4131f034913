"""Registers the backend "cgx" with torch.distributed."""

import torch.distributed as dist
from torch._C._distributed_c10d import _DistributedBackendOptions

from . import _C
from ._engines import make_engine
from ._rendezvous import fresh_store
from ._settings import read


def _create(group: _DistributedBackendOptions, options: object) -> _C.Backend:
    if options is not None:
        raise ValueError(f'the "cgx" backend takes no pg_options, and got {options!r}: remove them')
    settings = read(_C.Use.backend, {})
    rank, size, timeout = group.group_rank, group.group_size, group.timeout
    store = fresh_store(group.store, rank, size, timeout)
    gloo = dist.ProcessGroupGloo(dist.PrefixStore("exact", store), rank, size, timeout)
    gloo.options.global_ranks_in_group = group.global_ranks_in_group
    gloo.options.group_name = dist.distributed_c10d.GroupName(group.group_id)
    return _C.Backend(gloo, make_engine(store, rank, size, timeout, settings), settings)


def register_backend() -> None:
    """Also torch's entry point, with which 2.14 and later find "cgx" without an import."""
    dist.Backend.register_backend("cgx", _create, extended_api=True, devices=["cpu"])
