"""Says why a job that trains has had nothing compressed."""

from collections.abc import Sequence

import torch

from ..._compression.compressor import Compressor
from ..._compression.preload import Call
from ..._config import EXACT_BITS, Settings

_ALONE = "{} has no other rank in its group, so it sends no gradients"


def of_silent_model(title: str, calls: Sequence[Call]) -> str:
    """For one that is expected to make these calls, should it make none that CGX takes."""
    if calls and all(each.group.size() == 1 for each in calls):
        return _ALONE.format(title)
    if {each.dtype for each in calls} == {torch.float64}:
        return f"the gradients of {title} are float64, and not float32, float16 or bfloat16"
    return (
        f"{title} has sent no dense gradients: call the wrapped model and not the module inside "
        "it, and outside no_sync() and cgx_py.exact()"
    )


def of_exact_model(title: str, compressor: Compressor, ranks: int, hosts: int) -> str:
    """For one that has sent its gradients exact. Empty if the user has asked for that."""
    policy = compressor.policy
    if policy.settings.adaptive or policy.settings.coding().bits == EXACT_BITS:
        return ""
    if ranks == 1:
        return _ALONE.format(title)
    large = [each for each in compressor.layers if each.wire_bits and policy.is_large(each)]
    if not large and list(compressor.layers):
        return (
            f"each trained parameter of {title} is 1-D, or has fewer than "
            f"{policy.layer_min_size} values"
        )
    if large and all(policy.coding(each).bits == EXACT_BITS for each in large):
        return f"layers= or the minimal size keeps each layer of {title} exact"
    if hosts > 1 or any(each.bits != EXACT_BITS for each in large):
        return f"the tensors of {title} take no fewer bytes at these settings"
    return (
        f"the ranks of {title} are on one host, whose links are faster without, as NVLink is. "
        "CGX_INTRA_COMPRESS=1 compresses there too"
    )


def of_job(kinds: Sequence[str], ranks: int, has_group: bool) -> str:
    """For one without a model under any of these kinds of parallelism."""
    if ranks == 1:
        return (
            "the job has one process, which sends nothing: start several with a launcher such as "
            "torchrun"
        )
    if not has_group:
        return f"the job's {ranks} processes have no process group, so each trains by itself"
    return (
        f"no model is under {', '.join(kinds[:-1])} or {kinds[-1]}. If the script sends its "
        "gradients or weights itself, put cgx_py.all_reduce, cgx_py.reduce_scatter and "
        "cgx_py.all_gather in place of torch's calls. Pipeline and tensor parallelism stay exact"
    )


def of_variable(settings: Settings) -> str:
    """For a job that has set the bits, and is not under `cgx run`."""
    return (
        f"CGX_COMPRESSION_QUANTIZATION_BITS={settings.spelling('bits')} reaches only the "
        'all_reduce of the "cgx" backend: start the script with `python -m cgx_py run`, or call '
        "cgx_py.register(model)"
    )
