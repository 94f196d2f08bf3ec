"""Many snippets in one request. Items wait here, not in the queue, so others get their turns."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Sequence
from typing import Any

from ...kg import ADMIN, Principal
from ..schema.refusals import refusal_for
from ..schema.requests import ExecuteRequest
from .executor import Executor
from .queue import Queue
from .run import Caller

# Enough that a free turn never goes unused, and few enough that another caller is not kept long.
_IN_LINE = 2
_QUEUE_FULL_S = 0.05


class _Item(Caller):
    """The caller of one item. It lets the next item into the queue when this one has left it."""

    def __init__(self, line: asyncio.Semaphore) -> None:
        self._line: asyncio.Semaphore | None = line

    def took_turn(self) -> None:
        if self._line:
            self._line.release()
            self._line = None


async def run_batch(
    executor: Executor,
    queue: Queue,
    items: Sequence[Any],
    read: Callable[[Any], ExecuteRequest],
    principal: Principal = ADMIN,
) -> AsyncGenerator[dict[str, Any]]:
    """Run many requests, and yield each reply as it ends. Closing this cancels the rest."""
    line = asyncio.Semaphore(_IN_LINE)
    # Some turns are left for others even if every item sleeps. One is held until its reply is
    # taken, so a caller who does not read holds up only their own batch.
    share = asyncio.Semaphore(max(1, queue.most_running * 3 // 4))
    done: asyncio.Queue[dict[str, Any]] = asyncio.Queue()
    tasks: set[asyncio.Task[None]] = set()

    async def run(index: int) -> None:
        item = _Item(line)
        try:
            request = read(items[index])
            while queue.is_crowded(principal.name):
                await asyncio.sleep(_QUEUE_FULL_S)
            done.put_nowait({"index": index, **await executor.execute(request, principal, item)})
        except Exception as error:
            problem = refusal_for(error, "an item of a batch").problem()
            done.put_nowait({"index": index, "status": "refused", "problem": problem})
        finally:
            item.took_turn()

    async def feed() -> None:
        for index in range(len(items)):
            await share.acquire()
            await line.acquire()
            tasks.add(task := asyncio.create_task(run(index)))
            task.add_done_callback(tasks.discard)

    tasks.add(asyncio.create_task(feed()))
    try:
        for _ in items:
            yield await done.get()
            share.release()
    finally:
        for task in list(tasks):
            task.cancel()
