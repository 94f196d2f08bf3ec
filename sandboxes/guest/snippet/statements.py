"""Runs compiled code and reports how it ended, for a snippet and for a workspace's call alike."""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from signal import SIGINT
from sys import getrecursionlimit, getrefcount, setrecursionlimit
from types import CodeType, TracebackType
from typing import TYPE_CHECKING, Any

from .. import cpython
from ..system.frames import clip, encode
from . import frameless, interrupts, outcome, rich_output
from .compiling import FINAL_VALUE, CompiledScript
from .finalisers import has_finaliser
from .frameless import Steps
from .warden_client import WardenClient

if TYPE_CHECKING:
    from ..system.messages.child import EndedFrame

# Runs the coroutine of code with a top-level `await`, and returns what it raised.
Awaiter = Callable[[Any], "Steps[BaseException | None]"]
# Takes a workspace's final value, and returns the figures that are left to be shown.
Concluder = Callable[[object], list[Any]]

DEFAULT_HOOK = sys.__excepthook__
_CO_COROUTINE = 0x80
_AGENT_RECURSION_LIMIT = 200
_FINALISE: Any = compile("finalise(value)", "", "exec")


class CodeRun:
    """One run of a caller's code: `execute`, then `send_exit`, and then perhaps `describe`.

    A repr or a figure can run more of the caller's code, so they wait until the output is final.
    """

    def __init__(
        self,
        warden: WardenClient,
        awaiter: Awaiter | None = None,
        concluder: Concluder | None = None,
    ) -> None:
        self._warden = warden
        self._concluder = concluder
        self._awaiter = awaiter or _in_a_new_loop
        self.exit_code = 0
        self._value: Any = None
        self._result: str | None = None
        self._figures: list[Any] = []

    @property
    def needs_describing(self) -> bool:
        """Whether there is a final value or a figure for `describe` to send."""
        return self._value is not None or bool(self._figures)

    def execute(
        self,
        compiled: CompiledScript | None,
        error: BaseException | None,
        printer: Callable[..., object],
    ) -> Steps[None]:
        """Run the code, or take `error` from compiling it, and send `ended`.

        `printer` prints an uncaught exception, unless the code has set its own `sys.excepthook`.
        """
        namespace = vars(sys.modules["__main__"])
        if compiled:
            error = yield from _execute(compiled.code, namespace, self._awaiter)
        if getrecursionlimit() < _AGENT_RECURSION_LIMIT:
            setrecursionlimit(_AGENT_RECURSION_LIMIT)
        completed = error is None or (
            isinstance(error, SystemExit)
            and compiled is not None
            and compiled.exited_in_last_statement(error.__traceback__)
        )
        ended: EndedFrame = {"op": "ended", "completed": completed}
        value = namespace.pop(FINAL_VALUE, None)
        if self._concluder:
            self._figures = self._concluder(value)
        if value is not None:
            if outcome.is_plain(value):
                self._result = ended["result"] = outcome.describe_value(value)
            else:
                if getrefcount(value) == cpython.SOLE_REFERENCE:  # Python would drop it here
                    yield from _finalise_value(value, compiled, namespace)
                self._value = value
        if not self._concluder:
            self._figures = rich_output.unshown_figures()  # now, since an exit handler closes them
        if self.needs_describing:
            ended["describe"] = True
        if error is not None:
            self.exit_code = yield from _report_uncaught(error, printer)
            if self.exit_code:
                ended["error"] = outcome.describe_error(error)
        self._warden.send_encoded(encode(ended))

    def send_exit(self) -> bool:
        """Send the exit code, and return whether it was sent.

        This spares the caller the wait while the kernel frees this process's memory.
        """
        return self._warden.send_encoded(encode({"op": "exit", "code": self.exit_code}))

    def describe(self) -> Steps[None]:
        """Send the final value's repr and rich forms, and the figures not yet shown."""
        value = self._value
        texts = [self._result]
        if value is not None:
            # With no frame beneath, so that a workspace can be interrupted in it.
            yield from frameless.call(texts.extend, map(repr, [value]))
        result = texts[-1] and clip(texts[-1])
        self._warden.send({"op": "described", "result": result})
        too_large = False
        with suppress(BaseException):
            if rich_output.is_figure(value):
                self._figures.append(value)
            elif value is not None and len(bundle := rich_output.bundle_of(value, result)) > 1:
                try:
                    self._warden.show(bundle)
                except ValueError:
                    too_large = True
            elif rich_output.displays_itself(value):
                rich_output.display(value, result)
        for figure in self._figures:
            rich_output.show_figure(figure)
        self._warden.send({"op": "rested", "too_large": too_large})


def _in_a_new_loop(code: object) -> Steps[BaseException | None]:
    """Run a coroutine with `asyncio.run`. Returns the exception that it raised, or None."""
    return frameless.call(import_module("asyncio").run, code)


def _execute(
    code: CodeType, namespace: dict[str, Any], awaiter: Awaiter
) -> Steps[BaseException | None]:
    """Run a code object in `namespace`. Returns the exception that it raised, or None."""
    if code.co_flags & _CO_COROUTINE:
        error = yield from awaiter(eval(code, namespace))
    else:
        error = yield from frameless.call(exec, code, namespace)
    if error is not None:
        error.__traceback__ = _without_agent_frames(error.__traceback__, code)
    return error


def _finalise_value(
    value: object, compiled: CompiledScript | None, namespace: dict[str, Any]
) -> Steps[None]:
    """Run the final value's finaliser as if from the last statement, which a warning names."""
    if compiled and has_finaliser(type(value)):
        path = compiled.code.co_filename
        code = _FINALISE.replace(co_filename=path, co_firstlineno=compiled.final_line)
        names = {"finalise": cpython.call_finaliser, "value": value}
        yield from frameless.call(exec, code, namespace, names)


def _without_agent_frames(traceback: TracebackType | None, code: CodeType) -> TracebackType | None:
    """Return a traceback from the top level of `code` down, without what the agent has called.

    It goes on where the agent has called the caller's code in turn, as `%time` does.
    """
    while traceback and traceback.tb_frame.f_code is not code:
        traceback = traceback.tb_next
    step = traceback
    while step and (inner := step.tb_next):
        if interrupts.is_agent_frame(inner.tb_frame):
            while inner and inner.tb_frame.f_globals.get("__name__") != "__main__":
                inner = inner.tb_next
            step.tb_next = inner
        step = inner
    return traceback


def _report_uncaught(error: BaseException, printer: Callable[..., object]) -> Steps[int]:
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
        _print_error("Error in sys.excepthook:")
        DEFAULT_HOOK(type(failure), failure, failure.__traceback__)
        _print_error("\nOriginal exception was:")
        DEFAULT_HOOK(*details)
    return -SIGINT if type(error) is KeyboardInterrupt else 1


def _exit_code(request: SystemExit) -> int:
    """Return the exit code that a SystemExit asks for, and print its message if it has one."""
    code = request.code
    if code is None:
        return 0
    if isinstance(code, int):
        return code & 0xFF if -(2**63) <= code < 2**63 else 0xFF
    _print_error(code)
    return 1


def _print_error(text: Any) -> None:
    """Print a line to stderr, and ignore any failure."""
    with suppress(Exception):
        print(text, file=sys.stderr or sys.__stderr__)
