"""Autograd and the compiler."""

from collections.abc import Callable

import torch
from torch.utils._python_dispatch import _disable_current_modes

# Keeps torch.compile out. The public decorator would import the compiler with this package.
eager = torch._disable_dynamo
# For work that a repeated forward leaves out: selective checkpointing replays results in order,
# and has no public way to look away.
unrecorded = _disable_current_modes


def backward_id() -> int:
    """Of the running backward pass, or -1. Nothing public tells whether there is one."""
    return torch._C._current_graph_task_id()


def in_backward() -> bool:
    """False in a hook that a joined rank replays. True in a forward that checkpointing repeats."""
    return backward_id() != -1


def after_backward(action: Callable[[], object]) -> None:
    """Runs `action` when the innermost running backward pass ends, or now if there is none.

    Public hooks run during the pass, and none at its end.
    """
    if in_backward():
        torch.autograd.Variable._execution_engine.queue_callback(action)  # type: ignore[arg-type]
    else:
        action()


@torch.inference_mode(False)
@torch.enable_grad()
def backward_passes_so_far() -> int:
    """In this process. It makes one more, whose id is their number."""
    ids, leaf = [], torch.zeros((), device="cpu", requires_grad=True)
    leaf.register_hook(lambda _: ids.append(backward_id()))
    torch.autograd.backward(leaf)
    return ids[0]


def mark_of_passes() -> tuple[int, int]:
    """Changes with each forward pass that this thread records, and with each running backward."""
    return torch._C._autograd._get_sequence_nr(), backward_id()
