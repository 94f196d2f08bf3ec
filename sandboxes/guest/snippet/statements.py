"""Runs compiled code and words its ending, the same for a snippet as for a workspace's call."""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from signal import SIGINT
from sys import getrecursionlimit, getrefcount, setrecursionlimit
from types import CodeType, TracebackType
from typing import Any

from ..system.frames import Message, encode
from . import frameless, interrupts, outcome, rich_output, shutdown
from .builtin_functions import Bridge
from .compiling import FINAL_VALUE, Program
from .finalisers import has_finaliser
from .frameless import Steps

Awaiter = Callable[[Any], "Steps[BaseException | None]"]

DEFAULT_HOOK = sys.__excepthook__
_AWAITS = 0x80  # CO_COROUTINE
_ROOM_TO_FINISH = 200
_DROP: Any = compile("finalise(value)", "", "exec")
# The usual last words, made ahead: running the encoder would cost each child copies of pages.
_PLAIN_END = {"op": "ended", "completed": True}
_ENDED_PLAINLY, _EXIT_0 = encode(_PLAIN_END), encode({"op": "exit", "code": 0})


def _count_of_one_reference() -> int:
    """Whether the argument counts as another depends on the version."""
    value = object()
    return getrefcount(value)


_OURS_ALONE = _count_of_one_reference()


class Ending:
    """How the code ended, and what is still to be described once that can change nothing."""

    def __init__(self, bridge: Bridge, awaiter: Awaiter | None = None) -> None:
        self._bridge, self._awaiter = bridge, awaiter or _in_a_new_loop
        self.exit_code = 0
        self._value: Any = None
        self._result: str | None = None
        self._figures: list[Any] = []

    @property
    def has_more(self) -> bool:
        return self._value is not None or bool(self._figures)

    def reach(
        self, program: Program | None, error: BaseException | None, printer: Callable[..., object]
    ) -> Steps[None]:
        """Run the program, or report the error that compiling it gave."""
        namespace = vars(sys.modules["__main__"])
        if program:
            error = yield from _execute(program.code, namespace, self._awaiter)
        if getrecursionlimit() < _ROOM_TO_FINISH:
            setrecursionlimit(_ROOM_TO_FINISH)
        completed = error is None or (
            isinstance(error, SystemExit)
            and program is not None
            and program.exited_in_last_statement(error.__traceback__)
        )
        ended: Message = {"op": "ended", "completed": completed}
        if (value := namespace.pop(FINAL_VALUE, None)) is not None:
            if outcome.is_plain(value):
                self._result = ended["result"] = outcome.describe_value(value)
            else:
                if getrefcount(value) == _OURS_ALONE:  # Python would drop it here
                    yield from _drop(value, program, namespace)
                self._value = value
        self._figures = rich_output.unshown_figures()  # now, since an exit handler closes them
        if self.has_more:
            ended["describe"] = True
        if error is not None:
            self.exit_code = yield from _report(error, printer)
            if self.exit_code:
                ended["error"] = outcome.describe_error(error)
        self._bridge.send_encoded(_ENDED_PLAINLY if ended == _PLAIN_END else encode(ended))

    def announce_exit(self) -> bool:
        """This spares the caller the wait while the kernel frees our memory."""
        code = self.exit_code
        return self._bridge.send_encoded(encode({"op": "exit", "code": code}) if code else _EXIT_0)

    def describe(self) -> Steps[None]:
        value, texts = self._value, [self._result]
        if value is not None:
            # With no frame beneath, so that a workspace can be interrupted in it.
            yield from frameless.call(texts.extend, map(repr, [value]))
        result = texts[-1] and outcome.clip(texts[-1])
        self._bridge.send({"op": "described", "result": result})
        with suppress(BaseException):
            if rich_output.is_figure(value):
                self._figures.append(value)
            elif value is not None and len(bundle := rich_output.bundle_of(value, result)) > 1:
                self._bridge.show(bundle)
        for figure in self._figures:
            rich_output.show_figure(figure)
        self._bridge.send({"op": "rested"})


def _in_a_new_loop(code: object) -> Steps[BaseException | None]:
    return frameless.call(import_module("asyncio").run, code)


def _execute(
    code: CodeType, namespace: dict[str, Any], awaiter: Awaiter
) -> Steps[BaseException | None]:
    if code.co_flags & _AWAITS:
        error = yield from awaiter(eval(code, namespace))
    else:
        error = yield from frameless.call(exec, code, namespace)
    if error is not None:
        error.__traceback__ = _own_part(error.__traceback__, code)
    return error


def _drop(value: object, program: Program | None, namespace: dict[str, Any]) -> Steps[None]:
    """Run its finaliser as from the last statement, which a warning of it names."""
    if program and has_finaliser(type(value)):
        place = {"co_filename": program.code.co_filename, "co_firstlineno": program.final_line}
        names = {"finalise": shutdown.finalise, "value": value}
        yield from frameless.call(exec, _DROP.replace(**place), namespace, names)


def _own_part(traceback: TracebackType | None, code: CodeType) -> TracebackType | None:
    """From the code's top level down, and short of any function that the agent provides."""
    while traceback and traceback.tb_frame.f_code is not code:
        traceback = traceback.tb_next
    step = traceback
    while step and step.tb_next:
        if interrupts.is_agents(step.tb_next.tb_frame):
            step.tb_next = None
        step = step.tb_next
    return traceback


def _report(error: BaseException, printer: Callable[..., object]) -> Steps[int]:
    """Print what Python prints for an exception that nothing caught. Returns the exit code."""
    if isinstance(error, SystemExit):
        return _exit_code(error)
    details = type(error), error, error.__traceback__
    sys.__dict__.update(zip(("last_type", "last_value", "last_traceback"), details, strict=True))
    if sys.version_info >= (3, 12):
        sys.last_exc = error
    hook = getattr(sys, "excepthook", DEFAULT_HOOK)
    failure = yield from frameless.call(printer if hook is DEFAULT_HOOK else hook, *details)
    if isinstance(failure, SystemExit):
        return _exit_code(failure)
    if failure is not None:
        _say("Error in sys.excepthook:")
        DEFAULT_HOOK(type(failure), failure, failure.__traceback__)
        _say("\nOriginal exception was:")
        DEFAULT_HOOK(*details)
    return -SIGINT if type(error) is KeyboardInterrupt else 1


def _exit_code(request: SystemExit) -> int:
    code = request.code
    if code is None:
        return 0
    if isinstance(code, int):
        return code & 0xFF if -(2**63) <= code < 2**63 else 0xFF
    _say(code)
    return 1


def _say(text: Any) -> None:
    with suppress(Exception):
        print(text, file=sys.stderr or sys.__stderr__)
