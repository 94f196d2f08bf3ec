"""Runs the programs of `!command` and `%%bash`."""

from __future__ import annotations

import os
import re
import sys
from contextlib import suppress
from importlib import import_module
from signal import SIGKILL
from typing import Any

from ..snippet import shutdown

_PLACEHOLDER = r"\{\{.*?\}\}|\$\$|\$?\{([^{}]+)\}|\$([A-Za-z_]\w*)"


class OutputLines(list[str]):
    """The lines that a command printed. `s` joins them with spaces, and `n` with newlines."""

    s = property(" ".join)
    n = property("\n".join)

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)  # no other process could import this class


def expand(command: str, names: dict[str, Any]) -> str:
    """Replace `{expression}` and `$name` with their values. What has none is left to the shell."""

    def value_of(found: re.Match[str]) -> str:
        whole, expression, name = found[0], found[1], found[2]
        if whole == "$$":
            return "$"
        if whole.startswith("{{"):
            return whole[1:-1]
        if name:
            is_quoted = command.count("'", 0, found.start()) % 2
            return str(names[name]) if name in names and not is_quoted else whole
        if not expression.replace(",", "").isdigit():  # as in a pattern's `a{2,3}`
            with suppress(Exception):
                return str(eval(expression, names))
        return whole

    return re.sub(_PLACEHOLDER, value_of, command)


def for_shell(command: str) -> list[str]:
    """Return the arguments that have a shell run a command, with its errors among its output."""
    shell = "/bin/bash" if os.path.exists("/bin/bash") else "/bin/sh"
    return [shell, "-c", f"exec 2>&1; {command}"]


def run(arguments: list[str], stdin: str = "") -> int:
    """Run a program on this call's streams, and return its exit code."""
    if sys.stdout is sys.__stdout__:
        return _run(arguments, stdin, is_piped=False)[0]
    code, output, errors = _run(arguments, stdin, is_piped=True)  # as under `%%capture`
    sys.stdout.write(output)
    sys.stderr.write(errors)
    return code


def output_of(arguments: list[str]) -> tuple[int, OutputLines]:
    """Run a program, and return its exit code and what it printed."""
    code, output, _ = _run(arguments, "", is_piped=True)
    return code, OutputLines(output.splitlines())


def _run(arguments: list[str], stdin: str, is_piped: bool) -> tuple[int, str, str]:
    """Run a program to its end. An interrupt kills it, with all that it has started."""
    subprocess = import_module("subprocess")
    shutdown.flush_standard_streams()
    stream = subprocess.PIPE if is_piped else None
    with subprocess.Popen(
        arguments,
        stdin=subprocess.PIPE,
        stdout=stream,
        stderr=stream,
        errors="replace",
        start_new_session=True,
    ) as process:
        try:
            output, errors = process.communicate(stdin)
        except BaseException:
            with suppress(OSError):
                os.killpg(process.pid, SIGKILL)
            process.wait()
            raise
    return process.returncode, output, errors
