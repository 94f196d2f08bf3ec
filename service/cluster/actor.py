"""The actor on a node. It holds the execution layer as a single machine's service would."""

import asyncio
import itertools
import os
from collections import deque
from collections.abc import Iterator
from contextlib import AsyncExitStack, contextmanager
from dataclasses import replace
from functools import partial
from time import monotonic
from typing import Any

from ...sandboxes.forkable import ForkableSandbox, ParentHandle
from ...sandboxes.host import capacity
from ...sandboxes.host.scratch import Scratch
from ...sandboxes.protocol import (
    Job,
    NoSpace,
    NotStarted,
    Probe,
    SandboxFatalError,
    SandboxResult,
    Unfit,
)
from ...sandboxes.registry import Entry
from ...sandboxes.workspaces import Ended, Resident, WorkspaceSandbox
from ..operations.maintenance import Chore, give_back_memory, repeating
from ..operations.sweep import Sweep
from ..rungs import hosting
from ..rungs.health import Health
from ..rungs.interpreter import Guests
from ..settings import Settings, variable
from . import wire
from .events import THE_NODE, News, Relay
from .transfers import Hold
from .wire import Failure, NodeFacts, PackedJob, PackedResult, ParentFacts, RungState


class Host:
    """Ray calls `call` and `news`. Each `_on_…` is one kind of call, and is given its relay."""

    def __init__(self) -> None:
        self._news = News()
        self._calls: dict[int, tuple[asyncio.Task[Any], Relay]] = {}
        self._abandoned: deque[int] = deque(maxlen=256)  # before they had come
        self._residents: dict[int, Resident] = {}
        self._numbers = itertools.count()
        self._stack = AsyncExitStack()
        self._memory_bytes = capacity.memory_bytes()
        self._told: dict[str, RungState] = {}

    async def news(self) -> bytes:
        return await self._news.batch()

    async def call(self, sent: bytes) -> bytes:
        number, kind, arguments = wire.loads(sent)
        task, relay = asyncio.current_task(), Relay(self._news, number)
        assert task
        self._calls[number] = task, relay
        try:
            is_wanted = number not in self._abandoned
            answer = await getattr(self, f"_on_{kind}")(relay, *arguments) if is_wanted else None
        except asyncio.CancelledError:
            answer = Failure.of(SandboxFatalError("it was cancelled on its node"))
        except Exception as error:
            answer = Failure.of(error)
        finally:
            del self._calls[number]
        try:
            return wire.dumps((self._news.count, answer))
        except Exception as error:  # which Ray would give to the front as the node's own failure
            return wire.dumps((self._news.count, Failure.of(RuntimeError(repr(error)))))

    # What `Health` would write into the graph.

    def set_probe(self, rung: str, available: bool, *probe: Any) -> None:
        shown, fix, detail, modules = probe
        sandbox = self._rungs[rung] if rung in self._rungs.names else None
        state = RungState(
            Probe(available, shown, detail, fix, modules),
            self._health.hope(rung),
            sandbox.max_chain if isinstance(sandbox, ForkableSandbox) else 0,
            sandbox and sandbox.own_modules,
            tuple(sandbox.checks() if sandbox else ()),
        )
        if self._told.get(rung) != state:
            self._told[rung] = state
            self._news.tell("rung", rung, state)

    def set_reward(self, rung: str, value: float) -> None:
        """The front keeps its own, of the rung on all nodes."""

    # The node

    async def _on_start(self, _: Relay, given: dict[str, Any]) -> NodeFacts:
        """A variable that Ray was started with on this node overrides the front's setting."""
        settings = Settings.load(
            **{k: v for k, v in given.items() if variable(k) not in os.environ}
        )
        hosting.allow_more_descriptors()
        scratch, self._guests = Scratch(), Guests(settings.python)
        self._stack.callback(scratch.close)
        rungs = self._rungs = hosting.own_rungs(settings, scratch, owns_state=False)
        self._stack.push_async_callback(rungs.close)
        self._hold = Hold(scratch.path / "cargo", partial(self._news.ask, THE_NODE, "cargo"))
        registry, self._health = rungs.registry, Health(self, rungs)
        self._stack.push_async_callback(self._health.close)
        registry.on_added, registry.on_removed = self._added, self._removed
        registry.held_elsewhere = lambda: sum(r.memory_bytes for r in self._residents.values())
        self._health.take(await rungs.probe())
        for name in rungs.names if settings.prebuild else ():
            self._health.first_probe(name)
        self._sweep = Sweep(scratch, rungs, self._health)
        chores: dict[Chore, float] = {rungs.reap: 1, self._health.tend: 0.25}
        chores[self._follow_interpreter] = 1
        chores |= {self._sweep.everything: max(registry.max_age_s / 60, 1), give_back_memory: 5}
        await self._stack.enter_async_context(repeating(chores))
        interpreter = self._guests.interpreter
        limits = (*hosting.turns(settings), registry.capacity, registry.memory_bytes)
        return NodeFacts(interpreter.likeness(), tuple(interpreter.release), *limits)

    async def _on_stop(self, _: Relay) -> None:
        for resident in list(self._residents.values()):
            resident.close("the service stopped")
        await self._stack.aclose()

    async def _on_abandon(self, _: Relay, number: int) -> None:
        if number in self._calls:
            self._calls[number][0].cancel()
        else:
            self._abandoned.append(number)

    async def _on_steer(self, _: Relay, number: int, order: str, serial: int) -> None:
        if number in self._calls:
            self._calls[number][1].steer(order, serial)

    async def _on_answer(self, _: Relay, question: int, value: Any) -> None:
        self._news.answer(question, value)

    async def _on_probe(self, _: Relay, rung: str) -> None:
        await self._health.probe_unless_up(rung)

    async def _on_sweep(self, _: Relay) -> list[str]:
        swept = await self._sweep.everything()
        if swept.failures:
            raise SandboxFatalError("; ".join(map(": ".join, swept.failures.items())))
        return swept.removed

    async def _follow_interpreter(self) -> None:
        if self._guests.has_changed():
            self._health.take(await self._rungs.start_afresh())
            self._news.tell("interpreter", self._guests.interpreter.likeness())

    # Parents and runs

    async def _on_prepare(
        self, _: Relay, rung: str, sent: bytes, hash_seed: str | None, may_wait: bool
    ) -> tuple[ParentFacts, bool]:
        sandbox, snapshot = self._forking(rung), await self._hold.blueprint(sent)
        if not may_wait and (why := sandbox.delay(snapshot)):
            raise Unfit(why)
        with self._minding(rung, is_plain=snapshot.is_pure and not snapshot.layer):
            lease = await sandbox.borrow(sandbox.warm_spec(snapshot, hash_seed))
        with lease as parent:
            return self._facts(rung, parent), lease.waited

    async def _on_sample(self, _: Relay, rung: str, sent: bytes) -> ParentFacts:
        sandbox = self._forking(rung)
        return self._facts(rung, await sandbox.sample(await self._hold.blueprint(sent)))

    async def _on_execute(self, relay: Relay, rung: str, sent: PackedJob) -> PackedResult:
        job = await self._job(relay, sent)
        is_plain = job.snapshot.is_pure and not (job.snapshot.layer or job.files or job.env)
        with self._minding(rung, is_plain):
            try:
                result = await self._rungs[rung].execute(job, relay)
            except NotStarted as fault:
                if relay.has_started:  # whatever the rung says, it must not run again
                    raise SandboxFatalError(str(fault), SandboxResult()) from None
                raise
        self._health.succeeded(rung)
        return wire.packed(result)

    async def _on_end_parent(self, _: Relay, rung: str, key: str, reason: str) -> None:
        for entry in self._rungs.parents():
            if (entry.kind, entry.key) == (rung, key):
                self._rungs.registry.retire(entry, reason)

    async def _on_keep(self, _: Relay, keys: set[str]) -> None:
        for entry in self._rungs.parents():
            entry.keep_warm = entry.key in keys

    @contextmanager
    def _minding(self, rung: str, is_plain: bool) -> Iterator[None]:
        """A failure counts at once only if nothing of a caller's can have caused it."""
        try:
            yield
        except SandboxFatalError as fault:
            if not isinstance(fault, NoSpace):
                is_ours = is_plain and isinstance(fault, NotStarted)
                (self._health.failed if is_ours else self._health.suspect)(rung, str(fault))
            raise

    def _added(self, entry: Entry[Any]) -> None:
        if isinstance(entry.value, ParentHandle):
            self._news.tell("added", self._facts(entry.kind, entry.value))

    def _removed(self, entry: Entry[Any], reason: str) -> None:
        if isinstance(entry.value, ParentHandle):
            self._news.tell("removed", entry.key, reason)

    def _facts(self, rung: str, parent: ParentHandle) -> ParentFacts:
        spec, held = parent.spec, (parent.pid, parent.memory_bytes, parent.template_name)
        which = spec.key, self._hold.as_sent(spec.snapshot), spec.hash_seed
        return ParentFacts(rung, *which, *held, parent.modules, dict(parent.import_ms))

    def _forking(self, rung: str) -> ForkableSandbox[ParentHandle]:
        sandbox = self._rungs[rung]
        assert isinstance(sandbox, ForkableSandbox)
        return sandbox

    async def _job(self, relay: Relay, sent: PackedJob) -> Job:
        relay.streams = sent.job.stream
        if sent.job.limits.memory_bytes > self._memory_bytes:
            sent.job.limits = replace(sent.job.limits, memory_bytes=self._memory_bytes)
        return wire.unpack_job(sent, await self._hold.blueprint(sent.snapshot))

    # Workspaces

    async def _on_open(self, relay: Relay, rung: str, sent: PackedJob, life_s: float) -> Any:
        sandbox = self._rungs[rung]
        assert isinstance(sandbox, WorkspaceSandbox)
        if not self._rungs.registry.make_room(0):
            raise NotStarted("its memory budget is full")
        resident = await sandbox.open_workspace(await self._job(relay, sent), life_s)
        self._residents[number := next(self._numbers)] = resident
        resident.on_death = lambda _: self._report(number, resident)
        age_s = (
            None
            if resident.container_started_at is None
            else monotonic() - resident.container_started_at
        )
        return number, resident.memory_bytes, resident.file_bytes, age_s

    async def _on_resident(self, relay: Relay, number: int, action: str, *arguments: Any) -> Any:
        if not (resident := self._residents.get(number)):
            raise Ended("its process has ended")
        try:
            match action, arguments:
                case "execute", [sent]:
                    return wire.packed(await resident.execute(await self._job(relay, sent), relay))
                case "write", [path]:
                    return await resident.write(path, relay.chunks())
                case "add_layer", [directory]:
                    return await resident.add_layer(await self._hold.copy_of(directory))
                case "freeze", [rung, sent, life_s]:
                    return await self._freeze(resident, rung, sent, life_s)
                case "close", [reason]:
                    return resident.close(reason)
                case _:
                    return await getattr(resident, action)(*arguments)
        finally:
            self._report(number, resident)

    async def _freeze(self, resident: Resident, rung: str, sent: bytes, life_s: float) -> Any:
        sandbox = self._rungs[rung]
        assert isinstance(sandbox, WorkspaceSandbox)
        lease = await sandbox.freeze(resident, await self._hold.blueprint(sent), life_s)
        with lease as parent:
            lease.entry.keep_warm = True  # until the front says otherwise
            return self._facts(rung, parent)

    def _report(self, number: int, resident: Resident) -> None:
        held = resident.memory_bytes, resident.file_bytes
        self._news.tell("resident", number, *held, resident.ended)
        if resident.ended:
            self._residents.pop(number, None)
