"""Calls a snippet with no Python frame beneath it, as `python main.py` does.

A frame of ours would show in `inspect.stack()`, in warnings and in the recursion limit. So a
guest's life is a generator, driven from C once the boot script's own frame is gone. To make a call,
it yields a second generator that is waiting in `yield from`. The driver closes that one, which
makes CPython call the delegate's `close` (our callee) before resuming any frame, and throw what it
raises into the generator.
"""

from __future__ import annotations

import ctypes
import opcode
import sys
from collections import deque
from collections.abc import Callable, Generator
from functools import partial
from operator import methodcaller
from sys import setprofile, settrace
from typing import Any, TypeVar

T = TypeVar("T")
Steps = Generator[Any, None, T]


class _Launch(SystemExit):
    """CPython reads the exit code after the last frame has unwound. Reading it runs the life."""

    code = property(methodcaller("drive"))  # pyright: ignore[reportAssignmentType, reportIncompatibleVariableOverride]
    drive: Callable[[], object]


class _Delegate:
    def __init__(self, callee: Callable[[], object]) -> None:
        self.close = callee

    def __iter__(self) -> _Delegate:
        return self

    def __next__(self) -> None:
        return None


def _catch(callee: Callable[[], object], caught: list[BaseException]) -> Steps[None]:
    try:
        yield from _Delegate(callee)
    except BaseException as error:
        # A tracer that the snippet left on must not follow the agent.
        settrace(None)
        setprofile(None)
        caught.append(error)


if "CLEANUP_THROW" in opcode.opmap:
    # From 3.12 that instruction would take a snippet's StopIteration for the delegate's own end.
    _code = bytearray(_catch.__code__.co_code)
    _at = 2 * _code[::2].index(opcode.opmap["CLEANUP_THROW"])
    _code[_at : _at + 2] = opcode.opmap["RERAISE"], 0
    _catch.__code__ = _catch.__code__.replace(co_code=bytes(_code))


def call(callee: Callable[..., object], *args: object) -> Steps[BaseException | None]:
    """`yield from` this. It gives what the callee raised, with none of our frames in it."""
    caught: list[BaseException] = []
    catcher = _catch(partial(callee, *args), caught)
    next(catcher)
    yield catcher
    error = caught.pop()
    own_part = error.__traceback__
    error.__traceback__ = own_part and own_part.tb_next
    return None if type(error) is GeneratorExit and not error.__traceback__ else error


def launch(life: Steps[None]) -> BaseException:
    """Raise the result from the top of the boot script."""
    start = _Launch()
    start.drive = partial(deque, map(methodcaller("close"), _levelled(life)), 0)
    return start


def _levelled(life: Steps[None]) -> Steps[None]:
    """Before 3.12 the driver's C calls count towards the recursion limit. Take them off."""
    if sys.version_info < (3, 12):
        refusal = yield from call(exec, "import sys; sys.setrecursionlimit(1)", {})
        depth = int(str(refusal).partition("depth ")[2].partition(":")[0])
        for _ in range(depth - 2):  # the script's own frame, and the call that measured
            ctypes.pythonapi.Py_LeaveRecursiveCall()
    yield from life
