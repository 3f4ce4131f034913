"""Runs a benchmark's ranks: under torchrun, or self-started on loopback or a rate-limited link."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import gpus
import links
import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks

_STORE = "BENCHMARK_STORE"


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r}: expected a whole number from 1")
    return int(text)


def _start_ranks(count: int, link: str | None) -> None:
    if link:
        links.become_switch()
    command = [sys.executable, *sys.orig_argv[1:]]
    ranks: list[subprocess.Popen[bytes]] = []
    with tempfile.TemporaryDirectory() as folder:
        try:
            for rank in range(count):
                env = {"OMP_NUM_THREADS": "1", **os.environ, _STORE: f"file://{folder}/store"}
                env |= {"RANK": str(rank), "WORLD_SIZE": str(count)}
                env |= gpus.socket_environment(rank, "eth0" if link else "lo")
                if link:
                    ranks.append(links.start_host(rank, link, command, env))
                else:
                    ranks.append(subprocess.Popen(command, env={"GLOO_SOCKET_IFNAME": "lo", **env}))
            while None in (codes := [process.poll() for process in ranks]) and not any(codes):
                time.sleep(0.2)
        finally:
            for process in ranks:
                process.kill()
                process.wait()
    if any(codes):
        sys.exit(f"a rank failed; exit codes: {codes}")


def run(
    parser: argparse.ArgumentParser,
    main: Callable[[argparse.Namespace], None],
    ranks: int = 2,
    devices: tuple[str, ...] = ("cpu", "cuda"),
) -> None:
    """Parses the command line, and calls `main` on every rank of a stock group."""
    parser.add_argument("--ranks", type=positive, help=f"how many to start (default: {ranks})")
    parser.add_argument("--link", metavar="RATE", help="each rank's link, such as 1gbit")
    parser.add_argument("--device", choices=devices, default="cpu")
    args = parser.parse_args()
    if "RANK" not in os.environ:
        try:
            if args.link:
                links.bits_per_second(args.link)
        except ValueError as error:
            parser.error(str(error))
        if args.ranks == 1:
            parser.error("--ranks 1: expected 2 or more, since one rank sends nothing")
        _start_ranks(args.ranks or ranks, args.link)
        return
    if _STORE not in os.environ and (args.ranks or args.link):
        parser.error("--ranks and --link start ranks of their own: drop them, or drop torchrun")
    rank, args.ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    gpus.select_device(args.device, int(os.environ.get("LOCAL_RANK", rank)))
    backend = "gloo" if args.device == "cpu" else "cpu:gloo,cuda:nccl"
    dist.init_process_group(backend, os.environ.get(_STORE), timedelta(minutes=5), args.ranks, rank)
    main(args)
    dist.barrier()
    dist.destroy_process_group()


def now(args: argparse.Namespace) -> float:
    """The time once the device has finished."""
    if args.device == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def stock_peers(args: argparse.Namespace) -> tuple[str, str, Callable[..., Any]]:
    """The name of the plain backend, and the name and function of torch's 16-bit hook."""
    if args.device == "cuda":
        return "nccl", "bf16 hook", default_hooks.bf16_compress_hook
    return "gloo", "fp16 hook", default_hooks.fp16_compress_hook


def slowest(seconds: list[float]) -> list[float]:
    """Each iteration's time on the rank where it took longest."""
    times = torch.tensor(seconds, dtype=torch.float64)
    dist.all_reduce(times, dist.ReduceOp.MAX)
    return times.tolist()
