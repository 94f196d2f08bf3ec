"""The service's hold on one loaded component: its nursery, and the workers that are ready."""

from __future__ import annotations

import asyncio
import json
import logging
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..agent.exchange import Exchange, file_frames
from ..agent.link import Link
from ..agent.warden_pool import SPARE, WardenPool
from ..guest.system.frames import MAIN, Message, encode
from ..protocol import (
    MIB,
    Channel,
    Controls,
    Job,
    NotStarted,
    RungSettings,
    SandboxResult,
)
from . import processes
from .builds import Component
from .cache import Damaged
from .recipe import SITE

log = logging.getLogger(__name__)

_TO_LOAD_S = 60
_TO_BE_READY_S, _TO_START_S = 5, 3
_SLOWEST_BYTES_A_SECOND = 4 * MIB
_SLOWEST_FILES_A_SECOND = 200


class Witness(Channel):
    """Passes everything on, and notes what the caller has seen of the run."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self.has_started = self.had_effect = False

    def sleeping(self, asleep: bool) -> None:
        self._channel.sleeping(asleep)

    def started(self, controls: Controls) -> None:
        self.has_started = True
        self._channel.started(controls)

    def output(self, stream: str, data: bytes) -> None:
        self.had_effect = True
        self._channel.output(stream, data)

    async def call(self, name: str, args: list[Any], kwargs: dict[str, Any]) -> Any:
        self.had_effect = True
        return await self._channel.call(name, args, kwargs)


class Workers:
    """`await` its `load`. `gone` is done once it is closed and nothing of it is left."""

    def __init__(self, component: Component, settings: RungSettings, max_age_s: float) -> None:
        loop = asyncio.get_running_loop()
        self.on_death: Callable[[str], None] = lambda _: None
        self.gone: asyncio.Future[None] = loop.create_future()
        self.heap_bytes, self.born = 0, time.monotonic()
        self._loaded: asyncio.Future[Message] = loop.create_future()
        self._cells: WardenPool | None = None
        self._runs = 0
        self._taking: set[asyncio.Timeout] = set()
        self._closed: str | None = None
        self._unseen = [str(path) for path in settings.mounts if not path.is_dir()]
        self._directory = tempfile.mkdtemp(prefix="wasm-", dir=settings.scratch)
        self._log = Path(self._directory, "log")
        near, far = socket.socketpair()
        with far, self._log.open("ab") as said:
            streams = {"stdin": subprocess.DEVNULL, "stdout": said, "stderr": said}
            self._nursery = processes.start(
                "spawner", str(far.fileno()), pass_fds=[far.fileno()], **streams
            )
        self.pid = self._nursery.pid
        shown = {str(path): str(path) for path in settings.mounts if path.is_dir()}
        order = {
            "op": "load",
            "component": str(component.path),
            "directory": self._directory,
            "max_age_s": max_age_s,
            "disk_bytes": settings.disk_bytes,
            "shown": shown | ({SITE: site} if (site := component.recipe.site) else {}),
        }
        self._link = Link(near, self)
        self._link.send(encode(order))

    async def load(self) -> None:
        """Raises Damaged if the file is at fault, and NotStarted otherwise."""
        if not (await asyncio.wait([self._loaded], timeout=_TO_LOAD_S))[0]:
            raise NotStarted("the wasm engine did not start in time")
        said = self._loaded.result()
        if said["op"] != "loaded":
            raise (Damaged if said["op"] == "damaged" else NotStarted)(said["message"])
        self.heap_bytes = said["heap_bytes"]
        frame = encode({"op": "cell"})
        self._cells = WardenPool(lambda far: self._link.send(frame, [far.detach()]), SPARE)

    async def run(self, job: Job, witness: Witness) -> tuple[SandboxResult, Message]:
        """The result, and the warden's last frame."""
        assert self._cells
        frames = _frames(job, self._unseen)
        self._runs += 1
        try:
            link = await self._take(self._cells)
            exchange = Exchange(link, job.limits, witness, self._cells.give_back)
            exchange.result.snapshot = job.snapshot.id
            sending_s = len(frames) / _SLOWEST_BYTES_A_SECOND
            timer = asyncio.get_running_loop().call_later(
                _TO_START_S + sending_s + len(job.files) / _SLOWEST_FILES_A_SECOND,
                lambda: witness.has_started or exchange.on_close(link, "its worker is not running"),
            )
            try:
                return exchange.result, await exchange.run(frames, job)
            finally:
                timer.cancel()
        finally:
            self._runs -= 1
            self._end_if_idle()

    def close(self, reason: str) -> None:
        """Runs under way go on."""
        self._closed = reason
        if self._cells:
            self._cells.close(reason)
        self._end_if_idle()

    def on_frame(self, link: Link, message: Message, blob: bytes) -> None:
        if not self._loaded.done():
            self._loaded.set_result(message)

    def on_close(self, link: Link, reason: str) -> None:
        message = f"the wasm engine has ended. {self._last_words()}".strip()
        self.on_frame(link, {"op": "fault", "message": message}, b"")
        self.close(message)
        self.on_death("its process ended")

    async def _take(self, cells: WardenPool) -> Link:
        """A burst may take long to serve. It is a fault only if no worker at all comes."""
        try:
            async with asyncio.timeout(_TO_BE_READY_S) as patience:
                self._taking.add(patience)
                try:
                    link = await cells.take()
                finally:
                    self._taking.remove(patience)
        except TimeoutError:
            raise NotStarted("no wasm worker became ready") from None
        for other in self._taking:
            if not other.expired():
                other.reschedule(asyncio.get_running_loop().time() + _TO_BE_READY_S)
        return link

    def _end_if_idle(self) -> None:
        if self._closed is not None and not self._runs and self._directory:
            if said := self._last_words():
                log.warning("the wasm engine said: %s", said)
            processes.kill(self._nursery)
            self._link.close()
            directory, self._directory = self._directory, ""
            asyncio.get_running_loop().run_in_executor(
                None, processes.clear_up, self._nursery, directory
            ).add_done_callback(lambda _: self.gone.done() or self.gone.set_result(None))

    def _last_words(self) -> str:
        with suppress(OSError):
            return self._log.read_text(errors="replace").strip().rpartition("\n")[2][:500]
        return ""


def guests_part(job: Job, unseen: list[str]) -> str:
    """What `inside.life` is told."""
    paths = (path.removesuffix("/__init__.py").removesuffix(".py") for path in job.files)
    # In any folder that is no package, since the code may put that on its path.
    places = (each.rpartition("/") for each in paths if each not in job.files)
    return json.dumps(
        {
            "code": job.code.decode("latin-1"),
            "env": dict(job.env),
            "inputs": json.dumps(job.inputs) if job.inputs else "",
            "callbacks": dict(job.callbacks),
            "modules": [
                name
                for folder, _, name in places
                if name.isidentifier() and not (folder and f"{folder}/__init__.py" in job.files)
            ],
            "unseen": unseen,
        }
    )


def _frames(job: Job, unseen: list[str]) -> bytes:
    order = {"op": "run", "stream": job.stream, "fetch": job.fetch, "limits": vars(job.limits)}
    return b"".join(
        (
            file_frames(job),
            encode({"op": "file", "path": MAIN}, job.code),
            encode({"op": "stdin"}, job.stdin) if job.stdin else b"",
            encode(order, guests_part(job, unseen).encode()),
        )
    )
