"""The live parents in the registry, seen by snapshot, and their record in the graph."""

import logging
from collections.abc import Callable, Collection, Hashable, Iterator
from typing import Any, NamedTuple

from ...kg import KnowledgeGraph
from ...sandboxes.forkable import ParentHandle
from ...sandboxes.protocol import Blueprint
from ...sandboxes.registry import Entry, WarmParentRegistry

log = logging.getLogger(__name__)

_DEEPEST_MODULE = 3


class PooledParent(NamedTuple):
    """One live parent."""

    rung: str
    key: str
    snapshot: Blueprint
    handle: ParentHandle
    is_kept_warm: bool

    @classmethod
    def of(cls, entry: Entry[Any]) -> "PooledParent | None":
        """Return the parent that an entry holds, or None if it holds something else."""
        if not isinstance(handle := entry.value, ParentHandle):
            return None
        return cls(entry.kind, entry.key, handle.spec.snapshot, handle, entry.keep_warm)


class LiveParents:
    """The registry's parents. This says which ones a rule is about, and the registry evicts."""

    def __init__(self, registry: WarmParentRegistry) -> None:
        self._registry = registry

    def __iter__(self) -> Iterator[PooledParent]:
        return iter(self._by_entry().values())

    def __len__(self) -> int:
        return len(self._by_entry())

    async def reap(self) -> None:
        """Have the registry close what is idle or too old."""
        self._registry.reap()

    def retire(self, snapshots: Collection[str], reason: str) -> None:
        """Retire the parents of these snapshots, on every rung."""
        self.retire_where(lambda parent: parent.snapshot.id in snapshots, reason)

    def retire_where(self, is_chosen: Callable[[PooledParent], bool], reason: str) -> None:
        """Stop lending the chosen parents, and close each when its runs have ended."""
        for entry, parent in self._by_entry().items():
            if is_chosen(parent):
                self._registry.retire(entry, reason)

    def keep_warm_only(self, keys: Collection[str]) -> None:
        """Keep the parents with these keys warm, and no others."""
        for entry in self._by_entry():
            self._registry.keep_warm(entry, entry.key in keys)

    def discard_idle(self, for_s: float, needed: Collection[str], reason: str) -> int:
        """Close all that has been idle for `for_s`, but `needed` branch points. Return how many."""
        kept = {entry for entry, id in self._branch_points().items() if id in needed}
        idle = [entry for entry in self._registry.idle(for_s) if entry not in kept]
        for entry in idle:
            self._registry.discard(entry, reason)
        return len(idle)

    def discard_one_idle(self, is_chosen: Callable[[str], bool], reason: str) -> bool:
        """Close the longest idle parent of a chosen snapshot. Return False if there is none."""
        parents = self._by_entry()
        for entry in self._registry.idle(0):
            if entry in parents and is_chosen(parents[entry].snapshot.id):
                self._registry.discard(entry, reason)
                return True
        return False

    def reap_branch_points(
        self, needed: Collection[str], owner_of: Callable[[str], Hashable]
    ) -> None:
        """Let the registry close stale or surplus branch points, among those not `needed`."""
        points = self._branch_points()
        spare = {entry: owner_of(id) for entry, id in points.items() if id not in needed}
        self._registry.reap_spares(points.keys() - spare.keys(), spare)

    def _branch_points(self) -> dict[Entry[Any], str]:
        parents = self._by_entry().items()
        return {entry: parent.snapshot.id for entry, parent in parents if parent.snapshot.captured}

    def _by_entry(self) -> dict[Entry[Any], PooledParent]:
        return {e: parent for e in self._registry.entries() if (parent := PooledParent.of(e))}


class ParentRecorder:
    """The registry's listener that tells the graph of each parent's start and end."""

    def __init__(self, graph: KnowledgeGraph, on_ended: Callable[[str, str], None]) -> None:
        """`on_ended` is called with the rung and the reason."""
        self._graph, self._on_ended = graph, on_ended

    def added(self, entry: Entry[Any]) -> None:
        """Record a new parent."""
        if parent := PooledParent.of(entry):
            if parent.snapshot.captured:
                self._graph.tree.set_alive(parent.snapshot.id, True)
            announce(self._graph, parent)

    def removed(self, entry: Entry[Any], reason: str) -> None:
        """Record a parent's end."""
        if parent := PooledParent.of(entry):
            log.info("%s parent %s ended: %s", parent.rung, parent.key, reason)
            self._graph.parents.ended(parent.key)
            self._on_ended(parent.rung, reason)
            if parent.snapshot.captured:
                self._graph.tree.set_alive(parent.snapshot.id, False, reason)


def announce(graph: KnowledgeGraph, parent: PooledParent) -> None:
    """Put a live parent into the graph, unless it serves only runs with its own hash seed."""
    handle = parent.handle
    if handle.spec.hash_seed is None:
        graph.parents.started(
            parent.key,
            parent.snapshot.id,
            parent.rung,
            public_modules(handle) if parent.snapshot.is_pure else (),
            handle.memory_bytes,
            handle.template_name,
            handle.node,
        )


def public_modules(parent: ParentHandle) -> list[str]:
    """Return the loaded modules that code is likely to name: a few hundred triples' worth."""
    return [
        name
        for name in parent.modules
        if "._" not in name and name.count(".") < _DEEPEST_MODULE and name.isascii()
    ]
