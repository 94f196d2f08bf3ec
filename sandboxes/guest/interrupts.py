"""Stopping a workspace's code without ending the workspace."""

from __future__ import annotations

import signal
from types import FrameType

# Not SIGINT, whose handler is the code's own to set.
INTERRUPT = signal.SIGXCPU
_OWN_BUILTINS = globals()["__builtins__"]


def is_agents(frame: FrameType) -> bool:
    return frame.f_builtins is _OWN_BUILTINS


def listen() -> None:
    signal.signal(INTERRUPT, _interrupt)


def _interrupt(_: int, frame: FrameType | None) -> None:
    """The caller's code has no frame of ours beneath it, which is how it is told from the agent."""
    while frame and frame.f_back:
        frame = frame.f_back
    if frame and not is_agents(frame):
        raise KeyboardInterrupt
