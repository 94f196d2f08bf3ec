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

_CLOSED = "the way to the host has closed: the run is over, or a frame on it was not valid"
_LINGER_S = 0.05


class CallbackError(RuntimeError):
    """A callback failed with something other than a built-in exception, or could not be made."""


CallbackError.__module__ = "builtins"


class Callbacks:
    """For one job. Whichever thread is waiting reads, and hands the others their answers."""

    def __init__(self, fd: int) -> None:
        self._wire = Wire(fd)
        self._pid = getpid()
        self._ids = count()
        self._sending = Lock()
        self._changed = Condition()
        self._is_reading = False
        self._waiting: dict[int, Callable[[Frame], None]] = {}
        self._awaited = 0
        self._pump: Thread | None = None
        self._broken: str | None = None

    def call(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        answers: list[Frame] = []
        self._send(name, args, kwargs, answers.append)
        self._read_until(lambda: bool(answers))
        return _outcome(*answers[0])

    async def call_async(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        loop = import_module("asyncio").get_running_loop()
        answer = loop.create_future()

        def deliver(frame: Frame) -> None:
            self._awaited -= 1
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(lambda: answer.done() or answer.set_result(frame))

        self._send(name, args, kwargs, deliver, is_awaited=True)
        return _outcome(*await answer)

    def close(self) -> None:
        """So that a workspace is left with no socket or thread of ours."""
        try:
            self._wire.socket.shutdown(2)
        except OSError:  # the code has closed it, and the number may be another file's by now
            self._wire.socket.detach()
            return
        if pump := self._pump:
            with self._changed:
                self._broken = self._broken or _CLOSED
                self._changed.notify_all()
            pump.join()
        self._wire.close()

    def _send(
        self,
        name: str,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        deliver: Callable[[Frame], None],
        is_awaited: bool = False,
    ) -> None:
        if getpid() != self._pid:
            raise CallbackError(f"{name} cannot be called from a forked process")
        id = next(self._ids)
        frame = encode({"op": "call", "id": id, "name": name}, to_json([args, kwargs], name))
        with self._changed:
            if self._broken:
                raise CallbackError(self._broken)
            self._waiting[id] = deliver
            self._awaited += is_awaited
            if is_awaited and self._pump:
                self._changed.notify_all()
            elif is_awaited:
                self._pump = Thread(target=self._read_for_the_loop, daemon=True)
                self._pump.start()
        try:
            with self._sending:
                self._wire.socket.sendall(frame)
        except OSError:  # reading will find that it has closed
            pass

    def _read_for_the_loop(self) -> None:
        def is_done() -> bool:
            # It stays a moment, since starting a thread costs more than the next call would.
            self._changed.wait_for(lambda: self._awaited or self._broken, _LINGER_S)
            if not self._awaited:
                self._pump = None
            return not self._awaited

        self._read_until(is_done)

    def _read_until(self, is_done: Callable[[], bool]) -> None:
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
                self._hand_out(frame)

    def _hand_out(self, frame: Frame) -> None:
        message = frame[0]
        if message["op"] == "closed":
            self._broken = self._broken or message["message"]
            while self._waiting:
                self._waiting.popitem()[1](({"error": "", "message": self._broken}, b""))
        elif deliver := self._waiting.pop(message["id"], None):
            deliver(frame)


def _outcome(message: dict[str, Any], blob: bytes) -> Any:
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
