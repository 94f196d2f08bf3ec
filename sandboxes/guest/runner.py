"""Runs one snippet the way `python -u main.py` would, and ends the process."""

from __future__ import annotations

import signal
import sys
from _thread import _count as other_threads
from contextlib import suppress
from os import _exit, execv, getpid, kill
from signal import SIG_DFL, SIGINT
from sys import getrecursionlimit, getrefcount, setrecursionlimit
from typing import Any, NoReturn

from . import frameless, outcome, script, shutdown
from .bridge import Bridge
from .compiling import FINAL_VALUE, Program, compile_script
from .fetch import MAIN
from .frameless import Steps
from .frames import Message, encode, from_json
from .heritage import Heritage
from .wire import Wire

_set_handler = signal.signal
_default_hook = sys.__excepthook__
_ROOM_TO_FINISH = 200
# The usual last words, made ahead: running the encoder would cost each child copies of pages.
_PLAIN_END = {"op": "ended", "completed": True}
_ENDED_PLAINLY, _EXIT_0 = encode(_PLAIN_END), encode({"op": "exit", "code": 0})


def run(job: Message, source: bytes, channel: Wire, heritage: Heritage) -> Steps[NoReturn]:
    bridge = Bridge(channel)
    if job["env"]:
        script.set_environment(job["env"])
    if job["shadowed"]:
        script.forget_modules(job["shadowed"], all_others=not heritage.has_setup)
    namespace = vars(sys.modules["__main__"])
    if job["inputs"]:
        namespace.update(from_json(job["inputs"]))

    program, error = _compile(source, bridge)
    if program:
        error = yield from frameless.call(exec, program.code, namespace)
    if getrecursionlimit() < _ROOM_TO_FINISH:
        setrecursionlimit(_ROOM_TO_FINISH)
    value = namespace.pop(FINAL_VALUE, None)
    completed = error is None or (
        isinstance(error, SystemExit)
        and program is not None
        and program.exited_in_last_statement(error.__traceback__)
    )
    ended: Message = {"op": "ended", "completed": completed}
    if value is not None:
        if outcome.is_plain(value):
            ended["result"], value = outcome.describe_value(value), None
        else:
            ended["describe"] = True
            if getrefcount(value) == 2:  # ours and the argument: Python would have dropped it here
                shutdown.finalise(value)
    exit_code = 0
    if error is not None:
        exit_code = yield from _report(error)
        if exit_code:
            ended["error"] = outcome.describe_error(error)
    bridge.send_encoded(_ENDED_PLAINLY if ended == _PLAIN_END else encode(ended))
    del namespace, program, error

    yield from shutdown.join_threads_and_run_handlers()
    if not shutdown.flush_standard_streams():
        exit_code = shutdown.FLUSH_FAILED
    with suppress(Exception):
        shutdown.release_objects(has_threads=other_threads() > 0)
    _leave(exit_code, value, bridge)


def _compile(source: bytes, bridge: Bridge) -> tuple[Program | None, BaseException | None]:
    try:
        if not source.isascii():
            _check_encoding(source)
        return compile_script(source, script.path()), None
    except Exception as error:
        error.with_traceback(None)
        if isinstance(error, SyntaxError) and error.lineno and b"\0" not in source:
            return None, error
        # Python words these differently for a file than for `compile`, so let it speak.
        bridge.send({"op": "ended", "error": outcome.describe_error(error)})
        execv(sys.executable, [sys.executable, "-u", MAIN])


def _check_encoding(source: bytes) -> None:
    """`compile` overlooks bytes that are not UTF-8 in a comment, and reading a file does not."""
    if not any(b"coding" in line for line in source.split(b"\n", 2)[:2]):
        source.decode()


def _report(error: BaseException) -> Steps[int]:
    """Print what Python prints for an exception that nothing caught. Returns the exit code."""
    if isinstance(error, SystemExit):
        return _exit_code(error)
    details = type(error), error, error.__traceback__
    sys.__dict__.update(zip(("last_type", "last_value", "last_traceback"), details, strict=True))
    if sys.version_info >= (3, 12):
        sys.last_exc = error
    failure = yield from frameless.call(getattr(sys, "excepthook", _default_hook), *details)
    if isinstance(failure, SystemExit):
        return _exit_code(failure)
    if failure is not None:
        _say("Error in sys.excepthook:")
        _default_hook(type(failure), failure, failure.__traceback__)
        _say("\nOriginal exception was:")
        _default_hook(*details)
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


def _leave(exit_code: int, value: object, bridge: Bridge) -> NoReturn:
    """Telling the warden the code spares the caller the wait while the kernel frees our memory."""
    try:
        if bridge.send_encoded(encode({"op": "exit", "code": exit_code}) if exit_code else _EXIT_0):
            while bridge.channel.receive()[0]["op"] == "describe":
                bridge.send({"op": "described", "result": outcome.describe_value(value)})
    finally:
        if exit_code < 0:
            _set_handler(SIGINT, SIG_DFL)
            kill(getpid(), SIGINT)
        _exit(exit_code)
