"""A saved machine as a warm parent."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable

from ..agent.preloaded import Preloaded
from ..forkable import ParentHandle, WarmSpec
from ..guest.system.frames import Message
from ..protocol import Job, NotStarted
from ..tasks import unattended
from .guest import Guest
from .machine import Template


class MachineParent(ParentHandle):
    """Hands out machines that each serve one run or workspace, and keeps a few ready ahead.

    `make_child` restores one from the template, or with no template, boots and warms one.
    """

    def __init__(
        self,
        spec: WarmSpec,
        warmed: Message,
        template: Template | None,
        make_child: Callable[[], Awaitable[Guest]],
        ahead: int,
        first: Guest | None = None,
    ) -> None:
        super().__init__(spec)
        self.template, self._make_child, self._ahead = template, make_child, ahead
        self._preloaded = Preloaded(warmed, spec.snapshot.is_pure)
        self.modules, self.import_ms = self._preloaded.modules, self._preloaded.import_ms
        self.sets_up_each_child = bool(warmed.get("each_child")) and not spec.snapshot.captured
        if template:
            self.memory_bytes, self.template_name = template.memory_bytes, template.name
        self._waiting: deque[asyncio.Future[Guest]] = deque()
        self._closed: str | None = None
        if first:
            self._waiting.append(asyncio.Future())
            self._waiting[0].set_result(first)

    def suits(self, job: Job) -> bool:
        """Say whether the job's answer here would be the same as from a cold start."""
        return self._preloaded.suits(job)

    async def take(self) -> Guest:
        """Return a live machine. The caller closes it, and then calls `top_up`."""
        while self._waiting:
            try:
                guest = await self._waiting.popleft()
            except NotStarted:  # some time ago, perhaps, so it is worth another try
                break
            if guest.is_alive:
                return guest
            guest.close("it ended while it was waiting")
        if self._closed:
            raise NotStarted(f"the parent has ended: {self._closed}")
        return await self._make_child()

    def top_up(self) -> None:
        """Start making the machines that wait ahead.

        It is not called as a run starts, since restoring would take a core from that run.
        """
        while not self._closed and len(self._waiting) < self._ahead:
            self._waiting.append(unattended(asyncio.ensure_future(self._make_child())))

    def drop_waiting(self, reason: str) -> int:
        """Close the machines that wait ahead, and return how many there were."""
        count = len(self._waiting)
        while self._waiting:
            task = self._waiting.pop()
            if not task.cancel() and not task.cancelled() and not task.exception():
                task.result().close(reason)
        return count

    def close(self, reason: str) -> None:
        """Close the waiting machines and release the template. Machines in use keep running."""
        self._closed = reason
        self.drop_waiting(reason)
        if self.template:
            self.template.release()
