"""Turns what follows `cgx run`'s options into a command that the system can start."""

import os
import re
import shutil
import sysconfig
from collections.abc import Sequence

_INTERPRETER = re.compile(r"python[\d.]*|(ba|da|z)?sh")


def command_for(program: Sequence[str], python: Sequence[str], first: Sequence[str]) -> list[str]:
    """Raises ValueError if there is no such program.

    Args:
        python: starts a Python script or module.
        first: arguments that the script gets before its own.
    """
    name, *arguments = program
    if name.startswith("-"):
        start, arguments, has_script = list(python), list(program), False
    else:
        start = _start_of(name, python)
        has_script = not _INTERPRETER.fullmatch(os.path.basename(name))
    place = 0 if has_script else _after_script(arguments)
    return [*start, *arguments[:place], *first, *arguments[place:]]


def _start_of(name: str, python: Sequence[str]) -> list[str]:
    if os.path.isfile(name):
        return _start_of_file(name, python)
    # The second has the commands of this Python's environment, which need not be active.
    if found := shutil.which(name) or shutil.which(name, path=sysconfig.get_path("scripts")):
        return [found]
    if os.path.exists(name) and (not os.path.isdir(name) or os.path.isfile(f"{name}/__main__.py")):
        return [*python, name]
    raise ValueError(
        f"cannot run {name!r}, which is neither a script in {os.getcwd()} nor a command on PATH: "
        "check its spelling, or give its path. A Python module needs -m before it, and NAME=value "
        "goes before cgx"
    )


def _start_of_file(name: str, python: Sequence[str]) -> list[str]:
    if name.endswith(".py"):
        return [*python, name]
    try:
        with open(name, "rb") as file:
            head = file.readline(256)
    except OSError as error:
        raise ValueError(f"cannot read {name!r}: {error.strerror}") from None
    if head.startswith((b"#!", b"\x7fELF")) and os.access(name, os.X_OK):
        return [name if os.sep in name else os.path.join(os.curdir, name)]
    if head.startswith(b"#!") and b"python" not in head:
        return [*os.fsdecode(head[2:]).strip().split(maxsplit=1), name]
    return ["bash", name] if name.endswith((".sh", ".bash")) else [*python, name]


def _after_script(arguments: Sequence[str]) -> int:
    """Among an interpreter's arguments. What follows -m or -c counts as the script."""
    place = 0
    while place < len(arguments) and arguments[place].startswith("-"):
        if re.fullmatch(r"-m\w[\w.]*", arguments[place]):
            break
        place += 2 if arguments[place] in ("-W", "-X", "-o") else 1
    return place + 1
