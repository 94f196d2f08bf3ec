"""The requests that principals have under way, so that losing access ends those too."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from ...kg import Permission
from ..schema.refusals import Refusal

Needs = tuple[Permission, ...]


class Visits:
    def __init__(self) -> None:
        self._visits: dict[object, tuple[asyncio.Task[Any], str, Needs]] = {}

    @contextmanager
    def of(self, name: str, needs: Needs) -> Iterator[None]:
        task = asyncio.current_task()
        assert task
        self._visits[key := object()] = task, name, needs
        try:
            yield
        except asyncio.CancelledError:
            if key in self._visits or task.uncancel():
                raise
            detail = f'Principal "{name}" lost its access while the request was under way.'
            raise Refusal("access_ended", detail, "Ask the operator.") from None
        finally:
            self._visits.pop(key, None)

    def end(self, has_lost: Callable[[str, Needs], bool]) -> None:
        """The request that made the change is let finish."""
        for key, (task, name, needs) in list(self._visits.items()):
            if has_lost(name, needs) and task is not asyncio.current_task():
                del self._visits[key]
                task.cancel()
