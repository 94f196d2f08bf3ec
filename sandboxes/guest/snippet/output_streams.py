"""A child's stdout and stderr, which write at once, and buffer only during a flood of output.

Writing at once keeps output in order with a subprocess's, streams it promptly, and saves it from a
kill. But it takes a system call for each piece of a `print`, at six times Python's cost. So the
writes are counted, and a long, quick series of them starts a *period* of buffering:

- The streams buffer as Python's do.
- The functions of `os` that could overtake or lose the buffered output flush it first.
- A thread ends the period after 50 ms. If the flood goes on, another period soon starts.

Counting runs no Python code, whose frames would show to a tracer and use up the recursion limit.
"""

from __future__ import annotations

import _thread
import os
import signal
import sys
from _thread import allocate_lock, start_new_thread
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from io import BufferedWriter, FileIO, TextIOWrapper
from itertools import cycle, repeat
from operator import itemgetter
from os import F_OK, access, environ, getpid
from time import monotonic, sleep
from types import BuiltinFunctionType
from typing import Any

from ...jail import retries
from .. import cpython

Write = Callable[[Any], int]

_BUFFER_BYTES = 8192
_WRITES_A_CHECK = 256
# A flood is this many checks in a row, each soon after the last: about 4,000 writes.
_CHECKS_IN_A_FLOOD = 16
_SOON_S = 0.2
_PERIOD_S = 0.05
# `subprocess` and `multiprocessing` call `pipe` before they start a program.
_FLUSH_BEFORE = (
    *("write", "writev", "sendfile", "dup2", "close", "pipe", "system", "execv", "execve"),
    *("posix_spawn", "posix_spawnp", "_exit", "abort", "kill", "killpg"),
)
_RECURRING_SIGNALS = ("SIGALRM", "SIGVTALRM", "SIGPROF", "SIGCHLD", "SIGUSR1", "SIGUSR2")
_NEVER = object()


def _results_of(function: Callable[[], Any]) -> Iterator[Any]:
    """Return an endless iterator that calls `function` for each item."""
    return iter(function, _NEVER)


def _choose(
    conditions: Iterator[bool], if_true: Iterator[Write], if_false: Iterator[Write]
) -> Iterator[Write]:
    """Return `next(if_true if each else if_false) for each in conditions`, made of C functions."""
    return map(next, map({True: if_true, False: if_false}.__getitem__, conditions))


def _is_traced() -> Iterator[bool]:
    """Return an endless iterator of whether a tracer or profiler is on."""
    return map(any, zip(_results_of(sys.gettrace), _results_of(sys.getprofile), strict=False))


def _raw_writes(raw: FileIO) -> Iterator[Write]:
    """Return an endless iterator of the function that writes to `raw`.

    A signal can cut a write to a pipe short, and a text stream then drops the rest. So a program
    that handles one of the signals that it could go on after gets a loop, though that is Python.
    """

    def write_whole(data: Any) -> int:
        view = memoryview(data).cast("B")
        done = 0
        while done < len(view):
            done += raw.write(view[done:]) or 0
        return done

    numbers = [getattr(signal, name) for name in _RECURRING_SIGNALS]
    handled = [map(callable, map(cpython.signal_handler, repeat(each))) for each in numbers]
    careful = _choose(_is_traced(), repeat(raw.write), repeat(write_whole))
    return _choose(map(any, zip(*handled, strict=False)), careful, repeat(raw.write))


class _Stream:
    """One standard stream, made of Python's usual layers, with the buffer's `write` replaced.

    That attribute takes from an iterator the function for each write. Taking every 256th of them
    calls `on_check`.
    """

    def __init__(self, name: str, on_check: Callable[[], None]) -> None:
        unbuffered = getattr(sys, name)
        encoding, errors = unbuffered.encoding, unbuffered.errors
        raw = unbuffered.detach()
        self._buffer = BufferedWriter(raw, _BUFFER_BYTES)
        self._text = TextIOWrapper(
            self._buffer, encoding, errors, "\n", name == "stderr", write_through=True
        )
        vars(self._text)["mode"] = "w"
        self._on_check = on_check
        self._buffered = staticmethod(self._buffer.write)
        # Flushing first keeps the order, if a period ends in the midst of a write.
        flushes = _results_of(self._buffer.flush)
        self._direct = map(itemgetter(1), zip(flushes, _raw_writes(raw), strict=False))
        checked = _choose(_is_traced(), self._direct, _results_of(self._check))
        writes = map(next, cycle([self._direct] * (_WRITES_A_CHECK - 1) + [checked]))
        self._counted = property(partial(next, writes))
        # To call an object, Python reads `__call__` from its class, and that may be a property.
        self._write_class: Any = type("write", (), {"__call__": self._counted})
        vars(self._buffer)["write"] = self._write_class()
        setattr(sys, name, self._text)
        setattr(sys, f"__{name}__", self._text)

    def _check(self) -> Write:
        self._on_check()
        return next(self._direct)

    def start_buffering(self) -> None:
        """Hold what is written, as Python does."""
        self._write_class.__call__ = self._buffered
        _ignoring_failure(self._text.reconfigure, write_through=False)

    def stop_buffering(self) -> None:
        """Write what is held, and write at once from now on."""
        _ignoring_failure(self._text.reconfigure, write_through=True)
        _ignoring_failure(self._text.flush)
        self._write_class.__call__ = self._counted
        _ignoring_failure(self._buffer.flush)

    def flush(self) -> None:
        """Write what is held."""
        _ignoring_failure(self._text.flush)
        _ignoring_failure(self._buffer.flush)


def _ignoring_failure(method: Callable[..., object], **options: bool) -> None:
    """Call a stream's method, unless the program has closed or detached it, or is writing to it."""
    try:
        method(**options)
    except Exception as error:
        # Anything else was raised by the program's own signal handler, as an alarm's TimeoutError.
        if error.__traceback__ and error.__traceback__.tb_next:
            raise


def _must_flush_first(value: Any) -> bool:
    """Return whether a value is a function of `os` that could overtake or lose buffered output."""
    if type(value) is retries.Repeated:  # the jail's own stand-in, under Landlock alone
        value = value.__wrapped__
    is_builtin = type(value) is BuiltinFunctionType
    return is_builtin and value.__module__ == "posix" and value.__name__ in _FLUSH_BEFORE


class _FlushingFirst:
    """Stands in for a function of `os` during a period. It leaves no frame in a traceback."""

    def __init__(self, function: Any, streams: list[_Stream]) -> None:
        self.__wrapped__ = function
        self._streams = streams

    @property
    def __call__(self) -> Any:
        for stream in self._streams:
            stream.flush()
        return self.__wrapped__

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle as the function itself."""
        return itemgetter(0), ([self.__wrapped__],)


class _BufferingPeriod:
    """One period of buffering, and the thread that ends it."""

    def __init__(self, streams: list[_Stream]) -> None:
        self._streams = streams
        self._replaced: list[tuple[dict[str, Any], str, _FlushingFirst]] = []
        self._pid = getpid()
        self._thread_id = 0
        self._has_begun = allocate_lock()
        self._end_early = allocate_lock()
        self.is_over = True

    def begin(self) -> None:
        """Start buffering, unless the program has left no room for a thread."""
        self._end_early.acquire()
        with self._has_begun:
            try:
                start_new_thread(self._end_later, ())
            except RuntimeError:
                return
            self.is_over = False
            self._replace_functions()
            for stream in self._streams:
                stream.start_buffering()

    def end_now(self) -> None:
        """End the period, and wait until the kernel no longer lists its thread."""
        if getpid() != self._pid:  # a fork, which has no such thread
            return self._end()
        with suppress(RuntimeError):
            self._end_early.release()
        while not self.is_over or access(f"/proc/self/task/{self._thread_id}", F_OK):
            sleep(0.0002)

    def _end_later(self) -> None:
        """Wait for the period's time to pass, and end it. Signals are left to other threads."""
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        self._thread_id = _thread.get_native_id()  # which WASI lacks
        self._end_early.acquire(timeout=_PERIOD_S)
        with self._has_begun:
            self._end()

    def _end(self) -> None:
        try:
            for stream in self._streams:
                stream.stop_buffering()
            for namespace, name, stand_in in self._replaced:
                if namespace.get(name) is stand_in:
                    namespace[name] = stand_in.__wrapped__
        finally:
            self.is_over = True

    def _replace_functions(self) -> None:
        """Put stand-ins in `os`, and in `__main__` for what it has imported from there."""
        for module in ("os", "__main__"):
            namespace = getattr(sys.modules.get(module), "__dict__", {})
            for name, value in namespace.copy().items():
                if _must_flush_first(value):
                    stand_in = _FlushingFirst(value, self._streams)
                    self._replaced.append((namespace, name, stand_in))
                    namespace[name] = stand_in


class StandardStreams:
    """Tells a flood by the pace of its writes, and starts the periods."""

    def __init__(self) -> None:
        self._streams: list[_Stream] = []
        self._period: _BufferingPeriod | None = None
        self._checked_at = 0.0
        self._quick_checks = 0
        self._is_checking = allocate_lock()
        self._watches_forks = False

    def install(self) -> None:
        """Replace the streams of an interpreter that was started with `-u`."""
        self._streams = [_Stream(name, self._check) for name in ("stdout", "stderr")]

    def stop_buffering(self) -> None:
        """End any period, so that nothing is held and no thread of ours is left."""
        if period := self._period:
            period.end_now()
            self._period = None
            self._quick_checks = 0

    def _check(self) -> None:
        now = monotonic()
        self._quick_checks = self._quick_checks + 1 if now - self._checked_at < _SOON_S else 1
        self._checked_at = now
        if self._quick_checks >= _CHECKS_IN_A_FLOOD and self._is_checking.acquire(blocking=False):
            try:
                self._begin_period()
            finally:
                self._is_checking.release()

    def _begin_period(self) -> None:
        if (self._period and not self._period.is_over) or environ.get("PYTHONUNBUFFERED"):
            return
        if not self._watches_forks:
            self._watches_forks = True
            os.register_at_fork(before=self.stop_buffering, after_in_child=self.stop_buffering)
        self._period = _BufferingPeriod(self._streams)
        self._period.begin()


standard_streams = StandardStreams()
