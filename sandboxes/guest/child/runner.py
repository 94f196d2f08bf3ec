"""Runs one snippet the way `python -u main.py` would, and ends the process."""

from __future__ import annotations

import signal
import sys
from _thread import _count as other_threads
from contextlib import suppress
from os import _exit, execv, getpid, kill
from signal import SIG_DFL, SIGINT
from typing import NoReturn

from ..forking.inherited_state import InheritedState
from ..snippet import outcome, rich_output, script, shutdown
from ..snippet.builtin_functions import Bridge
from ..snippet.compiling import Program, compile_script
from ..snippet.frameless import Steps
from ..snippet.statements import DEFAULT_HOOK, Ending
from ..system.frames import MAIN, Message, from_json

_set_handler = signal.signal


def run(job: Message, source: bytes, bridge: Bridge, heritage: InheritedState) -> Steps[NoReturn]:
    prepare(job, source, bridge)
    if job["shadowed"]:
        script.forget_modules(job["shadowed"], all_others=not heritage.has_setup)
    ending = Ending(bridge)
    yield from ending.reach(*_compile(source, bridge, bool(job["callbacks"])), DEFAULT_HOOK)
    yield from shutdown.join_threads_and_run_handlers()
    if job["callbacks"]:  # so that no thread of ours is taken for one of the snippet's
        bridge.end()
    if not shutdown.flush_standard_streams():
        ending.exit_code = shutdown.FLUSH_FAILED
    with suppress(Exception):
        shutdown.release_objects(heritage.file_objects, other_threads() > 0, heritage.legacy)
    try:
        if ending.announce_exit():
            while bridge.channel.receive():  # "describe", if anything: the warden will end us
                yield from ending.describe()
    finally:
        if ending.exit_code < 0:
            _set_handler(SIGINT, SIG_DFL)
            kill(getpid(), SIGINT)
        _exit(ending.exit_code)


def prepare(job: Message, source: bytes, bridge: Bridge) -> None:
    bridge.begin(job["callbacks"], job.get("fd"))
    if job["env"]:
        script.set_environment(job["env"])
    if job["inputs"]:
        vars(sys.modules["__main__"]).update(from_json(job["inputs"]))
    if b"show" in source or job["may_show"]:
        rich_output.catch_show()


def _compile(
    source: bytes, bridge: Bridge, may_await: bool
) -> tuple[Program | None, BaseException | None]:
    try:
        if not source.isascii():
            _check_encoding(source)
        return compile_script(source, script.path(), may_await), None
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
