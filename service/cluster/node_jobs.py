"""A node's parents, and the jobs that it runs in their children."""

from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import replace
from functools import partial
from time import monotonic
from typing import Any, TypeVar

from ...sandboxes.egress.proxy import Network, Proxy
from ...sandboxes.forkable import ForkableSandbox, ParentHandle
from ...sandboxes.host import capacity
from ...sandboxes.protocol import (
    Job,
    NoSpace,
    NotStarted,
    ParentLost,
    SandboxFatalError,
    SandboxResult,
    Unfit,
)
from ...sandboxes.registry import Entry
from ..execution.dispatch import MOST_ATTEMPTS
from ..execution.memory import MemoryBudget
from ..rungs.health import Health
from ..rungs.local import LocalRungs
from ..rungs.protocol import start_any_build
from . import wire
from .events import EventQueue, FrontChannel
from .transfers import NodeFiles
from .wire import PackedJob, PackedResult, ParentFacts

T = TypeVar("T")


class NodeJobs:
    """Serves the front's calls that warm a snapshot or run a job, and reports parents to it."""

    def __init__(
        self, rungs: LocalRungs, health: Health, files: NodeFiles, proxy: Proxy, events: EventQueue
    ) -> None:
        self._rungs, self._health, self._files = rungs, health, files
        self._proxy, self._events = proxy, events
        self._memory_bytes = capacity.memory_bytes()
        self._budget = MemoryBudget(capacity.available_bytes, host_bytes=self._memory_bytes)

    async def prepare(
        self, _: FrontChannel, rung: str, sent: bytes, hash_seed: str | None, may_wait: bool
    ) -> tuple[ParentFacts, bool]:
        """Warm a snapshot. Return its parent's facts, and whether it was cold."""
        sandbox = self._forking(rung)
        snapshot = await self._files.blueprint(sent)
        if not may_wait and (why := start_any_build(sandbox, snapshot)):
            raise Unfit(why)
        borrow = partial(sandbox.borrow, sandbox.warm_spec(snapshot, hash_seed))
        lease = await self.dispatch(rung, borrow, is_plain=snapshot.is_pure and not snapshot.layer)
        with lease as parent:
            return self.facts_of(rung, parent), lease.waited

    async def sample(self, _: FrontChannel, rung: str, sent: bytes) -> ParentFacts:
        """Warm, measure and close a parent, and return its facts."""
        sandbox = self._forking(rung)
        return self.facts_of(rung, await sandbox.sample(await self._files.blueprint(sent)))

    async def execute(self, channel: FrontChannel, rung: str, sent: PackedJob) -> PackedResult:
        """Run a job in a fresh child, once this node has memory for it."""
        job = await self.unpack(channel, sent)
        is_plain = job.snapshot.is_pure and not (job.snapshot.layer or job.files or job.env)

        async def attempt() -> SandboxResult:
            try:
                return await self._rungs[rung].execute(job, channel)
            except NotStarted as fault:
                if channel.has_started:  # whatever the rung says, it must not run again
                    raise SandboxFatalError(str(fault), SandboxResult()) from None
                raise

        async with self.memory_for(channel, job):
            result = await self.dispatch(rung, attempt, is_plain)
        self._health.succeeded(rung)
        return wire.packed(result)

    async def end_parent(self, _: FrontChannel, rung: str, key: str, reason: str) -> None:
        """Retire one parent."""
        self._rungs.parents.retire_where(lambda each: (each.rung, each.key) == (rung, key), reason)

    async def keep_warm(self, _: FrontChannel, keys: set[str]) -> None:
        """Exempt these parents from eviction, and no others."""
        self._rungs.parents.keep_warm_only(keys)

    async def dispatch(self, rung: str, attempt: Callable[[], Awaitable[T]], is_plain: bool) -> T:
        """Return the result of `attempt`, made again if a parent was lost, and report a failure.

        This is the node's share of `Dispatcher`, which would count a lost parent against the node.
        A failure counts at once only if `is_plain`: nothing of a caller's can have caused it.
        """
        lost: Counter[str] = Counter()
        began = monotonic()
        for _ in range(MOST_ATTEMPTS):
            try:
                return await attempt()
            except NoSpace:
                raise
            except SandboxFatalError as fault:
                if isinstance(fault, ParentLost) and lost[fault.snapshot] < ParentLost.RETRIES:
                    lost[fault.snapshot] += 1
                    continue
                if is_plain and isinstance(fault, NotStarted):
                    self._health.failed(rung, str(fault), monotonic() - began)
                else:
                    self._health.suspect(rung, str(fault))
                raise
        raise NotStarted(f"it had not started after {MOST_ATTEMPTS} attempts")

    def added(self, entry: Entry[Any]) -> None:
        """Tell the front of a new parent."""
        if isinstance(entry.value, ParentHandle):
            self._events.tell("added", self.facts_of(entry.kind, entry.value))

    def removed(self, entry: Entry[Any], reason: str) -> None:
        """Tell the front of a parent's end."""
        if isinstance(entry.value, ParentHandle):
            self._events.tell("removed", entry.key, reason)

    def facts_of(self, rung: str, parent: ParentHandle) -> ParentFacts:
        """Return what the front is told of a parent."""
        return ParentFacts(
            rung,
            parent.spec.key,
            self._files.as_sent(parent.spec.snapshot),
            parent.spec.hash_seed,
            parent.pid,
            parent.memory_bytes,
            parent.template_name,
            parent.modules,
            dict(parent.import_ms),
            parent.sets_up_each_child,
        )

    def _forking(self, rung: str) -> ForkableSandbox[ParentHandle]:
        sandbox = self._rungs[rung]
        assert isinstance(sandbox, ForkableSandbox)
        return sandbox

    @asynccontextmanager
    async def memory_for(self, channel: FrontChannel, job: Job) -> AsyncIterator[None]:
        """Wait until this node has memory for a job, and count it until the block ends."""
        budget = self._budget
        reservation = budget.reservation(job.principal, job.expected_bytes, job.limits.memory_bytes)
        try:
            while not budget.try_start(reservation):
                channel.waiting_for_memory(True)
                await budget.wait(reservation)
                channel.waiting_for_memory(False)
            yield
        finally:
            budget.release(reservation)

    async def unpack(self, channel: FrontChannel, sent: PackedJob) -> Job:
        """Unpack a job, with this node's paths and no more memory than this node has."""
        job = sent.job
        channel.streams = job.stream
        if job.limits.memory_bytes > self._memory_bytes:
            job.limits = replace(job.limits, memory_bytes=self._memory_bytes)
        job.network = job.network and Network(job.network.access, self._proxy)
        if sent.snapshot:
            job.snapshot = await self._files.blueprint(sent.snapshot)
        return job
