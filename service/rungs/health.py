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

from ...sandboxes.protocol import Probe, SandboxResult
from ...sandboxes.verdicts import HOST_OUT_OF_MEMORY
from .protocol import Rungs

log = logging.getLogger(__name__)

# A reward is a moving average: the weight of the newest outcome, and the value that counts as 1.
_NEWEST_WEIGHT = 0.3
_ROUNDED_UP_FROM = 0.95
_SET_ASIDE_AFTER = 3  # failures in a row
# A longer gap between two calls of `probe_due` shows that the service itself was held up.
_STALL_S = 1.5
# The longest timeout of a rung's start. A failure this soon after a stall may be the stall's.
_LONGEST_TIMER_S = 15
# The waits between the probes of a failing rung double from the first to the longest.
_FIRST_WAIT_S, _LONGEST_WAIT_S = 1.0, 60.0


@dataclass
class _RungHealth:
    """One rung's last probe, its reward, and when it is next probed."""

    probe: Probe
    reward: float = 1.0
    failures: int = 0  # since a run last succeeded. A probe does not clear them.
    failed_at: float = -inf
    is_set_aside: bool = False
    suspicion: str | None = None  # a fault that a guest may have caused
    due: float = 0.0
    probing: asyncio.Task[None] | None = None
    possible_capabilities: frozenset[str] | None = None  # until its first probe

    @property
    def needs_probing(self) -> bool:
        return (
            bool(self.suspicion) or self.is_set_aside or self.reward < 1 or not self.probe.available
        )


class HealthSink(Protocol):
    """Where health is published: the graph, or on a cluster's node the link to the front."""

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
    """Tracks the rungs' probes and failures, and publishes each rung's availability and reward."""

    def __init__(
        self,
        sink: HealthSink,
        rungs: Rungs,
        on_modules_changed: Callable[[], None] = lambda: None,
        clock: Callable[[], float] = monotonic,
    ) -> None:
        self._sink, self._rungs, self._clock = sink, rungs, clock
        self._on_modules_changed = on_modules_changed
        self._states: dict[str, _RungHealth] = {}
        self._checked_at, self._stalled_at = inf, -inf

    def update(self, probes: dict[str, Probe]) -> None:
        """Take in the probes of a start, a changed interpreter or a changed cluster."""
        for name, probe in probes.items():
            if (old := self._states.get(name)) is None or old.probe != probe or old.is_set_aside:
                self._reset(name, _RungHealth(probe, due=self._clock() + _LONGEST_WAIT_S))
        for name, seen in self._rungs.glances().items():
            if name in self._states:
                self.suspect(name, "the interpreter has changed")
            elif seen.available:
                detail = f"It has not been probed yet: {seen.detail}."
                fix = f"{seen.fix} Run `warmgraph warm {name}` to wait for its probe.".strip()
                unproven = Probe(False, detail=detail, fix=fix)
                self._reset(name, _RungHealth(unproven, due=inf, possible_capabilities=seen.shown))
            else:
                self._reset(name, _RungHealth(seen, due=self._clock() + _LONGEST_WAIT_S))

    def first_probe(
        self, rung: str, needs: frozenset[str] = frozenset()
    ) -> asyncio.Task[None] | None:
        """Return the task of a slow rung's first probe, starting it if need be.

        None if the rung has been probed, or if a probe could not show `needs`.
        """
        state = self._states.get(rung)
        if (
            state
            and state.possible_capabilities is not None
            and needs <= state.possible_capabilities
        ):
            return self._begin_probe(rung, state)
        return None

    async def probe_unless_up(self, rung: str) -> None:
        """Probe a rung that is unavailable or set aside, and wait for the outcome."""
        state = self._states.get(rung)
        if state and (state.is_set_aside or not state.probe.available):
            await asyncio.wait([self._begin_probe(rung, state)])

    def possible_capabilities(self, rung: str) -> frozenset[str] | None:
        """Return the most that a rung's first probe could show, or None if it has had one."""
        return self._states[rung].possible_capabilities

    def is_set_aside(self, rung: str) -> bool:
        """Return whether a rung is set aside for failing, or its cluster has no node."""
        if not self._rungs.names:
            return True
        return rung in self._states and self._states[rung].is_set_aside

    def ran(self, rung: str, result: SandboxResult) -> None:
        """Record a run that has ended: a success for the rung, unless its status is `fault`."""
        if result.status != "fault":
            self.succeeded(rung)
        elif not result.error or result.error["type"] != HOST_OUT_OF_MEMORY:
            self.suspect(rung, result.error["message"] if result.error else "a fault")

    def succeeded(self, rung: str) -> None:
        """Record that a rung saw a run through, however the snippet itself ended."""
        state = self._states[rung]
        state.failures = 0
        if state.reward < 1:
            self._reward(rung, 1)

    def failed(self, rung: str, fault: str, took_s: float = 0) -> None:
        """Record that a run could not start, after `took_s`. Three in a row set the rung aside.

        Runs that were under way together count once, since one dead process fails them all.
        """
        state = self._states[rung]
        if state.is_set_aside or self._clock() - took_s < state.failed_at:
            return
        if not self._rungs.counts_failures or self._stalled_since(self._clock() - _LONGEST_TIMER_S):
            return self.suspect(rung, fault)
        state.failures += 1
        state.failed_at = self._clock()
        if state.failures >= _SET_ASIDE_AFTER:
            log.error("rung %s is set aside after %d failures: %s", rung, state.failures, fault)
            detail = f"It failed {state.failures} times in a row, last with: {fault[:500]}."
            state.is_set_aside = True
            state.probe = replace(state.probe, detail=detail)
        self._back_off(state)
        self._reward(rung, 0)

    def suspect(self, rung: str, fault: str) -> None:
        """Record a fault that a caller may have caused. It counts only if a probe fails too."""
        state = self._states[rung]
        if state.possible_capabilities is not None:
            return
        if not state.needs_probing:
            state.due = self._clock()
        state.suspicion = fault

    async def probe_due(self) -> None:
        """Start the probes that are due, each in a task so that none delays another.

        Call this several times a second. A longer gap shows that the service was held up.
        """
        if self._stalled_since(now := self._clock()):
            self._stalled_at = now
        self._checked_at = now
        for name, state in self._states.items():
            if state.needs_probing and state.due <= self._clock():
                self._begin_probe(name, state)

    async def close(self) -> None:
        """Cancel the probes under way."""
        tasks = [state.probing for state in self._states.values() if state.probing]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    def _reset(self, rung: str, state: _RungHealth) -> None:
        self._states[rung] = state
        self._publish(rung)
        log.info(
            "rung %s: %s", rung, f"{state.probe.detail.rstrip('.')}. {state.probe.fix}".strip()
        )

    def _begin_probe(self, rung: str, state: _RungHealth) -> asyncio.Task[None]:
        state.probing = state.probing or asyncio.create_task(self._probe(rung, state))
        return state.probing

    async def _probe(self, rung: str, state: _RungHealth) -> None:
        began = self._clock()
        suspicion, state.suspicion = state.suspicion, None
        probe = await self._rungs.probe_one(rung)
        state.probing = None
        was_up = state.probe.available
        if (
            not probe.available
            and state.possible_capabilities is None
            and self._stalled_since(began)
        ):
            state.suspicion = suspicion
            return
        if probe.available:
            if state.is_set_aside or not was_up:
                log.info("rung %s is available: %s", rung, probe.detail)
            state.is_set_aside = False
            state.due = self._clock() + _FIRST_WAIT_S
        elif was_up or state.is_set_aside:
            log.error("rung %s failed its probe: %s", rung, probe.detail)
            state.is_set_aside = True
            state.failures += 1
            self._back_off(state)
        else:  # it has never been up, as when its extra is not installed
            state.due = self._clock() + _LONGEST_WAIT_S
            if state.possible_capabilities is not None:
                log.warning("rung %s: %s. %s", rung, probe.detail.rstrip("."), probe.fix)
        has_other_modules = probe.modules != state.probe.modules
        state.probe, state.possible_capabilities = probe, None
        self._reward(rung, float(not state.is_set_aside))
        if has_other_modules:
            self._on_modules_changed()

    def _stalled_since(self, moment: float) -> bool:
        """Return whether the service was held up, which runs out a healthy rung's timers too."""
        return self._stalled_at >= moment or self._clock() - self._checked_at > _STALL_S

    def _back_off(self, state: _RungHealth) -> None:
        doublings = min(max(state.failures - _SET_ASIDE_AFTER, 0), 10)
        state.due = self._clock() + min(_FIRST_WAIT_S * 2**doublings, _LONGEST_WAIT_S)

    def _reward(self, rung: str, outcome: float) -> None:
        """Move a rung's reward towards `outcome`, which is 0 or 1, and publish it."""
        state = self._states[rung]
        state.reward += _NEWEST_WEIGHT * (outcome - state.reward)
        if state.reward >= _ROUNDED_UP_FROM:
            state.reward = 1.0
        self._publish(rung)

    def _publish(self, rung: str) -> None:
        state = self._states[rung]
        probe, is_up = state.probe, state.probe.available and not state.is_set_aside
        self._sink.set_probe(rung, is_up, probe.shown, probe.fix, probe.detail, probe.modules)
        self._sink.set_reward(rung, state.reward)
