"""The front's end of one node's actor: calls to it, and the news that it sends."""

import asyncio
import itertools
import json
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from pathlib import Path
from typing import Any, Protocol

from ...sandboxes.agent.callbacks import as_answer, as_host_error
from ...sandboxes.protocol import Channel, NotStarted, SandboxFatalError, SandboxResult, Unfit
from ...sandboxes.tasks import unattended
from . import wire
from .events import THE_NODE
from .transfers import Loader
from .wire import Failure, NodeFacts, PackedJob, PackedResult, RungState

log = logging.getLogger(__name__)


class Actor(Protocol):
    """Each method raises ConnectionError once the actor cannot be reached."""

    def call(self, sent: bytes) -> Awaitable[bytes]: ...

    def news(self) -> Awaitable[bytes]: ...

    def kill(self) -> None: ...


class NodeLost(NotStarted):
    """A job that was already sent may have started, so `Node.run` raises a fault in its place."""


class _Call:
    """What the node may tell or ask in the course of one call. It is also a run's controls."""

    def __init__(self, node: "Node", number: int) -> None:
        self._node, self.number = node, number
        self.channel = Channel()
        self.chunks: AsyncIterator[bytes] | None = None
        self.so_far = SandboxResult()
        self.answering: set[asyncio.Task[Any]] = set()
        self.is_asleep = self._is_paused = False

    def started(self) -> None:
        self.channel.started(self)

    def sleeping(self, asleep: bool) -> None:
        self._node.asleep += asleep - self.is_asleep
        self.is_asleep = asleep
        self.channel.sleeping(asleep)

    def output(self, stream: str, data: bytes) -> None:
        getattr(self.so_far, stream).extend(data)
        self.channel.output(stream, data)

    async def callback(self, name: str, asked: str) -> str:
        try:
            return as_answer(name, await self.channel.call(name, *json.loads(asked)))
        except BaseException as error:  # a helper's SystemExit must not stop the service
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            raise as_host_error(error) from None

    async def chunk(self) -> bytes | None:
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
    facts: NodeFacts  # once it has started

    def __init__(self, name: str, id: str, actor: Actor, scratch: Path) -> None:
        self.name, self.id, self._actor = name, id, actor
        self.rungs: dict[str, RungState] = {}
        self.residents: dict[int, Any] = {}
        self.running = self.asleep = 0
        self.lost: str | None = None
        self.on_news: Callable[..., None] = lambda *_: None
        self._loader = Loader(scratch)
        self._numbers = itertools.count(THE_NODE + 1)
        self._calls: dict[int, _Call] = {}
        self._heard, self._has_news = 0, asyncio.Event()
        self._tasks: set[asyncio.Task[Any]] = set()

    @property
    def load(self) -> float:
        """1 when each of its cores has a run. Open workspaces count for a little."""
        return (self.running - self.asleep + len(self.residents) / 8) / self.facts.cpus

    @property
    def is_full(self) -> bool:
        most_awake = self.facts.most_awake + self.facts.cpus
        return self.running - self.asleep >= most_awake or self.running >= self.facts.most_running

    async def start(self, settings: dict[str, Any]) -> None:
        self.in_background(self._listen())
        self.facts = await self.ask("start", settings)

    async def ask(self, kind: str, *arguments: Any, call: _Call | None = None) -> Any:
        """Cancelling it cancels the node's work too."""
        call = call or self.new_call()
        if self.lost:
            raise NodeLost(self.lost)
        self._calls[call.number] = call
        try:
            sent = wire.dumps((call.number, kind, arguments))
            told, answer = wire.loads(await self._actor.call(sent))
            while self._heard < told and not self.lost:  # such as a run's last output
                await self._has_news.wait()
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
        if self.lost and not isinstance(answer, PackedResult):  # it is of what has been cleared up
            raise NodeLost(self.lost)
        if isinstance(answer, Failure):
            raise answer.error()
        return answer

    async def run(self, channel: Channel, *what: Any) -> SandboxResult:
        """The last of `what` is the job. From the moment it is sent, it may have started."""
        call, sent = self.new_call(), what[-1]
        assert isinstance(sent, PackedJob)
        if self.lost:
            raise NodeLost(self.lost)
        call.channel, call.so_far.node = channel, self.name
        if not sent.job.stream:  # no one is waiting to hear of the true start
            call.started()
        self.running += 1
        try:
            result = wire.unpacked(await self.ask(*what, call=call))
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
        result.node = self.name
        return result

    def new_call(self) -> _Call:
        return _Call(self, next(self._numbers))

    def tell(self, kind: str, *arguments: Any) -> None:
        """With no wait for the answer."""
        if not self.lost:
            self.in_background(self.ask(kind, *arguments))

    def steer(self, number: int, order: str) -> None:
        self.tell("steer", number, order, next(self._numbers))

    def lose(self, reason: str) -> None:
        """An actor that is only out of reach is killed too, or it could go on with our runs."""
        if not self.lost:
            self.lost = f"its node {self.name} is gone ({reason})"
            self._actor.kill()
            self._has_news.set()
            self.on_news(self, "lost")

    def in_background(self, work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)
        unattended(task)
        return task

    async def _listen(self) -> None:
        try:
            while not self.lost:
                batch = wire.loads(await self._actor.news())
                for item in batch if not self.lost else ():
                    self._hear(*item)
                self._heard += len(batch)
                self._has_news.set()
                self._has_news.clear()
        except ConnectionError as cause:
            self.lose(str(cause))
        except Exception:
            log.exception("the news of node %s could not be followed", self.name)
            self.lose("its news could not be followed")

    def _hear(self, kind: str, *facts: Any) -> None:
        match kind, facts:
            case "call", [number, what, *arguments]:
                if call := self._calls.get(number):
                    getattr(call, what)(*arguments)
            case "question", [number, question, what, arguments]:
                if number == THE_NODE:
                    self.in_background(self._answer(question, self._loader.chunk(*arguments)))
                elif call := self._calls.get(number):
                    answering = self._answer(question, getattr(call, what)(*arguments))
                    call.answering.add(task := self.in_background(answering))
                    task.add_done_callback(call.answering.discard)
            case "resident", [number, *state]:
                if resident := self.residents.get(number):
                    resident.hear(*state)
            case "rung", [name, state]:
                self.rungs[name] = state
                self.on_news(self, "changed")
            case "interpreter", [fingerprint]:
                self.facts = self.facts._replace(fingerprint=fingerprint)
                self.on_news(self, "changed")
            case _:
                self.on_news(self, kind, *facts)

    async def _answer(self, question: int, work: Awaitable[Any]) -> None:
        try:
            value = await work
        except Exception as error:
            value = Failure.of(error)
        self.tell("answer", question, value)
