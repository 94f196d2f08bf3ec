"""Calls to functions outside the jail, over a socket that goes straight to the service."""

from __future__ import annotations

import builtins
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from itertools import count
from os import getpid
from threading import Condition, Lock, Thread
from typing import Any

from ..system.frames import Frame, FrameError, encode, from_json
from ..system.sockets import Wire
from .values import to_json

_CLOSED = "the connection to the host has closed: the run is over, or a frame on it was not valid"
_LINGER_S = 0.05


class CallbackError(RuntimeError):
    """A callback failed with something other than a built-in exception, or could not be made."""


CallbackError.__module__ = "builtins"


class CallbackClient:
    """One job's socket for callbacks. Any waiting thread reads, and hands the others answers."""

    def __init__(self, fd: int) -> None:
        self._wire = Wire(fd)
        self._pid = getpid()
        self._ids = count()
        self._sending = Lock()
        self._changed = Condition()
        self._is_reading = False
        self._waiting: dict[int, Callable[[Frame], None]] = {}
        self._awaited = 0
        self._reader_thread: Thread | None = None
        self._closed_because: str | None = None

    def call(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Call a function of the host, wait, and return its value or raise its error."""
        answers: list[Frame] = []
        self._send(name, args, kwargs, answers.append)
        self._read_until(lambda: bool(answers))
        return return_or_raise(*answers[0])

    async def call_async(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Call a function of the host without blocking the event loop, and return its value."""
        loop = import_module("asyncio").get_running_loop()
        answer = loop.create_future()

        def deliver(frame: Frame) -> None:
            self._awaited -= 1
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(lambda: answer.done() or answer.set_result(frame))

        self._send(name, args, kwargs, deliver, is_awaited=True)
        return return_or_raise(*await answer)

    def close(self) -> None:
        """Close the socket and end the reader thread, so that a workspace is left with neither."""
        try:
            self._wire.socket.shutdown(2)
        except OSError:  # the code has closed it, and the number may be another file's by now
            self._wire.socket.detach()
            return
        if reader := self._reader_thread:
            with self._changed:
                self._closed_because = self._closed_because or _CLOSED
                self._changed.notify_all()
            reader.join()
        self._wire.close()

    def _send(
        self,
        name: str,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        deliver: Callable[[Frame], None],
        is_awaited: bool = False,
    ) -> None:
        """Send a call. `deliver` is later given its answer, by whichever thread reads that."""
        if getpid() != self._pid:
            raise CallbackError(f"{name} cannot be called from a forked process")
        id = next(self._ids)
        frame = encode({"op": "call", "id": id, "name": name}, to_json([args, kwargs], name))
        with self._changed:
            if self._closed_because:
                raise CallbackError(self._closed_because)
            self._waiting[id] = deliver
            if is_awaited:
                self._awaited += 1
                if self._reader_thread:
                    self._changed.notify_all()
                else:
                    self._reader_thread = Thread(target=self._read_while_awaited, daemon=True)
                    self._reader_thread.start()
        with suppress(OSError), self._sending:  # reading will find that it has closed
            self._wire.socket.sendall(frame)

    def _read_while_awaited(self) -> None:
        """Read answers, in the reader thread, for as long as a coroutine waits for one."""

        def is_done() -> bool:
            # It stays a moment, since starting a thread costs more than the next call would.
            self._changed.wait_for(lambda: self._awaited or self._closed_because, _LINGER_S)
            if not self._awaited:
                self._reader_thread = None
            return not self._awaited

        self._read_until(is_done)

    def _read_until(self, is_done: Callable[[], bool]) -> None:
        """Read and deliver answers, or wait while another thread does, until `is_done()`."""
        with self._changed:
            while not is_done():
                if self._is_reading:
                    self._changed.wait()
                    continue
                self._is_reading = True
                self._changed.release()
                try:
                    frame = self._wire.receive()
                except (EOFError, OSError, FrameError):
                    frame = {"op": "closed", "message": _CLOSED}, b""
                finally:
                    self._changed.acquire()
                    self._is_reading = False
                    self._changed.notify_all()
                self._deliver(frame)

    def _deliver(self, frame: Frame) -> None:
        """Pass an answer to the call that waits for it. `closed` fails all waiting calls."""
        message = frame[0]
        if message["op"] == "closed":
            self._closed_because = self._closed_because or message["message"]
            while self._waiting:
                _, deliver = self._waiting.popitem()
                deliver(({"error": "", "message": self._closed_because}, b""))
        elif deliver := self._waiting.pop(message["id"], None):
            deliver(frame)


def return_or_raise(message: dict[str, Any], blob: bytes) -> Any:
    """Return the value in a callback's answer, or raise the exception that it names."""
    if "error" not in message:
        return from_json(blob.decode())
    name, text = message["error"], message["message"]
    kind = getattr(builtins, name, None)
    if isinstance(kind, type) and issubclass(kind, Exception):
        try:
            error = kind(text)
        except TypeError:  # such as UnicodeDecodeError, which takes more than a message
            pass
        else:
            raise error
    raise CallbackError(f"{name}: {text}" if name else text)
