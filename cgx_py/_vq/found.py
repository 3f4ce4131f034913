"""Syncs the library's layers in a model for which nobody has called `sync_codebooks`.

Nothing here communicates, since one rank alone may copy a model. The first step aligns the ranks.
"""

import math
import warnings
from collections.abc import Collection

import torch
import torch.distributed as dist

from .._config import logger
from .._distributed.groups import resolve_group
from .._torch_compat.fsdp import fsdp_parameter_groups
from .._torch_compat.fsdp1 import flat_units
from . import library
from .optimizer_steps import follow_backward_passes
from .wrapping import sync_groups_of


def sync_found_layers(
    model: torch.nn.Module, group: dist.ProcessGroup, ignored: Collection[str] = ()
) -> None:
    """`ignored` names the buffers that each rank of `group` keeps for itself."""
    paths: dict[str, list[str]] = {}
    for path, layer in library.stock_layers(model) if group.size() > 1 else ():
        if any(name in ignored for name, _ in layer.named_buffers(path)):
            continue
        # Under local SGD, nothing else would keep the groups' codebooks together.
        is_job_wide = any(getattr(each, "use_ddp", False) for each in layer.modules())
        if is_job_wide and group.size() < dist.get_world_size():
            continue
        try:
            paths.setdefault(library.adapt_found(layer), []).append(path or type(model).__name__)
        except ValueError as error:
            warnings.warn(f"CGX leaves {path or 'the model'} as it is: {error}", stacklevel=1)
    for when, names in paths.items() if group.rank() == 0 else ():
        logger.warning(
            "cgx: the codebooks of %s are kept the same on all ranks, as by "
            'sync_codebooks(model, when="%s")',
            ", ".join(names),
            when,
        )


def sync_found_sharded_layers(model: torch.nn.Module) -> None:
    """Among FSDP's ranks alone, since the job's others may run other models."""
    grids = [unit.mesh.get_all_groups() for unit in fsdp_parameter_groups(model)]
    grids += [[*filter(None, (at.shard_group, at.replica_group))] for at in flat_units(model)]
    sizes = [math.prod(each.size() for each in groups) for groups in grids]
    widest = grids[sizes.index(max(sizes))] if grids else []
    is_whole_job = bool(sizes) and max(sizes) == dist.get_world_size()
    if not (is_whole_job or len(widest) == 1):
        library.warn_about_stock_layers(model)
        return
    group, earlier = None if is_whole_job else widest[0], sync_groups_of(model)
    sync_found_layers(model, resolve_group(group))
    for sync_group in sync_groups_of(model):
        if sync_group not in earlier:
            sync_group._given_group = group
            if "step" in sync_group._timings():
                follow_backward_passes(sync_group, model)
