"""Keeps the store's triples, and each snapshot's view, equal to what a forest has."""

from collections import Counter
from collections.abc import Iterable

from pyoxigraph import NamedNode, Quad

from ..core.model import Snapshot
from ..core.store import QuadStore
from ..core.terms import RUNTIME, minted, term
from .describe import distribution_quads, snapshot_quads
from .forest import Forest


class StoredForest:
    """A forest, with each snapshot's view and triples. `Tree` adds the operations on it."""

    def __init__(self, store: QuadStore, forest: Forest) -> None:
        self._store = store
        self._holders: Counter[tuple[str, str]] = Counter()
        self._forest = forest
        self.views: dict[str, Snapshot] = {}
        self.edition = 0
        """Counts the times that the whole forest was replaced."""
        self.adopt(forest)

    def adopt(self, forest: Forest) -> None:
        """Replace the whole forest, and write only the snapshots whose triples differ."""
        views = forest.views()
        stale: dict[str, None] = {}
        moved: set[str | None] = set()
        for id, old in self.views.items():
            new = views.get(id)
            # Descendants point to an ancestor by its IRI, so they follow when that changes.
            if new is None or new.iri != old.iri or old.parent in moved:
                moved.add(id)
            was, now = (
                (each.declared.get(id), each.ontology.owners.get(old.owner or ""))
                for each in (self._forest, forest)
            )
            if id in moved or new != old or was != now:
                stale[id] = None
        fresh = [id for id in views if id in stale or id not in self.views]
        before = [quad for id in stale for quad in self._quads(id)]
        held = [holding for id in stale for holding in self.views[id].holds]
        self._forest = forest
        self.views = views
        self.edition += 1
        self._write(before, [quad for id in fresh if id in stale for quad in self._quads(id)])
        for id in fresh:  # one at a time, since one huge write costs more for each quad
            if id not in stale:
                self._store.change((), self._quads(id))
        self._count_holders(held, [holding for id in fresh for holding in views[id].holds])
        self._publish_interpreter()

    def _refresh(self, ids: list[str]) -> list[str]:
        """Work out these snapshots again, parents first, and write what differs."""
        for id in ids:
            content = self._forest.contents[id]
            old = self.views.get(id)
            parent = self.views[content.parent] if content.parent else None
            new = self._forest.view(id, content, parent)
            if new != old:
                before = self._quads(id) if old else []
                self.views[id] = new
                self._write(before, self._quads(id))
                self._count_holders(old.holds if old else (), new.holds)
        return ids

    def _drop(self, gone: list[str]) -> None:
        """Remove the views and triples of snapshots that have left the forest."""
        for id in gone:
            self._store.change(self._quads(id), ())
            self._count_holders(self.views.pop(id).holds, ())
        self._publish_interpreter()

    def _quads(self, id: str) -> list[Quad]:
        return snapshot_quads(self.views[id], self.views, self._forest)

    def _write(self, before: list[Quad], after: list[Quad]) -> None:
        """Write the difference between two lists of quads to the store."""
        if before:
            old, new = set(before), set(after)
            self._store.change(old - new, new - old)
        else:
            self._store.change((), after)

    def _count_holders(
        self, released: Iterable[tuple[str, str]], taken: Iterable[tuple[str, str]]
    ) -> None:
        """Count who holds each distribution, whose node lasts as long as anything does."""
        change = Counter(taken)
        change.subtract(released)
        for distribution, difference in change.items():
            count = self._holders.pop(distribution, 0) + difference
            if count:
                self._holders[distribution] = count
            self._store.put(distribution, distribution_quads(*distribution) if count else ())

    def _publish_interpreter(self) -> None:
        """State on each root that it holds the interpreter's distributions."""
        # On roots only: on every snapshot it would be a million triples at 10,000 of them.
        roots = (NamedNode(view.iri) for view in self.views.values() if view.parent is None)
        held = [minted("distribution", *distribution) for distribution in self._forest.interpreter]
        quads = (Quad(root, term(":holds"), node, RUNTIME) for root in roots for node in held)
        self._store.put("interpreter", quads)
