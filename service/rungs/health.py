"""Each rung's health, kept in the graph: its reward, and whether it is available.

Only a rung's own failures count. Reward moves a rung at most five ranks either way, so one that
keeps failing is also made unavailable, until a probe succeeds.
"""

import asyncio
import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from math import inf
from time import monotonic
from typing import Protocol

from ...sandboxes.protocol import Probe
from .local import Rungs

log = logging.getLogger(__name__)

_NEWEST_WEIGHT = 0.3
_AS_GOOD_AS_NEW = 0.95
_SICK_AFTER = 3
_STALL_S, _LONGEST_TIMER_S = 1.5, 15
_FIRST_WAIT_S, _LONGEST_WAIT_S = 1.0, 60.0


@dataclass
class _Chart:
    probe: Probe
    reward: float = 1.0
    failures: int = 0  # since a run last succeeded. A probe does not clear them.
    is_sick: bool = False
    suspicion: str | None = None  # a fault that a guest may have caused
    due: float = 0.0
    probing: asyncio.Task[None] | None = None
    hope: frozenset[str] | None = None  # until its first probe: the most that it could show

    @property
    def needs_probing(self) -> bool:
        return bool(self.suspicion) or self.is_sick or self.reward < 1 or not self.probe.available


class Board(Protocol):
    """The graph, or on a cluster's node the way to it."""

    def set_probe(
        self,
        rung: str,
        available: bool,
        shown: frozenset[str],
        fix: str,
        detail: str,
        modules: frozenset[str] | None,
        /,
    ) -> None: ...

    def set_reward(self, rung: str, value: float) -> None: ...


class Health:
    def __init__(self, graph: Board, rungs: Rungs) -> None:
        self._graph, self._rungs = graph, rungs
        self._charts: dict[str, _Chart] = {}
        self._tended_at, self._stalled_at = inf, -inf
        self.on_other_modules: Callable[[], None] = lambda: None

    def take(self, probes: dict[str, Probe]) -> None:
        """The probes of a start, of a changed interpreter, or of a changed cluster."""
        for name, probe in probes.items():
            if (old := self._charts.get(name)) is None or old.probe != probe or old.is_sick:
                self._open_chart(name, _Chart(probe, due=monotonic() + _LONGEST_WAIT_S))
        for name, seen in self._rungs.glances().items():
            if name in self._charts:
                self.suspect(name, "the interpreter has changed")
            elif seen.available:
                detail = f"It has not been probed yet: {seen.detail}."
                fix = f"{seen.fix} Run `warmgraph warm {name}` to wait for its probe.".strip()
                unproven = Probe(False, detail=detail, fix=fix)
                self._open_chart(name, _Chart(unproven, due=inf, hope=seen.shown))
            else:
                self._open_chart(name, _Chart(seen, due=monotonic() + _LONGEST_WAIT_S))

    def first_probe(
        self, rung: str, needs: frozenset[str] = frozenset()
    ) -> asyncio.Task[None] | None:
        """Begun now if need be. None if it has had one, or if that could not show `needs`."""
        chart = self._charts.get(rung)
        if chart and chart.hope is not None and needs <= chart.hope:
            return self._begin_probe(rung, chart)
        return None

    async def probe_unless_up(self, rung: str) -> None:
        chart = self._charts.get(rung)
        if chart and (chart.is_sick or not chart.probe.available):
            await asyncio.wait([self._begin_probe(rung, chart)])

    def hope(self, rung: str) -> frozenset[str] | None:
        return self._charts[rung].hope

    def is_sick(self, rung: str) -> bool:
        """So is every rung of a cluster that has no node just now."""
        if not self._rungs.names:
            return True
        return rung in self._charts and self._charts[rung].is_sick

    def succeeded(self, rung: str) -> None:
        """It saw a run through, however the snippet itself ended."""
        chart = self._charts[rung]
        chart.failures = 0
        if chart.reward < 1:
            self._reward(rung, 1)

    def failed(self, rung: str, fault: str) -> None:
        chart = self._charts[rung]
        if chart.is_sick:  # of a run that was already on its way
            return
        if not self._rungs.judges_faults or self._stalled_since(monotonic() - _LONGEST_TIMER_S):
            return self.suspect(rung, fault)
        chart.failures += 1
        if chart.failures >= _SICK_AFTER:
            log.error("rung %s is set aside after %d failures: %s", rung, chart.failures, fault)
            detail = f"It failed {chart.failures} times in a row, last with: {fault[:500]}."
            chart.is_sick, chart.probe = True, replace(chart.probe, detail=detail)
        self._back_off(chart)
        self._reward(rung, 0)

    def suspect(self, rung: str, fault: str) -> None:
        """It failed after a caller's code ran. That counts only if a clean probe fails too."""
        chart = self._charts[rung]
        if chart.hope is not None:
            return
        if not chart.needs_probing:
            chart.due = monotonic()
        chart.suspicion = fault

    async def tend(self) -> None:
        """Several times a second. Each probe is a task, so that one that hangs delays no other."""
        if self._stalled_since(now := monotonic()):
            self._stalled_at = now
        self._tended_at = now
        for name, chart in self._charts.items():
            if chart.needs_probing and chart.due <= monotonic():
                self._begin_probe(name, chart)

    async def close(self) -> None:
        tasks = [chart.probing for chart in self._charts.values() if chart.probing]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    def _open_chart(self, rung: str, chart: _Chart) -> None:
        self._charts[rung] = chart
        self._publish(rung)
        log.info(
            "rung %s: %s", rung, f"{chart.probe.detail.rstrip('.')}. {chart.probe.fix}".strip()
        )

    def _begin_probe(self, rung: str, chart: _Chart) -> asyncio.Task[None]:
        chart.probing = chart.probing or asyncio.create_task(self._probe(rung, chart))
        return chart.probing

    async def _probe(self, rung: str, chart: _Chart) -> None:
        suspicion, chart.suspicion, began = chart.suspicion, None, monotonic()
        probe = await self._rungs.probe_one(rung)
        chart.probing, was_up = None, chart.probe.available
        if not probe.available and chart.hope is None and self._stalled_since(began):
            chart.suspicion = suspicion
            return
        if probe.available:
            if chart.is_sick or not was_up:
                log.info("rung %s is available: %s", rung, probe.detail)
            chart.is_sick, chart.due = False, monotonic() + _FIRST_WAIT_S
        elif was_up or chart.is_sick:
            log.error("rung %s failed its probe: %s", rung, probe.detail)
            chart.is_sick, chart.failures = True, chart.failures + 1
            self._back_off(chart)
        else:  # it has never been up, as when its extra is not installed
            chart.due = monotonic() + _LONGEST_WAIT_S
            if chart.hope is not None:
                log.warning("rung %s: %s. %s", rung, probe.detail.rstrip("."), probe.fix)
        has_other_modules = probe.modules != chart.probe.modules
        chart.probe, chart.hope = probe, None
        self._reward(rung, float(not chart.is_sick))
        if has_other_modules:
            self.on_other_modules()

    def _stalled_since(self, moment: float) -> bool:
        """Whether the service itself was held up, which runs out a healthy rung's timers too."""
        return self._stalled_at >= moment or monotonic() - self._tended_at > _STALL_S

    def _back_off(self, chart: _Chart) -> None:
        doublings = min(max(chart.failures - _SICK_AFTER, 0), 10)
        chart.due = monotonic() + min(_FIRST_WAIT_S * 2**doublings, _LONGEST_WAIT_S)

    def _reward(self, rung: str, outcome: float) -> None:
        chart = self._charts[rung]
        chart.reward += _NEWEST_WEIGHT * (outcome - chart.reward)
        if chart.reward >= _AS_GOOD_AS_NEW:
            chart.reward = 1.0
        self._publish(rung)

    def _publish(self, rung: str) -> None:
        chart = self._charts[rung]
        probe, is_up = chart.probe, chart.probe.available and not chart.is_sick
        self._graph.set_probe(rung, is_up, probe.shown, probe.fix, probe.detail, probe.modules)
        self._graph.set_reward(rung, chart.reward)
