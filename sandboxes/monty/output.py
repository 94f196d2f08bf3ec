"""Collects a run's output, and streams it late so that the run can still move to another rung."""

from __future__ import annotations

import asyncio

from ..protocol import Channel, Job, SandboxResult

_HOLD_S = 0.1


class HeldOutput:
    """A run's capped output. Streaming starts after 0.1 s, or at the first callback."""

    def __init__(self, job: Job, channel: Channel, result: SandboxResult) -> None:
        self._job = job
        self._channel = channel
        self._result = result
        self.has_streamed = False
        self._held: list[tuple[str, bytes]] = []
        self._holding: asyncio.TimerHandle | None = None
        self._is_released = self._is_paused = self._is_closed = False

    def write(self, stream: str, text: str) -> None:
        """Add text to stdout or stderr, up to the cap, and queue it if the job streams."""
        data = text.encode()
        whole = getattr(self._result, stream)
        kept = data[: self._job.limits.output_bytes - len(whole)]
        self._result.truncated |= len(kept) < len(data)
        whole += kept
        if kept and self._job.stream:
            self._held.append((stream, kept))
            if self._is_released:
                self._pass_on()
            elif self._holding is None and not self._is_closed:
                self._holding = asyncio.get_running_loop().call_later(_HOLD_S, self.release)

    def release(self) -> None:
        """Stop holding output back."""
        self._is_released = True
        self._pass_on()

    def pause(self) -> None:
        """Stop streaming for now. The code goes on, since the cap bounds what can pile up."""
        self._is_paused = True

    def resume(self) -> None:
        """Stream again after `pause`."""
        self._is_paused = False
        if self._is_released:
            self._pass_on()

    def flush(self) -> None:
        """Give all queued output to the channel."""
        held, self._held = self._held, []
        for stream, data in held:
            self.has_streamed = True
            self._channel.output(stream, data)

    def close(self) -> None:
        """Stop streaming. From here on, only `flush` sends anything."""
        self._is_closed = True
        if self._holding:
            self._holding.cancel()

    def _pass_on(self) -> None:
        """Flush, unless paused or closed."""
        if not self._is_paused and not self._is_closed:
            self.flush()
