"""The adapter for DeepSpeed's engine, at ZeRO stages 0 to 3.

DeepSpeed has no hook, and its calls do not say what they carry. So CGX wraps the methods that know,
and only while one of them runs does it stand in for that method's call to `deepspeed.comm`. All
else stays DeepSpeed's own: scaling, casting, streams, overflow flags and norms.
"""

import functools
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from ... import _C
from ..._compression.preload import Call
from ..._config import Settings
from ..._vq.optimizer_steps import follow_deepspeed
from .. import summary
from ..adapter import Adapter
from ..sharded import ShardedAdapter, Traffic
from ..sharded_weights import Unit
from ..state import CGXState
from . import gradients, weights
from .known import problem_with
from .units import Units
from .wrapping import Wrappers, intercept


class DeepSpeedAdapter(ShardedAdapter):
    """Its one part is the engine."""

    KIND, LIBRARY = "DeepSpeed", "deepspeed.runtime.engine"
    _traffic: Traffic

    def __init__(self, engine: nn.Module) -> None:
        super().__init__(engine, [engine])
        self._engine: Any = engine
        self._problem, self._wrappers = problem_with(engine), Wrappers()

    @classmethod
    def find(cls, root: nn.Module) -> "DeepSpeedAdapter | None":
        if not (library := sys.modules.get(cls.LIBRARY)):
            return None
        engines = [each for each in root.modules() if isinstance(each, library.DeepSpeedEngine)]
        if len(engines) > 1:
            raise TypeError(
                f"this model holds {len(engines)} DeepSpeed engines: register each by itself"
            )
        return cls(engines[0]) if engines else None

    @classmethod
    def watch(cls, on_model: Callable[[Adapter], None]) -> None:
        kind = sys.modules[cls.LIBRARY].DeepSpeedEngine
        stock = kind.__init__

        @functools.wraps(stock)
        def initialize(engine: nn.Module, *args: Any, **kwargs: Any) -> None:
            stock(engine, *args, **kwargs)
            on_model(cls(engine))

        kind.__init__ = initialize

    @functools.cached_property
    def _units(self) -> Units:
        """Another version may lack what they are read from."""
        if self._problem:
            raise RuntimeError(f"cgx {self._problem}, or set CGX_DISABLE=1 to train without CGX")
        return Units(self._engine)

    @property
    def title(self) -> str:
        stage = int(self._engine.zero_optimization_stage())
        return summary.title_of(self._engine.module, f"ZeRO-{stage}", self.size)

    @property
    def units(self) -> Sequence[Unit]:
        return [*self._units.parameters.values(), *self._units.flat_groups]

    def named_parameters(self) -> Mapping[str, Tensor]:
        model = self._engine.module if self.model is self._engine else self.model
        named = model.named_parameters(remove_duplicate=False)
        units = {} if self._problem else self._units.parameters
        return {name: units[each].whole if each in units else each for name, each in named}

    def calls(self, settings: Settings) -> Iterator[Call]:
        for call in () if settings.disable else super().calls(settings):
            yield call._replace(collective=_C.Collective.all_reduce)
            if self._engine.zero_optimization_stage():
                yield call._replace(collective=_C.Collective.reduce_scatter)

    def install(self, state: CGXState) -> None:
        if not (state._compressor.policy.settings.disable and self._problem):
            super().install(state)
            follow_deepspeed(self._engine)

    def reroute(self, traffic: Traffic) -> None:
        intercept()
        if earlier := vars(self._engine).get("cgx_restore"):
            earlier()
        self._traffic, self._engine.cgx_restore = traffic, self.restore
        gradients.reroute(self._engine, self._units, traffic, self._wrappers)
        weights.reroute(self._units, traffic, self._wrappers)
        self._wrappers.wrap(self._engine, "destroy", self._destroy)

    def restore(self) -> None:
        self._wrappers.remove()
        self._traffic.close()

    def _destroy(self, stock: Callable[[], None]) -> None:
        """The model outlives its engine, and would keep the weight cache."""
        stock()
        self.restore()
