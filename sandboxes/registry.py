"""A pool of values that are costly to make, by kind and key, with all of the eviction policy."""

from __future__ import annotations

import asyncio
import time
from collections import Counter, OrderedDict
from collections.abc import Awaitable, Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass
from math import inf
from typing import Any, Generic, Protocol, TypeVar

from .tasks import unattended

IDLE_LIFE_S = 1800.0
MAX_AGE_S = 3600.0
MOST_SPARE = 16
_SPARE_LIFE_S = 300
# An entry in use is replaced once a run on it could last past this part of the maximum age.
_ROLLOVER = 0.75
_MEMORY_NEEDED = "its memory was needed (parents_memory_mb)"


class HoldsMemory(Protocol):
    """Anything that counts against the registry's memory budget."""

    @property
    def memory_bytes(self) -> int: ...


class Pooled(HoldsMemory, Protocol):
    """A value that the registry can lend and close."""

    @property
    def age_s(self) -> float:
        """The age of the container or machine that the value ends with, or 0 if it has none."""
        ...

    def close(self, reason: str) -> None: ...


T = TypeVar("T", bound=Pooled)


class Draining(Exception):
    """The registry is shutting down, and makes nothing new."""


@dataclass(eq=False)
class Entry(Generic[T]):
    """One pooled value with its bookkeeping. Only this module writes the fields."""

    kind: str
    key: str
    value: T
    born: float | None  # None if another machine holds it to the maximum age
    used: float
    is_replaceable: bool  # whether it can be made again, here or elsewhere
    build: Callable[[], Awaitable[T]] | None = None
    users: int = 0
    keep_warm: bool = False
    is_spare: bool = False  # the first to be evicted, though it cannot be made again
    ended: str | None = None  # the reason, once it is no longer lent

    def age_s(self, now: float) -> float:
        """Return the age that counts towards this registry's maximum."""
        return 0 if self.born is None else now - self.born

    def is_idle(self, now: float, for_s: float) -> bool:
        """Return whether it has been unused for `for_s` and is not kept warm."""
        return not (self.users or self.keep_warm) and now - self.used >= for_s


class RegistryListener(Protocol):
    """Is told of each entry that the registry starts or stops lending."""

    def added(self, entry: Entry[Any]) -> None: ...

    def removed(self, entry: Entry[Any], reason: str) -> None: ...


class Lease(Generic[T]):
    """A context manager that keeps an entry from eviction while its value is in use."""

    def __init__(self, registry: WarmParentRegistry, entry: Entry[T], waited: bool) -> None:
        self._registry = registry
        self.entry = entry
        self.waited = waited
        entry.users += 1

    def __enter__(self) -> T:
        return self.entry.value

    def __exit__(self, *_: object) -> None:
        self._registry.give_back(self.entry)


@dataclass
class _PendingBuild:
    task: asyncio.Task[Entry[Any]]
    waiters: int = 0


class WarmParentRegistry:
    """Lends values, builds each once, and evicts by count, memory, idleness and age."""

    def __init__(
        self,
        capacity: int,
        memory_bytes: int,
        *,
        idle_life_s: float = IDLE_LIFE_S,
        max_age_s: float = inf,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.resize(capacity, memory_bytes)
        self.idle_life_s = idle_life_s
        self.max_age_s = min(max_age_s, MAX_AGE_S)
        self.listeners: list[RegistryListener] = []
        self._clock = clock
        self._entries: OrderedDict[tuple[str, str], Entry[Any]] = OrderedDict()
        self._building: dict[tuple[str, str], _PendingBuild] = {}
        self._retired: set[Entry[Any]] = set()  # no longer lent, and finishing their runs
        self._charged: set[HoldsMemory] = set()
        self._draining = False

    def resize(self, capacity: int, memory_bytes: int) -> None:
        """Set the most replaceable entries, and the memory budget."""
        self.capacity, self.memory_bytes = capacity, memory_bytes

    def entries(self) -> list[Entry[Any]]:
        """Return the entries, least recently used first."""
        return list(self._entries.values())

    def idle(self, for_s: float) -> list[Entry[Any]]:
        """Return the entries that have been unused for `for_s` and are not kept warm."""
        now = self._clock()
        return [entry for entry in self._entries.values() if entry.is_idle(now, for_s)]

    def has_room_for(self, memory_bytes: int) -> bool:
        """Return whether one more entry of this size would fit with no eviction."""
        fits = self.held_bytes() + memory_bytes <= self.memory_bytes
        return fits and self._count() < self.capacity

    def held_bytes(self) -> int:
        """Return the memory of the entries and of all that is charged to the budget."""
        holders = [*self._charged, *(entry.value for entry in self._entries.values())]
        return sum(holder.memory_bytes for holder in holders)

    def charge(self, holder: HoldsMemory) -> None:
        """Count the memory of something outside the pool, such as a workspace, in the budget."""
        self._charged.add(holder)

    def release(self, holder: HoldsMemory) -> None:
        """Undo `charge`."""
        self._charged.discard(holder)

    async def borrow(
        self, kind: str, key: str, build: Callable[[], Awaitable[T]], hold_s: float = 0
    ) -> Lease[T]:
        """Lend a value that will live `hold_s` longer, building it once for all who wait."""
        entry = self._entries.get((kind, key))
        age_at_end_s = entry.age_s(self._clock()) + hold_s if entry and entry.build else 0
        if entry is None or age_at_end_s >= self.max_age_s:
            return await self._wait_for(self._start_building(kind, key, build))
        if age_at_end_s > self.max_age_s * _ROLLOVER:
            self._start_building(kind, key, build)
        self._entries.move_to_end((kind, key))
        return Lease(self, entry, waited=False)

    def lend(self, kind: str, key: str) -> Lease[Any] | None:
        """Lend a value if it is there. Nothing is built."""
        entry = self._entries.get((kind, key))
        return entry and Lease(self, entry, waited=False)

    def adopt(self, kind: str, key: str, value: T, life_s: float) -> Lease[T]:
        """Add and lend a value that cannot be made again. It does not count towards `capacity`."""
        now = self._clock()
        entry = Entry(kind, key, value, now + life_s - self.max_age_s, now, is_replaceable=False)
        lease = Lease(self, entry, waited=False)
        self._add(entry)
        return lease

    def track(self, kind: str, key: str, value: T, is_replaceable: bool) -> Entry[T]:
        """Add a value that lives on another machine, which rebuilds it and limits its age."""
        entry = Entry(kind, key, value, None, self._clock(), is_replaceable)
        self._add(entry)
        return entry

    def give_back(self, entry: Entry[Any]) -> None:
        """End one use of an entry, and close it if it is retired and that was the last."""
        entry.users -= 1
        entry.used = self._clock()
        if not entry.users and entry in self._retired:
            self.discard(entry, entry.ended or "")

    def keep_warm(self, entry: Entry[Any], keep: bool = True) -> None:
        """Exempt an entry from eviction and the idle limit, or end that exemption."""
        entry.keep_warm = keep

    def make_room(self, memory_bytes: int) -> bool:
        """Evict idle entries until this much more fits.

        If it cannot, evict none and return False.
        """
        chosen = self._to_evict(memory_bytes, adding=0)
        freed_bytes = sum(entry.value.memory_bytes for entry in chosen)
        if self.held_bytes() - freed_bytes + memory_bytes > self.memory_bytes:
            return False
        for entry in chosen:
            self.discard(entry, _MEMORY_NEEDED)
        return True

    def discard(self, entry: Entry[Any], reason: str) -> None:
        """Close an entry now, even if it is in use."""
        self.retire(entry, reason)
        if entry in self._retired:
            self._retired.remove(entry)
            entry.value.close(reason)

    def retire(self, entry: Entry[Any], reason: str) -> None:
        """Stop lending an entry, and close it when its last user is done."""
        if entry.ended is None:
            entry.ended = reason
            del self._entries[entry.kind, entry.key]
            self._retired.add(entry)
            for listener in self.listeners:
                listener.removed(entry, reason)
            if not entry.users:
                self.discard(entry, reason)

    def reap(self) -> None:
        """Close the entries that are idle or too old, and start replacing old ones in use."""
        now = self._clock()
        for entry in [*self._entries.values(), *self._retired]:
            is_wanted = entry.keep_warm or (entry.born is not None and entry.used > entry.born)
            if entry.age_s(now) >= self.max_age_s:
                self.discard(entry, "it reached the maximum age")
            elif entry.ended:
                continue
            elif entry.is_idle(now, self.idle_life_s):
                self.discard(entry, "it was idle")
            elif entry.age_s(now) > self.max_age_s * _ROLLOVER and entry.build and is_wanted:
                self._start_building(entry.kind, entry.key, entry.build)

    def reap_spares(
        self, needed: Iterable[Entry[Any]], spare: Mapping[Entry[Any], Hashable]
    ) -> None:
        """Keep the branch points that are `needed`, and close stale or surplus `spare` ones.

        `spare` gives each one's owner. The count is by owner, so that none can evict another's.
        """
        now = self._clock()
        for entry in needed:
            entry.is_spare = False
            entry.used = now
        seen: Counter[Hashable] = Counter()
        for entry in sorted(spare, key=lambda each: -each.used):
            entry.is_spare = True
            if entry.users:
                continue
            seen[spare[entry]] += 1
            if now - entry.used > _SPARE_LIFE_S:
                self.discard(entry, f"it had no workspace and no use for {_SPARE_LIFE_S} s")
            elif seen[spare[entry]] > MOST_SPARE:
                self.discard(entry, f"{MOST_SPARE} newer ones have no open workspace either")
            elif self.held_bytes() > self.memory_bytes:
                self.discard(entry, _MEMORY_NEEDED)
        self.make_room(0)  # since workspaces grow

    async def drain(self) -> None:
        """Cancel all builds, close all entries, and refuse to build more."""
        self._draining = True
        tasks = [pending.task for pending in self._building.values()]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        for entry in [*self._entries.values(), *self._retired]:
            self.discard(entry, "the service is stopping")

    def _add(self, entry: Entry[Any]) -> None:
        self._entries[entry.kind, entry.key] = entry
        for listener in self.listeners:
            listener.added(entry)

    def _start_building(
        self, kind: str, key: str, build: Callable[[], Awaitable[T]]
    ) -> _PendingBuild:
        if self._draining:
            raise Draining
        if (kind, key) not in self._building:
            # Unattended, because a rollover has no one waiting for its outcome.
            task = unattended(asyncio.create_task(self._build(kind, key, build)))
            self._building[kind, key] = _PendingBuild(task)
        return self._building[kind, key]

    async def _wait_for(self, pending: _PendingBuild) -> Lease[Any]:
        """Lend the outcome of a build.

        A waiter is a user from the moment that the build ends, so that nothing evicts the entry
        before the waiter wakes.
        """
        task = pending.task
        pending.waiters += 1
        try:
            # Shielded, because one caller giving up must not fail the others.
            return Lease(self, await asyncio.shield(task), waited=True)
        finally:
            pending.waiters -= 1
            if task.done() and not task.cancelled() and not task.exception():
                self.give_back(task.result())

    async def _build(self, kind: str, key: str, build: Callable[[], Awaitable[T]]) -> Entry[T]:
        try:
            value = await build()
        finally:
            waiters = self._building.pop((kind, key)).waiters
        now = self._clock()
        born = now - value.age_s
        entry = Entry(kind, key, value, born, now, is_replaceable=True, build=build, users=waiters)
        if old := self._entries.get((kind, key)):
            entry.used, entry.keep_warm = old.used, old.keep_warm
            self.retire(old, "it was replaced before the maximum age")
        for evicted in self._to_evict(value.memory_bytes, adding=1):
            self.discard(evicted, "the registry was full")
        self._add(entry)
        return entry

    def _count(self) -> int:
        return sum(entry.is_replaceable for entry in self._entries.values())

    def _to_evict(self, needed_bytes: int, adding: int) -> list[Entry[Any]]:
        """Choose idle entries to evict. If all are in use, the registry runs over its limits."""
        count = self._count() + adding
        held = self.held_bytes() + needed_bytes
        chosen = []
        for entry in sorted(self.entries(), key=lambda e: (not e.is_spare, not e.is_replaceable)):
            helps = held > self.memory_bytes or (entry.is_replaceable and count > self.capacity)
            if helps and not entry.users and not entry.keep_warm:
                chosen.append(entry)
                count -= entry.is_replaceable
                held -= entry.value.memory_bytes
        return chosen
