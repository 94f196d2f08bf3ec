"""The budget for memory: runs wait while the host, or their principal's quota, has too little."""

import asyncio
import itertools
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from math import inf
from time import monotonic

from ...kg import Principal
from ...sandboxes.protocol import MIB
from ..access.memory_quota import MemoryQuotas
from ..schema.requests import CallRequest

# What a run that names no `memory_mb` is expected to need. Most need far less than the default.
_TYPICAL_BYTES = 128 * MIB
# How long a run's reservation lasts. After that, the host's free memory shows what it has taken.
_RESERVED_FOR_S = 10
_PATIENCE_S = 30
_MEASURE_EVERY_S = 0.2
_MEASURE_PLENTY_EVERY_S = 1  # while more than half of the host's memory is free


@dataclass(eq=False, slots=True)
class Reservation:
    """The memory that one run is expected to add to what is in use."""

    principal: str
    size: int

    @property
    def is_large(self) -> bool:
        """Whether it is more than a run is taken to need."""
        return self.size > _TYPICAL_BYTES


@dataclass(slots=True)
class _Waiter:
    """A run's wait for memory."""

    number: int  # in one series with those of admitted runs
    since: float
    admitted: asyncio.Future[None]


class MemoryBudget:
    """Lets a run start when the host has memory for it, beside the runs that have just started.

    A large run may want more than will ever be free. It is *overdue* once it has waited
    `_PATIENCE_S` and all the runs that it found have ended. No later large run then passes it, and
    it starts when it is the only large one, since more waiting would free nothing.
    """

    def __init__(
        self,
        available_bytes: Callable[[], float],
        clock: Callable[[], float] = monotonic,
        host_bytes: float = inf,
    ) -> None:
        self._host_bytes = host_bytes
        self._measure = available_bytes
        self._clock = clock
        self._available_bytes = 0.0
        self._measure_at = -inf
        self._numbers = itertools.count()
        self._admitted: dict[Reservation, int] = {}  # with their numbers, in order
        self._admitted_of: Counter[str] = Counter()
        self._large_admitted = 0
        self._reserved_until: dict[Reservation, float] = {}
        self._reserved_bytes = 0
        self._waiting: dict[Reservation, _Waiter] = {}
        self._overdue: Reservation | None = None
        self._timer: asyncio.TimerHandle | None = None

    def reservation(self, principal: str, expected_bytes: int, limit_bytes: int) -> Reservation:
        """Return a run's reservation. A limit of all the host's memory is no estimate."""
        if limit_bytes >= self._host_bytes:
            return Reservation(principal, min(expected_bytes, _TYPICAL_BYTES))
        return Reservation(principal, expected_bytes)

    def try_start(self, run: Reservation) -> bool:
        """Count a run as started and return True, unless it has to `wait` and then try again."""
        if run not in self._admitted:
            if not self._has_room(run):
                return False
            self._admit(run)
        if self._reserved_until.get(run) == inf:
            self._reserved_until[run] = self._clock() + _RESERVED_FOR_S
        return True

    async def wait(self, run: Reservation) -> None:
        """Wait until there is memory for a run. It is then set aside for `try_start`."""
        loop = asyncio.get_running_loop()
        wait = self._waiting[run] = _Waiter(
            next(self._numbers), self._clock(), loop.create_future()
        )
        self._timer = self._timer or loop.call_later(_MEASURE_EVERY_S, self._poll)
        await wait.admitted

    def release(self, run: Reservation) -> None:
        """Forget a run, however far it got, and admit those that now fit."""
        self._waiting.pop(run, None)
        if self._admitted.pop(run, None) is not None:
            self._admitted_of[run.principal] -= 1
            self._large_admitted -= run.is_large
            self._unreserve(run)
        elif run is not self._overdue:
            return
        self._admit_waiting()

    def _has_room(self, run: Reservation) -> bool:
        if not self._admitted:  # so waiting would free nothing
            return True
        self._measure_if_due()
        needed_bytes = run.size
        if self._overdue and run.is_large:
            if run is not self._overdue:
                return False
            if not self._large_admitted:
                needed_bytes = _TYPICAL_BYTES
        # As with cores, what others merely ask for does not keep out a principal's first run.
        if not self._admitted_of[run.principal]:
            return self._available_bytes >= needed_bytes
        return self._available_bytes - self._reserved_bytes >= needed_bytes

    def _admit(self, run: Reservation) -> None:
        self._admitted[run] = next(self._numbers)
        self._admitted_of[run.principal] += 1
        self._large_admitted += run.is_large
        self._reserved_until[run] = inf
        self._reserved_bytes += run.size

    def _unreserve(self, run: Reservation) -> None:
        if self._reserved_until.pop(run, None) is not None:
            self._reserved_bytes -= run.size

    def _admit_waiting(self) -> None:
        """Admit each waiting run that fits, in order of arrival."""
        self._overdue = None
        for run, wait in list(self._waiting.items()):
            if wait.admitted.cancelled():
                continue
            if not self._overdue and run.is_large and self._is_overdue(wait):
                self._overdue = run
            if self._has_room(run):
                del self._waiting[run]
                self._admit(run)
                wait.admitted.set_result(None)
                if run is self._overdue:
                    self._overdue = None

    def _is_overdue(self, wait: _Waiter) -> bool:
        oldest = next(iter(self._admitted.values()), inf)
        return oldest > wait.number and self._clock() - wait.since >= _PATIENCE_S

    def _poll(self) -> None:
        """Admit what fits by now, since memory is freed by more than the end of a run."""
        self._admit_waiting()
        loop = asyncio.get_running_loop()
        self._timer = loop.call_later(_MEASURE_EVERY_S, self._poll) if self._waiting else None

    def _measure_if_due(self) -> None:
        """Measure the host's free memory, and drop the reservations of runs that it now counts."""
        if (now := self._clock()) < self._measure_at:
            return
        self._available_bytes = self._measure()
        is_plenty = self._available_bytes > self._host_bytes / 2
        self._measure_at = now + (_MEASURE_PLENTY_EVERY_S if is_plenty else _MEASURE_EVERY_S)
        for run, until in list(self._reserved_until.items()):
            if until <= now:
                self._unreserve(run)


class MemoryClaim:
    """One run's memory, in its principal's quota and in the host's budget. Use it in `with`."""

    def __init__(
        self,
        budget: MemoryBudget,
        quotas: MemoryQuotas,
        principal: Principal,
        request: CallRequest,
    ) -> None:
        self.principal = principal
        self.limit_mb = request.memory_mb
        self._budget, self._quotas = budget, quotas
        self._is_named = "memory_mb" in request.model_fields_set
        self._held_bytes = 0
        self._charged_bytes = 0
        self._reservation: Reservation | None = None

    @property
    def expected_bytes(self) -> int:
        """The memory that the run is expected to add to what is in use."""
        most = max(self.limit_mb * MIB - self._held_bytes, 0)
        return most if self._is_named else min(most, _TYPICAL_BYTES)

    async def wait_for_quota(self, held_bytes: int) -> None:
        """Wait until the run fits its principal's quota, which may lower a default `limit_mb`.

        `held_bytes` is what its workspace has of that limit already.
        """
        self._held_bytes = held_bytes
        if self.principal.max_total_memory_mb is not None:
            self.limit_mb, self._charged_bytes = await self._quotas.charge(
                self.principal, self.limit_mb, self._is_named, held_bytes
            )

    def try_start(self) -> bool:
        """Count the run in the host's budget. If False, `wait_for_host` and try again."""
        self._reservation = self._reservation or self._budget.reservation(
            self.principal.name, self.expected_bytes, self.limit_mb * MIB
        )
        return self._budget.try_start(self._reservation)

    async def wait_for_host(self) -> None:
        """Wait until the host has memory for the run."""
        assert self._reservation
        await self._budget.wait(self._reservation)

    def __enter__(self) -> "MemoryClaim":
        return self

    def __exit__(self, *_: object) -> None:
        if self._reservation:
            self._budget.release(self._reservation)
        if self._charged_bytes:
            self._quotas.refund(self.principal, self._charged_bytes)
