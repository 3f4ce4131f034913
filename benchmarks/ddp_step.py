"""Time of one DDP training step of a transformer, beside plain torch and its 16-bit hook."""

import argparse
import functools
import statistics
from collections.abc import Callable

import launch
import sockets
import torch
import torch.distributed as dist
from report import CODECS, Report, make_parser
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
from torch.nn.parallel import DistributedDataParallel

import cgx_py

Setup = Callable[[DistributedDataParallel], object]

# DDP rebuilds its buckets in the second step.
_WARM_UP = 3


def _setups(args: argparse.Namespace) -> dict[str, Setup]:
    backend, hook_name, hook = launch.stock_peers(args)
    setups: dict[str, Setup] = {
        backend: lambda ddp: None,
        hook_name: lambda ddp: ddp.register_comm_hook(None, hook),
    }
    for codec in CODECS:
        for bits in args.bits:
            setups[f"{codec} {bits}"] = functools.partial(cgx_py.register, bits=bits, codec=codec)
    return {**setups, "no traffic": lambda ddp: ddp.register_comm_hook(None, noop_hook)}


def make_step(setup: Setup, args: argparse.Namespace) -> tuple[int, Callable[[], float]]:
    """Returns the parameter count, and a function that makes a step and returns its seconds."""
    if args.width % 8:
        raise SystemExit(f"--width {args.width}: expected a multiple of the 8 attention heads")
    torch.manual_seed(0)
    layers = (
        nn.TransformerEncoderLayer(args.width, 8, 4 * args.width, dropout=0, batch_first=True)
        for _ in range(args.layers)
    )
    ddp = DistributedDataParallel(
        nn.Sequential(*layers).to(args.device), gradient_as_bucket_view=True
    )
    setup(ddp)
    optimizer = torch.optim.SGD(ddp.parameters(), lr=1e-3)
    torch.manual_seed(1 + dist.get_rank())

    def step() -> float:
        x, target = torch.randn(2, 1, args.tokens, args.width, device=args.device)
        launch.now(args)
        dist.barrier()
        start = launch.now(args)
        optimizer.zero_grad()
        nn.functional.mse_loss(ddp(x), target).backward()
        optimizer.step()
        return launch.now(args) - start

    return sum(parameter.numel() for parameter in ddp.parameters()), step


def _measure(setup: Setup, args: argparse.Namespace) -> tuple[int, float, int]:
    """Returns the parameter count, the median seconds and the bytes written per step."""
    parameters, step = make_step(setup, args)
    seconds, written = [], []
    for _ in range(_WARM_UP + args.iters):
        before = sockets.bytes_written()
        seconds.append(step())
        written.append(sockets.bytes_written() - before)
    return parameters, statistics.median(launch.slowest(seconds[_WARM_UP:])), written[-1]


def main(args: argparse.Namespace) -> None:
    columns = {"method": "11", "parameters": "11", "step_ms": "8.1f", "wire_bytes": "11"}
    report = Report("ddp_step", args, {**columns, "speedup": "8.2f"})
    baseline = None
    for name, setup in _setups(args).items():
        parameters, seconds, written = _measure(setup, args)
        baseline = baseline or seconds
        report.add(name, parameters, seconds * 1e3, written, baseline / seconds)


def make_model_parser(description: str | None) -> argparse.ArgumentParser:
    parser = make_parser(description, bits=[4])
    parser.add_argument("--layers", type=launch.positive, default=4)
    parser.add_argument("--width", type=launch.positive, default=512)
    parser.add_argument("--tokens", type=launch.positive, default=64, help="per rank and step")
    parser.add_argument("-n", "--iters", type=launch.positive, default=15)
    return parser


if __name__ == "__main__":
    launch.run(make_model_parser(__doc__), main)
