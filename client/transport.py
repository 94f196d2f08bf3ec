"""Sends requests to one service, with and without asyncio. Workspaces share their client's."""

import inspect
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Generator, Iterator, Mapping
from contextlib import aclosing, asynccontextmanager, closing, contextmanager
from typing import Any, TypeVar

import httpx

from .bodies import own_functions
from .errors import Refused
from .results import Output, Result
from .streams import AsyncStream, Stream
from .wire import calls, http
from .wire.batches import Batch, Outcome, Part
from .wire.callbacks import BackgroundLoop
from .wire.calls import Call
from .wire.commands import StreamedCommand
from .wire.websocket import StreamedRun

T = TypeVar("T")
Fields = Mapping[str, Any]
Listener = Callable[[str], object]
OnStart = Callable[[calls.Json], object] | None


class Transport:
    """The blocking connection pool to a service."""

    def __init__(self, url: str, token: str | None, timeout: float | None) -> None:
        self._url = url
        self._background_loop = BackgroundLoop()
        self._http = httpx.Client(**http.settings(url, token, timeout, httpx.HTTPTransport))

    def send(self, call: Call[T]) -> T:
        """Send a request and return its parsed reply."""
        with http.translated_errors(self._url):
            response = self._http.send(http.request(self._http, call))
        return http.answer(call, response)

    @contextmanager
    def receiving(self, call: Call[Any]) -> Iterator[httpx.Response]:
        """Send a request, and yield its successful response with the body still unread."""
        request = http.request(self._http, call)
        with (
            http.translated_errors(self._url),
            closing(self._http.send(request, stream=True)) as response,
        ):
            if not response.is_success:
                response.read()
                raise http.failure(response)
            yield response

    def stream(self, fields: Fields, workspace: str | None) -> Stream:
        """Return a run over a WebSocket, which starts when it is first read."""
        return Stream(StreamedRun(self._http, fields, workspace), self._background_loop.spawn)

    def execute(
        self, fields: Fields, workspace: str | None, out: Listener | None, err: Listener | None
    ) -> Result:
        """Run a snippet to its end, over a WebSocket if it has listeners or own functions."""
        if _needs_no_stream(fields, out, err):
            return self.send(calls.execute(fields, workspace))
        return self.listen(self.stream(fields, workspace), out, err)

    def stream_command(self, fields: Fields, workspace: str, on_start: OnStart = None) -> Stream:
        """Return a command over a WebSocket, which connects when it is first read."""
        run = StreamedCommand(self._http, fields, workspace, on_start)
        return Stream(run, self._background_loop.spawn)

    def listen(self, events: Stream, out: Listener | None, err: Listener | None) -> Result:
        """Give a stream's output to the listeners, and return its result."""
        with events:
            while isinstance(event := next(events), Output):
                _notify(event, out, err)
        return event

    def run_batch(self, batch: Batch) -> Generator[tuple[int, Outcome], None, None]:
        """Send a batch part by part, and yield each item's index and outcome."""
        for step in batch:
            if not isinstance(step, Part):
                yield step
                continue
            try:
                with self.receiving(step.call()) as response:
                    yield from map(step.read, response.iter_lines())
                step.finish()
            except Refused as refusal:
                batch.retry_in_halves(step, refusal)

    def close(self) -> None:
        """Close the connections, and stop the loop that runs async callbacks."""
        self._background_loop.close()
        self._http.close()


class AsyncTransport:
    """`Transport` for asyncio."""

    def __init__(self, url: str, token: str | None, timeout: float | None) -> None:
        settings = http.settings(url, token, timeout, httpx.AsyncHTTPTransport)
        self._url = url
        self._http = httpx.AsyncClient(**settings)

    async def send(self, call: Call[T]) -> T:
        """Send a request and return its parsed reply."""
        with http.translated_errors(self._url):
            response = await self._http.send(http.request(self._http, call))
        return http.answer(call, response)

    @asynccontextmanager
    async def receiving(self, call: Call[Any]) -> AsyncIterator[httpx.Response]:
        """Send a request, and yield its successful response with the body still unread."""
        request = http.request(self._http, call)
        with http.translated_errors(self._url):
            async with aclosing(await self._http.send(request, stream=True)) as response:
                if not response.is_success:
                    await response.aread()
                    raise http.failure(response)
                yield response

    def stream(self, fields: Fields, workspace: str | None) -> AsyncStream:
        """Return a run over a WebSocket, which starts when it is first read."""
        return AsyncStream(StreamedRun(self._http, fields, workspace))

    async def execute(
        self, fields: Fields, workspace: str | None, out: Listener | None, err: Listener | None
    ) -> Result:
        """Run a snippet to its end, over a WebSocket if it has listeners or own functions."""
        if _needs_no_stream(fields, out, err):
            return await self.send(calls.execute(fields, workspace))
        return await self.listen(self.stream(fields, workspace), out, err)

    def stream_command(
        self, fields: Fields, workspace: str, on_start: OnStart = None
    ) -> AsyncStream:
        """Return a command over a WebSocket, which connects when it is first read."""
        return AsyncStream(StreamedCommand(self._http, fields, workspace, on_start))

    async def listen(
        self, events: AsyncStream, out: Listener | None, err: Listener | None
    ) -> Result:
        """Give a stream's output to the listeners, and return its result."""
        async with events:
            while isinstance(event := await anext(events), Output):
                if inspect.isawaitable(notified := _notify(event, out, err)):
                    await notified
        return event

    async def run_batch(self, batch: Batch) -> AsyncGenerator[tuple[int, Outcome], None]:
        """Send a batch part by part, and yield each item's index and outcome."""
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
                batch.retry_in_halves(step, refusal)

    async def aclose(self) -> None:
        """Close the connections."""
        await self._http.aclose()


def _needs_no_stream(fields: Fields, out: Listener | None, err: Listener | None) -> bool:
    """Say whether a run has no listener and no own function, and so can be a quicker POST."""
    return out is None and err is None and not own_functions(fields.get("callbacks"))


def _notify(output: Output, out: Listener | None, err: Listener | None) -> object:
    """Give output to its stream's listener, if there is one, and return what that returns."""
    listener = out if output.stream == "stdout" else err
    return None if listener is None else listener(output.text)
