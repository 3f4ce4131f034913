"""The private native module; see csrc/bindings.cpp."""

import enum
from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta

import torch
from torch._C import _distributed_c10d as c10d

wire_version: int
exact_bits: int
host_scratch_mb: int
kernels: set[str]
# Set from Python: see Backend::choose_settings.
choose_settings: Callable[[str, Settings], Settings | None]

# Returns a device's launcher, which it must keep alive, with those kernels loaded.
_KernelLoader = Callable[[torch.device, set[str]], Launcher]
_Messages = list[tuple[int, int, int]]

class Use(enum.Enum):
    hook = ...
    call = ...
    backend = ...

class Source(enum.Enum):
    default = ...
    environment = ...
    argument = ...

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
    all_gather = ...

class Overflow(enum.Enum):
    cannot = ...
    mark = ...
    clamp = ...

class Kind(enum.Enum):
    bits = ...
    integer = ...
    flag = ...
    choice = ...
    fraction = ...
    text = ...

class Declaration:
    kind: Kind
    variable: str
    key: str
    help: str
    allowed: str
    def default(self, use: Use, /) -> str: ...

declarations: list[Declaration]

class Value:
    text: str
    source: Source

class Settings:
    adaptive: str
    fingerprint: str
    codec: Codec
    def __init__(self, use: Use, arguments: Mapping[str, str], /) -> None: ...
    def with_arguments(self, arguments: Mapping[str, str], /) -> Settings: ...
    def __getitem__(self, variable: str, /) -> Value: ...
    def coding(self, length: int, /) -> Coding: ...

class Coding:
    codec: Codec
    stochastic: bool
    exact_tail: bool
    keeps_zeros: bool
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
        is_left_out: bool = False,
    ) -> None: ...

class Residuals:
    def __init__(
        self, old: torch.Tensor, new: torch.Tensor, loss_scale: torch.Tensor, /
    ) -> None: ...

class Squares:
    def __init__(self, values: torch.Tensor, loss_scale: torch.Tensor, digest: int, /) -> None: ...

class Sum:
    def __init__(
        self, divisor: float, overflow: Overflow = ..., first_weight: float = ...
    ) -> None: ...

class KernelsMissing(RuntimeError): ...

class Launcher:
    def has_loaded(self, kernel: str) -> bool: ...

class DriverLauncher(Launcher):
    def __init__(self, device: int) -> None: ...
    def load(self, kernel: str, image: bytes) -> None: ...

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
        sum: Sum = ...,
        residuals: Residuals | None = ...,
        squares: Squares | None = ...,
    ) -> None: ...

class ShardLayer:
    def __init__(self, length: int, dtype: torch.dtype, /) -> None: ...

class ShardCoder:
    def __init__(self, layers: Sequence[ShardLayer], isa: str = ...) -> None: ...
    def differing_layers(self, shard: torch.Tensor, cached: torch.Tensor, /) -> list[bool]: ...
    def encode(
        self, shard: torch.Tensor, cached: torch.Tensor, layers: set[int], /
    ) -> torch.Tensor: ...
    def apply(
        self, message: torch.Tensor, cached: torch.Tensor, shard: torch.Tensor | None, /
    ) -> None: ...

class ExactScope:
    def leave(self) -> None: ...
    @staticmethod
    def active() -> bool: ...

class Plan:
    compresses: bool
    scratch_bytes: int
    messages: list[tuple[int, int]]
    span_bytes: list[int]
    bytes_sent: int
    bytes_across_hosts: int
    bytes_uncompressed: int

class Meter:
    def __init__(self, total: Meter | None = ...) -> None: ...
    def read(self) -> tuple[float, float]: ...

class Monitor:
    def __init__(
        self,
        gloo: c10d.Backend,
        memory: SharedMemory | None,
        name: str,
        ranks: Sequence[int],
        timeout: timedelta,
        /,
    ) -> None: ...
    @staticmethod
    def neighbours_of(rank: int, size: int, /) -> list[int]: ...

class Communicator:
    def __init__(
        self, nccl: c10d.Backend, monitor: Monitor | None, sees_all_calls: bool
    ) -> None: ...

class HostTransport:
    @staticmethod
    def gloo(gloo: c10d.Backend, is_shared: bool, is_monitored: bool, /) -> HostTransport: ...
    @staticmethod
    def polled(
        post: Callable[[torch.Tensor, _Messages, _Messages], Callable[[], int | None]],
        close: Callable[[timedelta | None], None],
        /,
    ) -> HostTransport: ...

class SharedMemory:
    def __init__(
        self, descriptor: int, neighbours: list[int], place: int, capacity: int, /
    ) -> None: ...

class HostLinks:
    def __init__(
        self,
        inner: HostTransport,
        cross: HostTransport,
        may_use_shm: bool,
        shared: SharedMemory | None,
        is_one_host: bool,
        /,
    ) -> None: ...

class Engine:
    hosts: list[int]
    placement: tuple[list[int], bool]
    scratch_bytes: int
    @staticmethod
    def through_host(
        rank: int,
        hosts: list[int],
        settings: Settings,
        monitor: Monitor | None,
        load: _KernelLoader,
        links: HostLinks,
        timeout: timedelta,
        threads: int,
        /,
    ) -> Engine: ...
    @staticmethod
    def over_nccl(
        rank: int,
        hosts: list[int],
        settings: Settings,
        monitor: Monitor | None,
        load: _KernelLoader,
        nccl: Communicator,
        has_nvlink: bool,
        /,
    ) -> Engine: ...
    def plan(
        self,
        spans: Sequence[Span],
        like: torch.Tensor,
        collective: Collective,
        as_if: tuple[list[int], bool] | None = None,
    ) -> Plan: ...
    def kernels_for(
        self, plan: Plan, divisor: int, has_feedback: bool, has_history: bool
    ) -> set[str]: ...
    def load_kernels(self, device: torch.device, kernels: set[str], /) -> None: ...
    def run_plan(
        self,
        tensor: torch.Tensor,
        plan: Plan,
        divisor: int,
        round: int,
        meter: Meter | None = None,
        residuals: Residuals | None = None,
        squares: Squares | None = None,
        more_follows: bool = False,
    ) -> c10d.Work: ...
    def allow_capture(self, plan: Plan, device: torch.device, /) -> None: ...
    def end_held(self, drops: bool) -> None: ...
    def all_reduce(
        self, tensor: torch.Tensor, settings: Settings, average: bool, /
    ) -> c10d.Work: ...
    def set_timeout(self, timeout: timedelta, /) -> None: ...
    @staticmethod
    def abort_all() -> None: ...
    @staticmethod
    def forget_all() -> None: ...

class Route:
    def __init__(self, backend: c10d.Backend | Communicator, engine: Engine, /) -> None: ...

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
    @staticmethod
    def ask_before_compressing(asks: bool, /) -> None: ...
    def leave_compression_to_hooks(self) -> None: ...
    def withdraw_claim(self) -> None: ...
    def serve_script_hook(self) -> None: ...

def is_capturing(device: torch.device, /) -> bool: ...
def is_compressible(tensor: torch.Tensor, /) -> bool: ...
def read_variable(variable: str, /) -> str: ...
def row_width_for(codec: Codec, sizes: Sequence[int], /) -> int: ...
def supported_isas() -> list[str]: ...
