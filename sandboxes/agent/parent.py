"""A parent that runs the guest agent: warming one, forking it for a job, deriving from it."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from itertools import takewhile
from pathlib import Path
from typing import TYPE_CHECKING, cast

from ..forkable import ParentHandle, WarmSpec
from ..guest.system import procfs
from ..guest.system.core_waits import longest_wait_s
from ..guest.system.frames import Message, encode
from ..guest.system.messages.answers import BecameParentFrame, ResultFrame
from ..guest.system.messages.orders import (
    ForkRuleFields,
    NewCellFrame,
    RandomSourceFields,
    RunFrame,
    SetUpFrame,
    WarmFrame,
    WarmStep,
)
from ..protocol import (
    Blueprint,
    Channel,
    Job,
    Limits,
    NoRoom,
    NotStarted,
    SandboxResult,
    WarmFailed,
)
from ..verdicts import limit_causes
from ..workspaces import Ended
from . import each_child, environment, orders
from .each_child import EachChild
from .exchange import Exchange
from .link import Link
from .preloaded import Preloaded
from .resident import AgentResident
from .warden_pool import SPARE, WardenPool

if TYPE_CHECKING:
    from ..egress.proxy import Network

# What its spawner, and each waiting child with its warden, hold besides the parent's own pages.
_OVERHEAD_BYTES = (2 + 3 * SPARE) << 20


class AgentParent(ParentHandle):
    """The service's handle on a warm parent. `warmed` is the parent's report, with its depth."""

    def __init__(
        self,
        spec: WarmSpec,
        spawner: Link,
        warmed: Message,
        spare: int,
        container_started_at: float | None = None,
    ) -> None:
        super().__init__(spec, container_started_at)
        self._spawner = spawner
        spawner.listener = self
        self.warmed = warmed
        self._is_pure = spec.snapshot.is_pure
        self._preloaded = Preloaded(warmed, self._is_pure)
        self.modules = self._preloaded.modules
        self.import_ms = self._preloaded.import_ms
        self.depth: int = warmed["depth"]
        if spawner.fds:
            self.pid = _pid_of(spawner.fds.pop())
        if self.pid and not spec.snapshot.captured:  # which takes a walk over all its pages
            self.memory_bytes = procfs.sizes(self.pid, "smaps_rollup", b"Private_Dirty")[0]
        self.memory_bytes += _OVERHEAD_BYTES
        # A branch point's report is the word of its own code, and it has no setup left to do.
        self.each_child: EachChild | None = (
            None if spec.snapshot.captured else warmed.get("each_child")
        )
        self.sets_up_each_child = self.each_child is not None
        setup = self.each_child["setup"] if self.each_child else None
        self._setup_bytes = self.each_child["memory_bytes"] if self.each_child else 0
        self.memory_bytes += spare * self._setup_bytes
        self._sealed_pool = self._pool(spare, sealed=True, setup=setup)
        # Children that keep what they need in order to become parents themselves.
        self.unsealed_pool = self._pool(0, sealed=False)
        self._workspace_pool = (
            self._pool(0, sealed=False, setup=setup) if setup else self.unsealed_pool
        )

    @classmethod
    async def first(
        cls,
        spec: WarmSpec,
        pool: WardenPool,
        limits: Limits,
        max_age_s: float,
        spare: int = SPARE,
        container_started_at: float | None = None,
    ) -> AgentParent:
        """Warm a parent in the first cell of a new tree, which ends if this fails."""
        try:
            return await cls.warm(spec, pool, None, limits, max_age_s, spare, container_started_at)
        finally:
            pool.close("the warm-up is over")

    @classmethod
    async def warm(
        cls,
        spec: WarmSpec,
        pool: WardenPool,
        base: AgentParent | None,
        limits: Limits,
        max_age_s: float,
        spare: int = SPARE,
        container_started_at: float | None = None,
    ) -> AgentParent:
        """Make a parent of a child from `pool`, by doing the steps that `base` has not."""
        done = base.spec.snapshot.id if base else None
        limits = limits.for_warming(spec.snapshot)
        steps = list(takewhile(lambda step: step.id != done, spec.snapshot.lineage()))[::-1]
        own_steps, for_children = each_child.divide(
            [_step_fields(step) for step in steps],
            base.each_child if base else None,
            spec.child_setup_bytes,
            limits,
        )
        order: WarmFrame = {
            "op": "warm",
            "steps": own_steps,
            "random_sources": [
                cast(RandomSourceFields, vars(source)) for source in spec.snapshot.random_sources
            ],
            "fork_rules": [cast(ForkRuleFields, vars(rule)) for rule in spec.snapshot.fork_rules],
            "layer": None if base else spec.snapshot.layer,
            "has_files": not spec.snapshot.is_pure,
            "max_age_s": max_age_s,
            "limits": orders.limits_field(limits),
        }
        files = await asyncio.to_thread(_file_frames, steps) if order["has_files"] else b""
        network = spec.snapshot.network if any(step.setup for step in steps) else None
        if network:
            order["proxy_variables"] = network.variables()
        link = await pool.take()
        link.expects_fds = True

        def release(reusable: Link | None) -> None:
            """Close a failed warm-up's link now: once in the pool, it may be another caller's."""
            if reusable:
                reusable.close()
            pool.give_back(None)

        exchange = Exchange(link, limits, Channel(), release)
        with _serving(network, link) if network else nullcontext():
            last = await exchange.run(files + encode(order), BecameParentFrame, ResultFrame)
        if last["op"] == "warmed":
            warmed = last["report"] | {"depth": last["depth"], "each_child": for_children}
            started_at = base.container_started_at if base else container_started_at
            return cls(spec, link, warmed, spare, started_at)
        if last["ending"] == "host_memory":  # which says nothing against the snapshot
            raise NoRoom("the host ran out of memory in a warm-up", "Send fewer at once.")
        raise _failure(steps, last["importing"], exchange.result, limits)

    def suits(self, job: Job) -> bool:
        """Return whether the job's files and variables leave the preloaded modules of use."""
        return self._preloaded.suits(job)

    def fork_one_ahead(self) -> None:
        """Have one child forked now, for a run that is about to come."""
        self._sealed_pool.order_one()

    def expect_another_workspace(self) -> None:
        """Have a child forked for the next workspace, unless it would need files or setup."""
        if self._is_pure:
            self._workspace_pool.keep_one_briefly()

    async def run(self, job: Job, channel: Channel) -> SandboxResult:
        """Run a job in a fresh child, and return its result."""
        if not self._is_pure:
            environment.refuse_if_too_late(job, self.spec.hash_seed is not None)
        # The code that calls `show` may be the setup's, or in one of the files.
        may_show = not self._is_pure or any(path.endswith(".py") for path in job.files)
        restart = job.is_cold or bool(job.env and environment.needs_new_interpreter(job))
        has_effects = job.stream or job.callbacks or job.network
        may_start_again = self._is_pure and not (restart or has_effects)
        order: RunFrame = {
            "op": "run",
            **orders.snippet_fields(job, may_show),
            "imports": list(job.imports),
            "shadowed": [] if self._is_pure else orders.module_names(job),
            "args": list(job.args),
            "restart": restart,
            "may_start_again": may_start_again,
        }
        if orders.may_run_pip(job):
            order["may_run_pip"] = True
        frames = await orders.frames_for(job, order)
        link = await self._sealed_pool.take()
        release = self._discard if job.network else self._sealed_pool.give_back
        exchange = Exchange(link, job.limits, channel, release)
        exchange.result.snapshot = self.spec.snapshot.id
        with _serving(job.network, link) if job.network else nullcontext():
            await exchange.run(frames, ResultFrame, job=job)
        exchange.result.is_stale &= may_start_again  # any snippet can claim it
        return exchange.result

    async def open_workspace(self, job: Job, life_s: float, may_branch: bool) -> AgentResident:
        """Make a fresh child a workspace. Only one that may branch is left unsealed."""
        environment.refuse_if_too_late(job, self.spec.hash_seed is not None)
        pool = self._workspace_pool if may_branch else self._sealed_pool
        resident = AgentResident(
            await pool.take(), job.limits, self.depth + 1, self.container_started_at
        )
        pool.give_back(None)
        resident.count_setup(self._setup_bytes)
        try:
            await resident.open(job, life_s)
        except BaseException as failure:
            resident.close("it could not be opened")
            raise NotStarted(str(failure)) if isinstance(failure, Ended) else failure from None
        return resident

    def close(self, reason: str) -> None:
        """End the parent and its waiting children. Runs under way go on."""
        self._sealed_pool.close(reason)
        self.unsealed_pool.close(reason)
        self._workspace_pool.close(reason)
        self._spawner.close()

    def _discard(self, link: Link | None) -> None:
        """End a cell that had the proxy's port, so that no later run finds the port open."""
        if link:
            link.close()
        self._sealed_pool.give_back(None)

    def on_frame(self, link: Link, message: Message, blob: bytes) -> None:
        """Take any frame from the spawner as the parent's end, since it sends only faults."""
        self.on_close(link, str(message.get("message")))

    def on_close(self, link: Link, reason: str) -> None:
        """Close the parent and report its death, since its spawner has gone."""
        self.close("its process ended")
        self.on_death("its process ended")

    def _pool(self, spare: int, sealed: bool, setup: SetUpFrame | None = None) -> WardenPool:
        """Return a pool whose wardens the spawner forks, and whose children each do `setup`."""
        order: NewCellFrame = {"op": "cell", "sealed": sealed}
        setup_s = 0.0
        if setup:
            order["setup"] = setup
            setup_s = setup["limits"]["timeout_s"] + longest_wait_s(setup["limits"]["timeout_s"])
        frame = encode(order)
        return WardenPool(
            lambda far: self._spawner.send(frame, [far.detach()]), spare, setup_s=setup_s
        )


@contextmanager
def _serving(network: Network, link: Link) -> Iterator[None]:
    """Have the proxy serve a warden's cell, for the job that is sent in this block."""
    port = network.open()
    try:
        link.send(network.frame(is_order=False), [port.wardens_end])
        yield
    finally:
        port.close()


def _pid_of(pidfd: int) -> int:
    """Return a pidfd's process id in our own namespace, and close the pidfd."""
    try:
        return int(procfs.read(f"/proc/self/fdinfo/{pidfd}").partition(b"\nPid:")[2].split()[0])
    finally:
        os.close(pidfd)


def _step_fields(step: Blueprint) -> WarmStep:
    """Return a step as it is sent. Setup code and files come after their recipe's every import."""
    is_hidden = not (step.setup or step.files)
    imports = list(step.imports)
    if not is_hidden:
        ancestors = [each for each in step.lineage() if each.parent and each is not step]
        imports[:0] = [module for each in reversed(ancestors) for module in each.imports]
    return {"id": step.id, "imports": imports, "setup": step.setup, "is_hidden": is_hidden}


def _file_frames(steps: list[Blueprint]) -> bytes:
    """Return the frames that put the steps' files in the work directory."""
    return b"".join(
        encode({"op": "file", "path": path}, Path(stored).read_bytes())
        for step in steps
        for path, stored in step.files
    )


def _failure(
    steps: list[Blueprint], module: str, result: SandboxResult, limits: Limits
) -> WarmFailed:
    """Return the error for a failed warm-up, which blames `module` if a step imports it."""
    at_fault = next((step for step in steps if module in step.imports), None)
    message = f"it ended the process, with exit code {result.exit_code}"
    error = result.error or {"type": "Exit", "message": message, "traceback": ""}
    if not error["traceback"] and (cause := limit_causes(limits).get(error["type"])):
        error = error | {"message": cause}  # a request's fields do not set a warm-up's limits
    output = (result.stdout + result.stderr)[-2000:].decode(errors="replace")
    failure = WarmFailed((at_fault or steps[-1]).id, module if at_fault else None, error, output)
    failure.peak_bytes = result.peak_memory_bytes or 0
    return failure
