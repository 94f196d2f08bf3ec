"""The event loop that runs a workspace's top-level `await`."""

from __future__ import annotations

from collections.abc import Coroutine
from importlib import import_module
from typing import Any

from .. import cpython
from ..snippet import frameless
from ..snippet.frameless import Steps


class LastingEventLoop:
    """One asyncio loop for all of a workspace's calls, since locks and tasks are bound to it."""

    def __init__(self) -> None:
        self._loop: Any = None
        self._is_suspended = False

    def run(self, code: Coroutine[Any, Any, Any]) -> Steps[BaseException | None]:
        """Run a call's coroutine to its end. Returns the exception that it raised, or None."""
        if self._loop is None or self._loop.is_closed():
            self._loop = import_module("asyncio").new_event_loop()
        elif self._is_suspended:
            cpython.reopen_loop_descriptors(self._loop)
        self._is_suspended = False
        task = self._loop.create_task(code)
        error = yield from frameless.call(self._loop.run_until_complete, task)
        if not task.done():  # interrupted while it waited, and must not go on in the next call
            task.cancel()
            yield from frameless.call(self._loop.run_until_complete, task)
        elif not task.cancelled():
            task.exception()  # or asyncio would report it a second time
        return error

    def objects(self) -> list[object]:
        """Return the loop and its tasks, which no script would have left for Python to finalise."""
        return [self._loop, *import_module("asyncio").all_tasks(self._loop)] if self._loop else []

    def suspend(self) -> None:
        """Give up the loop's descriptors and threads, which a fork cannot carry, until `run`."""
        if self._loop and not self._loop.is_closed() and not self._is_suspended:
            self._is_suspended = cpython.close_loop_descriptors(self._loop)
