"""Runs the caller's own functions for a guest, each call on its own so that they overlap."""

from __future__ import annotations

import inspect
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from contextvars import copy_context
from functools import partial
from threading import Lock, Thread
from typing import TYPE_CHECKING, Any

from ..bodies import to_json

if TYPE_CHECKING:  # asyncio is slow to import, and only an async function needs it
    from asyncio import AbstractEventLoop
    from concurrent.futures import Future

Functions = Mapping[str, Callable[..., Any]]
Frame = Mapping[str, Any]
Spawn = Callable[[Coroutine[Any, Any, None]], "Future[None]"]

# The service's limit. A frame far beyond it would end the connection, and with it the run.
_LARGEST_ANSWER = 4 << 20
_LONGEST_MESSAGE = 10_000


def is_async(function: Callable[..., Any]) -> bool:
    """Say whether a function, or a callable object, is a coroutine function."""
    return any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))


class CallbackRunner:
    """Answers one run's callbacks. It uses `send` and `spawn` from any thread."""

    def __init__(self, functions: Functions, send: Callable[[str], object], spawn: Spawn) -> None:
        self._functions, self._send, self._spawn = functions, send, spawn
        self._awaited: set[Future[None]] = set()
        self._is_over = False

    def start(self, call: Frame) -> None:
        """Start the function that a `call` frame names. Its answer is sent when it ends."""
        name = call["name"]
        if (function := self._functions.get(name)) is None:
            missing = f'the service has no helper "{name}", and the caller gave no function for it'
            return self._reply(_failure(call, "", missing))
        work = partial(function, *call["args"], **call["kwargs"])
        if is_async(function):
            self._await(call, work)
        else:  # a daemon, since one that never returns must not keep the program alive
            Thread(target=copy_context().run, args=(self._run, call, work), daemon=True).start()

    def close(self) -> None:
        """Cancel the async calls under way, and drop the answers of those in threads."""
        self._is_over = True
        for future in self._awaited.copy():
            future.cancel()

    def _run(self, call: Frame, work: Callable[[], Any]) -> None:
        try:
            value = work()
        except BaseException as error:
            return self._reply(_raised(call, error))
        if inspect.isawaitable(value):  # as from a lambda around an async function
            self._await(call, lambda: value)
        else:
            self._reply(_returned(call, value))

    def _await(self, call: Frame, work: Callable[[], Awaitable[Any]]) -> None:
        async def answer() -> None:
            try:
                frame = _returned(call, await work())
            except BaseException as error:  # whatever it is, the guest is waiting to hear
                frame = _raised(call, error)
            self._reply(frame)

        if not self._is_over:
            future = self._spawn(answer())
            self._awaited.add(future)
            future.add_done_callback(self._awaited.discard)

    def _reply(self, frame: bytes) -> None:
        if not self._is_over:
            self._send(frame.decode())


class BackgroundLoop:
    """The event loop, in a thread, on which a blocking client runs async callbacks.

    There is one for each client, so that callbacks can keep their connections.
    """

    def __init__(self) -> None:
        self._lock = Lock()
        self._loop: AbstractEventLoop | None = None

    def spawn(self, coroutine: Coroutine[Any, Any, None]) -> Future[None]:
        """Run a coroutine on the loop, which starts on first use."""
        import asyncio

        with self._lock:
            if self._loop is None:
                self._loop = asyncio.new_event_loop()
                Thread(target=_serve, args=(self._loop,), daemon=True).start()
            return asyncio.run_coroutine_threadsafe(coroutine, self._loop)

    def close(self) -> None:
        """Stop the loop."""
        with self._lock:
            if loop := self._loop:
                loop.call_soon_threadsafe(loop.stop)
            self._loop = None


def _serve(loop: AbstractEventLoop) -> None:
    import asyncio

    with asyncio.Runner(loop_factory=lambda: loop):  # which cancels what is left, and closes it
        loop.run_forever()


def _returned(call: Frame, value: object) -> bytes:
    """Return the frame that gives the guest a callback's value, or says why it cannot be sent."""
    name = call["name"]
    try:
        text = to_json(value)
    except (TypeError, ValueError, RecursionError) as cause:
        return _failure(call, "TypeError", f"what {name} returned is not JSON: {cause}")
    if len(text) > _LARGEST_ANSWER:
        too_large = f"{name} returned {len(text)} bytes, and the limit is {_LARGEST_ANSWER}"
        return _failure(call, "ValueError", too_large)
    return b'{"type":"return","id":%d,"value":%b}' % (call["id"], text)


def _raised(call: Frame, error: BaseException) -> bytes:
    """Return the frame that raises a callback's exception in the guest."""
    # `str` of a KeyError adds quotes, and would add them again in the guest.
    said = error.args[0] if isinstance(error, KeyError) and error.args else error
    return _failure(call, type(error).__name__, str(said)[:_LONGEST_MESSAGE])


def _failure(call: Frame, kind: str, message: str) -> bytes:
    error = {"type": kind, "message": message}
    return to_json({"type": "return", "id": call["id"], "error": error})
