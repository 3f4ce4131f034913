"""python -m cgx_py demo | info | build"""

import argparse
import sys
from collections.abc import Callable

from . import _C, _cuda, _demo, _info
from ._build import BuildError
from ._loader import ensure_built
from ._settings import read


def _at_least(smallest: int) -> Callable[[str], int]:
    def whole_number(text: str) -> int:
        if not text.strip().isdecimal() or int(text) < smallest:
            raise argparse.ArgumentTypeError(f"{text!r}: expected a whole number from {smallest}")
        return int(text)

    return whole_number


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m cgx_py")
    commands = parser.add_subparsers(dest="command", required=True)
    demo = commands.add_parser("demo", help="train a small model exact and compressed, and compare")
    demo.add_argument("--ranks", type=_at_least(2), default=2, help="default: %(default)s")
    demo.add_argument("--steps", type=_at_least(1), default=200, help="default: %(default)s")
    demo.add_argument("--bits", help="1 to 8; default: the hook's")
    demo.add_argument("--codec", help="hadamard or maxmin; default: the hook's")
    commands.add_parser("info", help="show the build, the instruction set and the settings")
    build = commands.add_parser("build", help="build what this torch and its GPUs need")
    build.add_argument("--force", action="store_true", help="build it again from all its sources")
    return parser


def main() -> None:
    args = _parser().parse_args()
    try:
        if args.command == "demo":
            settings = read(_C.Use.hook, {"bits": args.bits, "codec": args.codec})
            bits = settings["CGX_COMPRESSION_QUANTIZATION_BITS"].text
            _demo.run(args.ranks, args.steps, {"bits": bits, "codec": args.codec})
        elif args.command == "info":
            for name, value in _info.describe_build().items():
                print(f"{name:14}{value}")
            print(f"\n{_info.report()}")
        else:
            print(ensure_built(force=args.force))
            if _cuda.is_wanted():
                print(_cuda.ensure_built(force=args.force))
    except (ValueError, BuildError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
