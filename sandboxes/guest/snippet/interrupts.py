"""Stopping a workspace's code without ending the workspace."""

from __future__ import annotations

import signal
from collections.abc import Callable
from importlib import import_module
from threading import current_thread, main_thread
from types import CodeType, FrameType
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])

# Not SIGINT, whose handler is the code's own to set.
INTERRUPT = signal.SIGXCPU
# Beneath `signal`, whose enums would cost each new process copies of many pages.
_native = import_module("_signal")
set_handler, DEFAULT = _native.signal, _native.SIG_DFL
_OWN_BUILTINS = globals()["__builtins__"]
_ALLOWED: list[CodeType] = []
_DELAYING: list[CodeType] = []
_delayed: list[type[BaseException]] = []
_is_heeded = False


def is_agents(frame: FrameType) -> bool:
    return frame.f_builtins is _OWN_BUILTINS


def allowed(function: F) -> F:
    """For a function of the agent's that runs the caller's code, and may be cut short with it."""
    _ALLOWED.append(function.__code__)
    return function


def delaying(function: F) -> F:
    """For one that must not be left half done. Its caller calls `catch_up` after it."""
    _DELAYING.append(function.__code__)
    return function


def catch_up() -> None:
    if _delayed and current_thread() is main_thread():
        raise _delayed.pop()


def listen() -> None:
    set_handler(INTERRUPT, _interrupt)


def heed_one() -> None:
    """Before each job. The warden repeats its signal, which must not cut a clean-up short."""
    global _is_heeded
    _is_heeded = True


def _interrupt(_: int, frame: FrameType | None) -> None:
    """The caller's code has no frame of ours beneath it, which is how it is told from the agent."""
    global _is_heeded
    must_wait = frame is not None and frame.f_code in _DELAYING
    while frame and frame.f_back and frame.f_code not in _ALLOWED:
        frame = frame.f_back
    if _is_heeded and frame and (frame.f_code in _ALLOWED or not is_agents(frame)):
        _is_heeded = False
        if not must_wait:
            raise KeyboardInterrupt
        _delayed[:] = [KeyboardInterrupt]
