"""The one event loop of a workspace's calls."""

from __future__ import annotations

from _thread import get_native_id
from collections.abc import Coroutine
from contextlib import suppress
from importlib import import_module
from os import getpid
from sys import modules
from types import CodeType
from typing import Any

from .. import cpython
from ..snippet import frameless
from ..snippet.frameless import Steps

# Code that names one of these runs a loop itself, or is testing whether one is running.
_NEEDS_NO_LOOP = {"run", "run_until_complete", "run_forever", "RuntimeError"}
# Each task that waits for another needs a turn or two in order to hear of its end.
_TURNS = 10


def needs_running_loop(code: CodeType) -> bool:
    """Return whether a call's top level asks for the running loop, though it awaits nothing."""
    return "get_running_loop" in code.co_names and _NEEDS_NO_LOOP.isdisjoint(code.co_names)


class LastingEventLoop:
    """One asyncio loop for all of a workspace's calls, since locks and tasks are bound to it.

    It runs while a call awaits, and for a moment before and after each call. So a call that does
    not await can use `asyncio.run`, and can still add tasks to this loop.
    """

    def __init__(self) -> None:
        self._loop: Any = None
        self._is_suspended = False
        self._has_patched = False

    def begin_call(self, source: bytes) -> None:
        """Make the loop the current one, if asyncio is in use or the call is about to use it."""
        if b"asyncio" in source or (self._loop and "asyncio" in modules):
            with suppress(Exception):  # the call's own import will meet the same
                self._make_current()

    def _make_current(self) -> None:
        """Have the loop open and current. One that the code has made current takes its place."""
        asyncio = import_module("asyncio")
        if self._is_suspended and not self._loop.is_closed():
            cpython.reopen_loop_descriptors(self._loop)
        self._is_suspended = False
        loops = (cpython.current_loop(asyncio), self._loop)
        self._loop = next((each for each in loops if each and not each.is_closed()), None)
        self._loop = self._loop or asyncio.new_event_loop()
        asyncio.set_event_loop(self._loop)
        if not self._has_patched:
            self._has_patched = True
            self._patch_create_task(asyncio)

    def _patch_create_task(self, asyncio: Any) -> None:
        """Have `asyncio.create_task` add to this loop when none is running."""
        original = asyncio.create_task

        def create_task(coro: Any, **options: Any) -> Any:
            is_idle = not (
                self._is_suspended or self._loop.is_closed() or asyncio._get_running_loop()
            )
            if is_idle and get_native_id() == getpid():
                return self._loop.create_task(coro, **options)
            return original(coro, **options)

        asyncio.create_task = create_task

    def run(self, code: Coroutine[Any, Any, Any]) -> Steps[BaseException | None]:
        """Run a call's coroutine to its end. Returns the exception that it raised, or None."""
        self._make_current()
        task = self._loop.create_task(code)
        error = yield from frameless.call(self._loop.run_until_complete, task)
        if not task.done():  # interrupted while it waited, and must not go on in the next call
            task.cancel()
            yield from frameless.call(self._loop.run_until_complete, task)
        elif not task.cancelled():
            task.exception()  # or asyncio would report it a second time
        return error

    def catch_up(self) -> Steps[BaseException | None]:
        """Let tasks do what is due, and wait for none. Returns any interrupt."""
        loop = self._loop
        if loop and not (self._is_suspended or loop.is_closed() or loop.is_running()):
            for _ in range(_TURNS if import_module("asyncio").all_tasks(loop) else 0):
                loop.stop()  # which makes it take one turn
                if error := (yield from frameless.call(loop.run_forever)):
                    return error
        return None

    def objects(self) -> list[object]:
        """Return the loop and its tasks, which no script would have left for Python to finalise."""
        return [self._loop, *import_module("asyncio").all_tasks(self._loop)] if self._loop else []

    def suspend(self) -> None:
        """Give up the loop's descriptors and threads, which a fork cannot carry, until `run`."""
        if self._loop and not self._loop.is_closed() and not self._is_suspended:
            self._is_suspended = cpython.close_loop_descriptors(self._loop)
            if self._is_suspended:  # a script that is run from here makes its own
                cpython.forget_current_loop(import_module("asyncio"))
