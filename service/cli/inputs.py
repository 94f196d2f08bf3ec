"""Reading a script, its standard input and other files. `shortcut` needs it to import quickly."""

from __future__ import annotations

import os
import re
import select
import stat
import sys
from pathlib import Path

from ...client.errors import WarmgraphError

# Well above the service's usual limit. It is here for input that never ends, such as `yes`.
_LARGEST_INPUT = 512 << 20
_CODING = rb"(?:.*\n)?.*coding[:=]"
_STDIN_WAIT_S = 0.05


def read_bytes(path: str | Path) -> bytes:
    """Read a file, or standard input for `-`."""
    try:
        with open(0 if path == "-" else path, "rb", closefd=path != "-") as file:
            content = file.read(_LARGEST_INPUT + 1)
    except OSError as cause:
        raise WarmgraphError(f"Cannot read {path}: {cause.strerror}.", "Check the path.") from None
    if len(content) > _LARGEST_INPUT:
        name = "Standard input" if path == "-" else path
        detail = f"{name} is sent whole, and has more than {_LARGEST_INPUT >> 20} MiB."
        raise WarmgraphError(detail, "Send less, or have the operator --mount it.")
    return content


def read_text(path: str | Path) -> str:
    """Read a file, or standard input for `-`, as UTF-8."""
    try:
        return read_bytes(path).decode()
    except UnicodeDecodeError:
        raise WarmgraphError(f"{path} is not UTF-8 text.", "Save it as UTF-8.") from None


def source_of(file: str | None, code: str | None) -> str:
    """Return the code to run, from FILE or from `-c`."""
    if (file is None) == (code is None):
        raise WarmgraphError(
            "There must be exactly one source of code.", "Give one of FILE, - or -c CODE."
        )
    if file is None:
        return code or ""
    source = read_bytes(file)
    # Escaped bytes reach main.py as they are, so the guest reads them exactly as `python` would.
    return source.decode("ascii" if re.match(_CODING, source) else "utf-8", "surrogateescape")


def has_input(source: str | None) -> bool:
    """Return whether there is standard input to send, without reading any.

    A pipe that is still silent counts only if the code may read it.
    """
    if (
        sys.stdin is None
        or sys.stdin.isatty()
        or os.path.samestat(os.fstat(0), os.stat(os.devnull))
    ):
        return False
    return _may_read(source) or bool(select.select([0], [], [], _STDIN_WAIT_S)[0])


def piped_input(source: str | None) -> bytes | None:
    """Return all of standard input, or None if there is none to send."""
    if not has_input(source):
        return None
    if _may_read(source) or not stat.S_ISREG(os.fstat(0).st_mode):
        return read_bytes("-")
    # Left unread, as `python` would leave it for the next turn of a shell's `while read`.
    position = os.lseek(0, 0, os.SEEK_CUR)
    content = read_bytes("-")
    os.lseek(0, position, os.SEEK_SET)
    return content


def _may_read(source: str | None) -> bool:
    """Guess from its text whether Python reads standard input. None is code in another language."""
    if source is None:
        return True
    return bool(re.search(r"input|stdin|\(\s*0\b|subprocess|system|popen", source))
