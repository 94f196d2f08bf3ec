"""The quad store. It writes only what changed, logs that for its copies, and compacts itself."""

import threading
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from functools import lru_cache
from typing import ParamSpec, TypeVar, cast

from pyoxigraph import Quad, QuerySolution, QuerySolutions, RdfFormat, Store

from .library import Value, named_query

# The in-memory store never frees a deleted quad, and scans walk over the dead. It is copied when
# they reach this count (and an eighth of the living), or after this many separate deletions, which
# is what lengthens the scans that start from a rung or a reward.
DEAD_QUADS = 10_000
DELETIONS = 500
LOGGED_QUADS = 50_000
_MOST_ANSWERS = 256

P = ParamSpec("P")
T = TypeVar("T")


class ChangeLog:
    """The changes since a copy was taken. Replaying one that the copy already has is harmless."""

    def __init__(self) -> None:
        self.changes: list[tuple[Collection[Quad], Collection[Quad]]] = []
        self.size = 0
        self.broken = False

    def append(self, removed: Collection[Quad], added: Collection[Quad]) -> None:
        """Record one change. A log that grows too long is abandoned."""
        self.changes.append((removed, added))
        self.size += len(removed) + len(added)
        if self.size > LOGGED_QUADS:
            self.abandon()

    def drain(self) -> list[tuple[Collection[Quad], Collection[Quad]]]:
        """Return the recorded changes, each as removed and added quads, and forget them."""
        changes, self.changes, self.size = self.changes, [], 0
        return changes

    def abandon(self) -> None:
        """Stop recording. Whoever follows must take a new copy."""
        self.broken = True
        self.drain()


def dump(store: Store) -> bytes:
    """Return a consistent copy as N-Quads. It releases the GIL, so it suits another thread."""
    return store.dump(format=RdfFormat.N_QUADS) or b""


class _Compaction(threading.Thread):
    """Copies a store off the event loop: at 10,000 snapshots that takes seconds."""

    def __init__(self, source: Store, log: ChangeLog) -> None:
        super().__init__(name="warmgraph-compaction")
        self.log = log
        self.result: Store | None = None
        self._source = source

    def run(self) -> None:
        """Make the copy."""
        fresh = Store()
        fresh.load(dump(self._source), format=RdfFormat.N_QUADS)
        self.result = fresh


class QuadStore:
    """The in-memory store, written by topic and read by named query.

    No triple is in two named graphs, so their union has no duplicates. Writers keep to that.
    """

    def __init__(self) -> None:
        self.engine = Store()
        self._topics: dict[Hashable, set[Quad]] = {}
        self._logs: list[ChangeLog] = []
        self._copy: _Compaction | None = None
        self._cache_clearers: list[Callable[[], None]] = []
        self._rows = self.remembering(self._query)
        self._living = 0
        self._dead = 0
        self._deletions = 0

    def select(self, query: str, **values: Value) -> Sequence[QuerySolution]:
        """Return the rows of a file of `queries/`. They are remembered until the next write."""
        frozen = {k: v if isinstance(v, str | bool) else tuple(v) for k, v in values.items()}
        return self._rows(query, **frozen)

    def remembering(self, ask: Callable[P, T]) -> Callable[P, T]:
        """Return `ask`, made to remember its answers until the next write.

        An answer must follow from the store and the hashable arguments. No one may change it.
        """
        cached = lru_cache(_MOST_ANSWERS)(ask)
        self._cache_clearers.append(cached.cache_clear)
        return cast(Callable[P, T], cached)

    def forget_answers(self) -> None:
        """Empty every cache that `remembering` has made."""
        for forget in self._cache_clearers:
            forget()

    def put(self, topic: Hashable, quads: Iterable[Quad]) -> None:
        """Make `quads` all that is said on a topic, in place of what was said before."""
        old, new = self._topics.pop(topic, set()), set(quads)
        if new:
            self._topics[topic] = new
        self.change(old - new, new - old)

    def change(self, removed: Collection[Quad], added: Collection[Quad]) -> None:
        """Remove and add quads, tell the followers, and start a compaction if one is due."""
        if not removed and not added:
            return
        self.forget_answers()
        _write(self.engine, removed, added)
        self._logs = [log for log in self._logs if not log.broken]
        for log in self._logs:
            log.append(removed, added)
        self._living += len(added) - len(removed)
        self._dead += len(removed)
        self._deletions += bool(removed)
        if self._copy:
            self._adopt(self._copy)
        elif self._dead > max(DEAD_QUADS, self._living // 8) or self._deletions > DELETIONS:
            self._copy = _Compaction(self.engine, self.follow())
            self._copy.start()

    def follow(self) -> ChangeLog:
        """Record changes from now on, for a copy that is about to be taken."""
        self._logs.append(ChangeLog())
        return self._logs[-1]

    def _query(self, query: str, **values: Value) -> Sequence[QuerySolution]:
        if self._copy:
            self._adopt(self._copy)
        text = named_query(query).bind(values)
        return tuple(cast(QuerySolutions, self.engine.query(text, use_default_graph_as_union=True)))

    def _adopt(self, copy: _Compaction) -> None:
        """Switch to a compacted copy if it is ready, after replaying the changes that it missed."""
        if copy.is_alive():
            return
        self._copy = None
        if copy.result is not None and not copy.log.broken:
            self._dead = self._deletions = 0
            for removed, added in copy.log.drain():
                _write(copy.result, removed, added)
                self._dead += len(removed)
            self.engine = copy.result
        copy.log.abandon()


def _write(store: Store, removed: Iterable[Quad], added: Iterable[Quad]) -> None:
    for quad in removed:
        store.remove(quad)
    store.extend(added)
