"""A run that is followed as it goes. Frames are read only on demand, which is the back-pressure."""

from __future__ import annotations

import sys
from collections.abc import AsyncGenerator, AsyncIterator, Generator, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, suppress
from functools import partial
from typing import TYPE_CHECKING, Self

from .results import Result
from .wire.callbacks import CallbackRunner, Spawn
from .wire.websocket import CANCEL, Event, StreamedRun

if TYPE_CHECKING:
    from websockets.asyncio.client import ClientConnection as AsyncConnection
    from websockets.sync.client import ClientConnection


class Stream:
    """Yields each `Output`, and last the `Result`. The run starts when the first is asked for.

    Leaving a loop over it, or its `with` block, ends the run.
    """

    def __init__(self, run: StreamedRun, spawn: Spawn) -> None:
        self._run, self._spawn = run, spawn
        self._socket: ClientConnection | None = None
        self._events = self._follow()

    def cancel(self) -> None:
        """End the run, from any thread. The rest of its output and its `Result` still come."""
        self._run.is_cancelled = True
        self._send(CANCEL)

    def close(self) -> None:
        """End the run, and discard the rest of its output."""
        self._events.close()

    def __iter__(self) -> Iterator[Event]:
        yield from self._events  # which closes it, if the loop is left

    def __next__(self) -> Event:
        return next(self._events)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def _follow(self) -> Generator[Event, None, None]:
        """Connect, start the run, and yield its events."""
        from websockets.sync.client import connect

        run = self._run
        with ExitStack() as stack:
            with run.connecting():
                socket = stack.enter_context(_closing(connect(**run.connect_arguments())))
            # With no goodbye, whose answer would wait behind output that is never read.
            stack.callback(socket.close_socket)
            callbacks = CallbackRunner(run.functions, self._send, self._spawn)
            with run.connected(), closing(callbacks):
                socket.send(run.first_frame)
                self._socket = socket
                run.is_sent = True
                if run.is_cancelled:
                    self.cancel()
                while not isinstance(event := run.read(socket.recv(), callbacks), Result):
                    if event:
                        yield event
        yield event

    def _send(self, frame: str) -> None:
        from websockets.exceptions import ConnectionClosed

        if self._socket:
            with suppress(ConnectionClosed):  # the reader will find that out
                self._socket.send(frame)


@contextmanager
def _closing(connection: AbstractContextManager[ClientConnection]) -> Generator[ClientConnection]:
    """Close a connection afterwards, also as the program ends.

    From Python 3.14 the connection's thread cannot be waited for then.
    """
    try:
        with connection as socket:
            yield socket
    except RuntimeError:
        if sys.is_finalizing():
            raise GeneratorExit from None
        raise


class AsyncStream:
    """`Stream` for asyncio."""

    def __init__(self, run: StreamedRun) -> None:
        self._run = run
        self._socket: AsyncConnection | None = None
        self._events = self._follow()

    async def cancel(self) -> None:
        """End the run. The rest of its output and its `Result` still come."""
        self._run.is_cancelled = True
        await self._send(CANCEL)

    async def aclose(self) -> None:
        """End the run, and discard the rest of its output."""
        await self._events.aclose()

    async def __aiter__(self) -> AsyncIterator[Event]:
        try:
            async for event in self._events:
                yield event
        finally:
            await self.aclose()

    async def __anext__(self) -> Event:
        return await anext(self._events)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()

    async def _follow(self) -> AsyncGenerator[Event, None]:
        """Connect, start the run, and yield its events."""
        import asyncio

        from websockets.asyncio.client import connect

        run = self._run
        spawn = partial(asyncio.run_coroutine_threadsafe, loop=asyncio.get_running_loop())
        with run.connecting():
            socket = await connect(**run.connect_arguments())
        callbacks = CallbackRunner(run.functions, lambda frame: spawn(self._send(frame)), spawn)
        try:
            with run.connected():
                await socket.send(run.first_frame)
                self._socket = socket
                run.is_sent = True
                if run.is_cancelled:
                    await self.cancel()
                while not isinstance(event := run.read(await socket.recv(), callbacks), Result):
                    if event:
                        yield event
        finally:  # with nothing to await, so it is done even as the task or the loop ends
            callbacks.close()
            socket.transport.abort()
        yield event

    async def _send(self, frame: str) -> None:
        from websockets.exceptions import ConnectionClosed

        if self._socket:
            with suppress(ConnectionClosed):
                await self._socket.send(frame)
