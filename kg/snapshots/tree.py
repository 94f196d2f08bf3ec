"""Adding, removing and marking snapshots, with the store kept in step."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace

from ..core.advisories import Advisories
from ..core.errors import NameTaken, SnapshotRefused, UnknownName
from ..core.model import ID_PATTERN, MAX_DEPTH, Distributions, Recipe, Snapshot, State
from ..core.ontology import Ontology
from ..core.principals import ADMIN, Principal
from ..core.terms import encodable
from . import persistence
from .forest import Alias, Content, Forest, Resolved
from .stored_forest import StoredForest

MAX_NAME = 200

Save = Callable[[Mapping[str, str | None]], object]
"""Stores the files that a change calls for, by id, with None for one that is no longer needed.

It is called once the change has been checked. If it raises, the change is not made.
"""


def keep_in_memory(files: Mapping[str, str | None]) -> None:
    """Store nothing. This is the `Save` of a graph that has no state directory."""


class Tree(StoredForest):
    """Finds and changes snapshots. A change is checked, saved, and then written to the store."""

    def find(self, ref: str, asker: Principal = ADMIN) -> Snapshot:
        """Return the snapshot of this name or id, or raise UnknownName.

        The asker's own names come first, and others' aliases last. A snapshot that it may not see
        counts as unknown.
        """
        if (found := self.views.get(ref)) and found.owner is None:  # as on the request path
            return found
        own = self._forest.names(asker.key)
        shared = self._forest.names()
        found = self.views.get(ref) or self.views.get(own.get(ref) or shared.get(ref, ""))
        if not found or not asker.sees(found.owner):
            found = self.views.get(self._forest.aliased(ref) or "")
        if not found or not asker.sees(found.owner):
            known = [name for name, id in shared.items() if asker.sees(self.views[id].owner)]
            raise UnknownName("snapshot", ref, {*known, *own})
        return found if ref in (found.id, found.name) else replace(found, name=ref)

    def draft(
        self, parent_ref: str, recipe: Recipe, name: str | None, policy: str | None
    ) -> tuple[Content, Snapshot]:
        """Check a new snapshot, and return its content and view without adding it."""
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
        maker = recipe.owner
        if not recipe.has_state:  # imports and packages belong to whoever has what is under them
            recipe = replace(recipe, owner=parent.recipe.owner)
        content = Content(parent.id, recipe.canonical(), None if parent.policy else policy)
        id = content.id
        snapshot = self.views.get(id) or self._forest.view(id, content, parent)
        if name is None:
            return content, snapshot
        if not 0 < len(name) <= MAX_NAME or ID_PATTERN.fullmatch(name) or encodable(name) != name:
            raise SnapshotRefused(
                "invalid_name",
                f"{name[:MAX_NAME]!r} cannot be a snapshot's name.",
                f"Use 1 to {MAX_NAME} characters that do not look like an id (16 hex digits).",
            )
        if (holder := self._holder(name, maker or recipe.owner)) not in (None, id):
            raise NameTaken(name, str(holder))
        return content, replace(snapshot, name=name)

    def add(
        self, parent_ref: str, recipe: Recipe, name: str | None, policy: str | None, save: Save
    ) -> str:
        """Add a snapshot made at run time, and return its id.

        A principal's name for one that is shared is an alias, so that it takes no shared name.
        """
        content, snapshot = self.draft(parent_ref, recipe, name, policy)
        names = self._forest.made.get(snapshot.id, ())
        aliases = self._forest.aliases(snapshot.id)
        if name is not None and recipe.owner and not content.recipe.owner:
            aliases = tuple(dict.fromkeys((*aliases, Alias(recipe.owner, name))))
        elif name is not None and name not in names:
            names = (*names, name)
        save({snapshot.id: self._turtle(content, names, aliases)})
        self._forest.add(snapshot.id, {snapshot.id: content}, names)
        self._forest.set_aliases(snapshot.id, aliases)
        self._refresh([snapshot.id])
        return snapshot.id

    def named_for(self, snapshot: Snapshot, asker: Principal) -> Snapshot:
        """Return a snapshot with the aliases that the asker may see among its names."""
        own = [name for owner, name in self._forest.aliases(snapshot.id) if asker.sees(owner)]
        if not own:
            return snapshot
        names = tuple(dict.fromkeys((*snapshot.names, *own)))
        return replace(snapshot, name=snapshot.name or own[0], names=names)

    def remove_alias(self, name: str, asker: Principal, save: Save) -> bool:
        """Drop an alias that the asker may see, if `name` is one. Return whether it did.

        An administrator who gives a snapshot's only name means the snapshot, so that one stays.
        """
        snapshot = self.find(name, asker)
        id, aliases = snapshot.id, self._forest.aliases(snapshot.id)
        others = tuple(each for each in aliases if each.name != name or not asker.sees(each.owner))
        is_only_name = not (others or snapshot.names or snapshot.declared)
        if others == aliases or (is_only_name and "Administer" in asker.may):
            return False
        save({id: self._turtle(self._forest.contents[id], self._forest.made[id], others)})
        self._forest.set_aliases(id, others)
        return True

    def remove_name(self, ref: str, asker: Principal = ADMIN, save: Save = keep_in_memory) -> bool:
        """Drop a name given at run time, unless it is the only one. Return whether it did."""
        snapshot = self.find(ref, asker)
        declared = self._forest.declared.get(snapshot.id)
        is_given = ref in self._forest.made.get(snapshot.id, ()) and ref in snapshot.names
        is_only_name = len(snapshot.names) == 1 and not self._forest.aliases(snapshot.id)
        if not is_given or (ref in declared.names if declared else is_only_name):
            return False
        others = [name for name in self._forest.made[snapshot.id] if name != ref]
        save({snapshot.id: self._turtle(self._forest.contents[snapshot.id], others)})
        self._forest.remove_name(snapshot.id, ref)
        self._refresh([snapshot.id])
        return True

    def remove(self, ref: str, save: Save) -> list[str]:
        """Remove an undeclared leaf. Return its id, and those of ancestors kept only for it."""
        snapshot = self.find(ref)
        called = snapshot.name or snapshot.id
        if snapshot.declared:
            detail = f'Snapshot "{called}" is declared in the ontology.'
            raise SnapshotRefused("snapshot_declared", detail, "Remove it there, or revoke it.")
        if children := self._forest.children(snapshot.id):
            named = ", ".join(self.views[id].name or id for id in children[:10])
            detail = f'Other snapshots are derived from "{called}": {named}.'
            fix = "Delete them first, or revoke it."
            raise SnapshotRefused("snapshot_has_descendants", detail, fix)
        if len(snapshot.names) > 1:
            detail = f"Snapshot {snapshot.id} has several names: {', '.join(snapshot.names)}."
            raise SnapshotRefused("snapshot_shared", detail, "Delete each by its name.")
        save({snapshot.id: None})
        gone = self._forest.remove_leaf(snapshot.id)
        self._drop(gone)
        return gone

    def set_state(self, ref: str, state: State, reason: str = "") -> None:
        """Set a state, which descendants inherit. "ready" does not undo a revocation."""
        id = self.find(ref).id
        if state == "revoked":
            self.revoke(id, reason)
        elif self._forest.set_unavailable(id, reason if state == "unavailable" else None):
            self._refresh(self._forest.subtree(id))

    def revoke(self, ref: str, reason: str = "") -> list[str]:
        """Revoke a snapshot. Return its id and its descendants', nearest first."""
        id = self.find(ref).id
        if self._forest.revocation(id) is None:
            self._forest.revoke(id, reason)
        return self._refresh(self._forest.subtree(id))

    def revocation(self, id: str) -> str | None:
        """Return why this snapshot itself was revoked, even if an edit has dropped it since."""
        return self._forest.revocation(id)

    def reinstate(self, ref: str, save: Save = keep_in_memory) -> list[str]:
        """Undo the revocations of a snapshot and its descendants. Return those that had one."""
        subtree = self._forest.subtree(self.find(ref).id)
        for id in subtree:
            if (declared := self._forest.declared.get(id)) and declared.revoked:
                detail = f"The ontology says that <{declared.written}> is :revoked."
                raise SnapshotRefused("snapshot_declared", detail, "Remove that from it first.")
        # A predecessor's revocation may also have held for snapshots outside the subtree.
        affected = list(self.views) if any(map(self._forest.predecessors, subtree)) else subtree
        undone = self._forest.revoked_among(subtree)
        files: dict[str, str | None] = dict.fromkeys(undone)
        for id in files.keys() & self._forest.made.keys():
            content, names = self._forest.contents[id], self._forest.made[id]
            files[id] = persistence.snapshot_turtle(
                self._forest, content, names, None, self._forest.aliases(id)
            )
        save(files)
        self._forest.reinstate(undone)
        self._refresh(affected)
        return undone

    def set_alive(self, id: str, is_alive: bool, reason: str = "") -> None:
        """Record whether a branch point's process is alive, even before the point is added."""
        self._forest.set_alive(id, is_alive, reason)
        if id in self.views:
            self._refresh([id])

    def set_saved(self, id: str, is_saved: bool) -> None:
        """Record whether a branch point is saved, even before the point is added."""
        self._forest.set_saved(id, is_saved)
        if id in self.views:
            self._refresh([id])

    def set_holds(self, ref: str, distributions: Iterable[tuple[str, str]]) -> None:
        """Record the names and versions in the guests' interpreter, which every root holds."""
        if self.find(ref).parent is not None:
            raise ValueError("Only a root holds the interpreter's; a layer's are in its recipe.")
        installed = Recipe(resolved=tuple(dict(distributions).items())).canonical().resolved
        if installed != self._forest.interpreter:
            self._count_holders(self._forest.interpreter, installed)
            self._forest.set_interpreter(installed)
            self._publish_interpreter()
            if self._forest.has_bans:
                self._refresh(list(self.views))

    @property
    def interpreter(self) -> Distributions:
        """What the guests' interpreter had installed when that was last recorded."""
        return self._forest.interpreter

    def holds(self, ref: str) -> Mapping[str, str]:
        """Return the version of each distribution that a snapshot sees. A layer's comes first."""
        return dict(self._forest.interpreter) | dict(self.find(ref).holds)

    def ban_on(self, distributions: Collection[tuple[str, str]]) -> str | None:
        """Return a sentence on the ontology's ban or the advisory that matches one, or None."""
        return self._forest.ban_on(distributions)

    @property
    def advisories(self) -> Advisories:
        """The advisories in force."""
        return self._forest.advisories

    def set_advisories(self, advisories: Advisories) -> None:
        """Replace the advisories, which revoke snapshots as the ontology's bans do."""
        old, new = self.advisories.by_id, advisories.by_id
        removed = [q for id, each in old.items() if new.get(id) is not each for q in each.quads()]
        added = [q for id, each in new.items() if old.get(id) is not each for q in each.quads()]
        self._write(removed, added)
        self._forest.set_advisories(advisories)
        if removed or added:
            self._refresh(list(self.views))

    def revoked_under(self, advisories: Advisories) -> dict[str, Snapshot]:
        """Return the snapshots that would be revoked, for whatever cause, with these advisories."""
        forest = self._forest.under(self._forest.ontology, {})
        forest.set_advisories(advisories)
        return forest.revoked_views()

    def snapshot_turtle(self, ref: str) -> str:
        """Return the file for a run-time snapshot, or for the revocation of a declared one."""
        id = self.find(ref).id
        return self._turtle(self._forest.contents[id], self._forest.made.get(id))

    def load_snapshots(self, texts: Mapping[str, str | bytes]) -> dict[str, str]:
        """Load files, given by name. Return the names of the damaged ones, with what is wrong."""
        forest = self._forest.under(self._forest.ontology, {})
        damaged: dict[str, str] = {}
        for file in sorted(texts):
            try:
                stored = persistence.read_snapshot(texts[file])
            except ValueError as error:
                damaged[file] = str(error)
                continue
            if stored.made:
                forest.add(stored.id, stored.contents, stored.names)
                forest.set_aliases(stored.id, stored.aliases)
            if stored.revoked is not None:
                declared_as = None if stored.made else stored.contents[stored.id]
                forest.revoke(stored.id, stored.revoked, declared_as)
        self.adopt(forest)
        return damaged

    def export(self) -> str:
        """Return the ontology's text, followed by the snapshots made at run time."""
        return persistence.export(self._forest, self.views)

    def before_and_after(self, ontology: Ontology, resolved: Resolved) -> tuple[Forest, Forest]:
        """Return today's forest and the one that `ontology` would give, for `adopt`."""
        return self._forest, self._forest.under(ontology, resolved)

    def _turtle(
        self, content: Content, names: Sequence[str] | None, aliases: Sequence[Alias] | None = None
    ) -> str:
        """Return a snapshot's file as it would be with these names, and any change of aliases."""
        revocation = self._forest.revocation(content.id)
        if aliases is None:
            aliases = self._forest.aliases(content.id)
        return persistence.snapshot_turtle(self._forest, content, names, revocation, aliases)

    def _holder(self, name: str, owner: str) -> str | None:
        """Return the snapshot that keeps this owner from using a name, or None.

        A principal's own name may hide any shared one but a declared one.
        """
        shared = self._forest.names().get(name)
        may_be_hidden = shared and (
            self.views[shared].owner or name in self._forest.made.get(shared, ())
        )
        if owner and may_be_hidden:
            shared = None
        return self._forest.names(owner).get(name, shared)
