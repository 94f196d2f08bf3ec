"""A workspace's event loop. It lasts between calls, since locks and tasks are bound to theirs."""

from __future__ import annotations

from collections.abc import Coroutine
from importlib import import_module
from typing import Any

from ..snippet import frameless
from ..snippet.frameless import Steps


class Loop:
    def __init__(self) -> None:
        self._loop: Any = None
        self._is_resting = False

    def run(self, code: Coroutine[Any, Any, Any]) -> Steps[BaseException | None]:
        asyncio = import_module("asyncio")
        if self._loop is None or self._loop.is_closed():
            self._loop = asyncio.new_event_loop()
        elif self._is_resting:
            self._loop._selector = type(self._loop._selector)()
            self._loop._make_self_pipe()
        self._is_resting = False
        task = self._loop.create_task(code)
        error = yield from frameless.call(self._loop.run_until_complete, task)
        if not task.done():  # interrupted while it waited, and must not go on in the next call
            task.cancel()
            yield from frameless.call(self._loop.run_until_complete, task)
        elif not task.cancelled():
            task.exception()  # which has been reported
        return error

    def parts(self) -> list[object]:
        """The loop and its tasks, which no script would have left for Python to finalise."""
        return [self._loop, *import_module("asyncio").all_tasks(self._loop)] if self._loop else []

    def rest(self) -> None:
        """Give up its descriptors and threads, which a fork could not carry, and keep its tasks."""
        loop = self._loop
        if loop is None or loop.is_closed() or self._is_resting:
            return
        if executor := loop._default_executor:
            loop._default_executor = None
            executor.shutdown(wait=False)
        if len(loop._selector.get_map()) == 1:  # any other is the code's, and is refused by name
            loop._close_self_pipe()
            loop._selector.close()
            self._is_resting = True
