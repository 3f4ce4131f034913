"""What `register` and `cgx run` need from each kind of parallelism."""

import abc
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import ClassVar

import torch
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.post_localSGD_hook import PostLocalSGDState

from .._compression.policy import LAYER_MIN_SIZE, Patterns
from .._compression.preload import Call
from .._config import Settings
from .._vq.sync_group import SyncGroup
from . import summary
from .state import CGXState


@dataclasses.dataclass(frozen=True)
class Options:
    """The arguments of `register`."""

    layer_min_size: int = LAYER_MIN_SIZE
    model: nn.Module | None = None
    layers: Patterns | None = None
    grad_scaler: torch.amp.GradScaler | None = None
    codebooks: SyncGroup | None = None
    post_local_sgd: PostLocalSGDState | None = None
    compression_params: Mapping[str, object] = dataclasses.field(default_factory=dict)


class Adapter(abc.ABC):
    """One model under one kind of parallelism.

    Attributes:
        parts: the library's objects that send its traffic. Each is registered once, and is a weak
            key in the record, so it must be the same object whenever the model is looked at.
    """

    KIND: ClassVar[str]  # names it to the user
    LIBRARY: ClassVar[str]  # the module that must have been imported before `watch`
    TAKES_GRAD_SCALER: ClassVar[bool] = False
    WATCHES_FORWARDS: ClassVar[bool] = False  # `watch` sees a model only once it is running

    def __init__(self, model: nn.Module, parts: Sequence[object]) -> None:
        self.model, self.parts = model, parts

    @classmethod
    @abc.abstractmethod
    def find(cls, root: nn.Module) -> "Adapter | None":
        """For all in `root` that is under this kind. It must not import the library."""

    @classmethod
    @abc.abstractmethod
    def watch(cls, on_model: Callable[["Adapter"], None]) -> None:
        """Shows `on_model` each model that the program makes from now on, before its first step."""

    def named_parameters(self) -> Mapping[str, torch.Tensor]:
        """In their whole shapes, and tied ones under each name. Meta tensors may stand in."""
        return dict(self.model.named_parameters(remove_duplicate=False))

    @property
    def size(self) -> int:
        return sum(each.numel() for each in set(self.named_parameters().values()))

    @property
    def title(self) -> str:
        return summary.title_of(self.model, self.KIND, self.size)

    @property
    def has_peers(self) -> bool:
        """For one from `watch`: whether there are other ranks to send anything to."""
        return torch.distributed.get_world_size() > 1

    def obstacle(self) -> str:
        """For one from `watch`: what the program has set up itself, which CGX must leave alone."""
        return ""

    @abc.abstractmethod
    def new_state(self, options: Options) -> CGXState:
        """Raises for options that do not apply. The model's traffic stays as it is."""

    @abc.abstractmethod
    def calls(self, settings: Settings) -> Iterator[Call]:
        """The kinds of call that it will make, whose kernels are loaded before `install`."""

    @abc.abstractmethod
    def install(self, state: CGXState) -> None:
        """Compresses from the next step on, in place of what one from `watch` has installed."""
