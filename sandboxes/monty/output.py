"""A run's output: capped, and for a job that streams, held back while the run may yet move on."""

from __future__ import annotations

import asyncio

from ..protocol import Channel, Job, SandboxResult

_HOLD_S = 0.1


class Output:
    def __init__(self, job: Job, channel: Channel, result: SandboxResult) -> None:
        self._job, self._channel, self._result = job, channel, result
        self.has_streamed = False
        self._held: list[tuple[str, bytes]] = []
        self._holding: asyncio.TimerHandle | None = None
        self._is_released = self._is_paused = self._is_closed = False

    def write(self, stream: str, text: str) -> None:
        data, whole = text.encode(), getattr(self._result, stream)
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
        self._is_released = True
        self._pass_on()

    def pause(self) -> None:
        """The code goes on, since the cap bounds what can pile up."""
        self._is_paused = True

    def resume(self) -> None:
        self._is_paused = False
        if self._is_released:
            self._pass_on()

    def flush(self) -> None:
        held, self._held = self._held, []
        for stream, data in held:
            self.has_streamed = True
            self._channel.output(stream, data)

    def close(self) -> None:
        """From here on, only `flush` streams anything."""
        self._is_closed = True
        if self._holding:
            self._holding.cancel()

    def _pass_on(self) -> None:
        if not self._is_paused and not self._is_closed:
            self.flush()
