"""Parses request bodies: small ones on the event loop, and large ones in a worker process.

A thread would not do, since Python's JSON parser lets no other thread run until it has finished.
"""

import asyncio
import pickle
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

from ...kg.core.workers import worker_environment
from .refusals import Refusal

T = TypeVar("T")

LARGE_BODY = 512 << 10  # the slowest body of this size takes some tens of milliseconds
_AT_ONCE = 2
_IDLE_S = 60


class _Worker:
    """A process that runs `parsing_worker`. It ends when its input is closed."""

    def __init__(self) -> None:
        command = [sys.executable, "-P", "-m", f"{__package__}.parsing_worker"]
        self._process = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=worker_environment(),
            start_new_session=True,  # so that Ctrl-C lets the requests under way finish
        )

    def is_alive(self) -> bool:
        return self._process.poll() is None

    def ask(self, question: object) -> Any:
        """Send a question and return the answer, blocking. Large bytes go without being copied.

        Only the worker's own code writes the pickle: what a caller sent is only data within it.
        """
        assert self._process.stdin and self._process.stdout
        pickle.dump(question, self._process.stdin)
        self._process.stdin.flush()
        return pickle.load(self._process.stdout)

    def end(self) -> None:
        """Kill the process, and have a thread wait for it."""
        self._process.kill()
        asyncio.get_running_loop().run_in_executor(None, self._close)

    def _close(self) -> None:
        with suppress(OSError), self._process:  # which closes its pipes, and waits
            pass


class Parser:
    """Calls the functions of `reading` on bodies, and keeps the workers for the large ones."""

    def __init__(self, max_code_bytes: int) -> None:
        self._max_code_bytes = max_code_bytes
        self._turns = asyncio.Semaphore(_AT_ONCE)
        self._idle: dict[_Worker, asyncio.TimerHandle] = {}

    async def parse(self, read: Callable[..., T], body: bytes, *arguments: object) -> T:
        """Return `read(body, *arguments)`, which may raise a Refusal.

        The result for a large body has been through `parsing_worker.compacted`.
        """
        if len(body) < LARGE_BODY:
            return read(body, *arguments)
        async with self._turns:
            worker = self._take()
            try:
                question = (read, body, arguments, self._max_code_bytes)
                refused, value = await asyncio.to_thread(worker.ask, question)
            except BaseException as cause:
                worker.end()
                if not isinstance(cause, (EOFError, BrokenPipeError, pickle.UnpicklingError)):
                    raise
                detail = "The process that was parsing the request ended, perhaps out of memory."
                raise Refusal("overloaded", detail, "Try again, or send less.") from None
            self._idle[worker] = asyncio.get_running_loop().call_later(_IDLE_S, self._end, worker)
        if refused:
            raise Refusal(*refused)
        return value

    def close(self) -> None:
        """End the idle workers."""
        for worker in list(self._idle):
            self._end(worker)

    def _take(self) -> _Worker:
        while self._idle:
            worker, timer = self._idle.popitem()
            timer.cancel()
            if worker.is_alive():
                return worker
            worker.end()
        return _Worker()

    def _end(self, worker: _Worker) -> None:
        self._idle.pop(worker).cancel()
        worker.end()
