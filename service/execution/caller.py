"""The interface of whoever waits for a run: a plain request, a stream or a batch."""

from ...sandboxes.protocol import Channel


class Caller(Channel):
    """A caller that only waits for the reply. A stream's also takes output and serves callbacks."""

    streams = False
    has_large_stack = False  # whether its run's stack may grow to the limit on memory

    def serves(self, name: str, has_helper: bool) -> bool | None:
        """Return whether the caller's callback of this name is async, or None if it has none."""
        return None

    def took_turn(self) -> None:
        """Handle the news that the run has left the queue. By default, do nothing."""
