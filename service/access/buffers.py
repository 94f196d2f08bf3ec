"""The budget for the bytes of requests and replies that the service holds in memory."""

import asyncio
from collections import Counter
from dataclasses import dataclass

from ...kg import Principal
from ..schema.refusals import Refusal

UNCOUNTED_BYTES = 64 << 10  # what any connection may hold
_WAIT_S = 60


@dataclass(eq=False)
class Holding:
    """The bytes that one request or connection is charged for."""

    owner: str = ""
    size: int = 0


class Buffers:
    """Counts what callers have made the service hold, and holds back large bodies past a limit."""

    def __init__(self, most_bytes: int) -> None:
        self._most_bytes = most_bytes
        self._held: Counter[str] = Counter()
        self._waiting = 0
        self._freed = asyncio.Event()

    @property
    def is_short(self) -> bool:
        """Whether the budget is passed, or a request is waiting for room in it."""
        return self._waiting > 0 or self._held.total() > self._most_bytes

    def has_room(self, holding: Holding, size: int, principal: Principal | None = None) -> bool:
        """Return whether a holding may grow by `size`. A team leaves half to the others.

        One that is alone always may, so that a small budget does not refuse a legal request.
        """
        total, own = self._held.total(), self._held[holding.owner]
        is_limited = principal and principal.team and own > holding.size
        if is_limited and own + size > self._most_bytes // 2:
            return False
        return total == holding.size or total + size <= self._most_bytes

    async def reserve(self, holding: Holding, size: int, principal: Principal) -> None:
        """Wait for room for `size` more bytes and charge them, or refuse if none comes in time."""
        self._waiting += 1
        try:
            async with asyncio.timeout(_WAIT_S):
                while not self.has_room(holding, size, principal):
                    self._freed.clear()
                    await self._freed.wait()
        except TimeoutError:
            detail = "The service holds as many large requests and replies as it may."
            fix = "Send fewer at once, or have WARMGRAPH_MAX_BUFFERED_BYTES raised."
            raise Refusal("overloaded", detail, fix) from None
        finally:
            self._waiting -= 1
        self.charge(holding, size)

    def charge(self, holding: Holding, size: int) -> None:
        """Count bytes that are in memory already, or with a negative size give some back."""
        holding.size += size
        self._held[holding.owner] += size
        if size < 0:
            self._freed.set()

    def release(self, holding: Holding) -> None:
        """Give back all that a holding is charged for."""
        self.charge(holding, -holding.size)
