"""The one retry loop: try a route's rungs in order, until one of them starts the work."""

import logging
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from time import monotonic
from typing import TypeVar

from ...sandboxes.protocol import (
    NoSpace,
    NotStarted,
    ParentLost,
    SandboxFatalError,
    Unfit,
    WarmFailed,
)
from ..logs import fields
from ..planning.planner import Planner, RunPlan, SnapshotWithdrawn
from ..rungs.health import Health
from ..rungs.protocol import Rung

log = logging.getLogger(__name__)

T = TypeVar("T")

# A request has at most 264 imports, and each may take one attempt to show that it cannot be
# preloaded. Most requests take one attempt in all.
MOST_ATTEMPTS = 300


class Dispatcher:
    """Makes attempts at a run, a workspace or a warm-up, and reports failures to `Health`."""

    def __init__(self, planner: Planner, health: Health) -> None:
        self._planner, self._health = planner, health

    async def dispatch(
        self,
        rungs: Sequence[Rung],
        attempt: Callable[[Rung], Awaitable[T]],
        plan: RunPlan | None = None,
        execution: str | None = None,
    ) -> T:
        """Return the result of the first attempt that raises nothing.

        `attempt` must raise only while no snippet has had an effect, as `Run.outcome` ensures.
        A warm-up has no `plan`, since its snapshot is given. `execution` is for the log.
        """
        passed_over: list[SandboxFatalError | Unfit] = []
        lost: Counter[tuple[str, str]] = Counter()
        began = monotonic()
        for _ in range(MOST_ATTEMPTS):
            rung = rungs[len(passed_over)]  # the first that has not been passed over
            try:
                return await attempt(rung)
            except SnapshotWithdrawn:
                continue  # with another snapshot
            except WarmFailed as failure:
                if plan and self._planner.mark_unpreloadable(plan, rung, failure):
                    continue  # without that import
                raise
            except (Unfit, NoSpace) as setback:  # neither is a fault of the rung
                passed_over.append(setback)
            except SandboxFatalError as fault:
                if isinstance(fault, ParentLost):
                    lost[rung.name, fault.snapshot] += 1
                    if lost[rung.name, fault.snapshot] <= ParentLost.RETRIES:
                        continue  # with a new parent
                self._report(rung, fault, plan, execution, monotonic() - began)
                passed_over.append(fault)
            if len(passed_over) == len(rungs):
                # Report a failure if there was one, since then the caller's retry may succeed.
                failures = [each for each in passed_over if not isinstance(each, Unfit)]
                raise failures[0] if failures else passed_over[0]
        raise NotStarted(f"it had not started after {MOST_ATTEMPTS} attempts")

    def _report(
        self,
        rung: Rung,
        fault: Exception,
        plan: RunPlan | None,
        execution: str | None,
        took_s: float,
    ) -> None:
        """Count a failed start against the rung. If the caller may be at fault, only suspect it."""
        extra = fields(execution=execution) if execution else None
        log.warning("%s could not start a run: %s", rung.name, fault, extra=extra)
        if plan and plan.is_plain:
            self._health.failed(rung.name, str(fault), took_s)
        else:
            self._health.suspect(rung.name, str(fault))
