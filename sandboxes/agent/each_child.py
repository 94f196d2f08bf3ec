"""Snapshots whose setup cannot be forked, and is done in each child while it waits for a job."""

from __future__ import annotations

from dataclasses import replace
from itertools import takewhile
from typing import TypedDict

from ..guest.system.messages.orders import SetUpFrame, WarmStep
from ..protocol import Limits
from . import orders


class EachChild(TypedDict):
    """What each child of a parent does, and the memory that it then holds. It is saved as JSON."""

    setup: SetUpFrame
    memory_bytes: int


def divide(
    steps: list[WarmStep], inherited: EachChild | None, memory_bytes: int | None, limits: Limits
) -> tuple[list[WarmStep], EachChild | None]:
    """Return the steps that a new parent does, and what is left for each of its children.

    `inherited` is what the children of its base do. `memory_bytes` is None unless its own setup has
    been tried, and could not be forked. Imports that are only preloaded are left out of a child's
    steps, since a run does those that it needs.
    """
    if memory_bytes is None and not inherited:
        return steps, None
    own = [step for step in steps if not step["is_hidden"]]
    in_child = inherited["setup"]["steps"] + own if inherited else own
    if memory_bytes is None and own:  # it may fail, or end the threads that its base left
        return in_child, None
    in_parent = [] if inherited else list(takewhile(lambda step: step["is_hidden"], steps))
    memory_bytes = max(memory_bytes or 0, inherited["memory_bytes"] if inherited else 0)
    silent = orders.limits_field(replace(limits, output_bytes=0, fetch_bytes=0))
    setup: SetUpFrame = {"op": "set_up", "steps": in_child, "limits": silent}
    return in_parent, {"setup": setup, "memory_bytes": memory_bytes}
