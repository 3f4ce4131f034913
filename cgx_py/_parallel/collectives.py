"""Single calls on tensors of the user's, for data parallelism that is written by hand."""

import warnings
import weakref
from collections.abc import Mapping
from datetime import timedelta
from typing import Any, TypeAlias, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from .. import _C, _config
from .._compression.compressor import Compressor
from .._compression.layers import Layers
from .._compression.weights.keyed import KeyedCache, is_plain
from .._config import Settings
from .._distributed.groups import engine_for, resolve_group
from .._torch_compat.autograd import eager
from . import summary

Key: TypeAlias = "str | int | tuple[Key, ...]"
_Op: TypeAlias = dist.ReduceOp | dist.ReduceOp.RedOpType
_MOST_PLANS = 1024


def all_reduce(
    tensor: Tensor,
    bits: int | None = None,
    op: _Op = dist.ReduceOp.AVG,
    group: dist.ProcessGroup | None = None,
    async_op: bool = False,
    **compression_params: object,
) -> dist.Work | None:
    """Averages or sums `tensor` over the group, in place and compressed. Collective.

    Every rank ends with the same bits.

    Args:
        tensor: a dense tensor of fp32, fp16 or bf16.
        bits: 1 to 8, or 32 for exact. It defaults to the environment, then to 4.
        op: `AVG` or `SUM`.
        group: the process group. None is the default group.
        async_op: whether to return at once. `tensor` must then be left alone until the wait.
        **compression_params: `codec`, `bucket_size`, `stochastic` or `seed`, as for `CGXState`.
            The default codec is hadamard, which suits gradients. `codec="maxmin"` keeps constants
            exact and bounds each value's error.

    Returns:
        With `async_op`, a work to wait for.
    """
    arguments = {**compression_params, "bits": bits}
    settings, average = _read("all_reduce", "all_reduce", tensor, op, arguments)
    work = Compressor.reduce_once(group := resolve_group(group), tensor, settings, average)
    summary.note_all_reduce(group, tensor, settings)
    if async_op:
        return work
    work.wait()
    return None


@eager
def reduce_scatter(
    output: Tensor,
    input: Tensor,
    op: _Op = dist.ReduceOp.AVG,
    group: dist.ProcessGroup | None = None,
    async_op: bool = False,
    **settings: object,
) -> dist.Work | None:
    """Averages or sums `input` over the group, compressed, and gives each rank a shard. Collective.

    Args:
        output: gets this rank's shard. It may be a view of `input`.
        input: each rank's shard in turn, stacked or concatenated, in fp32, fp16 or bf16. It stays
            as it is, so the call takes memory for a copy. Keep a matrix's shape, which lets the
            codec protect its small rows and columns.
        op: `AVG` or `SUM`. The default is not torch's.
        group: the process group. None is the default group.
        async_op: whether to return at once. `output` must then be left alone until the wait.
        **settings: `bits`, and the other keywords of `all_reduce`.

    Returns:
        With `async_op`, a work that has `wait()` and `get_future()`.
    """
    chosen, average = _read("reduce_scatter", "reduce_scatter_tensor", input, op, settings)
    for flag in ("error_feedback", "precondition"):
        chosen = _config.without(chosen, flag, "is not for reduce_scatter, which keeps no state")
    if chosen.adaptive:
        warnings.warn(
            f"{chosen.adaptive} is not for reduce_scatter, which uses 4 bits", stacklevel=1
        )
        chosen = chosen.with_bits(4)
    group = resolve_group(group)
    _check_shards(group, input=input, output=output)
    buffer = torch.empty(input.shape, dtype=input.dtype, device=input.device).copy_(input.detach())
    shape = _shape_of_shards(input, output, group.size())
    calls = _calls_of(_Scatters, group, input.device, chosen)
    work = calls.scatter(group, buffer, shape, chosen, average)
    shard = buffer.view(group.size(), *output.shape)[group.rank()]
    return _ended(work, output, shard, async_op)


@eager
def all_gather(
    output: Tensor,
    input: Tensor,
    key: Key,
    group: dist.ProcessGroup | None = None,
    async_op: bool = False,
) -> dist.Work | None:
    """Gathers all ranks' `input`, and sends only what has changed, without loss. Collective.

    Each host keeps a copy of each key's last result in its memory, for as long as the group exists.
    Within one host, and with CGX_DISABLE, this is torch's own gather.

    Args:
        output: gets each rank's shard in turn, stacked or concatenated.
        input: this rank's shard, of any dtype. It may be a view of `output`.
        key: names the tensor, alike on all ranks and in every step. It is a string, an integer or
            a tuple of those.
        group: the process group. None is the default group.
        async_op: whether to return at once. Both tensors must then be left alone until the wait.

    Returns:
        With `async_op`, a work that has `wait()` and `get_future()`.

    Raises:
        DistBackendError: on all ranks, if their keys, sizes or dtypes differ.
    """
    _check_key(key)
    group = resolve_group(group)
    _check_shards(group, output=output, input=input)
    whole, own = _flat(output), _flat(input)
    is_direct = whole.data_ptr() == output.data_ptr()  # and otherwise a copy
    work, settings = None, _config.parse(_config.Use.call, {})
    if group.size() > 1 and not settings.disable and not _C.is_capturing(own.device):
        work = _calls_of(_Gathers, group, own.device, settings).gather(group, key, whole, own)
    if work is None:
        stock = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)  # since torch 2.13
        work = stock(whole.view(torch.uint8), own.view(torch.uint8), group, async_op=True)
    if not is_direct:
        _ended(work, output, whole.view(output.shape), async_op=False)
    return _ended(work, output, None, async_op)


class _Calls:
    """What one kind of call keeps for a group. It must not hold the group, which it goes with."""

    def __init__(self, group: dist.ProcessGroup, device: torch.device, settings: Settings) -> None:
        self._hosts = engine_for(group, device, settings).hosts
        self._compressor = Compressor(settings, Layers(None), 0, None, fixed_bits_for="calls")


_kept = weakref.WeakKeyDictionary[dist.ProcessGroup, dict[type, Any]]()
_Kind = TypeVar("_Kind", bound=_Calls)


def _calls_of(
    kind: type[_Kind], group: dist.ProcessGroup, device: torch.device, settings: Settings
) -> _Kind:
    """Collective the first time."""
    kept = _kept.setdefault(group, {})
    calls: _Kind = kept.get(kind) or kept.setdefault(kind, kind(group, device, settings))
    return calls


class _Scatters(_Calls):
    def __init__(self, group: dist.ProcessGroup, device: torch.device, settings: Settings) -> None:
        super().__init__(group, device, settings)
        self._plans: dict[tuple[object, ...], _C.Plan] = {}
        self._uses = 0  # choose the random bits
        summary.report_on(self, "reduce_scatter", self._compressor, [group], device)

    def scatter(
        self,
        group: dist.ProcessGroup,
        buffer: Tensor,
        shape: tuple[int, ...],
        settings: Settings,
        average: bool,
    ) -> dist.Work:
        """In place, for shards of this shape."""
        engine, world = engine_for(group, buffer.device, settings), group.size()
        key = settings.native.fingerprint, shape, buffer.dtype, buffer.device
        if key not in self._plans:
            if len(self._plans) == _MOST_PLANS:
                self._plans.clear()
            coding = settings.coding(buffer.numel())
            size = buffer.numel() // world, _C.row_width_for(coding.codec, shape)
            spans = [_C.Span(*size, coding, settings.seed, owner=rank) for rank in range(world)]
            self._plans[key] = engine.plan(spans, buffer, _C.Collective.reduce_scatter)
        plan, divisor = self._plans[key], world if average else 1
        work = self._compressor.reduce_planned(engine, buffer, plan, divisor, self._uses)
        self._uses += 1
        return work


class _Gathers(_Calls):
    def __init__(self, group: dist.ProcessGroup, device: torch.device, settings: Settings) -> None:
        super().__init__(group, device, settings.with_bits(_config.EXACT_BITS))
        self._caches: dict[torch.device, KeyedCache] = {}
        what = "only what has changed" if any(self._hosts) else "torch's own, within one host"
        summary.report_on(self, "all_gather", self._compressor, [group], device, what)

    def gather(
        self, group: dist.ProcessGroup, key: Key, whole: Tensor, own: Tensor
    ) -> dist.Work | None:
        """None leaves it to torch, since it crosses no network."""
        hosts, traffic = self._hosts, self._compressor.weights
        if not any(hosts):
            traffic.count(whole.nbytes - own.nbytes, whole.nbytes - own.nbytes)
            return None
        if own.device not in self._caches:
            self._caches[own.device] = KeyedCache(group, own.device, hosts, 0, traffic)
        return self._caches[own.device].gather(f"the key {key!r}", whole, own)


class _Delivery(dist.Work):
    """A work whose result is `output`, into which it first copies `values`, if there are any."""

    def __init__(self, work: dist.Work, output: Tensor, values: Tensor | None) -> None:
        super().__init__()

        def deliver(done: torch.futures.Future[Any]) -> list[Tensor]:
            done.value()  # which raises if it has failed
            if values is not None:
                _copy(output, values)
                if not output.is_cpu:  # a callback has a stream of its own
                    output.record_stream(torch.accelerator.current_stream(output.device))
            return [output.detach()]

        self._work, self._future = work, work.get_future().then(deliver)

    def wait(self, timeout: timedelta = timedelta(0)) -> bool:
        self._work.wait(timeout)  # which Ctrl-C interrupts, and whose errors keep their types
        self._future.wait()
        return True

    def is_completed(self) -> bool:
        return self._work.is_completed() and self._future.done()

    def get_future(self) -> torch.futures.Future[list[Tensor]]:
        return self._future


def _ended(
    work: dist.Work, output: Tensor, values: Tensor | None, async_op: bool
) -> dist.Work | None:
    if async_op:
        return _Delivery(work, output, values)
    work.wait()
    if values is not None:
        _copy(output, values)
    return None


@torch.inference_mode()
def _copy(output: Tensor, values: Tensor) -> None:
    """Autograd takes no notice, as with torch's own collectives."""
    output.data.copy_(values)


def _read(
    name: str, stock: str, tensor: Tensor, op: _Op, arguments: Mapping[str, object]
) -> tuple[Settings, bool]:
    """Returns a reduction's settings, and whether it averages. `stock` is torch's name for it."""
    settings = _config.parse(_config.Use.call, arguments)
    for flag in ("error_feedback", "precondition"):
        if getattr(settings, flag) and settings.is_argument(flag):
            raise ValueError(
                f"{flag} needs to tell one tensor from another, which {name} cannot: "
                "leave it out, or use cgx_py.register(ddp)"
            )
    if settings.is_argument("weight_cache") or settings.is_argument("weight_bits"):
        _config.without_weights(settings)
    _config.refuse_adaptive_arguments(settings, name)
    if _C.ExactScope.active():
        settings = settings.with_bits(_config.EXACT_BITS)
    average = op == dist.ReduceOp.AVG
    if not (average or op == dist.ReduceOp.SUM):
        raise ValueError(
            f"op={op!r}: only SUM and AVG can be compressed; use torch.distributed.{stock}"
        )
    if not isinstance(tensor, Tensor) or not _C.is_compressible(tensor):
        raise TypeError(
            f"cannot compress {_describe(tensor)}: expected a plain, dense tensor of float32, "
            f"float16 or bfloat16; use torch.distributed.{stock}"
        )
    return settings, average


def _check_shards(group: dist.ProcessGroup, **tensors: Tensor) -> None:
    """The first of the two holds a shard like the second for each rank."""
    for name, each in tensors.items():
        if not is_plain(each):
            raise TypeError(f"{name} is {_describe(each)}: expected a plain, dense tensor")
    (name, whole), (other, shard) = tensors.items()
    if (whole.dtype, whole.device) != (shard.dtype, shard.device):
        raise TypeError(
            f"{name} is {whole.dtype} on {whole.device}, and {other} {shard.dtype} on "
            f"{shard.device}: they must be alike"
        )
    if whole.numel() != group.size() * shard.numel():
        raise ValueError(
            f"{name} has the shape {tuple(whole.shape)}, and {other} {tuple(shard.shape)}: on "
            f"{group.size()} ranks, {name} must have {group.size()} times as many values"
        )


def _check_key(key: object) -> None:
    if isinstance(key, tuple):
        for each in key:
            _check_key(each)
    elif not isinstance(key, str | int):
        raise TypeError(
            f"the key is or holds {_describe(key)}: expected a string, an integer or a tuple of "
            "those, which is the same on all ranks, such as a parameter's name"
        )


def _shape_of_shards(whole: Tensor, shard: Tensor, world: int) -> tuple[int, ...]:
    """Either of the two may have been flattened."""
    if shard.dim() < 2 and whole.dim() >= 2 and whole.size(0) % world == 0:
        rows = whole.size(0) // world
        return (rows, *whole.shape[1:]) if rows > 1 else tuple(whole.shape[1:])
    return tuple(shard.shape)


def _flat(tensor: Tensor) -> Tensor:
    """A view if possible. Its stride is 1 even if it has a single value."""
    dense = tensor.data.resolve_conj().resolve_neg().contiguous()
    return dense.as_strided((dense.numel(),), (1,))


def _describe(value: object) -> str:
    if isinstance(value, Tensor):
        return f"a {type(value).__name__} of {value.dtype} with layout {value.layout}"
    return f"a {type(value).__name__}"
