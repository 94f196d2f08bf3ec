"""A parent that runs the guest agent: warming one, forking it for a job, deriving from it."""

from __future__ import annotations

import asyncio
import os
import socket
from collections.abc import Callable
from itertools import takewhile
from pathlib import Path

from ..forkable import ParentHandle, WarmSpec
from ..guest.system import procfs
from ..guest.system.frames import Message, encode
from ..protocol import (
    Blueprint,
    Channel,
    Job,
    Limits,
    NotStarted,
    SandboxResult,
    WarmFailed,
)
from ..verdicts import limit_causes
from ..workspaces import Ended
from . import environment
from .exchange import Exchange, file_frames, order_for
from .link import Link
from .preloaded import Preloaded, strings
from .resident import AgentResident
from .warden_pool import SPARE, WardenPool

# What its keeper, and each waiting child with its warden, hold besides the parent's own pages.
_OVERHEAD_BYTES = (2 + 3 * SPARE) << 20


class AgentParent(ParentHandle):
    def __init__(self, spec: WarmSpec, keeper: Link, warmed: Message, spare: int) -> None:
        super().__init__(spec)
        self._keeper = keeper
        keeper.listener = self
        self.warmed, self._is_pure = warmed, spec.snapshot.is_pure
        self._preloaded = Preloaded(warmed, self._is_pure)
        self.modules, self.import_ms = self._preloaded.modules, self._preloaded.import_ms
        self.depth: int = warmed["depth"]
        if keeper.fds:
            self.pid = _pid_of(keeper.fds.pop())
        if self.pid and not spec.snapshot.captured:  # which takes a walk over all its pages
            self.memory_bytes = procfs.sizes(self.pid, "smaps_rollup", b"Private_Dirty")[0]
        self.memory_bytes += _OVERHEAD_BYTES
        self._children = WardenPool(self._orderer(sealed=True), spare)
        self.heirs = WardenPool(self._orderer(sealed=False), spare=0)

    @classmethod
    async def first(
        cls, spec: WarmSpec, cells: WardenPool, limits: Limits, max_age_s: float, spare: int = SPARE
    ) -> AgentParent:
        """In the first cell of a new tree, which ends if this fails."""
        try:
            return await cls.warm(spec, cells, None, limits, max_age_s, spare)
        finally:
            cells.close("the warm-up is over")

    @classmethod
    async def warm(
        cls,
        spec: WarmSpec,
        cells: WardenPool,
        base: AgentParent | None,
        limits: Limits,
        max_age_s: float,
        spare: int = SPARE,
    ) -> AgentParent:
        """Take a guest from `cells`, and do in it the steps that `base` has not."""
        done, limits = base.spec.snapshot.id if base else None, limits.for_warming(spec.snapshot)
        steps = list(takewhile(lambda step: step.id != done, spec.snapshot.lineage()))[::-1]
        order = {
            "op": "warm",
            "steps": [{"id": s.id, "imports": s.imports, "setup": s.setup} for s in steps],
            "layer": None if base else spec.snapshot.layer,
            "has_files": not spec.snapshot.is_pure,
            "max_age_s": max_age_s,
            "limits": vars(limits),
        }
        files = await asyncio.to_thread(_file_frames, steps) if order["has_files"] else b""
        link = await cells.take()
        link.expects_fds = True
        exchange = Exchange(link, limits, Channel(), cells.give_back)
        last = await exchange.run(files + encode(order), warms=True)
        if last["op"] == "warmed":
            consulted = strings(last, "consulted") | strings(
                base.warmed if base else {}, "consulted"
            )
            parent = cls(spec, link, last | {"consulted": sorted(consulted)}, spare)
            parent.container_started_at = base and base.container_started_at
            return parent
        link.close()
        cells.on_close(link, "a warm-up failed")
        raise _failure(steps, last["importing"], exchange.result, limits)

    def suits(self, job: Job) -> bool:
        return self._preloaded.suits(job)

    def fork_one_ahead(self) -> None:
        self._children.order_one()

    async def run(self, job: Job, channel: Channel) -> SandboxResult:
        if not self._is_pure:
            environment.refuse_if_too_late(job, self.spec.hash_seed is not None)
        order = order_for(job, "run") | {
            "shadowed": self._preloaded.shadowed(job),
            "restart": bool(job.env and environment.needs_new_interpreter(job)),
            # The code that calls `show` may be the setup's, or in one of the files.
            "may_show": not self._is_pure or any(path.endswith(".py") for path in job.files),
        }
        stdin = encode({"op": "stdin"}, job.stdin) if job.stdin else b""
        frames = file_frames(job) + stdin + encode(order, job.code)
        link = await self._children.take()
        exchange = Exchange(link, job.limits, channel, self._children.give_back)
        exchange.result.snapshot = self.spec.snapshot.id
        await exchange.run(frames, job)
        return exchange.result

    async def lodge(self, job: Job, life_s: float, may_branch: bool) -> AgentResident:
        """One that may branch keeps what a parent needs in order to fork into cells."""
        environment.refuse_if_too_late(job, self.spec.hash_seed is not None)
        cells = self.heirs if may_branch else self._children
        resident = AgentResident(await cells.take(), job.limits, self.depth + 1)
        cells.give_back(None)
        try:
            await resident.open(job, life_s)
        except BaseException as failure:
            resident.close("it could not be opened")
            raise NotStarted(str(failure)) if isinstance(failure, Ended) else failure from None
        return resident

    def close(self, reason: str) -> None:
        self._children.close(reason)
        self.heirs.close(reason)
        self._keeper.close()

    def on_frame(self, link: Link, message: Message, blob: bytes) -> None:
        self.on_close(link, str(message.get("message")))

    def on_close(self, link: Link, reason: str) -> None:
        self.close("its process ended")
        self.on_death("its process ended")

    def _orderer(self, sealed: bool) -> Callable[[socket.socket], None]:
        frame = encode({"op": "cell", "sealed": sealed})
        return lambda far: self._keeper.send(frame, [far.detach()])


def _pid_of(pidfd: int) -> int:
    """Its id as this process knows it, which is not the one in its own namespace."""
    try:
        return int(procfs.read(f"/proc/self/fdinfo/{pidfd}").partition(b"\nPid:")[2].split()[0])
    finally:
        os.close(pidfd)


def _file_frames(steps: list[Blueprint]) -> bytes:
    return b"".join(
        encode({"op": "file", "path": path}, Path(stored).read_bytes())
        for step in steps
        for path, stored in step.files
    )


def _failure(
    steps: list[Blueprint], module: str, result: SandboxResult, limits: Limits
) -> WarmFailed:
    at_fault = next((step for step in steps if module in step.imports), None)
    message = f"it ended the process, with exit code {result.exit_code}"
    error = result.error or {"type": "Exit", "message": message, "traceback": ""}
    if not error["traceback"] and (cause := limit_causes(limits).get(error["type"])):
        error = error | {"message": cause}  # a request's fields do not set a warm-up's limits
    output = (result.stdout + result.stderr)[-2000:].decode(errors="replace")
    return WarmFailed((at_fault or steps[-1]).id, module if at_fault else None, error, output)
