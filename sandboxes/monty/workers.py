"""The worker processes: a few that stay, more for as long as they are needed, none left behind."""

from __future__ import annotations

import asyncio
import os
import signal
import subprocess
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from typing import TYPE_CHECKING

import psutil

from ..guest.warden import priority
from ..host import orphans
from ..host.capacity import cpus

if TYPE_CHECKING:
    from pydantic_monty import AsyncMonty, AsyncMontySession, ResourceLimits

_MOST = 4096  # the service's queue is the real bound
# An idle worker ends when its pipe does, but a busy one reads nothing. This outlives the service,
# and kills the workers on the last line that it was sent.
_REAPER_SCRIPT = 'while read -r line; do pids=$line; done; [ -z "$pids" ] || kill -9 $pids'


class MontyWorkers:
    """Monty's worker processes, which have an empty environment."""

    def __init__(self) -> None:
        self._most_reused = 2 * cpus()
        self._reused_in_use = 0
        self._pools: tuple[AsyncMonty, AsyncMonty] | None = None
        self._opening = asyncio.Lock()
        self._exits = AsyncExitStack()
        self._pids: set[int] = set()
        self._reaper: subprocess.Popen[bytes] | None = None

    @asynccontextmanager
    async def session(
        self, limits: ResourceLimits, flush_s: float | None
    ) -> AsyncIterator[tuple[AsyncMontySession, int]]:
        """Yield a fresh interpreter and its worker's pid. Cancelling a call kills the worker."""
        reused, single_use = self._pools or await self._open()
        stays = self._reused_in_use < self._most_reused
        if stays:
            self._reused_in_use += 1
        pid = 0
        try:
            async with (reused if stays else single_use).checkout(
                limits=limits, assert_message_annotations=False, print_flush_interval=flush_s
            ) as session:
                pid = session.worker_pid or 0
                if pid not in self._pids:
                    self._track(pid)
                try:
                    yield session, pid
                except BaseException:
                    self.kill(pid)  # now, since leaving a session waits for its worker
                    raise
        finally:
            if stays:
                self._reused_in_use -= 1
            else:
                self.kill(pid)

    def kill(self, pid: int) -> None:
        """Kill a worker. Its pool replaces it when one is next needed."""
        if pid in self._pids:
            self._pids.remove(pid)
            if _is_our_child(pid):
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            self._tell_reaper()

    async def close(self) -> None:
        """Kill all workers, and close the pools."""
        for pid in list(self._pids):  # a pool would wait for one that is stopped
            self.kill(pid)
        self._pools = None
        await self._exits.aclose()
        if reaper := self._reaper:
            self._reaper = None
            reaper.kill()
            await asyncio.to_thread(reaper.communicate)

    async def _open(self) -> tuple[AsyncMonty, AsyncMonty]:
        """Open the pool of workers that stay, and the pool of single-use ones."""
        from pydantic_monty import AsyncMonty

        async def pool(most: int, uses: int | None) -> AsyncMonty:
            return await self._exits.enter_async_context(
                AsyncMonty(min_processes=0, max_processes=most, max_checkouts_per_worker=uses)
            )

        async with self._opening:
            if self._pools is None:
                self._pools = await pool(self._most_reused, None), await pool(_MOST, 1)
            return self._pools

    def _track(self, pid: int) -> None:
        """Record a new worker, and start the shell that kills workers if the service dies."""
        self._pids = set(filter(_is_our_child, (*self._pids, pid)))
        priority.set_oom_score(pid, priority.RUN_OOM_SCORE)
        if self._reaper is None or self._reaper.poll() is not None:
            self._reaper = subprocess.Popen(
                ["/bin/sh", "-c", _REAPER_SCRIPT],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                bufsize=0,
                env=orphans.label(),
                cwd="/",
                start_new_session=True,
            )
            assert self._reaper.stdin
            os.set_blocking(self._reaper.stdin.fileno(), False)
        self._tell_reaper()

    def _tell_reaper(self) -> None:
        """Send that shell the current list of workers."""
        if self._reaper and (pipe := self._reaper.stdin):
            line = f"{' '.join(map(str, self._pids))}\n".encode()
            with suppress(BrokenPipeError):
                if pipe.write(line) != len(line):  # half a number would be another process's
                    self._reaper.kill()


def _is_our_child(pid: int) -> bool:
    """Return whether a pid is still a child of ours. A reaped one may have been reused."""
    with suppress(psutil.Error):
        return pid > 0 and psutil.Process(pid).ppid() == os.getpid()
    return False
