"""`cgx run`: becomes a script or command, with CGX set to take up the models of its Pythons."""

import argparse
import contextlib
import json
import os
import re
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from .. import _C, _config
from .._distributed.launchers import find_place
from .._run import startup
from .program import command_for

_ROUNDS = 10
_MAIN_SETTINGS = "bits", "precondition", "weight_cache"


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def accept_local_rank(parser: argparse.ArgumentParser) -> None:
    """Some launchers put it before all other arguments. The script gets it as it was spelled."""
    for option in ("--local-rank", "--local_rank"):
        parser.add_argument(
            option,
            dest="local_rank",
            type=f"{option}={{}}".format,
            default=argparse.SUPPRESS,
            help=argparse.SUPPRESS,
        )


def add_arguments(
    parser: argparse.ArgumentParser, count: Callable[[str], int], output_file: Callable[[str], Path]
) -> None:
    parser.usage = "%(prog)s [options] [--] (command | script | -m module) [its arguments]"
    parser.add_argument(
        "command_line",
        nargs=argparse.REMAINDER,
        metavar="command",
        help="a Python script, or any command that starts Python, such as torchrun",
    )
    accept_local_rank(parser)
    parser.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="a module to run")
    main = parser.add_argument_group("the options that most jobs need")
    main.add_argument(
        "--measure", action="store_true", help="change no result, and report what CGX would gain"
    )
    measuring = parser.add_argument_group("with --measure")
    measuring.add_argument(
        "--rounds", type=count, metavar="N", help=f"how often to time each case; default: {_ROUNDS}"
    )
    measuring.add_argument("--json", type=output_file, metavar="FILE", help="for the report")
    others = parser.add_argument_group("other settings, each of which sets its CGX_* variable")
    for name, setting in _config.DECLARATIONS.items():
        group = main if name in _MAIN_SETTINGS else others
        if setting.kind == _C.Kind.flag:
            group.add_argument(
                _flag(name), action=argparse.BooleanOptionalAction, help=setting.help
            )
        else:
            text = f"{setting.help} Values: {setting.allowed}."
            group.add_argument(_flag(name), metavar="VALUE", help=text)


def _set_variables(args: argparse.Namespace) -> list[str]:
    """Returns the options that `--measure` does not choose."""
    given = {
        name: value for name in _config.DECLARATIONS if (value := getattr(args, name)) is not None
    }
    kept = []
    for name, value in given.items():
        variable = _config.DECLARATIONS[name].variable
        os.environ[variable] = str(value)
        try:
            _config.read_one(name)
        except ValueError as error:
            raise ValueError(str(error).replace(f"{variable}=", f"{_flag(name)} ")) from None
        is_flag = isinstance(value, bool)
        kept += [_flag(name if value else f"no_{name}")] if is_flag else [_flag(name), value]
    # An option beats a variable, as an argument does. An empty one also hides .deepspeed_env's.
    for name, other in (("bits", "max_error"), ("max_error", "bits")):
        if name in given and other not in given:
            os.environ[_config.DECLARATIONS[other].variable] = ""
    chosen = {"bits", "max_error", "min_bits", "weight_cache", "weight_bits", "disable"}
    if args.measure and (needless := sorted(given.keys() & chosen)):
        raise ValueError(
            f"--measure tries the bits and the cache by itself: leave {_flag(needless[0])} out"
        )
    return kept


def _interpreter_options() -> list[str]:
    """Those before `-m cgx_py` or the `cgx` script, such as torchrun's -u."""
    options = sys.orig_argv[1 : len(sys.orig_argv) - len(sys.argv)]
    if options and re.fullmatch(r"-[bBdiOPqRsuv]*m", options[-1]):  # also as in -um
        options[-1] = options[-1].removesuffix("m")
    return [option for option in options if option != "-"]


def _how_it_was_started() -> tuple[bool, str]:
    """Whether a launcher did so, and the words before `run`."""
    is_launched = False
    with contextlib.suppress(ValueError):  # variables that the script may not need
        is_launched = find_place(os.environ).launcher is not None
    if Path(sys.argv[0]).name == "cgx":
        return is_launched, "cgx"
    if is_launched and "CROSS_RANK" in os.environ:  # which DeepSpeed's sets
        return True, "--module cgx_py"
    return is_launched, "-m cgx_py" if "RANK" in os.environ else "python -m cgx_py"


def _become(command: list[str]) -> NoReturn:
    for each in (signal.SIGPIPE, signal.SIGXFSZ):  # which Python ignores, and would pass on so
        signal.signal(each, signal.SIG_DFL)
    try:
        os.execvp(command[0], command)
    except OSError as error:
        raise ValueError(
            f"cannot start {command[0]!r} ({error.strerror}): if it is a script, check the "
            "interpreter that its first line names after #!"
        ) from None


def run(args: argparse.Namespace) -> NoReturn:
    """Raises ValueError for a bad command line."""
    typed = args.command_line if args.module is None else ["-m", *args.module, *args.command_line]
    program = typed[typed[:1] == ["--"] :]
    if program in ([], ["-m"]):
        raise ValueError("run needs a script or a command, as in: cgx run -- torchrun train.py")
    if typed[0].lower() in ("true", "false", "yes", "no", "on", "off", "1", "0"):  # some would run
        raise ValueError(
            f"{typed[0]!r} stands where the command belongs, since a switch takes no value: write "
            "it as in --weight-cache or --no-weight-cache"
        )
    for option in ("rounds", "json"):
        if (value := getattr(args, option)) and not args.measure:
            raise ValueError(f"--{option} {value} applies only to --measure: add that")
    if sys.flags.ignore_environment or sys.flags.no_site:
        raise ValueError("run reaches a script through PYTHONPATH and site: drop -E, -I and -S")
    options = _set_variables(args)
    first = [args.local_rank] if "local_rank" in args else []
    command = command_for(program, [sys.executable, *_interpreter_options()], first)
    mode = "compress"
    if _config.parse(_config.Use.hook, {}).disable:
        if args.measure:
            raise ValueError("--measure cannot try compression while CGX_DISABLE is set: unset it")
        if os.environ.get("RANK", "0") == "0":
            print("cgx: everything stays exact, since CGX_DISABLE is set", file=sys.stderr)
        mode = "off"  # for a script that imports cgx_py itself
    elif args.measure:
        request = {
            "rounds": args.rounds or _ROUNDS,
            "json": args.json and os.path.abspath(args.json),
            "command": [["-m", "cgx_py", "run", *options], typed],
            "start": _how_it_was_started(),
        }
        mode = json.dumps(request)
    folder, variable = os.path.dirname(startup.__file__), _config.RUN_VARIABLE
    os.environ |= {variable: mode, f"{variable}_PREFIX": sys.prefix, f"{variable}_FOLDER": folder}
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [folder, os.getenv("PYTHONPATH")]))
    _become(command)
