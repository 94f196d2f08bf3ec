"""Runs a batch: many snippets in one request.

Items wait here, and not in the queue, so that other callers get their turns.

Items are read in groups, and replies are handed on in groups. The runs in between push the
service's code out of the processor's caches, so a step costs far less when it is repeated at once.
"""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, Awaitable, Callable
from time import monotonic
from typing import Any

from ...kg import ADMIN, Principal
from ...sandboxes.protocol import NoSpace, SandboxFatalError
from ..schema.batches import Items
from ..schema.refusals import Refusal, refusal_for
from ..schema.replies import ExecuteReply
from ..schema.requests import ExecuteRequest
from .caller import Caller
from .executor import Executor
from .queue import Queue

# How many of a batch's items may wait in the queue. It is enough that a free turn never goes
# unused, and few enough that another caller is not kept long.
_MOST_QUEUED = 2
# The longest that a reply waits for others to be sent with.
_GATHER_S = 0.02
# How often an item asks whether a crowded queue has room.
_QUEUE_FULL_S = 0.05
# How long a batch waits for rungs that are set aside, and how often it asks meanwhile.
_RECOVERY_S = 60
_RUNG_SICK_S = 0.25
_RETRIES = 3


class _Item(Caller):
    """The caller of one item. It lets the next item into the queue when this one has left it."""

    def __init__(self, on_leaving: Callable[[], None]) -> None:
        self._on_leaving: Callable[[], None] | None = on_leaving

    def took_turn(self) -> None:
        if on_leaving := self._on_leaving:
            self._on_leaving = None
            on_leaving()


class BatchRunner:
    """Runs the items of one request. `read` turns an item's JSON into its request, or raises."""

    def __init__(
        self,
        executor: Executor,
        queue: Queue,
        items: Items,
        read: Callable[[bytes], Awaitable[ExecuteRequest]],
        principal: Principal = ADMIN,
    ) -> None:
        self._executor, self._queue, self._principal = executor, queue, principal
        self._items, self._read = items, read
        # Some turns are left for others even if every item sleeps. An item counts as started until
        # its reply is taken, so a caller who does not read holds up only their own batch.
        self._most_started = max(1, queue.most_running * 3 // 4)
        self._unstarted: deque[ExecuteRequest | Exception] = deque()
        self._all_started = asyncio.Event()
        self._started = self._queued = self._taken = 0
        self._ended: list[dict[str, Any]] = []
        self._replies_due = asyncio.Event()
        self._tasks: dict[int, asyncio.Task[None]] = {}
        self._sick_since: float | None = None

    async def replies(self) -> AsyncGenerator[list[dict[str, Any]]]:
        """Run the items, and yield their replies as they end. Closing this cancels the rest."""
        reading = asyncio.create_task(self._read_items())
        try:
            while self._taken < self._items.total:
                await self._replies_due.wait()
                self._replies_due.clear()
                ended, self._ended = self._ended, []
                if ended:
                    yield ended
                    self._taken += len(ended)
                    self._start_items()
        finally:
            self._unstarted.clear()
            for task in (reading, *self._tasks.values()):
                task.cancel()

    async def _read_items(self) -> None:
        """Read a group of items whenever all before it have been started."""
        for group in self._items.groups():
            for text in group:
                try:
                    request = await self._read(text)
                except Exception as error:
                    request = error
                self._unstarted.append(request)
            self._all_started.clear()
            self._start_items()
            await self._all_started.wait()

    def _start_items(self) -> None:
        """Start as many items as the limits on queued and on started items allow."""
        while self._unstarted:
            if self._queued >= _MOST_QUEUED or self._started - self._taken >= self._most_started:
                return
            index = self._started
            self._started += 1
            self._queued += 1
            self._tasks[index] = asyncio.create_task(self._run(index, self._unstarted.popleft()))
        self._all_started.set()

    def _left_queue(self) -> None:
        self._queued -= 1
        self._start_items()

    async def _run(self, index: int, request: ExecuteRequest | Exception) -> None:
        """Run one item, and add its reply or its refusal to those that have ended."""
        item = _Item(self._left_queue)
        try:
            if isinstance(request, Exception):
                raise request
            reply = {"index": index, **await self._execute(request, item)}
        except Exception as error:
            problem = refusal_for(error, "an item of a batch").problem()
            reply = {"index": index, "status": "refused", "problem": problem}
        finally:
            del self._tasks[index]
            item.took_turn()
        self._ended.append(reply)
        if len(self._ended) >= self._most_started // 3 or not self._tasks:
            self._replies_due.set()
        elif len(self._ended) == 1:
            asyncio.get_running_loop().call_later(_GATHER_S, self._replies_due.set)

    async def _execute(self, request: ExecuteRequest, item: _Item) -> ExecuteReply:
        """Return an item's reply. The batch as a whole waits a while for a rung to recover."""
        failures = 0
        while True:
            while self._queue.is_crowded(self._principal.name):
                await asyncio.sleep(_QUEUE_FULL_S)
            try:
                reply = await self._executor.execute(request, self._principal, item)
            except NoSpace:
                raise
            except SandboxFatalError:  # nothing has run, and a few of these set a rung aside
                failures += 1
                if failures > _RETRIES:
                    raise
            except Refusal as refusal:
                if refusal.code != "rung_sick":
                    raise
                self._sick_since = self._sick_since or monotonic()
                if monotonic() - self._sick_since >= _RECOVERY_S:
                    raise
                await asyncio.sleep(_RUNG_SICK_S)
            else:
                self._sick_since = None
                return reply
