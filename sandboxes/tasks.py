"""Tasks that may end with no one waiting for them."""

from __future__ import annotations

import asyncio
from typing import Any, TypeVar

F = TypeVar("F", bound=asyncio.Future[Any])


def unattended(task: F) -> F:
    """Return the task, set so that asyncio logs no failure that no one awaits."""
    task.add_done_callback(lambda done: done.cancelled() or done.exception())
    return task
