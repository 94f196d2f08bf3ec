"""A pool of things that are costly to make, by kind and key. It knows nothing of what they are."""

from __future__ import annotations

import asyncio
import time
from collections import OrderedDict
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from math import inf
from typing import Any, Generic, Protocol, TypeVar

from .tasks import unattended

IDLE_LIFE_S = 1800.0
MAX_AGE_S = 3600.0
# One in use is replaced once a run on it could last past this part of the maximum age.
_ROLLOVER = 0.75


class Pooled(Protocol):
    memory_bytes: int

    @property
    def age_s(self) -> float:
        """Of the container or machine that it lives in, and ends with. Otherwise 0."""
        ...

    def close(self, reason: str) -> None: ...


T = TypeVar("T", bound=Pooled)


class Draining(Exception):
    """The registry is shutting down, and makes nothing new."""


@dataclass(eq=False)
class Entry(Generic[T]):
    kind: str
    key: str
    value: T
    build: Callable[[], Awaitable[T]] | None  # None for what cannot be made again
    born: float
    used: float
    users: int = 0
    keep_warm: bool = False
    is_spare: bool = False  # the first to go, though it cannot be made again
    ended: str | None = None  # the reason, once it lends no more


class Lease(Generic[T]):
    """`with` this, for as long as the value is in use."""

    def __init__(self, registry: WarmParentRegistry, entry: Entry[T], waited: bool) -> None:
        self._registry = registry
        self.entry = entry
        self.waited = waited
        entry.users += 1

    def __enter__(self) -> T:
        return self.entry.value

    def __exit__(self, *_: object) -> None:
        self._registry.give_back(self.entry)


class WarmParentRegistry:
    def __init__(
        self,
        capacity: int,
        memory_bytes: int,
        *,
        idle_life_s: float = IDLE_LIFE_S,
        max_age_s: float = inf,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.capacity = capacity
        self.memory_bytes = memory_bytes
        self.idle_life_s = idle_life_s
        self.max_age_s = min(max_age_s, MAX_AGE_S)
        self.on_added: Callable[[Entry[Any]], None] = lambda _: None
        self.on_removed: Callable[[Entry[Any], str], None] = lambda *_: None
        self.held_elsewhere: Callable[[], int] = int  # what else draws on `memory_bytes`
        self._clock = clock
        self._entries: OrderedDict[tuple[str, str], Entry[Any]] = OrderedDict()
        self._building: dict[tuple[str, str], asyncio.Task[Entry[Any]]] = {}
        self._retired: set[Entry[Any]] = set()  # replaced, and finishing their runs
        self._draining = False

    def entries(self) -> list[Entry[Any]]:
        """Least recently used first."""
        return list(self._entries.values())

    def has_room_for(self, memory_bytes: int) -> bool:
        return (
            self._count() < self.capacity and self.held_bytes() + memory_bytes <= self.memory_bytes
        )

    def held_bytes(self) -> int:
        return self.held_elsewhere() + sum(e.value.memory_bytes for e in self._entries.values())

    async def borrow(
        self, kind: str, key: str, build: Callable[[], Awaitable[T]], hold_s: float = 0
    ) -> Lease[T]:
        """A value that will live `hold_s` longer. However many wait for a key, it is built once."""
        entry = self._entries.get((kind, key))
        now = self._clock()
        if entry is None or (entry.build and now - entry.born + hold_s >= self.max_age_s):
            # Shielded, because one caller giving up must not fail the others.
            entry = await asyncio.shield(self._start_building(kind, key, build))
            return Lease(self, entry, waited=True)
        if entry.build and now - entry.born + hold_s > self.max_age_s * _ROLLOVER:
            self._start_building(kind, key, build)
        self._entries.move_to_end((kind, key))
        return Lease(self, entry, waited=False)

    def adopt(self, kind: str, key: str, value: T, life_s: float) -> Lease[T]:
        """Take in what cannot be made again. It counts as memory, but not towards `capacity`."""
        now = self._clock()
        entry = Entry(kind, key, value, None, born=now + life_s - self.max_age_s, used=now)
        self._entries[kind, key] = entry
        lease = Lease(self, entry, waited=False)
        self.on_added(entry)
        return lease

    def make_room(self, memory_bytes: int) -> bool:
        """Evict idle entries until this much more fits. False, with none evicted, if it cannot."""
        chosen = self._to_evict(memory_bytes, adding=0)
        if (
            self.held_bytes() - sum(e.value.memory_bytes for e in chosen) + memory_bytes
            > self.memory_bytes
        ):
            return False
        for entry in chosen:
            self.discard(entry, "its memory was needed (parents_memory_mb)")
        return True

    def give_back(self, entry: Entry[Any]) -> None:
        entry.users -= 1
        entry.used = self._clock()
        if not entry.users and entry in self._retired:
            self.discard(entry, entry.ended or "")

    def discard(self, entry: Entry[Any], reason: str) -> None:
        """Close it now, even if it is in use."""
        self.retire(entry, reason)
        if entry in self._retired:
            self._retired.remove(entry)
            entry.value.close(reason)

    def retire(self, entry: Entry[Any], reason: str) -> None:
        """Lend it no more, and close it when its last user is done."""
        if entry.ended is None:
            entry.ended = reason
            del self._entries[entry.kind, entry.key]
            self._retired.add(entry)
            self.on_removed(entry, reason)
            if not entry.users:
                self.discard(entry, reason)

    def reap(self) -> None:
        now = self._clock()
        for entry in [*self._entries.values(), *self._retired]:
            age = now - entry.born
            if age >= self.max_age_s:
                self.discard(entry, "it reached the maximum age")
            elif entry.ended:
                continue
            elif _is_idle(entry, now, self.idle_life_s):
                self.discard(entry, "it was idle")
            elif age > self.max_age_s * _ROLLOVER and entry.build and _is_wanted(entry):
                self._start_building(entry.kind, entry.key, entry.build)

    def idle(self, for_s: float) -> list[Entry[Any]]:
        now = self._clock()
        return [entry for entry in self._entries.values() if _is_idle(entry, now, for_s)]

    async def drain(self) -> None:
        self._draining = True
        building = list(self._building.values())
        for task in building:
            task.cancel()
        await asyncio.gather(*building, return_exceptions=True)
        for entry in [*self._entries.values(), *self._retired]:
            self.discard(entry, "the service is stopping")

    def _start_building(
        self, kind: str, key: str, build: Callable[[], Awaitable[T]]
    ) -> asyncio.Task[Entry[T]]:
        if self._draining:
            raise Draining
        if (kind, key) not in self._building:
            task = self._building[kind, key] = asyncio.create_task(self._build(kind, key, build))
            # A rollover has no one waiting for its outcome.
            unattended(task)
        return self._building[kind, key]

    async def _build(self, kind: str, key: str, build: Callable[[], Awaitable[T]]) -> Entry[T]:
        try:
            value = await build()
        finally:
            del self._building[kind, key]
        now = self._clock()
        entry = Entry(kind, key, value, build, born=now - value.age_s, used=now)
        if old := self._entries.get((kind, key)):
            entry.used, entry.keep_warm = old.used, old.keep_warm
            self.retire(old, "it was replaced before the maximum age")
        for evicted in self._to_evict(value.memory_bytes, adding=1):
            self.discard(evicted, "the registry was full")
        self._entries[kind, key] = entry
        self.on_added(entry)
        return entry

    def _count(self) -> int:
        return sum(entry.build is not None for entry in self._entries.values())

    def _to_evict(self, needed: int, adding: int) -> list[Entry[Any]]:
        """Idle ones only: while all are in use the registry runs over, rather than stall."""
        count, held = self._count() + adding, self.held_bytes() + needed
        chosen = []
        for entry in sorted(self._entries.values(), key=lambda e: (not e.is_spare, not e.build)):
            is_needed = held > self.memory_bytes or (entry.build and count > self.capacity)
            if is_needed and not entry.users and not entry.keep_warm:
                chosen.append(entry)
                count -= entry.build is not None
                held -= entry.value.memory_bytes
        return chosen


def _is_idle(entry: Entry[Any], now: float, for_s: float) -> bool:
    return not (entry.users or entry.keep_warm) and now - entry.used >= for_s


def _is_wanted(entry: Entry[Any]) -> bool:
    return entry.keep_warm or entry.used > entry.born
