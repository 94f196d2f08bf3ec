"""Live parents in the graph, and the queries that choose a snapshot for a set of imports."""

import platform
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from pyoxigraph import NamedNode, Quad, QuerySolution

from ..core.model import Match, with_prefixes
from ..core.store import QuadStore
from ..core.terms import RUNTIME, TYPE, literal, minted, term
from .tree import Tree


@dataclass(frozen=True, slots=True)
class _LiveParent:
    """What the graph says of one live parent."""

    snapshot: str
    rung: str
    loaded: frozenset[str]
    memory_bytes: int
    template: str | None
    node: str


class Parents:
    """The live parents, by key, as the store has them."""

    def __init__(self, store: QuadStore, tree: Tree) -> None:
        self._store = store
        self._tree = tree
        self._rungs: Mapping[str, str] = {}
        self._parents: dict[str, _LiveParent] = {}
        self._superset = store.remembering(self._ask_superset)
        self.live: dict[str, tuple[str, ...]] = {}
        """The rungs on which each snapshot is alive."""

    def started(
        self,
        key: str,
        snapshot: str,
        rung: str,
        loaded: Iterable[str],
        memory_bytes: int,
        template: str | None = None,
        node: str | None = None,
    ) -> None:
        """Record a parent that has come alive, with the modules that it has loaded."""
        # An edit may drop a snapshot while it warms. Its parent is then of no use to a query.
        if view := self._tree.views.get(snapshot):
            modules = frozenset(loaded).union(view.provides)
            node = node or platform.node()
            self._parents[key] = _LiveParent(snapshot, rung, modules, memory_bytes, template, node)
            self._publish(key)

    def ended(self, key: str) -> None:
        """Remove a parent. An unknown key is ignored."""
        if self._parents.pop(key, None):
            self._publish(key)

    def follow(self, rungs: Mapping[str, str]) -> None:
        """Catch up with an edit: forget parents of dropped snapshots, and point to new IRIs."""
        self._rungs = rungs
        self.forget_removed()
        for key in self._parents:
            self._store.put(minted("parent", key), self._quads(key))

    def forget_removed(self) -> None:
        """Remove the parents of snapshots that are no longer in the tree."""
        for key, parent in list(self._parents.items()):
            if parent.snapshot not in self._tree.views:
                self.ended(key)

    def superset(
        self, needs: Sequence[str], rung: str, layer: str | None = None, declared: bool = False
    ) -> Match | None:
        """Ask superset.rq which live snapshot, or with `declared` cold one, to fork for `needs`."""
        return self._superset(tuple(needs), rung, layer, declared)

    def _ask_superset(
        self, needs: tuple[str, ...], rung: str, layer: str | None, declared: bool
    ) -> Match | None:
        rows = self._store.select(
            "superset",
            need=needs,
            standard=[each for each in needs if each.partition(".")[0] in sys.stdlib_module_names],
            rung=rung,
            layer=layer or "",
            declared=declared,
        )
        return _match(rows, needs)

    def derivation_base(
        self, wanted: Sequence[str], rung: str, layer: str | None = None, declared: bool = False
    ) -> Match | None:
        """Ask derivation_base.rq from which snapshot to derive a new one that has `wanted`."""
        rows = self._store.select(
            "derivation_base",
            need=wanted,
            wanted=sorted(with_prefixes(wanted)),
            rung=rung,
            layer=layer or "",
            declared=declared,
        )
        return _match(rows, wanted)

    def _publish(self, key: str) -> None:
        """Write or remove one parent's quads, and update `live`."""
        self._store.put(minted("parent", key), self._quads(key) if key in self._parents else ())
        live: dict[str, set[str]] = {}
        for parent in self._parents.values():
            live.setdefault(parent.snapshot, set()).add(parent.rung)
        self.live = {snapshot: tuple(sorted(rungs)) for snapshot, rungs in live.items()}

    def _quads(self, key: str) -> Iterator[Quad]:
        node = minted("parent", key)
        parent = self._parents[key]
        facts = {
            ":id": literal(key),
            ":ofSnapshot": NamedNode(self._tree.views[parent.snapshot].iri),
            ":onRung": rung_node(self._rungs, parent.rung),
            ":onNode": literal(parent.node),
            ":memoryBytes": literal(parent.memory_bytes),
            ":moduleCount": literal(len(parent.loaded)),
        }
        if parent.template:
            facts[":template"] = literal(parent.template)
        yield Quad(node, TYPE, term(":WarmParent"), RUNTIME)
        for prop, value in facts.items():
            yield Quad(node, term(prop), value, RUNTIME)
        # IRIs, not strings: the store then finds the few parents that have a module without
        # walking the thousands of snapshots that provide it.
        for module in parent.loaded:
            yield Quad(node, term(":loaded"), minted("module", module), RUNTIME)


def rung_node(rungs: Mapping[str, str], name: str) -> NamedNode:
    """Return a rung's IRI, or a stand-in for one that the ontology no longer names."""
    return NamedNode(rungs[name]) if name in rungs else minted("rung", name)


def _match(rows: Sequence[QuerySolution], needs: Sequence[str]) -> Match | None:
    """Return a query's first row as a Match, or None if there is none."""
    if not rows:
        return None
    covered = set(rows[0]["covered"].value.split())
    missing = (need for need in dict.fromkeys(needs) if minted("module", need).value not in covered)
    return Match(rows[0]["id"].value, tuple(missing))
