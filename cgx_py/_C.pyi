"""The private native module; see csrc/bindings.cpp."""

import enum
from collections.abc import Mapping, Sequence

import torch
from torch._C import _distributed_c10d as c10d

wire_version: int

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

class Engine:
    scratch_bytes: int
    def __init__(self, gloo: c10d.Backend, settings: Settings, threads: int, /) -> None: ...
    def plan(self, spans: Sequence[Span], like: torch.Tensor, /) -> Plan: ...
    def run_plan(
        self, tensor: torch.Tensor, plan: Plan, divisor: int, round: int, meter: Meter, /
    ) -> c10d.Work: ...
    def all_reduce(
        self, tensor: torch.Tensor, settings: Settings, average: bool, /
    ) -> c10d.Work: ...
    @staticmethod
    def abort_all() -> None: ...

class Backend(c10d.Backend):
    engine: Engine
    def __init__(self, gloo: c10d.Backend, engine: Engine, settings: Settings, /) -> None: ...
    def leave_compression_to_hooks(self) -> None: ...

def is_compressible(tensor: torch.Tensor, /) -> bool: ...
def supported_isas() -> list[str]: ...
