"""Raises KeyboardInterrupt in a workspace's code on the warden's signal, but never in the agent."""

from __future__ import annotations

from collections.abc import Callable
from signal import signal
from threading import current_thread, main_thread
from types import CodeType, FrameType
from typing import Any, TypeVar

from ..system.signals import INTERRUPT

F = TypeVar("F", bound=Callable[..., Any])

_OWN_BUILTINS = globals()["__builtins__"]
_INTERRUPTIBLE: list[CodeType] = []
_DELAYING: list[CodeType] = []
_delayed: list[type[BaseException]] = []
_accepts_one = False


def is_agent_frame(frame: FrameType) -> bool:
    """Return whether a frame runs the agent's code, which has builtins of its own."""
    return frame.f_builtins is _OWN_BUILTINS


def interruptible(function: F) -> F:
    """Mark a function of the agent that runs a caller's code, and may be cut short with it."""
    _INTERRUPTIBLE.append(function.__code__)
    return function


def delaying(function: F) -> F:
    """Mark a function during which an interrupt waits. Its caller then calls `raise_delayed`."""
    _DELAYING.append(function.__code__)
    return function


def raise_delayed() -> None:
    """Raise the interrupt that came during a `delaying` function, if there was one."""
    if _delayed and current_thread() is main_thread():
        raise _delayed.pop()


def install_handler() -> None:
    """Start handling the warden's interrupt signal."""
    signal(INTERRUPT, _on_interrupt)


def accept_one() -> None:
    """Let one interrupt through. The warden repeats its signal, which must not cut a clean-up."""
    global _accepts_one
    _accepts_one = True


def _on_interrupt(_: int, frame: FrameType | None) -> None:
    """Raise KeyboardInterrupt if a caller's code is running: it has no frame of ours beneath it."""
    global _accepts_one
    must_wait = frame is not None and frame.f_code in _DELAYING
    while frame and frame.f_back and frame.f_code not in _INTERRUPTIBLE:
        frame = frame.f_back
    if _accepts_one and frame and (frame.f_code in _INTERRUPTIBLE or not is_agent_frame(frame)):
        _accepts_one = False
        if not must_wait:
            raise KeyboardInterrupt
        _delayed[:] = [KeyboardInterrupt]
