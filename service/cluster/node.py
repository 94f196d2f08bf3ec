"""The front's end of one node's actor: calls to it, and the events that it sends."""

import asyncio
import itertools
import json
import logging
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Protocol

from ...sandboxes.agent.callbacks import as_answer, as_host_error
from ...sandboxes.protocol import Channel, NotStarted, SandboxFatalError, SandboxResult, Unfit
from ...sandboxes.tasks import unattended
from ...sandboxes.workspaces import Sink
from ..execution.queue import most_quick
from . import wire
from .events import THE_NODE
from .outbox import Outbox
from .transfers import FileSender
from .wire import Failure, NodeFacts, PackedJob, PackedResult, RungState

log = logging.getLogger(__name__)

_MOST_GROUPED_BYTES = 64 << 10  # of one call


class Actor(Protocol):
    """The link to a `NodeActor`. Each method raises ConnectionError once that is out of reach."""

    def call(self, sent: bytes) -> Awaitable[bytes]: ...

    def post(self, group: bytes) -> Awaitable[object]: ...

    def events(self) -> Awaitable[bytes]: ...

    def kill(self) -> None: ...


class NodeLost(NotStarted):
    """The node is gone. Once a job has been sent, `Node.run` raises a fault in place of this."""


class _Call:
    """The front's state for one call to a node. For a run, it is also the `Controls`."""

    def __init__(self, node: "Node", number: int) -> None:
        self._node, self.number = node, number
        self.channel = Channel()
        self.chunks: AsyncIterator[bytes] | None = None
        self.sink: Sink | None = None
        self.so_far = SandboxResult()
        self.answering: set[asyncio.Task[Any]] = set()
        self.is_asleep = self._is_paused = False

    def handle_event(self, event: list[Any]) -> None:
        """Pass an event from the node's `FrontChannel` on to the caller's channel."""
        match event:
            case ["started"]:
                self.started()
            case ["sleeping", asleep]:
                self.sleeping(asleep)
            case ["waiting for memory", is_waiting]:
                # It frees its turn, but still counts in the node's load, which steers others away.
                self.channel.sleeping(is_waiting)
            case ["output", stream, data]:
                self.output(stream, data)

    def started(self) -> None:
        self.channel.started(self)

    def sleeping(self, asleep: bool) -> None:
        self._node.count_asleep(int(asleep) - int(self.is_asleep))
        self.is_asleep = asleep
        self.channel.sleeping(asleep)
        self._node.offer_room()

    def output(self, stream: str, data: bytes) -> None:
        kept = self.so_far.stdout if stream == "stdout" else self.so_far.stderr
        kept.extend(data)
        self.channel.output(stream, data)

    async def callback(self, name: str, asked: str) -> str:
        """Serve a guest's callback. The arguments and the answer are JSON."""
        try:
            return as_answer(name, await self.channel.call(name, *json.loads(asked)))
        except BaseException as error:  # a helper's SystemExit must not stop the service
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            raise as_host_error(error) from None

    async def chunk(self, given: bytes | None = None) -> bytes | None:
        """Take a chunk of a save; or return the next chunk of one, or None at its end."""
        if given is not None:
            assert self.sink
            return await self.sink(given)
        assert self.chunks
        return await anext(self.chunks, None)

    def pause(self) -> None:
        if not self._is_paused:
            self._is_paused = True
            self._node.steer(self.number, "pause")

    def resume(self) -> None:
        if self._is_paused:
            self._is_paused = False
            self._node.steer(self.number, "resume")

    def cancel(self) -> None:
        self._node.steer(self.number, "cancel")


class Node:
    """One node as the front sees it: its rungs, its load and the calls under way."""

    facts: NodeFacts  # once it has started

    def __init__(
        self, name: str, id: str, actor: Actor, scratch: Path, on_event: Callable[..., None]
    ) -> None:
        self.name, self.id, self._actor = name, id, actor
        self.rungs: dict[str, RungState] = {}
        self.residents: dict[int, Any] = {}
        self.running = self.asleep = 0
        self.lost: str | None = None
        self._on_event = on_event  # called with this node, the kind of event and its values
        self._sender = FileSender(scratch)
        self._outbox = Outbox(actor.post, self.lose)
        self._waiting_for_room: deque[asyncio.Future[None]] = deque()
        self._numbers = itertools.count(THE_NODE + 1)
        self._calls: dict[int, _Call] = {}
        self._events_handled = 0
        self._has_events = asyncio.Event()
        self._tasks: set[asyncio.Task[Any]] = set()

    @property
    def load(self) -> float:
        """Runs awake for each core. Open workspaces count for a little."""
        return (self.running - self.asleep + len(self.residents) / 8) / self.facts.cpus

    @property
    def is_full(self) -> bool:
        """Whether another run would have to wait."""
        most_awake = most_quick(self.facts.most_busy)
        return self.running - self.asleep >= most_awake or self.running >= self.facts.most_running

    def count_asleep(self, change: int) -> None:
        """Add to the number of runs that are asleep."""
        self.asleep += change

    @contextmanager
    def reserving(self) -> Iterator[None]:
        """Count one more run in the node's load, until the block ends."""
        self.running += 1
        try:
            yield
        finally:
            self.running -= 1

    def want_room(self, woken: asyncio.Future[None]) -> None:
        """Have `woken` completed when this node has room, after those that asked before."""
        while self._waiting_for_room and self._waiting_for_room[0].done():
            self._waiting_for_room.popleft()
        self._waiting_for_room.append(woken)

    def offer_room(self) -> None:
        """Wake one run that waits for room, if there is some."""
        while self._waiting_for_room and not self.is_full:
            if not (woken := self._waiting_for_room.popleft()).done():
                return woken.set_result(None)

    def available_rungs(self) -> list[str]:
        """Return the names of the rungs that are up on this node."""
        return [name for name, state in self.rungs.items() if state.probe.available]

    async def start(self, settings: dict[str, Any]) -> None:
        """Start the node's rungs with these settings, and listen to its events."""
        self.in_background(self._listen())
        self.facts = await self.ask("start", settings)

    async def ask(self, kind: str, *arguments: Any, call: _Call | None = None) -> Any:
        """Call the actor's handler of this kind, and return its answer.

        Cancelling this cancels the node's work too.
        """
        call = call or self.new_call()
        if self.lost:
            raise NodeLost(self.lost)
        self._calls[call.number] = call
        try:
            sent = wire.dumps((call.number, kind, arguments))
            told, answer = wire.loads(await self._send(call.number, sent))
            while self._events_handled < told and not self.lost:  # such as a run's last output
                await self._has_events.wait()
        except ConnectionError as cause:
            self.lose(str(cause))
            raise NodeLost(self.lost or "") from None
        except asyncio.CancelledError:
            self.tell("abandon", call.number)
            raise
        finally:
            del self._calls[call.number]
            self.asleep -= call.is_asleep
            for task in call.answering:
                task.cancel()
        if self.lost and not isinstance(answer, PackedResult):  # what it names has gone too
            raise NodeLost(self.lost)
        if isinstance(answer, Failure):
            raise answer.error()
        return answer

    async def run(
        self, channel: Channel, kind: str, target: str | int, sent: PackedJob
    ) -> SandboxResult:
        """Send a job to a rung or a workspace, and return its result.

        From the moment that it is sent, it may have started.
        """
        call = self.new_call()
        if self.lost:
            raise NodeLost(self.lost)
        call.channel = channel
        call.so_far.node = self.name
        if not sent.job.stream:  # no one is waiting to handle_event of the true start
            call.started()
        self.running += 1
        try:
            result = wire.unpacked(await self.ask(kind, target, sent, call=call))
        except NodeLost as loss:
            raise SandboxFatalError(str(loss), call.so_far) from None
        except NotStarted:
            channel.did_not_start()
            raise
        except (SandboxFatalError, Unfit) as fault:
            if so_far := fault.result if isinstance(fault, Unfit) else fault.partial:
                so_far.node = self.name
            raise
        finally:
            self.running -= 1
            self.offer_room()
        result.node = self.name
        return result

    def new_call(self) -> _Call:
        """Return the state for one call, with a number of its own."""
        return _Call(self, next(self._numbers))

    def tell(self, kind: str, *arguments: Any) -> None:
        """Call the actor's handler of this kind, without waiting for the answer."""
        if not self.lost:
            self.in_background(self.ask(kind, *arguments))

    def steer(self, number: int, order: str) -> None:
        """Send a run the order `pause`, `resume` or `cancel`."""
        self.tell("steer", number, order, next(self._numbers))

    def answer_with(self, question: int, work: Awaitable[Any]) -> None:
        """Answer one of the node's own questions with the outcome of `work`."""
        self.in_background(self._answer(question, work))

    def lose(self, reason: str) -> None:
        """Give the node up, and kill its actor, which could otherwise go on with our runs."""
        if not self.lost:
            self.lost = f"its node {self.name} is gone ({reason})"
            self._actor.kill()
            self._outbox.close(reason)
            self._has_events.set()
            self._on_event(self, "lost")

    def in_background(self, work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        """Run work in a task that is kept until it ends."""
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)
        unattended(task)
        return task

    def _send(self, number: int, sent: bytes) -> Awaitable[bytes]:
        """Send a call: at once while the node has an idle core, and otherwise with others."""
        may_wait = self.running and self.load > 1 and len(sent) <= _MOST_GROUPED_BYTES
        if may_wait or self._outbox.is_sending:  # no call may pass another
            return self._outbox.call(number, sent)
        return self._actor.call(sent)

    async def _listen(self) -> None:
        try:
            while not self.lost:
                batch = wire.loads(await self._actor.events())
                for item in batch if not self.lost else ():
                    self._handle_event(*item)
                self._events_handled += len(batch)
                self._has_events.set()
                self._has_events.clear()
        except ConnectionError as cause:
            self.lose(str(cause))
        except Exception:
            log.exception("the events of node %s could not be followed", self.name)
            self.lose("its events could not be followed")

    def _handle_event(self, kind: str, *facts: Any) -> None:
        """Act on one event from the node."""
        match kind, facts:
            case "answer", [number, pickled]:
                self._outbox.answer(number, pickled)
            case "call", [number, *event]:
                if call := self._calls.get(number):
                    call.handle_event(event)
            case "question", [number, question, what, arguments]:
                if what in ("judge", "note"):
                    self._on_event(self, what, question, *arguments)
                elif number == THE_NODE:
                    self.answer_with(question, self._sender.chunk(*arguments))
                elif call := self._calls.get(number):
                    work = (call.callback if what == "callback" else call.chunk)(*arguments)
                    answering = self._answer(question, work)
                    call.answering.add(task := self.in_background(answering))
                    task.add_done_callback(call.answering.discard)
            case "resident", [number, *state]:
                if resident := self.residents.get(number):
                    resident.handle_event(*state)
            case "pip", [number]:
                if resident := self.residents.get(number):
                    resident.on_pip()
            case "interpreter_lost", [number, reason]:
                if resident := self.residents.get(number):
                    resident.on_loss(reason)
            case "rung", [name, state]:
                self.rungs[name] = state
                self._on_event(self, "changed")
            case "interpreter", [fingerprint, distributions]:
                self.facts = self.facts._replace(
                    fingerprint=fingerprint, distributions=distributions
                )
                self._on_event(self, "changed")
            case _:
                self._on_event(self, kind, *facts)

    async def _answer(self, question: int, work: Awaitable[Any]) -> None:
        """Send the outcome of `work` as the answer to a node's question."""
        try:
            value = await work
        except Exception as error:
            value = Failure.of(error)
        self.tell("answer", question, value)
