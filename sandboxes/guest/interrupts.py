"""Stopping a workspace's code without ending the workspace."""

from __future__ import annotations

import signal
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])

# Not SIGINT, whose handler is the code's own to set.
INTERRUPT = signal.SIGXCPU
_OWN_BUILTINS = globals()["__builtins__"]
_ALLOWED: list[CodeType] = []


def is_agents(frame: FrameType) -> bool:
    return frame.f_builtins is _OWN_BUILTINS


def allowed(function: F) -> F:
    """For a function of the agent's that runs the caller's code, and may be cut short with it."""
    _ALLOWED.append(function.__code__)
    return function


def listen() -> None:
    signal.signal(INTERRUPT, _interrupt)


def _interrupt(_: int, frame: FrameType | None) -> None:
    """The caller's code has no frame of ours beneath it, which is how it is told from the agent."""
    while frame and frame.f_back:
        if frame.f_code in _ALLOWED:
            raise KeyboardInterrupt
        frame = frame.f_back
    if frame and not is_agents(frame):
        raise KeyboardInterrupt
