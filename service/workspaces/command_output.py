"""A command's output in the service: what is kept of it, and the streams that follow it."""

import asyncio
from collections import deque
from collections.abc import Callable

STREAMS = ("stdout", "stderr")
# With this much unsent to a follower, the command is made to wait, as for a full pipe.
_BACKLOG = 1 << 18


class Follower:
    """The output that one caller has yet to be sent."""

    def __init__(self, on_progress: Callable[[], None]) -> None:
        self._on_progress = on_progress
        self._unsent: deque[tuple[str, bytes] | None] = deque()
        self._unsent_bytes = 0
        self._has_news = asyncio.Event()

    @property
    def is_behind(self) -> bool:
        """Whether the command should wait for this caller."""
        return self._unsent_bytes > _BACKLOG

    def add(self, piece: tuple[str, bytes] | None) -> None:
        """Queue a stream's name and some of its output, or None for the end."""
        self._unsent.append(piece)
        self._unsent_bytes += _weight(piece)
        self._has_news.set()

    async def next(self) -> tuple[str, bytes] | None:
        """Wait for the next piece of output. Returns None once the command has ended."""
        while not self._unsent:
            self._has_news.clear()
            await self._has_news.wait()
        piece = self._unsent.popleft()
        self._unsent_bytes -= _weight(piece)
        self._on_progress()
        return piece


class KeptOutput:
    """Up to `limit` bytes of each stream: the first, or with `keeps_latest`, the last."""

    def __init__(self, limit: int, keeps_latest: bool) -> None:
        self.streams = {name: bytearray() for name in STREAMS}
        self.overflowed: set[str] = set()
        self._limit = limit
        self._keeps_latest = keeps_latest

    @property
    def size(self) -> int:
        """The bytes that are kept."""
        return sum(map(len, self.streams.values()))

    def add(self, stream: str, data: bytes) -> None:
        """Add output to one stream, and drop what is over the limit."""
        kept = self.streams[stream]
        kept += data
        if len(kept) > self._limit:
            self.overflowed.add(stream)
            if self._keeps_latest:
                del kept[: -self._limit]
            else:
                del kept[self._limit :]

    def cut_to(self, size: int) -> None:
        """Free all but the last `size` bytes of each stream."""
        for name, kept in self.streams.items():
            if len(kept) > size:
                self.overflowed.add(name)
                self.streams[name] = kept[len(kept) - size :]


def _weight(piece: tuple[str, bytes] | None) -> int:
    return len(piece[1]) + 100 if piece else 0  # a piece of one byte takes that much memory
