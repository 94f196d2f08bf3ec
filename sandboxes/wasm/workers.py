"""The service's handle on one loaded component: its spawner, and the workers that are ready."""

from __future__ import annotations

import asyncio
import logging
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from ..agent import orders
from ..agent.exchange import Exchange
from ..agent.link import Link
from ..agent.warden_pool import SPARE, WardenPool
from ..guest.system.frames import encode
from ..guest.system.messages.answers import FaultFrame, ResultFrame
from ..guest.system.messages.orders import RunFrame
from ..guest.system.messages.wasm import DamagedFrame, LoadedFrame, LoadFrame
from ..protocol import MIB, Channel, Job, NotStarted, RungSettings, SandboxResult
from . import processes
from .builds import Component
from .cache import Damaged
from .recipe import SITE

log = logging.getLogger(__name__)

_FromSpawner = LoadedFrame | DamagedFrame | FaultFrame

_LOAD_WITHIN_S = 60
_READY_WITHIN_S = 5
_START_WITHIN_S = 3
_SLOWEST_BYTES_A_SECOND = 4 * MIB
_SLOWEST_FILES_A_SECOND = 200


class WasmWorkers:
    """Starts a spawner for a component. `gone` is done once it is closed and nothing is left."""

    def __init__(self, component: Component, settings: RungSettings, max_age_s: float) -> None:
        loop = asyncio.get_running_loop()
        self.on_death: Callable[[str], None] = lambda _: None
        self.gone: asyncio.Future[None] = loop.create_future()
        self.heap_bytes = 0
        self.started_at = time.monotonic()
        self._loaded: asyncio.Future[_FromSpawner] = loop.create_future()
        self._pool: WardenPool | None = None
        self._runs = 0
        self._taking: set[asyncio.Timeout] = set()
        self._closed: str | None = None
        self._directory = tempfile.mkdtemp(prefix="wasm-", dir=settings.scratch)
        self._log = Path(self._directory, "log")
        near, far = socket.socketpair()
        with far, self._log.open("ab") as said:
            streams = {"stdin": subprocess.DEVNULL, "stdout": said, "stderr": said}
            self._spawner = processes.start(
                "spawner", str(far.fileno()), pass_fds=[far.fileno()], **streams
            )
        self.pid = self._spawner.pid
        mounts = {str(path): str(path) for path in settings.mounts if path.is_dir()}
        if component.recipe.site:
            mounts[SITE] = component.recipe.site
        order: LoadFrame = {
            "op": "load",
            "component": str(component.path),
            "directory": self._directory,
            "max_age_s": max_age_s,
            "disk_bytes": settings.disk_bytes,
            "mounts": mounts,
            "unseen": [str(path) for path in settings.mounts if not path.is_dir()],
        }
        self._link = Link(near, self)
        self._link.send(encode(order))

    async def load(self) -> None:
        """Wait for the component to load. Raises Damaged if its file is at fault, or NotStarted."""
        if not (await asyncio.wait([self._loaded], timeout=_LOAD_WITHIN_S))[0]:
            raise NotStarted("the wasm engine did not start in time")
        said = self._loaded.result()
        if said["op"] == "damaged":
            raise Damaged(said["message"])
        if said["op"] == "fault":
            raise NotStarted(said["message"])
        self.heap_bytes = said["heap_bytes"]
        frame = encode({"op": "cell", "sealed": True})
        self._pool = WardenPool(lambda far: self._link.send(frame, [far.detach()]), SPARE)

    async def run(self, job: Job, channel: Channel) -> tuple[SandboxResult, ResultFrame]:
        """Run a job on a worker. Returns the result, and the frame that has wasm's doubts of it."""
        assert self._pool
        frames = await orders.frames_for(job, run_order(job))
        sending_s = len(frames) / _SLOWEST_BYTES_A_SECOND
        start_s = _START_WITHIN_S + sending_s + len(job.files) / _SLOWEST_FILES_A_SECOND
        self._runs += 1
        try:
            link = await self._take(self._pool)
            exchange = Exchange(link, job.limits, channel, self._pool.give_back)
            exchange.result.snapshot = job.snapshot.id
            last = await exchange.run(frames, ResultFrame, job=job, start_within_s=start_s)
            return exchange.result, last
        finally:
            self._runs -= 1
            self._end_if_idle()

    def close(self, reason: str) -> None:
        """End the spawner and its workers, once the runs under way have ended."""
        self._closed = reason
        if self._pool:
            self._pool.close(reason)
        self._end_if_idle()

    def on_frame(self, link: Link, message: _FromSpawner, blob: bytes) -> None:
        """Take the spawner's answer to `load`."""
        if not self._loaded.done():
            self._loaded.set_result(message)

    def on_close(self, link: Link, reason: str) -> None:
        """Close, and report the death of the spawner."""
        message = f"the wasm engine has ended. {self._last_log_line()}".strip()
        self.on_frame(link, {"op": "fault", "message": message, "errno": None}, b"")
        self.close(message)
        self.on_death("its process ended")

    async def _take(self, pool: WardenPool) -> Link:
        """Return a ready worker's link. A burst may take long, so it fails only if none comes."""
        try:
            async with asyncio.timeout(_READY_WITHIN_S) as deadline:
                self._taking.add(deadline)
                try:
                    link = await pool.take()
                finally:
                    self._taking.remove(deadline)
        except TimeoutError:
            raise NotStarted("no wasm worker became ready") from None
        for other in self._taking:
            if not other.expired():
                other.reschedule(asyncio.get_running_loop().time() + _READY_WITHIN_S)
        return link

    def _end_if_idle(self) -> None:
        """Kill the processes and remove their files, if this is closed and has no run."""
        if self._closed is not None and not self._runs and self._directory:
            if said := self._last_log_line():
                log.warning("the wasm engine said: %s", said)
            processes.kill(self._spawner)
            self._link.close()
            directory, self._directory = self._directory, ""
            asyncio.get_running_loop().run_in_executor(
                None, processes.wait_and_remove, self._spawner, directory
            ).add_done_callback(lambda _: self.gone.done() or self.gone.set_result(None))

    def _last_log_line(self) -> str:
        """Return the last line that the spawner or a worker printed."""
        with suppress(OSError):
            return self._log.read_text(errors="replace").strip().rpartition("\n")[2][:500]
        return ""


def run_order(job: Job) -> RunFrame:
    """Return a job's `run` frame. The instance finds which of `shadowed` it has imported."""
    return {
        "op": "run",
        "args": [],
        **orders.snippet_fields(job, may_show=False),
        "shadowed": [name for name in orders.module_names(job) if name.isidentifier()],
        "imports": [],
        "restart": False,
        "may_start_again": False,
    }
