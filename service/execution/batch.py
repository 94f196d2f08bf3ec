"""Many snippets in one request. Items wait here, not in the queue, so others get their turns."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable
from time import monotonic
from typing import Any

from ...kg import ADMIN, Principal
from ...sandboxes.protocol import NoSpace, SandboxFatalError
from ..schema.batches import Items
from ..schema.refusals import Refusal, refusal_for
from ..schema.replies import ExecuteReply
from ..schema.requests import ExecuteRequest
from .executor import Executor
from .queue import Queue
from .run import Caller

# Enough that a free turn never goes unused, and few enough that another caller is not kept long.
_IN_LINE = 2
_QUEUE_FULL_S = 0.05
# How long a batch waits for rungs that are set aside, and how often it asks meanwhile.
_RECOVERY_S = 60
_RUNG_SICK_S = 0.25
_RETRIES = 3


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
    items: Items,
    read: Callable[[bytes], Awaitable[ExecuteRequest]],
    principal: Principal = ADMIN,
) -> AsyncGenerator[dict[str, Any]]:
    """Run many requests, and yield each reply as it ends. Closing this cancels the rest."""
    line = asyncio.Semaphore(_IN_LINE)
    # Some turns are left for others even if every item sleeps. One is held until its reply is
    # taken, so a caller who does not read holds up only their own batch.
    share = asyncio.Semaphore(max(1, queue.most_running * 3 // 4))
    done: asyncio.Queue[dict[str, Any]] = asyncio.Queue()
    tasks: set[asyncio.Task[None]] = set()
    sick_since: float | None = None

    async def execute(request: ExecuteRequest, item: _Item) -> ExecuteReply:
        """Run one item. The batch as a whole waits a while for a rung to recover."""
        nonlocal sick_since
        failures = 0
        while True:
            while queue.is_crowded(principal.name):
                await asyncio.sleep(_QUEUE_FULL_S)
            try:
                reply = await executor.execute(request, principal, item)
            except NoSpace:
                raise
            except SandboxFatalError:  # nothing has run, and a few of these set a rung aside
                failures += 1
                if failures > _RETRIES:
                    raise
            except Refusal as refusal:
                if refusal.code != "rung_sick":
                    raise
                sick_since = sick_since or monotonic()
                if monotonic() - sick_since >= _RECOVERY_S:
                    raise
                await asyncio.sleep(_RUNG_SICK_S)
            else:
                sick_since = None
                return reply

    async def run(index: int, text: bytes) -> None:
        item = _Item(line)
        try:
            done.put_nowait({"index": index, **await execute(await read(text), item)})
        except Exception as error:
            problem = refusal_for(error, "an item of a batch").problem()
            done.put_nowait({"index": index, "status": "refused", "problem": problem})
        finally:
            item.took_turn()

    async def feed() -> None:
        for index, text in enumerate(items.each()):
            await share.acquire()
            await line.acquire()
            tasks.add(task := asyncio.create_task(run(index, text)))
            task.add_done_callback(tasks.discard)

    tasks.add(asyncio.create_task(feed()))
    try:
        for _ in range(items.total):
            yield await done.get()
            share.release()
    finally:
        for task in list(tasks):
            task.cancel()
