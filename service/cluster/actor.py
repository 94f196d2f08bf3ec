"""The actor on a node: it starts the node's rungs, and passes each call to its handler."""

import asyncio
import os
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from functools import partial
from typing import Any

from ...sandboxes.egress.proxy import Proxy
from ...sandboxes.host import capacity
from ...sandboxes.host.scratch import Scratch
from ...sandboxes.protocol import (
    Probe,
    SandboxFatalError,
)
from ..operations.maintenance import Chore, give_back_memory, repeating
from ..operations.sweep import Sweep
from ..rungs import hosting
from ..rungs.health import Health
from ..rungs.interpreter import GuestPython
from ..settings import Settings, variable
from . import wire
from .events import THE_NODE, EventQueue, FrontChannel
from .network import FrontGatekeeper
from .node_jobs import NodeJobs
from .node_workspaces import NodeWorkspaces
from .transfers import NodeFiles
from .wire import Failure, NodeFacts, RungState


class NodeActor:
    """Serves the front's calls on one node. Ray calls only `call`, `post` and `events`."""

    def __init__(self) -> None:
        self._events = EventQueue()
        self._calls: dict[int, tuple[asyncio.Task[Any], FrontChannel]] = {}
        self._abandoned: deque[int] = deque(maxlen=256)  # calls cancelled before they came
        self._stack = AsyncExitStack()
        self._posted: set[asyncio.Task[None]] = set()
        self._told: dict[str, RungState] = {}
        # Those for jobs and workspaces are added by `start`.
        self._handlers: dict[str, Callable[..., Awaitable[Any]]] = {
            "start": self._on_start,
            "stop": self._on_stop,
            "abandon": self._on_abandon,
            "steer": self._on_steer,
            "answer": self._on_answer,
            "judge_again": self._on_judge_again,
            "probe": self._on_probe,
            "sweep": self._on_sweep,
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

    # `HealthSink`: what a single machine's service would write into the graph.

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

    # Handlers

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
        files = NodeFiles(
            scratch.path / "files", partial(self._events.ask, THE_NODE, "files"), self._proxy
        )
        registry = rungs.registry
        self._health = Health(self, rungs)
        self._stack.push_async_callback(self._health.close)
        jobs = NodeJobs(rungs, self._health, files, self._proxy, self._events)
        registry.listeners.append(jobs)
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
        workspaces = NodeWorkspaces(rungs, jobs, files, self._proxy, self._events)
        self._stack.callback(workspaces.close)
        self._handlers |= {
            "prepare": jobs.prepare,
            "sample": jobs.sample,
            "execute": jobs.execute,
            "end_parent": jobs.end_parent,
            "keep_warm": jobs.keep_warm,
            "open": workspaces.open,
            "resident": workspaces.act,
            "call": workspaces.call,
            "session": workspaces.sessions.act,
        }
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
