"""The budget for memory: runs wait while the host, or their principal's quota, has too little."""

import asyncio
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from math import inf
from time import monotonic

from ...kg import Principal
from ...sandboxes.protocol import MIB
from ..access.memory_quota import MemoryQuotas
from ..schema.requests import CallRequest

# What a run that names no `memory_mb` is expected to need. Most need far less than the default.
_TYPICAL_BYTES = 128 * MIB
# An older run counts only by what it has taken, which the host's own figure shows.
_RESERVED_FOR_S = 10
# After this wait a run needs only the typical amount, or small ones could pass it for ever.
_PATIENCE_S = 30
_MEASURE_EVERY_S = 0.2


class MemoryBudget:
    """Lets a run start when the host has memory for it, beside the runs that have just started."""

    def __init__(
        self,
        available_bytes: Callable[[], float],
        quotas: MemoryQuotas,
        clock: Callable[[], float] = monotonic,
        host_bytes: float = inf,
    ) -> None:
        self.host_bytes = host_bytes
        self.quotas = quotas
        self._measure = available_bytes
        self._clock = clock
        self._available_bytes = 0.0
        self._measured_at = -inf
        self._started_at: dict[MemoryClaim, float] = {}
        self._started_late: set[MemoryClaim] = set()  # after a wait of `_PATIENCE_S`
        self._running_of: Counter[str] = Counter()
        self._run_ended = asyncio.Event()

    async def admit(self, claim: "MemoryClaim") -> None:
        """Wait until there is memory for a run, and count it as started."""
        if claim in self._started_at:
            return
        impatient_at = self._clock() + _PATIENCE_S
        while not self._has_room(claim, impatient_at):
            self._run_ended.clear()
            with suppress(TimeoutError):
                async with asyncio.timeout(_MEASURE_EVERY_S):
                    await self._run_ended.wait()
        self._started_at[claim] = self._clock()
        if self._started_at[claim] >= impatient_at:
            self._started_late.add(claim)
        self._running_of[claim.principal.name] += 1

    def release(self, claim: "MemoryClaim") -> None:
        """Undo `admit`, if the run got that far."""
        if self._started_at.pop(claim, None) is not None:
            self._started_late.discard(claim)
            self._running_of[claim.principal.name] -= 1
            self._run_ended.set()

    def _has_room(self, claim: "MemoryClaim", impatient_at: float) -> bool:
        if not self._started_at:  # so waiting would free nothing
            return True
        now = self._clock()
        if now - self._measured_at >= _MEASURE_EVERY_S:
            self._available_bytes = self._measure()
            self._measured_at = now
        # As with cores, what others merely ask for does not keep out a principal's first run.
        least = min(claim.expected_bytes, _TYPICAL_BYTES)
        if not self._running_of[claim.principal.name]:
            return self._available_bytes >= least
        if now >= impatient_at:  # runs that have waited together must not all start together
            return self._unreserved_bytes(self._started_late, now) >= least
        return self._unreserved_bytes(self._started_at, now) >= claim.expected_bytes

    def _unreserved_bytes(self, claims: Iterable["MemoryClaim"], now: float) -> float:
        """Return the available memory, less what is still set aside for these runs."""
        recent = (each for each in claims if self._started_at[each] > now - _RESERVED_FOR_S)
        return self._available_bytes - sum(each.expected_bytes for each in recent)


class MemoryClaim:
    """One run's memory, in its principal's quota and in the host's budget. Use it in `with`."""

    def __init__(self, budget: MemoryBudget, principal: Principal, request: CallRequest) -> None:
        self.principal = principal
        self.limit_mb = request.memory_mb
        self._budget = budget
        self._is_named = "memory_mb" in request.model_fields_set
        self._held_bytes = 0
        self._charged_bytes = 0

    @property
    def expected_bytes(self) -> int:
        """The memory that the run is expected to add to what is in use."""
        most = max(self.limit_mb * MIB - self._held_bytes, 0)
        # A limit of all the host's memory means "no limit", and no wait could make room for it.
        is_estimate = self._is_named and self.limit_mb * MIB < self._budget.host_bytes
        return most if is_estimate else min(most, _TYPICAL_BYTES)

    async def wait_for_quota(self, held_bytes: int) -> None:
        """Wait until the run fits its principal's quota, which may lower a default `limit_mb`.

        `held_bytes` is what its workspace has of that limit already.
        """
        self._held_bytes = held_bytes
        if self.principal.max_total_memory_mb is not None:
            self.limit_mb, self._charged_bytes = await self._budget.quotas.charge(
                self.principal, self.limit_mb, self._is_named, held_bytes
            )

    async def wait_for_host(self) -> None:
        """Wait until the host has memory for the run, unless it has been admitted already."""
        await self._budget.admit(self)

    def __enter__(self) -> "MemoryClaim":
        return self

    def __exit__(self, *_: object) -> None:
        self._budget.release(self)
        if self._charged_bytes:
            self._budget.quotas.refund(self.principal, self._charged_bytes)
