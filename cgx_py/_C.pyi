"""The private native module; see csrc/bindings.cpp."""

import enum
from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta

import torch
from torch._C import _distributed_c10d as c10d

wire_version: int
exact_bits: int

# Returns the address of a device's LaunchKernel.
_KernelLoader = Callable[[torch.device], int]

class Use(enum.Enum):
    hook = ...
    call = ...
    backend = ...

class Source(enum.Enum):
    default = ...
    environment = ...
    argument = ...

class Support(enum.Enum):
    full = ...
    refused = ...
    no_effect = ...

class Codec(enum.Enum):
    exact = ...
    maxmin = ...
    hadamard = ...

class Pass(enum.Enum):
    encode = ...
    reduce = ...
    decode = ...
    sum = ...

class Collective(enum.Enum):
    all_reduce = ...
    reduce_scatter = ...

class Declaration:
    variable: str
    key: str
    help: str
    allowed: str
    support: Support
    def default(self, use: Use, /) -> str: ...

declarations: list[Declaration]

class Value:
    text: str
    source: Source

class Settings:
    codec: Codec
    def __init__(self, use: Use, arguments: Mapping[str, str], /) -> None: ...
    def with_arguments(self, arguments: Mapping[str, str], /) -> Settings: ...
    def __getitem__(self, variable: str, /) -> Value: ...
    def coding(self, length: int, /) -> Coding: ...

class Coding:
    codec: Codec
    stochastic: bool
    exact_tail: bool
    bits: int
    bucket_size: int
    def __init__(
        self,
        codec: Codec = ...,
        stochastic: bool = ...,
        exact_tail: bool = ...,
        contracts: bool = ...,
        bits: int = ...,
        bucket_size: int = ...,
    ) -> None: ...

class Span:
    def __init__(
        self,
        length: int,
        row_width: int,
        coding: Coding,
        seed: int = ...,
        number: int = ...,
        uses: int = ...,
        owner: int = ...,
    ) -> None: ...

class Residuals:
    def __init__(
        self, old: torch.Tensor, new: torch.Tensor, loss_scale: torch.Tensor, /
    ) -> None: ...

class LocalPass:
    slot_bytes: int
    def __init__(
        self,
        span: Span,
        like: torch.Tensor,
        rank: int,
        world: int,
        owner: int,
        load_kernels: _KernelLoader,
        threads: int = ...,
        isa: str = ...,
    ) -> None: ...
    def run(
        self,
        which: Pass,
        data: torch.Tensor,
        inbox: torch.Tensor,
        outbox: torch.Tensor,
        divisor: int = ...,
        residuals: Residuals | None = ...,
    ) -> None: ...

class ExactScope:
    def leave(self) -> None: ...
    @staticmethod
    def active() -> bool: ...

class Plan:
    span_bytes: list[int]
    bytes_sent: int
    bytes_uncompressed: int

class Meter:
    seconds: float
    coding_seconds: float

class Watch:
    def __init__(
        self, gloo: c10d.Backend, name: str, ranks: Sequence[int], timeout: timedelta, /
    ) -> None: ...

class Engine:
    scratch_bytes: int
    @staticmethod
    def over_gloo(
        gloo: c10d.Backend,
        settings: Settings,
        load: _KernelLoader,
        threads: int,
        watch: Watch | None,
        /,
    ) -> Engine: ...
    @staticmethod
    def over_nccl(
        nccl: c10d.Backend, settings: Settings, load: _KernelLoader, watch: Watch | None, /
    ) -> Engine: ...
    def plan(
        self, spans: Sequence[Span], dtype: torch.dtype, collective: Collective, /
    ) -> Plan: ...
    def run_plan(
        self,
        tensor: torch.Tensor,
        plan: Plan,
        divisor: int,
        round: int,
        meter: Meter,
        residuals: Residuals | None,
        /,
    ) -> c10d.Work: ...
    def all_reduce(
        self, tensor: torch.Tensor, settings: Settings, average: bool, /
    ) -> c10d.Work: ...
    def set_timeout(self, timeout: timedelta, /) -> None: ...
    @staticmethod
    def abort_all() -> None: ...
    @staticmethod
    def forget_all() -> None: ...

class Route:
    def __init__(self, backend: c10d.Backend, engine: Engine, /) -> None: ...

class Backend(c10d.Backend):
    def __init__(
        self,
        gloo: Route,
        nccl: Route | None,
        settings: Settings,
        splitter: Callable[[c10d.Store, list[int], c10d.Backend.Options], Backend] | None,
        /,
    ) -> None: ...
    def engine(self, device: torch.device, /) -> Engine: ...
    def leave_compression_to_hooks(self) -> None: ...

def is_compressible(tensor: torch.Tensor, /) -> bool: ...
def read_variable(variable: str, /) -> str: ...
def supported_isas() -> list[str]: ...
