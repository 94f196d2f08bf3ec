"""The quota :maxTotalMemoryMb, on a principal's runs, workspaces and snapshots together."""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Callable
from math import ceil

from ...kg import Principal
from ...sandboxes.protocol import MIB
from ..schema.refusals import Refusal
from .permissions import over_quota

# A default limit is not cut below this, since the run would fail for no fault of its own.
_SMALLEST_DEFAULT_MB = 32
# Nor is it cut below this merely to leave room for a second run.
_SMALLEST_SHARE_MB = 128


class MemoryQuotas:
    """Counts a principal's runs at their limits, and its other memory as it was last measured."""

    def __init__(self, held_by: Callable[[str], int], evict_one: Callable[[str], bool]) -> None:
        """`held_by` gives what a principal holds between runs, and `evict_one` may free some."""
        self._held_by = held_by
        self._evict_one = evict_one
        self._charged: Counter[str] = Counter()
        self._lines: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._refunded: defaultdict[str, asyncio.Event] = defaultdict(asyncio.Event)

    async def charge(
        self, principal: Principal, limit_mb: int, is_named: bool, held_bytes: int
    ) -> tuple[int, int]:
        """Wait for room for a run, and return its limit in MiB and the bytes to `refund` later.

        A limit that the caller did not name is cut to what is left, or for a single run to half
        of that, so that two fit. Refuses if no wait would help.
        """
        name = principal.name
        least_mb = limit_mb if is_named else min(limit_mb, _SMALLEST_DEFAULT_MB)
        operator_chose = principal.max_memory_mb is not None or principal.max_concurrent == 1
        leaves_half = not (is_named or held_bytes or operator_chose)
        async with self._lines[name]:
            while True:
                left_bytes = self._make_room(principal, least_mb * MIB - held_bytes)
                granted_mb = min(limit_mb, (left_bytes + held_bytes) // MIB)
                if leaves_half:
                    granted_mb = min(granted_mb, max(left_bytes // 2 // MIB, _SMALLEST_SHARE_MB))
                cost = max(granted_mb * MIB - held_bytes, 0)
                if self._charged[name] + cost <= left_bytes or not self._charged[name]:
                    self._charged[name] += cost
                    return granted_mb, cost
                self._refunded[name].clear()
                await self._refunded[name].wait()

    def refund(self, principal: Principal, size: int) -> None:
        """Undo `charge`."""
        self._charged[principal.name] -= size
        self._refunded[principal.name].set()

    def require_room(self, principal: Principal, size: int) -> None:
        """Refuse unless a principal may hold `size` more bytes, as for new workspaces."""
        if principal.max_total_memory_mb is not None:
            self._make_room(principal, size + self._charged[principal.name])

    def trim(self, principal: Principal) -> None:
        """Evict idle parents of a principal's snapshots, while it holds more than its quota."""
        if (quota_mb := principal.max_total_memory_mb) is not None:
            while self._held_by(principal.key) > quota_mb * MIB:
                if not self._evict_one(principal.key):
                    break

    def _make_room(self, principal: Principal, size: int) -> int:
        """Return the bytes left beside what a principal holds. Evicts, or refuses, if too few."""
        quota_mb = principal.max_total_memory_mb or 0
        while (left := quota_mb * MIB - self._held_by(principal.key)) < size:
            if not self._evict_one(principal.key):
                raise _refusal(principal.name, quota_mb, left, size)
        return left


def _refusal(name: str, quota_mb: int, left: int, size: int) -> Refusal:
    fact = f"needs {ceil(size / MIB)} MiB where its workspaces leave {max(left, 0) // MIB}"
    fix = "Delete workspaces that are no longer needed, or ask for less `memory_mb`."
    return over_quota(name, "maxTotalMemoryMb", quota_mb, fact, fix, temporary=True)
