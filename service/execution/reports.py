"""Puts the runs that have ended into the log and the metrics, several at a time."""

import asyncio
import logging
import time
from typing import Any

from ..logs import several
from ..schema.replies import Timings
from .metrics import Metrics

log = logging.getLogger(__name__)

_WITHIN_S = 0.1


class Reports:
    """Holds each run's report for a moment, so that no reply waits for it and one write has many.

    The audit log and the history do not come through here.
    """

    def __init__(self, metrics: Metrics) -> None:
        self._metrics = metrics
        self._held: list[tuple[float, dict[str, Any], Timings]] = []

    def add(self, facts: dict[str, Any], timings: Timings) -> None:
        """Queue a run's report. `facts` are the fields of its line in the log."""
        if not self._held:
            asyncio.get_running_loop().call_later(_WITHIN_S, self.flush)
        self._held.append((time.time(), facts, timings))

    def flush(self) -> None:
        """Report all that is queued."""
        held, self._held = self._held, []
        if held:
            log.info("run ended", extra=several([(moment, facts) for moment, facts, _ in held]))
            self._metrics.ran([(each["rung"], each["status"], times) for _, each, times in held])
