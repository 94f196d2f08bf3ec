"""The knowledge graph as the service sees it: typed questions and typed changes."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from . import changes, principals
from .changes import Changes
from .errors import SnapshotRefused, UnknownName
from .history import Execution, History
from .model import Match, Recipe, Snapshot, State
from .nodes import NodeInfo, node_quads
from .ontology import Ontology
from .principals import ADMIN, Principal
from .requirements import banned
from .routing import Ladder, Probe, Routing, RungInfo
from .snapshots import persistence
from .snapshots.forest import Forest, Resolved
from .snapshots.parents import Parents
from .snapshots.tree import Tree
from .snapshots.unpreloadable import Unpreloadable
from .store import QuadStore
from .terms import RUNTIME, local_name

_MOST_ALIVE = 1000


class KnowledgeGraph:
    """Synchronous, and for one thread. A snapshot may be given by name wherever `ref` is taken."""

    def __init__(self, ontology: Ontology, resolved: Resolved | None = None) -> None:
        self.ontology = ontology
        self.store = QuadStore()
        self.history = History()
        self.tree = Tree(self.store)
        self._ladder = Ladder(self.store, ontology)
        self._parents = Parents(self.store, self.tree)
        self._unpreloadable = Unpreloadable(self.store)
        self._resolved = dict(resolved or {})
        self._alive: dict[str, tuple[Snapshot, Snapshot]] = {}
        self._nodes: list[NodeInfo] = []
        self.principals: Mapping[str, Principal] = {}
        """By name, the admin among them."""
        self.store.put("admin", principals.stand_in_quads(ADMIN.name, RUNTIME))
        self._install(ontology, Forest().under(ontology, self._resolved))

    # Routing

    def route(
        self,
        policy: str,
        requires: Sequence[str] = (),
        pin: str | None = None,
        allow_unconfined: bool = False,
        found: Mapping[str, str] = {},
        modules: Sequence[str] = (),
        asker: Principal = ADMIN,
    ) -> Routing:
        """`found` has the built-in capabilities that the code needs, each with the reason."""
        needs = found, modules
        return self._ladder.route(policy, requires, pin, allow_unconfined, *needs, asker.team)

    def rungs(self) -> list[RungInfo]:
        """The declared rungs, by rank."""
        return self._ladder.rungs()

    def policies(self) -> dict[str, tuple[str, ...]]:
        """Each policy's name, with the capabilities that it requires."""
        return self._ladder.policies()

    def capabilities(self) -> list[str]:
        return sorted({local_name(iri) for iri in self.ontology.capabilities.values()})

    def set_probe(
        self,
        rung: str,
        available: bool,
        shown: frozenset[str],
        fix: str = "",
        detail: str = "",
        modules: frozenset[str] | None = None,
    ) -> None:
        """`shown` must name every built-in capability that should count, implied ones too.

        The probe of a rung that the ontology does not name is kept until an edit names it.
        """
        self._ladder.set_probe(rung, Probe(available, frozenset(shown), fix, detail, modules))

    def set_reward(self, rung: str, value: float) -> None:
        self._ladder.set_reward(rung, value)

    def set_nodes(self, nodes: Iterable[NodeInfo]) -> None:
        self._nodes = list(nodes)
        self.store.put("nodes", node_quads(self._nodes, self.ontology))

    def place(self, routing: Routing, rung: str, snapshot_id: str) -> dict[str, str | None]:
        """The capable nodes, each with the key of its parent of the snapshot if it has one."""
        rows = self.store.select("place", **routing.asked, rung=rung, snapshot=snapshot_id)
        return {row["node"].value: row["parent"] and row["parent"].value for row in rows}

    # Choosing a snapshot

    def superset(self, needs: Sequence[str], rung: str, layer: str | None = None) -> Match | None:
        """The live, pure snapshot that covers most of `needs`, with the fewest modules loaded."""
        return self._parents.superset(needs, rung, layer)

    def declared_cover(self, needs: Sequence[str], layer: str | None = None) -> Match | None:
        """The same among declared snapshots, live or not."""
        return self._parents.declared_cover(needs, layer)

    def derivation_base(
        self, wanted: Sequence[str], rung: str, layer: str | None = None
    ) -> Match | None:
        """The live, pure snapshot that covers most of `wanted` and adds nothing foreign."""
        return self._parents.derivation_base(wanted, rung, layer)

    def parent_started(
        self,
        key: str,
        snapshot_id: str,
        rung: str,
        loaded: Iterable[str],
        memory_bytes: int,
        template: str | None = None,
        node: str | None = None,
    ) -> None:
        self._parents.started(key, snapshot_id, rung, loaded, memory_bytes, template, node)

    def parent_ended(self, key: str) -> None:
        self._parents.ended(key)

    def mark_unpreloadable(self, module: str, reason: str, layer: str | None = None) -> None:
        self._unpreloadable.mark(module, reason, layer)

    def unpreloadable(self, layer: str | None = None) -> Mapping[str, str]:
        """The modules marked for exactly this layer, each with the reason."""
        return self._unpreloadable.of(layer)

    def forget_unpreloadable(self) -> None:
        self._unpreloadable.clear()

    # Snapshots

    def snapshot(self, ref: str, asker: Principal = ADMIN) -> Snapshot:
        found = self.tree.find(ref, asker)
        if not (live := self._parents.live.get(found.id)):
            return found
        # Each request asks several times, and copying a snapshot is slow.
        plain, alive = self._alive.get(ref, (None, found))
        if plain is not found or alive.live != live:
            if len(self._alive) > _MOST_ALIVE:
                self._alive.clear()
            self._alive[ref] = found, (alive := replace(found, live=live))
        return alive

    def snapshots(self) -> list[Snapshot]:
        """Parents before their children."""
        return [self.snapshot(id) for id in self.tree.views]

    def ancestors(self, ref: str) -> list[Snapshot]:
        return self._related("ancestors", ref)

    def descendants(self, ref: str) -> list[Snapshot]:
        return self._related("descendants", ref)

    def draft_snapshot(
        self, parent_id: str, recipe: Recipe, name: str | None = None, policy: str | None = None
    ) -> Snapshot:
        """What `add_snapshot` would return or raise, with nothing added: warm it, then add it."""
        self._check_policy(policy)
        return self.tree.draft(parent_id, recipe, name, policy)[1]

    def add_snapshot(
        self, parent_id: str, recipe: Recipe, name: str | None = None, policy: str | None = None
    ) -> Snapshot:
        """Idempotent. One that exists gains the name and keeps its state, which may be revoked."""
        self._check_policy(policy)
        added = self.snapshot(self.tree.add(parent_id, recipe, name, policy))
        return replace(added, name=name) if name else added

    def remove_name(self, ref: str, asker: Principal = ADMIN) -> bool:
        """If `ref` is a name given at run time, and not all that keeps its snapshot, drop it."""
        return self.tree.unname(ref, asker)

    def remove_snapshot(self, ref: str) -> list[str]:
        """Remove an undeclared leaf. Returns its id, and those of ancestors kept only for it."""
        gone = self.tree.remove(ref)
        self._parents.forget(gone)
        return gone

    def set_state(self, ref: str, state: State, reason: str = "") -> None:
        """Descendants inherit the state. "ready" does not undo a revocation: `reinstate` does."""
        self.tree.set_state(ref, state, reason)

    def set_held(self, id: str, is_held: bool, reason: str = "") -> None:
        """Whether a branch point's process is alive. It may be said before the point is added."""
        self.tree.set_held(id, is_held, reason)

    def revoke(self, ref: str, reason: str = "") -> list[str]:
        """Returns its id and its descendants', nearest first."""
        return self.tree.set_state(ref, "revoked", reason)

    def reinstate(self, ref: str) -> list[str]:
        """Undo the revocations of a snapshot and its descendants. Returns those that had one."""
        subtree = self.tree.forest.subtree(self.tree.find(ref).id)
        for id in subtree:
            if (declared := self.tree.forest.declared.get(id)) and declared.revoked:
                detail = f"The ontology says that <{declared.written}> is :revoked."
                raise SnapshotRefused("snapshot_declared", detail, "Remove that from it first.")
        forest = self.tree.forest
        bygone = [old for id in subtree for old in forest.predecessors(id)]
        undone = [id for id in (*subtree, *bygone) if forest.revoked.pop(id, None) is not None]
        forest.bygone = {id: each for id, each in forest.bygone.items() if id not in bygone}
        self.tree.refresh(list(forest.contents) if bygone else subtree)
        return undone

    # Packages

    def set_holds(self, snapshot_id: str, distributions: Iterable[tuple[str, str]]) -> None:
        """Record the names and versions in the guests' interpreter. They pass to a new root."""
        if self.tree.find(snapshot_id).parent is not None:
            raise ValueError("Only a root holds the interpreter's; a layer's are in its recipe.")
        versions = tuple(dict(distributions).items())
        self.tree.set_interpreter(Recipe(resolved=versions).canonical().resolved)

    def holds(self, ref: str) -> Mapping[str, str]:
        """The version of each distribution that the snapshot sees, the interpreter's included."""
        return self.tree.held(self.tree.find(ref))

    def bans(self) -> list[str]:
        return list(self.ontology.bans)

    def ban_on(self, distributions: Iterable[tuple[str, str]]) -> str | None:
        """A sentence that names the ban, if one matches any of these names and versions."""
        return banned(self.ontology.bans, distributions)

    # Editing

    def preview(
        self, ontology: Ontology, resolved: Resolved | None = None, allow_unconfined: bool = False
    ) -> Changes:
        """What `apply` would return or raise. `resolved` adds to what was given before."""
        return self._plan(ontology, resolved, allow_unconfined)[1]

    def apply(
        self, ontology: Ontology, resolved: Resolved | None = None, allow_unconfined: bool = False
    ) -> Changes:
        """Serve `ontology` from now on, or raise OntologyError with nothing changed."""
        forest, report = self._plan(ontology, resolved, allow_unconfined)
        self._resolved.update(resolved or {})
        self._install(ontology, forest)
        return report

    # What lasts

    def snapshot_turtle(self, ref: str) -> str:
        """The file for a run-time snapshot, or for the revocation of a declared one."""
        return persistence.snapshot_turtle(self.tree.forest, self.tree.find(ref))

    def load_snapshots(self, texts: Mapping[str, str | bytes]) -> dict[str, str]:
        """Load files, given by name. Returns the names of the damaged ones, with what is wrong."""
        forest = self.tree.forest.under(self.ontology, self._resolved)
        damaged: dict[str, str] = {}
        for file in sorted(texts):
            try:
                stored = persistence.read_snapshot(texts[file])
            except ValueError as error:
                damaged[file] = str(error)
                continue
            if stored.made:
                forest.graft(stored.id, stored.contents)
                forest.name(stored.id, stored.names)
            if stored.revoked is not None:
                forest.revoked[stored.id] = stored.revoked
                if not stored.made:
                    forest.note_revoked(stored.id, stored.contents[stored.id])
        self.tree.adopt(forest, forest.views())
        return damaged

    def export(self, include_snapshots: bool = False) -> str:
        if not include_snapshots:
            return self.ontology.text
        return persistence.export(self.ontology.text, self.tree.forest, self.tree.views)

    def record_execution(
        self,
        id: str,
        snapshot_id: str | None,
        rung: str,
        status: str,
        started_at: float,
        labels: Mapping[str, str],
        principal: str,
        node: str | None = None,
    ) -> None:
        """`started_at` is Unix time. `labels` is kept, not copied."""
        how = rung, status, started_at
        self.history.append(Execution(id, snapshot_id, *how, labels, principal, node))

    def _related(self, query: str, ref: str) -> list[Snapshot]:
        rows = self.store.select(query, snapshot=self.tree.find(ref).id)
        return [self.snapshot(row["id"].value) for row in rows]

    def _check_policy(self, policy: str | None) -> None:
        if policy is not None and policy not in self.ontology.policies:
            raise UnknownName("policy", policy, self.ontology.policies)

    def _plan(
        self, ontology: Ontology, resolved: Resolved | None, allow_unconfined: bool
    ) -> tuple[Forest, Changes]:
        old = self.tree.forest
        new = old.under(ontology, {**self._resolved, **(resolved or {})})
        changes.check_names(old, new, ontology)
        changes.check_policies(new, self.ontology, ontology)
        before = changes.routes(self.ontology, self._ladder, allow_unconfined)
        after = changes.routes(ontology, self._ladder, allow_unconfined)
        return new, changes.compare(old, new, before, after)

    def _install(self, ontology: Ontology, forest: Forest) -> None:
        views = forest.views()
        self.ontology = ontology
        changes.publish(self.store, ontology)
        self._ladder.publish(ontology)
        self.principals = {**principals.read(self.store), ADMIN.name: ADMIN}
        self.set_nodes(self._nodes)
        self.tree.adopt(forest, views)
        self._parents.follow(ontology.rungs)
