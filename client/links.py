"""The way to one service, which a client shares with its workspaces. With and without asyncio."""

import inspect
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Generator, Iterator, Mapping
from contextlib import aclosing, asynccontextmanager, closing, contextmanager
from typing import Any, TypeVar

import httpx

from . import calls, exchange
from .batches import Batch, Outcome, Part
from .bodies import own_functions
from .callbacks import SideLoop
from .calls import Call
from .errors import Refused
from .frames import Conversation
from .results import Output, Result
from .streams import AsyncStream, Stream

T = TypeVar("T")
Fields = Mapping[str, Any]
Listener = Callable[[str], object]


class Link:
    def __init__(self, url: str, token: str | None, timeout: float | None) -> None:
        self._url, self._side_loop = url, SideLoop()
        self._http = httpx.Client(**exchange.settings(url, token, timeout, httpx.HTTPTransport))

    def send(self, call: Call[T]) -> T:
        with exchange.translated_errors(self._url):
            response = self._http.send(exchange.request(self._http, call))
        return exchange.answer(call, response)

    @contextmanager
    def receiving(self, call: Call[Any]) -> Iterator[httpx.Response]:
        """A reply that is no refusal, with its body still to be read."""
        request = exchange.request(self._http, call)
        with (
            exchange.translated_errors(self._url),
            closing(self._http.send(request, stream=True)) as response,
        ):
            if not response.is_success:
                response.read()
                raise exchange.failure(response)
            yield response

    def stream(self, fields: Fields, workspace: str | None) -> Stream:
        return Stream(Conversation(self._http, fields, workspace), self._side_loop.spawn)

    def execute(
        self, fields: Fields, workspace: str | None, out: Listener | None, err: Listener | None
    ) -> Result:
        if _is_plain(fields, out, err):
            return self.send(calls.execute(fields, workspace))
        with self.stream(fields, workspace) as events:
            while isinstance(event := next(events), Output):
                _tell(event, out, err)
        return event

    def run_batch(self, batch: Batch) -> Generator[tuple[int, Outcome], None, None]:
        for step in batch:
            if not isinstance(step, Part):
                yield step
                continue
            try:
                with self.receiving(step.call()) as response:
                    yield from map(step.read, response.iter_lines())
                step.finish()
            except Refused as refusal:
                batch.take_back(step, refusal)

    def close(self) -> None:
        self._side_loop.close()
        self._http.close()


class AsyncLink:
    def __init__(self, url: str, token: str | None, timeout: float | None) -> None:
        settings = exchange.settings(url, token, timeout, httpx.AsyncHTTPTransport)
        self._url, self._http = url, httpx.AsyncClient(**settings)

    async def send(self, call: Call[T]) -> T:
        with exchange.translated_errors(self._url):
            response = await self._http.send(exchange.request(self._http, call))
        return exchange.answer(call, response)

    @asynccontextmanager
    async def receiving(self, call: Call[Any]) -> AsyncIterator[httpx.Response]:
        request = exchange.request(self._http, call)
        with exchange.translated_errors(self._url):
            async with aclosing(await self._http.send(request, stream=True)) as response:
                if not response.is_success:
                    await response.aread()
                    raise exchange.failure(response)
                yield response

    def stream(self, fields: Fields, workspace: str | None) -> AsyncStream:
        return AsyncStream(Conversation(self._http, fields, workspace))

    async def execute(
        self, fields: Fields, workspace: str | None, out: Listener | None, err: Listener | None
    ) -> Result:
        if _is_plain(fields, out, err):
            return await self.send(calls.execute(fields, workspace))
        async with self.stream(fields, workspace) as events:
            while isinstance(event := await anext(events), Output):
                if inspect.isawaitable(told := _tell(event, out, err)):
                    await told
        return event

    async def run_batch(self, batch: Batch) -> AsyncGenerator[tuple[int, Outcome], None]:
        for step in batch:
            if not isinstance(step, Part):
                yield step
                continue
            try:
                async with self.receiving(step.call()) as response:
                    async for line in response.aiter_lines():
                        yield step.read(line)
                step.finish()
            except Refused as refusal:
                batch.take_back(step, refusal)

    async def aclose(self) -> None:
        await self._http.aclose()


def _is_plain(fields: Fields, out: Listener | None, err: Listener | None) -> bool:
    """With no one to tell and nothing to serve, a POST on a kept connection is quicker."""
    return out is None and err is None and not own_functions(fields.get("callbacks"))


def _tell(output: Output, out: Listener | None, err: Listener | None) -> object:
    listener = out if output.stream == "stdout" else err
    return None if listener is None else listener(output.text)
