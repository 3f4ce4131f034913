"""python -m cgx_py run | demo | info | build"""

import argparse
import os
import sys
from collections.abc import Callable
from pathlib import Path

from .. import _config
from .._native import cuda
from .._native.build import BuildError
from .._native.loader import ensure_built
from . import check, demo, info, run


def _at_least(smallest: int) -> Callable[[str], int]:
    def whole_number(text: str) -> int:
        if not text.strip().isdecimal() or int(text) < smallest:
            raise argparse.ArgumentTypeError(f"{text!r}: expected a whole number from {smallest}")
        return int(text)

    return whole_number


def _output_file(text: str) -> Path:
    if Path(text).is_dir() or not os.access(Path(text).parent, os.W_OK):
        raise argparse.ArgumentTypeError(f"cannot write {text!r}: name a file in a writable folder")
    return Path(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "cgx" if Path(sys.argv[0]).name == "cgx" else "python -m cgx_py", allow_abbrev=False
    )
    run.accept_local_rank(parser)
    commands = parser.add_subparsers(dest="command", required=True)
    run_parser = commands.add_parser(
        "run",
        help="run a training script or command unchanged, with its gradients compressed",
        allow_abbrev=False,
    )
    run.add_arguments(run_parser, _at_least(1), _output_file)
    demo_parser = commands.add_parser(
        "demo", help="train a small model exact and compressed, and compare"
    )
    demo_parser.add_argument("--ranks", type=_at_least(2), default=2, help="default: %(default)s")
    demo_parser.add_argument("--steps", type=_at_least(1), default=200, help="default: %(default)s")
    demo_parser.add_argument("--bits", help="1 to 8; default: the hook's")
    demo_parser.add_argument("--codec", help="hadamard or maxmin; default: the hook's")
    info_parser = commands.add_parser(
        "info", help="show the build, the instruction set and the settings"
    )
    info_parser.add_argument(
        "--check", action="store_true", help="also test that this machine is ready"
    )
    for command in (demo_parser, info_parser):
        command.add_argument("--device", choices=("cpu", "cuda"), help="default: a GPU, if any")
    info_parser.add_argument(
        "--timeout",
        type=_at_least(1),
        metavar="SECONDS",
        help=f"for each step of the check; default: {check.TIMEOUT}",
    )
    info_parser.add_argument(
        "--json", type=_output_file, metavar="FILE", help="for the check's results"
    )
    build = commands.add_parser("build", help="build what this torch and its GPUs need")
    build.add_argument("--force", action="store_true", help="build it again from all its sources")
    return parser


def _show_info(args: argparse.Namespace) -> None:
    for option in ("device", "timeout", "json"):
        if (value := getattr(args, option)) and not args.check:
            raise ValueError(f"--{option} {value} applies only to the check: add --check")
    for name, value in info.describe_build().items():
        print(f"{name:14}{value}")
    print(f"\n{info.report()}")
    if args.check:
        print()
        sys.exit(0 if check.run(args.device, args.timeout or check.TIMEOUT, args.json) else 1)


def main() -> None:
    args = _parser().parse_args()
    try:
        if args.command == "run":
            run.run(args)
        elif args.command == "demo":
            settings = _config.read(_config.Use.hook, {"bits": args.bits, "codec": args.codec})
            bits = settings.bits
            demo.run(args.ranks, args.steps, args.device, {"bits": bits, "codec": args.codec})
        elif args.command == "info":
            _show_info(args)
        else:
            print(ensure_built(force=args.force))
            print(cuda.build_ahead(force=args.force))
    except (ValueError, BuildError) as error:
        sys.exit(f"error: {error}")
