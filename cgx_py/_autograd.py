"""Where code stands relative to torch's backward pass and compiler."""

from collections.abc import Callable

import torch

# Keeps torch.compile out. The public decorator would import the compiler with this package.
eager = torch._disable_dynamo


def in_backward() -> bool:
    """False in a hook that a joined rank replays. True in a forward that checkpointing repeats."""
    return torch._C._current_graph_task_id() != -1


def after_backward(action: Callable[[], object]) -> None:
    """Runs `action` when the innermost running backward pass ends, or now if there is none."""
    if in_backward():
        torch.autograd.Variable._execution_engine.queue_callback(action)  # type: ignore[arg-type]
    else:
        action()
