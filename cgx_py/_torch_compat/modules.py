"""Tensors and modules."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

_WRAPPER_NAMES = re.compile(r"\b(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")


def stored_values(tensor: Tensor) -> Tensor:
    """A dense tensor, or a sparse one's values. `values()` refuses an uncoalesced tensor."""
    return tensor._values() if tensor.is_sparse else tensor


def norms(tensors: Sequence[Tensor], order: float = 2) -> Sequence[Tensor]:
    """Each one's norm in fp32. A loop would cost a GPU one launch for each."""
    return torch._foreach_norm(list(tensors), order, torch.float32)


def version_of(tensor: Tensor) -> int:
    """Counts writes in place, which otherwise only reading the values would show."""
    return tensor._version


def plain_name(name: str) -> str:
    """Without the parts that torch.compile, FSDP1 and torch's checkpoint wrapper add."""
    return _WRAPPER_NAMES.sub("", name)


def uncompiled(model: Any) -> Any:
    """The module inside torch.compile's wrapper, which has no public accessor."""
    return _child(model, "_orig_mod")


def behind_fabric(model: Any) -> Any:
    """What Lightning Fabric's wrapper calls. Its public `module` is the one without DDP."""
    return _child(model, "_forward_module")


def _child(model: Any, name: str) -> Any:
    """Or else the model. Wrappers such as DeepSpeed's pass `getattr` on to the module inside."""
    return model._modules.get(name, model) if isinstance(model, nn.Module) else model


def own_buffers(module: nn.Module) -> dict[str, Tensor | None]:
    """The module's own table. `named_buffers` leaves out None, and tensors that are there twice."""
    return module._buffers


class ObservedModule(nn.Module):
    """Learns of casts and loads. A cast has no hook, and a hook for loads would be pickled."""

    def _cgx_after_cast(self, buffers_before: dict[str, Tensor | None]) -> None:
        raise NotImplementedError

    def _cgx_after_load(self) -> None:
        raise NotImplementedError

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "ObservedModule":
        before = dict(self._buffers)
        super()._apply(fn, recurse)
        self._cgx_after_cast(before)
        return self

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(*args, **kwargs)
        self._cgx_after_load()
