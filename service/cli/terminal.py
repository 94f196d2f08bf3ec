"""Our own terminal, while it stands for that of a command in a workspace."""

import os
import signal
import sys
import termios
import threading
import tty
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn

from ...client import WarmgraphError


def is_interactive() -> bool:
    """Return whether our input and output are both a terminal."""
    return os.isatty(0) and os.isatty(1)


def size() -> tuple[int, int]:
    """Return our terminal's rows and columns."""
    columns, rows = os.get_terminal_size(0)
    return rows or 24, columns or 80


def report_resizes(listener: Callable[[int, int], None]) -> None:
    """Call `listener` with the rows and columns whenever our terminal's size changes."""

    def report() -> None:
        with suppress(WarmgraphError, OSError, RuntimeError):  # the command has ended
            listener(*size())

    # In a thread, since the signal may come while this one holds a lock of the client's.
    signal.signal(signal.SIGWINCH, lambda *_: threading.Thread(target=report).start())


@contextmanager
def raw() -> Iterator[None]:
    """Pass every key on as it is typed, Ctrl-C too."""
    saved = termios.tcgetattr(0)
    try:
        tty.setraw(0, termios.TCSADRAIN)
        yield
    finally:
        with suppress(termios.error):  # it has hung up
            termios.tcsetattr(0, termios.TCSADRAIN, saved)


@contextmanager
def exiting_on_hang_up() -> Iterator[None]:
    """Turn SIGHUP and SIGTERM into SystemExit, so that the block can clean up."""

    def leave(number: int, _: object) -> NoReturn:
        sys.exit(128 + number)

    before = {number: signal.getsignal(number) for number in (signal.SIGHUP, signal.SIGTERM)}
    for number, handler in before.items():
        if handler != signal.SIG_IGN:  # as under nohup
            signal.signal(number, leave)
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
