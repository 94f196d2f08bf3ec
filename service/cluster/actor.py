"""The actor on a node. It holds the execution layer as a single machine's service would."""

import asyncio
import itertools
import os
from collections import Counter, deque
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace
from functools import partial
from time import monotonic
from typing import Any, TypeVar

from ...sandboxes.egress.proxy import Network, Proxy
from ...sandboxes.forkable import ForkableSandbox, ParentHandle
from ...sandboxes.host import capacity
from ...sandboxes.host.scratch import Scratch
from ...sandboxes.protocol import (
    Job,
    NoSpace,
    NotStarted,
    ParentLost,
    Probe,
    SandboxFatalError,
    SandboxResult,
    Unfit,
)
from ...sandboxes.registry import Entry
from ...sandboxes.workspaces import Ended, Resident
from ..execution.dispatch import MOST_ATTEMPTS
from ..execution.memory import MemoryBudget
from ..operations.maintenance import Chore, give_back_memory, repeating
from ..operations.sweep import Sweep
from ..rungs import hosting
from ..rungs.health import Health
from ..rungs.interpreter import GuestPython
from ..rungs.protocol import start_any_build, with_workspaces
from ..settings import Settings, variable
from . import wire
from .events import THE_NODE, EventQueue, FrontChannel
from .network import FrontGatekeeper
from .sessions import NodeSessions
from .transfers import NodeFiles
from .wire import Failure, NodeFacts, PackedJob, PackedResult, ParentFacts, RungState

T = TypeVar("T")


class NodeActor:
    """Serves the front's calls on one node. Ray calls only `call`, `post` and `events`."""

    def __init__(self) -> None:
        self._events = EventQueue()
        self._calls: dict[int, tuple[asyncio.Task[Any], FrontChannel]] = {}
        self._abandoned: deque[int] = deque(maxlen=256)  # before they had come
        self._residents: dict[int, Resident] = {}
        self._sessions = NodeSessions()
        self._numbers = itertools.count()
        self._stack = AsyncExitStack()
        self._memory_bytes = capacity.memory_bytes()
        self._budget = MemoryBudget(capacity.available_bytes, host_bytes=self._memory_bytes)
        self._posted: set[asyncio.Task[None]] = set()
        self._told: dict[str, RungState] = {}
        self._handlers: dict[str, Callable[..., Awaitable[Any]]] = {
            "start": self._on_start,
            "stop": self._on_stop,
            "abandon": self._on_abandon,
            "steer": self._on_steer,
            "answer": self._on_answer,
            "judge_again": self._on_judge_again,
            "probe": self._on_probe,
            "sweep": self._on_sweep,
            "prepare": self._on_prepare,
            "sample": self._on_sample,
            "execute": self._on_execute,
            "end_parent": self._on_end_parent,
            "keep_warm": self._on_keep_warm,
            "open": self._on_open,
            "resident": self._on_resident,
            "call": self._on_call,
            "session": self._sessions.act,
        }

    async def events(self) -> bytes:
        """Wait for events, and return them pickled."""
        return await self._events.batch()

    async def post(self, group: bytes) -> None:
        """Begin several calls, and return at once. Each one's answer is sent as an event."""

        async def serve(number: int, sent: bytes) -> None:
            self._events.tell("answer", number, await self.call(sent))

        for number, sent in wire.loads(group):
            self._posted.add(task := asyncio.create_task(serve(number, sent)))
            task.add_done_callback(self._posted.discard)

    async def call(self, sent: bytes) -> bytes:
        """Run one call's handler, and return its answer with the count of events before it."""
        number, kind, arguments = wire.loads(sent)
        task = asyncio.current_task()
        channel = FrontChannel(self._events, number)
        assert task
        self._calls[number] = task, channel
        try:
            is_wanted = number not in self._abandoned
            answer = await self._handlers[kind](channel, *arguments) if is_wanted else None
        except asyncio.CancelledError:
            answer = Failure.of(SandboxFatalError("it was cancelled on its node"))
        except Exception as error:
            answer = Failure.of(error)
        finally:
            del self._calls[number]
        try:
            return wire.dumps((self._events.count, answer))
        except Exception as error:  # which Ray would give to the front as the node's own failure
            return wire.dumps((self._events.count, Failure.of(RuntimeError(repr(error)))))

    # What `Health` would write into the graph.

    def set_probe(self, rung: str, available: bool, *probe: Any) -> None:
        """Tell the front of a rung's new state."""
        shown, fix, detail, modules = probe
        sandbox = self._rungs[rung] if rung in self._rungs.names else None
        state = RungState(
            Probe(available, shown, detail, fix, modules),
            self._health.possible_capabilities(rung),
            sandbox.max_chain if sandbox else 0,
            sandbox and sandbox.own_modules,
            sandbox and sandbox.own_distributions,
            tuple(sandbox.checks() if sandbox else ()),
        )
        if self._told.get(rung) != state:
            self._told[rung] = state
            self._events.tell("rung", rung, state)

    def set_reward(self, rung: str, value: float) -> None:
        """Do nothing, since the front keeps its own reward for the rung on all nodes."""

    # The node

    async def _on_start(self, _: FrontChannel, given: dict[str, Any]) -> NodeFacts:
        """Start the rungs. A variable in this node's environment overrides the front's setting."""
        settings = Settings.load(
            **{k: v for k, v in given.items() if variable(k) not in os.environ}
        )
        hosting.allow_more_descriptors()
        scratch = Scratch()
        self._guests = GuestPython(settings.python)
        self._stack.callback(scratch.close)
        rungs = self._rungs = hosting.local_rungs(settings, scratch, owns_state=False)
        self._stack.push_async_callback(rungs.close)
        self._proxy = Proxy(FrontGatekeeper(self._events))
        self._files = NodeFiles(
            scratch.path / "files", partial(self._events.ask, THE_NODE, "files"), self._proxy
        )
        registry = rungs.registry
        self._health = Health(self, rungs)
        self._stack.push_async_callback(self._health.close)
        registry.listeners.append(self)
        self._health.update(await rungs.probe())
        for name in rungs.names if settings.prebuild else ():
            self._health.first_probe(name)
        self._sweep = Sweep(scratch, rungs, self._health)
        chores: dict[Chore, float] = {
            **dict.fromkeys(rungs.chores(), 1),
            self._health.probe_due: 0.25,
            self._follow_interpreter: 1,
            self._sweep.everything: max(registry.max_age_s / 60, 1),
            give_back_memory: 5,
        }
        await self._stack.enter_async_context(repeating(chores))
        interpreter = self._guests.interpreter
        return NodeFacts(
            fingerprint=interpreter.likeness(),
            distributions=frozenset(interpreter.distributions().items()),
            release=tuple(interpreter.release),
            cpus=capacity.cpus(),
            most_busy=rungs.turns().most_busy,
            most_running=rungs.turns().most_running,
            most_parents=registry.capacity,
            memory_bytes=registry.memory_bytes,
        )

    async def _on_stop(self, _: FrontChannel) -> None:
        for resident in list(self._residents.values()):
            resident.close("the service stopped")
        await self._stack.aclose()

    async def _on_abandon(self, _: FrontChannel, number: int) -> None:
        """Cancel a call, which may not have arrived yet."""
        if number in self._calls:
            self._calls[number][0].cancel()
        else:
            self._abandoned.append(number)

    async def _on_steer(self, _: FrontChannel, number: int, order: str, serial: int) -> None:
        if number in self._calls:
            self._calls[number][1].steer(order, serial)

    async def _on_answer(self, _: FrontChannel, question: int, value: Any) -> None:
        self._events.answer(question, value)

    async def _on_judge_again(self, _: FrontChannel) -> None:
        self._proxy.judge_again()

    async def _on_probe(self, _: FrontChannel, rung: str) -> None:
        await self._health.probe_unless_up(rung)

    async def _on_sweep(self, _: FrontChannel) -> list[str]:
        swept = await self._sweep.everything()
        if swept.failures:
            raise SandboxFatalError("; ".join(map(": ".join, swept.failures.items())))
        return swept.removed

    async def _follow_interpreter(self) -> None:
        if await self._guests.has_changed():
            self._health.update(await self._rungs.start_afresh())
            interpreter = self._guests.interpreter
            distributions = frozenset(interpreter.distributions().items())
            self._events.tell("interpreter", interpreter.likeness(), distributions)

    # Parents and runs

    async def _on_prepare(
        self, _: FrontChannel, rung: str, sent: bytes, hash_seed: str | None, may_wait: bool
    ) -> tuple[ParentFacts, bool]:
        """Warm a snapshot. Return its parent's facts, and whether it was cold."""
        sandbox = self._forking(rung)
        snapshot = await self._files.blueprint(sent)
        if not may_wait and (why := start_any_build(sandbox, snapshot)):
            raise Unfit(why)
        borrow = partial(sandbox.borrow, sandbox.warm_spec(snapshot, hash_seed))
        lease = await self._dispatch(rung, borrow, is_plain=snapshot.is_pure and not snapshot.layer)
        with lease as parent:
            return self._facts(rung, parent), lease.waited

    async def _on_sample(self, _: FrontChannel, rung: str, sent: bytes) -> ParentFacts:
        sandbox = self._forking(rung)
        return self._facts(rung, await sandbox.sample(await self._files.blueprint(sent)))

    async def _on_execute(self, channel: FrontChannel, rung: str, sent: PackedJob) -> PackedResult:
        job = await self._job(channel, sent)
        is_plain = job.snapshot.is_pure and not (job.snapshot.layer or job.files or job.env)

        async def attempt() -> SandboxResult:
            try:
                return await self._rungs[rung].execute(job, channel)
            except NotStarted as fault:
                if channel.has_started:  # whatever the rung says, it must not run again
                    raise SandboxFatalError(str(fault), SandboxResult()) from None
                raise

        async with self._memory_for(channel, job):
            result = await self._dispatch(rung, attempt, is_plain)
        self._health.succeeded(rung)
        return wire.packed(result)

    async def _on_end_parent(self, _: FrontChannel, rung: str, key: str, reason: str) -> None:
        self._rungs.parents.retire_where(lambda each: (each.rung, each.key) == (rung, key), reason)

    async def _on_keep_warm(self, _: FrontChannel, keys: set[str]) -> None:
        """Exempt these parents from eviction, and no others."""
        self._rungs.parents.keep_warm_only(keys)

    async def _dispatch(self, rung: str, attempt: Callable[[], Awaitable[T]], is_plain: bool) -> T:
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
            self._events.tell("added", self._facts(entry.kind, entry.value))

    def removed(self, entry: Entry[Any], reason: str) -> None:
        """Tell the front of a parent's end."""
        if isinstance(entry.value, ParentHandle):
            self._events.tell("removed", entry.key, reason)

    def _facts(self, rung: str, parent: ParentHandle) -> ParentFacts:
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
    async def _memory_for(self, channel: FrontChannel, job: Job) -> AsyncIterator[None]:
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

    async def _job(self, channel: FrontChannel, sent: PackedJob) -> Job:
        """Unpack a job, with this node's paths and no more memory than this node has."""
        job = sent.job
        channel.streams = job.stream
        if job.limits.memory_bytes > self._memory_bytes:
            job.limits = replace(job.limits, memory_bytes=self._memory_bytes)
        job.network = job.network and Network(job.network.access, self._proxy)
        if sent.snapshot:
            job.snapshot = await self._files.blueprint(sent.snapshot)
        return job

    # Workspaces

    async def _on_open(
        self, channel: FrontChannel, rung: str, sent: PackedJob, life_s: float
    ) -> Any:
        """Open a workspace. Return its number, memory, file bytes and its container's age."""
        sandbox = with_workspaces(self._rungs[rung])
        if not self._rungs.registry.make_room(0):
            raise NotStarted("its memory budget is full")
        attempt = partial(sandbox.open_workspace, await self._job(channel, sent), life_s)
        resident = await self._dispatch(rung, attempt, is_plain=False)
        self._rungs.registry.charge(resident)
        self._residents[number := next(self._numbers)] = resident
        resident.on_pip = lambda: self._events.tell("pip", number)
        resident.on_death = lambda _: self._report(number, resident)
        resident.on_loss = partial(self._events.tell, "interpreter_lost", number)
        began = resident.container_started_at
        age_s = None if began is None else monotonic() - began
        return number, resident.memory_bytes, resident.file_bytes, age_s

    async def _on_call(self, channel: FrontChannel, number: int, sent: PackedJob) -> PackedResult:
        """Run a job in a workspace."""
        async with self._memory_for(channel, sent.job):
            return await self._on_resident(channel, number, "execute", sent)

    async def _on_resident(
        self, channel: FrontChannel, number: int, action: str, *arguments: Any
    ) -> Any:
        """Do one action on a workspace, and report its state afterwards."""
        if not (resident := self._residents.get(number)):
            raise Ended("its process has ended")
        try:
            match action, arguments:
                case "execute", [sent]:
                    return wire.packed(
                        await resident.execute(await self._job(channel, sent), channel)
                    )
                case "connect", [kind, memory_bytes]:
                    report = partial(self._report, number, resident)
                    return await self._sessions.open(resident, report, kind, memory_bytes)
                case "save_files", [kind]:
                    return await resident.save_files(kind, channel.give)
                case "restore_files", []:
                    return await resident.restore_files(channel.chunks())
                case "digest_variables", [limits]:
                    return await resident.digest_variables(limits)
                case "save_variables", [limits, digests, most_bytes]:
                    return await resident.save_variables(channel.give, limits, digests, most_bytes)
                case "load_variables", [limits, env]:
                    return await resident.load_variables(channel.chunks(), limits, env)
                case "add_layer", [directory]:
                    return await resident.add_layer(await self._files.copy_of(directory))
                case "freeze", [rung, sent, life_s]:
                    return await self._freeze(resident, rung, sent, life_s)
                case "stop", [reason]:
                    return resident.stop(reason)
                case "close", [reason]:
                    return resident.close(reason)
                case "use_network", [access]:
                    return await resident.use_network(Network(access, self._proxy))
                case "imported", [modules]:
                    return await resident.imported(modules)
                case _:
                    raise ValueError(f"a workspace has no action {action}")
        finally:
            self._report(number, resident)

    async def _freeze(self, resident: Resident, rung: str, sent: bytes, life_s: float) -> Any:
        sandbox = with_workspaces(self._rungs[rung])
        lease = await sandbox.freeze(resident, await self._files.blueprint(sent), life_s)
        resident.close("it has become a branch point")
        with lease as parent:
            self._rungs.registry.keep_warm(lease.entry)  # until the front says otherwise
            return self._facts(rung, parent)

    def _report(self, number: int, resident: Resident) -> None:
        """Tell the front of a workspace's size, and forget the workspace if it has ended."""
        ended = None if resident.is_stopped else resident.ended  # its files are yet to be saved
        self._events.tell("resident", number, resident.memory_bytes, resident.file_bytes, ended)
        if ended:
            self._residents.pop(number, None)
            self._rungs.registry.release(resident)
