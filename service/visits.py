"""The requests that principals have under way, so that losing access ends those too."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from ..kg import Permission
from .problems import Refusal

Needs = tuple[Permission, ...]


class Visits:
    def __init__(self) -> None:
        self._tasks: dict[asyncio.Task[Any], tuple[str, Needs]] = {}

    @contextmanager
    def of(self, name: str, needs: Needs) -> Iterator[None]:
        task = asyncio.current_task()
        assert task
        self._tasks[task] = name, needs
        try:
            yield
        except asyncio.CancelledError:
            if task in self._tasks or task.uncancel():
                raise
            detail = f'Principal "{name}" lost its access while the request was under way.'
            raise Refusal(401, "access_ended", detail, "Ask the operator.") from None
        finally:
            self._tasks.pop(task, None)

    def end(self, has_lost: Callable[[str, Needs], bool]) -> None:
        """The request that made the change is let finish."""
        for task, visit in list(self._tasks.items()):
            if has_lost(*visit) and task is not asyncio.current_task():
                del self._tasks[task]
                task.cancel()
