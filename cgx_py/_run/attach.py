"""Takes up each model that the script makes, under any kind of parallelism in the table."""

import functools
from collections.abc import Callable

from .. import _config
from .._parallel import register, summary
from .._parallel.adapter import Adapter
from .._parallel.ddp import NewDdp
from .._parallel.state import CGXState
from .._vq.wrapping import sync_groups_of
from .measure.measurement import Measurement
from .startup.cgx_after_import import after_import

Start = Callable[[Adapter], bool]


def attach() -> Measurement | None:
    """In a process that `cgx run` has started, or one of its children."""
    mode = _config.run_mode()
    starts: dict[str, Start | None] = {"compress": register.compress, "off": None}
    measurement = None if mode in starts else Measurement(mode)
    on_model = functools.partial(_on_model, measurement.start if measurement else starts[mode])
    for kind in register.ADAPTERS:
        after_import(kind.LIBRARY, functools.partial(kind.watch, on_model))
    summary.watch([kind.KIND for kind in register.ADAPTERS])
    return measurement


def _on_model(start: Start | None, adapter: Adapter) -> None:
    codebooks = sync_groups_of(adapter.model)  # which follow its optimizer from now on
    _expect_gradients(adapter)
    if start and adapter.has_peers:
        register.take_up(adapter, start)
    elif codebooks and isinstance(adapter, NewDdp):
        register.take_up(adapter, _hook_for_codebooks)


def _hook_for_codebooks(adapter: Adapter) -> bool:
    """Nothing is compressed, but the script may count on a hook to update them."""
    assert isinstance(adapter, NewDdp)
    adapter.install(CGXState(adapter.model.process_group))
    return True


@summary.or_else(None)
def _expect_gradients(adapter: Adapter) -> None:
    calls = list(adapter.calls(_config.parse(_config.Use.hook, {})))
    reason = summary.of_silent_model(adapter.title, calls)
    summary.note_reason(lambda: reason)
