"""The requests that principals have under way, so that losing access ends those too."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from ...kg import Permission, Principal
from ..schema.refusals import Refusal

AnyOf = tuple[Permission, ...]


class InFlightRequests:
    """The task of each request, with its principal and the permissions that admitted it."""

    def __init__(self) -> None:
        self._requests: dict[object, tuple[asyncio.Task[Any], Principal, AnyOf]] = {}

    @contextmanager
    def track(self, principal: Principal, needs: AnyOf) -> Iterator[None]:
        """Track the current task, and raise a Refusal in it if `cancel` picks it."""
        task = asyncio.current_task()
        assert task
        key = object()
        self._requests[key] = task, principal, needs
        try:
            yield
        except asyncio.CancelledError:
            if key in self._requests or task.uncancel():
                raise
            name = principal.name
            detail = f'Principal "{name}" lost its access while the request was under way.'
            raise Refusal("access_ended", detail, "Ask the operator.") from None
        finally:
            self._requests.pop(key, None)

    def cancel(self, has_lost_access: Callable[[Principal, AnyOf], bool]) -> None:
        """Cancel the requests that the predicate picks, except the one that made the change."""
        for key, (task, principal, needs) in list(self._requests.items()):
            if has_lost_access(principal, needs) and task is not asyncio.current_task():
                del self._requests[key]
                task.cancel()
