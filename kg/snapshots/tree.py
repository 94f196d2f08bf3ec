"""Adding, removing and marking snapshots, with the store kept in step."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace

from pyoxigraph import NamedNode, Quad

from ..errors import NameTaken, SnapshotRefused, UnknownName
from ..model import ID_PATTERN, MAX_DEPTH, Distributions, Recipe, Snapshot, State
from ..principals import ADMIN, Principal
from ..store import QuadStore
from ..terms import RUNTIME, encodable, minted, term
from .describe import distribution_quads, snapshot_quads
from .forest import Content, Forest

MAX_NAME = 200


class Tree:
    def __init__(self, store: QuadStore) -> None:
        self._store = store
        self._holders: Counter[tuple[str, str]] = Counter()
        self.forest = Forest()
        self.views: dict[str, Snapshot] = {}

    def find(self, ref: str, asker: Principal = ADMIN) -> Snapshot:
        """An asker's own names come first. What it may not see is as unknown as what is not."""
        own, shared = self.forest.own_names.get(asker.name, {}), self.forest.names
        found = self.views.get(ref) or self.views.get(own.get(ref) or shared.get(ref, ""))
        if not found or not asker.sees(found.owner):
            known = [name for name, id in shared.items() if asker.sees(self.views[id].owner)]
            raise UnknownName("snapshot", ref, {*known, *own})
        return found if ref in (found.id, found.name) else replace(found, name=ref)

    def draft(
        self, parent_ref: str, recipe: Recipe, name: str | None, policy: str | None
    ) -> tuple[Content, Snapshot]:
        parent = self.find(parent_ref)
        if policy and parent.policy and policy != parent.policy:
            raise SnapshotRefused(
                "policy_conflict",
                f'The parent runs under policy "{parent.policy}", so "{policy}" cannot apply.',
                "Leave the policy out, or derive from a snapshot that has none.",
            )
        if parent.recipe.captured and not recipe.captured:
            raise SnapshotRefused(
                "snapshot_captured",
                f"Snapshot {parent.id} is a branch point, on which no recipe can be built.",
                "Open a workspace on it, add what is needed there, and branch that.",
            )
        if parent.depth >= MAX_DEPTH:
            detail = f"A snapshot can have at most {MAX_DEPTH} ancestors."
            raise SnapshotRefused("too_deep", detail, "Derive from one nearer the root.")
        if not recipe.has_state:  # imports and packages belong to whoever has what is under them
            recipe = replace(recipe, owner=parent.recipe.owner)
        content = Content(parent.id, recipe.canonical(), None if parent.policy else policy)
        id = content.id
        snapshot = self.views.get(id) or self.forest.view(id, content, parent)
        if name is None:
            return content, snapshot
        if not 0 < len(name) <= MAX_NAME or ID_PATTERN.fullmatch(name) or encodable(name) != name:
            raise SnapshotRefused(
                "invalid_name",
                f"{name[:MAX_NAME]!r} cannot be a snapshot's name.",
                f"Use 1 to {MAX_NAME} characters that do not look like an id (16 hex digits).",
            )
        if (holder := self._holder(name, recipe.owner)) not in (None, id):
            raise NameTaken(name, str(holder))
        return content, replace(snapshot, name=name)

    def add(self, parent_ref: str, recipe: Recipe, name: str | None, policy: str | None) -> str:
        content, snapshot = self.draft(parent_ref, recipe, name, policy)
        self.forest.plant(snapshot.id, content)
        self.forest.name(snapshot.id, () if name is None else (name,))
        self.refresh([snapshot.id])
        return snapshot.id

    def unname(self, ref: str, asker: Principal) -> bool:
        snapshot, forest = self.find(ref, asker), self.forest
        declared = forest.declared.get(snapshot.id)
        is_given = ref in forest.made.get(snapshot.id, ()) and ref in snapshot.names
        if not is_given or (ref in declared.names if declared else len(snapshot.names) == 1):
            return False
        forest.unname(snapshot.id, ref)
        self.refresh([snapshot.id])
        return True

    def remove(self, ref: str) -> list[str]:
        snapshot = self.find(ref)
        called = snapshot.name or snapshot.id
        if snapshot.declared:
            detail = f'Snapshot "{called}" is declared in the ontology.'
            raise SnapshotRefused("snapshot_declared", detail, "Remove it there, or revoke it.")
        if children := sorted(self.forest.children[snapshot.id]):
            named = ", ".join(self.views[id].name or id for id in children[:10])
            detail = f'Other snapshots are derived from "{called}": {named}.'
            fix = "Delete them first, or revoke it."
            raise SnapshotRefused("snapshot_has_descendants", detail, fix)
        if len(snapshot.names) > 1:
            detail = f"Snapshot {snapshot.id} has several names: {', '.join(snapshot.names)}."
            raise SnapshotRefused("snapshot_shared", detail, "Delete each by its name.")
        gone = self.forest.uproot(snapshot.id)
        for id in gone:
            self._store.change(self._quads(id), ())
            self._count_holders(self.views.pop(id).holds, ())
        self._publish_interpreter()
        return gone

    def set_state(self, ref: str, state: State, reason: str) -> list[str]:
        """Returns the snapshot and its descendants, which inherit the state."""
        id = self.find(ref).id
        if state == "revoked":
            self.forest.revoked.setdefault(id, reason)
        elif state == "unavailable":
            self.forest.unavailable[id] = reason
        elif self.forest.unavailable.pop(id, None) is None:
            return [id]
        return self.refresh(self.forest.subtree(id))

    def set_held(self, id: str, is_held: bool, reason: str) -> None:
        (self.forest.held.add if is_held else self.forest.held.discard)(id)
        if id in self.views:
            if reason:
                self.forest.endings[id] = reason
            self.refresh([id])

    def set_interpreter(self, distributions: Distributions) -> None:
        if distributions != self.forest.interpreter:
            self._count_holders(self.forest.interpreter, distributions)
            self.forest.interpreter = distributions
            self._publish_interpreter()
            if self.forest.bans:
                self.refresh(list(self.views))

    def refresh(self, ids: list[str]) -> list[str]:
        """Work out these snapshots again, parents first, and write what differs."""
        for id in ids:
            content, old = self.forest.contents[id], self.views.get(id)
            parent = self.views[content.parent] if content.parent else None
            new = self.forest.view(id, content, parent)
            if new != old:
                before = self._quads(id) if old else []
                self.views[id] = new
                self._write(before, self._quads(id))
                self._count_holders(old.holds if old else (), new.holds)
        return ids

    def adopt(self, forest: Forest, views: dict[str, Snapshot]) -> None:
        """Replace the whole forest, and write only the snapshots whose triples differ."""
        stale: dict[str, None] = {}
        moved: set[str | None] = set()
        for id, old in self.views.items():
            new = views.get(id)
            # Descendants point to an ancestor by its IRI, so they follow when that changes.
            if new is None or new.iri != old.iri or old.parent in moved:
                moved.add(id)
            was, now = (
                (each.declared.get(id), each.principals.get(old.owner or ""))
                for each in (self.forest, forest)
            )
            if id in moved or new != old or was != now:
                stale[id] = None
        fresh = [id for id in views if id in stale or id not in self.views]
        before = [quad for id in stale for quad in self._quads(id)]
        held = [holding for id in stale for holding in self.views[id].holds]
        self.forest, self.views = forest, views
        self._write(before, [quad for id in fresh for quad in self._quads(id)])
        self._count_holders(held, [holding for id in fresh for holding in views[id].holds])
        self._publish_interpreter()

    def held(self, snapshot: Snapshot) -> Mapping[str, str]:
        """Every distribution that it sees: a layer's version replaces the interpreter's."""
        return dict(self.forest.interpreter) | dict(snapshot.holds)

    def _holder(self, name: str, owner: str) -> str | None:
        """Of a name wanted for this owner's snapshot, which may hide any but a declared one."""
        shared = self.forest.names.get(name)
        if (
            owner
            and shared
            and (self.views[shared].owner or name in self.forest.made.get(shared, ()))
        ):
            shared = None
        return self.forest.own_names.get(owner, {}).get(name, shared)

    def _quads(self, id: str) -> list[Quad]:
        return snapshot_quads(self.views[id], self.views, self.forest)

    def _write(self, before: list[Quad], after: list[Quad]) -> None:
        if before:
            old, new = set(before), set(after)
            self._store.change(old - new, new - old)
        else:
            self._store.change((), after)

    def _count_holders(
        self, released: Iterable[tuple[str, str]], taken: Iterable[tuple[str, str]]
    ) -> None:
        """A distribution's node is shared, and lasts as long as something holds it."""
        change = Counter(taken)
        change.subtract(released)
        for distribution, difference in change.items():
            count = self._holders.pop(distribution, 0) + difference
            if count:
                self._holders[distribution] = count
            self._store.put(distribution, distribution_quads(*distribution) if count else ())

    def _publish_interpreter(self) -> None:
        # On roots only: on every snapshot it would be a million triples at 10,000 of them.
        roots = (NamedNode(view.iri) for view in self.views.values() if view.parent is None)
        held = [minted("distribution", *distribution) for distribution in self.forest.interpreter]
        quads = (Quad(root, term(":holds"), node, RUNTIME) for root in roots for node in held)
        self._store.put("interpreter", quads)
