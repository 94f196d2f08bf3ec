"""The knowledge graph as the service sees it: one store, and the parts that keep it current."""

from collections.abc import Callable, Mapping
from dataclasses import replace

from . import changes
from .changes import Changes
from .core.errors import UnknownName
from .core.model import Recipe, Snapshot
from .core.ontology import Ontology
from .core.principals import ADMIN, Principal, read_principals, stand_in_quads
from .core.store import QuadStore
from .core.terms import RUNTIME
from .routing.destinations import Destinations
from .routing.routes import Routes
from .snapshots.forest import Forest, Resolved
from .snapshots.parents import Parents
from .snapshots.tree import Save, Tree, keep_in_memory
from .snapshots.unpreloadable import Unpreloadable

_MOST_LIVE_COPIES = 1000


class KnowledgeGraph:
    """The graph's parts, and the operations that span several. Synchronous, and for one thread.

    A snapshot may be given by name or id wherever `ref` is taken.
    """

    def __init__(self, ontology: Ontology, resolved: Resolved | None = None) -> None:
        self.ontology = ontology
        self.store = QuadStore()
        self.routes = Routes(self.store, ontology)
        self.destinations = Destinations(self.store)
        self.tree = Tree(self.store, Forest(ontology, resolved or {}))
        self.parents = Parents(self.store, self.tree)
        self.unpreloadable = Unpreloadable(self.store)
        self.principals: Mapping[str, Principal] = {}
        """By name, the admin among them."""
        self.owners: Mapping[str, Principal] = {}
        """The same by `key`, which is what a snapshot or a workspace has as its owner."""
        self._live_copies: dict[str, tuple[Snapshot, Snapshot]] = {}
        self.store.put("admin", stand_in_quads(ADMIN.name, RUNTIME))
        self._install(ontology)

    def snapshot(self, ref: str, asker: Principal = ADMIN) -> Snapshot:
        """Return a snapshot, with the rungs on which it is alive. Raise UnknownName for none."""
        found = self.tree.find(ref, asker)
        if not (live := self.parents.live.get(found.id)):
            return found
        # Each request asks several times, and copying a snapshot is slow.
        original, copy = self._live_copies.get(ref, (None, found))
        if original is not found or copy.live != live:
            if len(self._live_copies) >= _MOST_LIVE_COPIES:
                self._live_copies.clear()
            copy = replace(found, live=live)
            self._live_copies[ref] = found, copy
        return copy

    def snapshots(self) -> list[Snapshot]:
        """Return all snapshots, parents before their children."""
        return [self.snapshot(id) for id in self.tree.views]

    def ancestors(self, ref: str) -> list[Snapshot]:
        """Return the snapshots from which this one is derived, nearest first."""
        return self._related("ancestors", ref)

    def descendants(self, ref: str) -> list[Snapshot]:
        """Return the snapshots that are derived from this one, nearest first."""
        return self._related("descendants", ref)

    def random_sources(self) -> list[dict[str, str]]:
        """Return the fields of each :RandomSource, by the names that random_sources.rq gives."""
        fields = (
            "module",
            "generators",
            "system_seeded",
            "state",
            "first_state",
            "reseed",
            "watch",
        )
        rows = self.store.select("random_sources")
        return [{name: row[name].value for name in fields} for row in rows]

    def draft_snapshot(
        self, parent_id: str, recipe: Recipe, name: str | None = None, policy: str | None = None
    ) -> Snapshot:
        """Return or raise what `add_snapshot` would, and add nothing, so it can be warmed first."""
        self._check_policy(policy)
        return self.tree.draft(parent_id, recipe, name, policy)[1]

    def add_snapshot(
        self,
        parent_id: str,
        recipe: Recipe,
        name: str | None = None,
        policy: str | None = None,
        save: Save = keep_in_memory,
    ) -> Snapshot:
        """Add a snapshot and return it. One that exists gains the name, and keeps its state."""
        self._check_policy(policy)
        added = self.snapshot(self.tree.add(parent_id, recipe, name, policy, save))
        return replace(added, name=name) if name else added

    def remove_snapshot(self, ref: str, save: Save = keep_in_memory) -> list[str]:
        """Remove an undeclared leaf. Return its id, and those of ancestors kept only for it."""
        gone = self.tree.remove(ref, save)
        self.parents.forget_removed()
        return gone

    def preview(
        self, ontology: Ontology, resolved: Resolved | None = None, allow_unconfined: bool = False
    ) -> Changes:
        """Return or raise what `apply` would. `resolved` adds to what was given before."""
        return self._plan(ontology, resolved, allow_unconfined)[1]

    def apply(
        self,
        ontology: Ontology,
        resolved: Resolved | None = None,
        allow_unconfined: bool = False,
        save: Callable[[], None] | None = None,
    ) -> Changes:
        """Serve `ontology` from now on, or raise OntologyError with nothing changed.

        `save` is called once the edit has passed its checks. If it raises, nothing has changed.
        """
        forest, report = self._plan(ontology, resolved, allow_unconfined)
        if save:
            save()
        self.tree.adopt(forest)
        self._install(ontology)
        return report

    def _related(self, query: str, ref: str) -> list[Snapshot]:
        """Return the snapshots that a named query on `ref` lists."""
        rows = self.store.select(query, snapshot=self.tree.find(ref).id)
        return [self.snapshot(row["id"].value) for row in rows]

    def _check_policy(self, policy: str | None) -> None:
        if policy is not None and policy not in self.ontology.policies:
            raise UnknownName("policy", policy, self.ontology.policies)

    def _plan(
        self, ontology: Ontology, resolved: Resolved | None, allow_unconfined: bool
    ) -> tuple[Forest, Changes]:
        """Return the snapshots that there would be under `ontology`, and what would change."""
        old, new = self.tree.before_and_after(ontology, resolved or {})
        changes.check_names(old, new)
        changes.check_policies(old, new)
        before = self.routes.chains_under(self.ontology, allow_unconfined)
        after = self.routes.chains_under(ontology, allow_unconfined)
        return new, changes.compare(old, new, before, after)

    def _install(self, ontology: Ontology) -> None:
        """Write an ontology's statements to the store, and have the parts catch up with them."""
        self.ontology = ontology
        self.store.put("ontology", ontology.quads())
        self.routes.follow(ontology)
        self.destinations.follow()
        self.principals = {**read_principals(self.store, ontology.owner_key), ADMIN.name: ADMIN}
        self.owners = {each.key: each for each in self.principals.values()}
        self.parents.follow(ontology.rungs)
