"""Makes, warms, revokes and deletes snapshots: in the graph, on disk and on the rungs."""

from collections.abc import Mapping
from dataclasses import replace
from math import inf
from typing import Protocol

from cachetools import LRUCache

from ...kg import ADMIN, KnowledgeGraph, Principal, Recipe, Snapshot, UnknownName
from ...kg.snapshots.fork_rules import fork_rules
from ...sandboxes.protocol import (
    MIB,
    Blueprint,
    Channel,
    ForkRule,
    Job,
    RandomSource,
    SandboxFatalError,
    WarmFailed,
)
from .. import audit
from ..access.permissions import require
from ..network.gate import NetworkGate
from ..rungs.interpreter import GuestPython
from ..rungs.parents import announce
from ..rungs.protocol import Rung, Rungs, keeps_parents
from ..schema.refusals import Refusal
from ..schema.replies import LiveParent, SnapshotReply
from .archive import Archive
from .installer import Pins
from .layers import Layers

_MOST_BLUEPRINTS = 4096
_MOST_GONE = 2000


def require_usable(snapshot: Snapshot) -> Snapshot:
    """Return the snapshot if it is ready, or else raise the refusal for its state."""
    if snapshot.state == "ready":
        return snapshot
    detail = f'Snapshot "{snapshot.name or snapshot.id}" is {snapshot.state}. {snapshot.reason}'
    if snapshot.state == "revoked":
        fix = "Use another snapshot, or have the operator reinstate this one or lift the ban."
        raise Refusal("snapshot_revoked", detail.strip(), fix)
    if snapshot.state == "gone":
        raise Refusal("snapshot_gone", detail, "Open a workspace, and branch it again.")
    fix = "Install what it needs in the guests' interpreter, or use another snapshot."
    raise Refusal("snapshot_unavailable", detail.strip(), fix)


def find_snapshot(graph: KnowledgeGraph, id: str) -> Snapshot | None:
    """Return a snapshot, or None if the graph has none with this id."""
    try:
        return graph.snapshot(id)
    except UnknownName:
        return None


class SnapshotUsers(Protocol):
    """The open workspaces, which keep snapshots from deletion and stop when theirs is revoked."""

    def snapshot_ids(self, with_stopped: bool = True) -> set[str]: ...

    def review(self) -> None: ...


class Snapshots:
    """Changes snapshots, keeping the graph, the disk and the live parents in step."""

    def __init__(
        self,
        graph: KnowledgeGraph,
        rungs: Rungs,
        layers: Layers,
        archive: Archive,
        guests: GuestPython,
        workspaces: SnapshotUsers,
        gate: NetworkGate,
    ) -> None:
        self._graph, self._rungs, self._layers = graph, rungs, layers
        self._archive, self._guests, self._workspaces = archive, guests, workspaces
        self._gate = gate
        self._blueprints: LRUCache[str, Blueprint] = LRUCache(_MOST_BLUEPRINTS)

    def find(self, id: str) -> Snapshot | None:
        """Return a snapshot, or None if there is none with this id."""
        return find_snapshot(self._graph, id)

    def is_usable(self, id: str) -> bool:
        """Return whether a snapshot exists and is ready."""
        found = self.find(id)
        return found is not None and found.state == "ready"

    def is_live(self, id: str) -> bool:
        """Return whether a snapshot is ready, and has a parent to fork."""
        return self.is_usable(id) and any(each.snapshot.id == id for each in self._rungs.parents)

    def retire_unless_usable(
        self, id: str, reason: str = "its snapshot is gone or revoked"
    ) -> bool:
        """Retire the parents of a snapshot that cannot be used. Return whether it cannot."""
        if self.is_usable(id):
            return False
        self._rungs.parents.retire([id], reason)
        return True

    def held_by_owned(self, id: str) -> int:
        """Return the memory held by a snapshot and its ancestors, leaving out shared ones."""
        held = {parent.snapshot.id: parent.handle.memory_bytes for parent in self._rungs.parents}
        lineage = (self._graph.snapshot(id), *self._graph.ancestors(id))
        return sum(held.get(each.id, 0) for each in lineage if each.owner)

    def layer_directory(self, snapshot: Snapshot) -> str | None:
        """Return the directory of a snapshot's packages, if it has any and they are installed."""
        if snapshot.layer is None:
            return None
        return self._layers.installed(self._graph.snapshot(snapshot.layer).recipe.resolved)

    async def blueprint(self, snapshot: Snapshot) -> Blueprint:
        """Return what a rung needs in order to warm a snapshot. Its packages are installed."""
        if found := self._blueprints.get(snapshot.id):
            return found
        recipe = snapshot.recipe
        parent = snapshot.parent and await self.blueprint(self._graph.snapshot(snapshot.parent))
        layer = parent.layer if parent else None
        if recipe.resolved and not recipe.captured:
            layer = await self._layers.directory(recipe.resolved)
        files = tuple((path, self._archive.path_of(digest, path)) for path, digest in recipe.files)
        # The root serves every request, so it goes without an import that cannot be done ahead.
        is_marked = self._graph.unpreloadable.on_any_rung
        imports = tuple(module for module in recipe.imports if parent or not is_marked(module))
        owner = self._graph.owners.get(recipe.owner, ADMIN)
        found = Blueprint(
            snapshot.id,
            parent or None,
            imports,
            recipe.setup,
            files,
            layer,
            captured=bool(recipe.captured),
            network=self._gate.network_for_setup(snapshot),
            most_s=owner.max_timeout_s or inf,
            most_bytes=min(owner.max_memory_mb or inf, owner.max_total_memory_mb or inf) * MIB,
            random_sources=tuple(RandomSource(**each) for each in self._graph.random_sources()),
            fork_rules=tuple(ForkRule(**each) for each in fork_rules(self._graph.store)),
        )
        if self.find(snapshot.id):  # a draft's files may yet be dropped
            self._blueprints[snapshot.id] = found
        return found

    def forget_blueprints(self) -> None:
        """Empty the cache of blueprints, after a change to what they are made from."""
        self._blueprints.clear()

    async def create(
        self,
        rung: Rung,
        parent: Snapshot,
        recipe: Recipe,
        *,
        files: Mapping[str, bytes] | None = None,
        name: str | None = None,
        policy: str | None = None,
        must_save: bool = False,
    ) -> tuple[Snapshot, bool]:
        """Warm a snapshot on `rung`, and keep it if that works. Return it and whether it is new."""
        async with self._archive.holding(files or {}) as digests:
            recipe = replace(recipe, files=tuple(digests.items()))
            draft = require_usable(self._graph.draft_snapshot(parent.id, recipe, name, policy))
            try:
                if recipe.setup:  # whether or not it works
                    digest = audit.digest(recipe.setup.encode())
                    audit.record("setup_run", snapshot=draft.id, code_sha256=digest)
                await self._try_out(rung, draft)
                is_new = self.find(draft.id) is None
                return self.adopt(parent.id, recipe, name, policy, must_save), is_new
            finally:
                self.retire_unless_usable(draft.id, "its snapshot was not kept")

    def adopt(
        self,
        parent_id: str,
        recipe: Recipe,
        name: str | None = None,
        policy: str | None = None,
        must_save: bool = False,
    ) -> Snapshot:
        """Add a draft that has been warmed to the disk and the graph, and return it.

        `must_save` is for one that a caller asked to have kept. One that is made only for a run or
        a branch serves even while it cannot be saved.
        """
        self.refuse_banned(recipe.resolved)  # by an edit that came while it was warming
        draft = require_usable(self._graph.draft_snapshot(parent_id, recipe, name, policy))
        before = self.find(draft.id)
        if before and (name is None or name in before.names):
            if must_save and not self._archive.is_saved(draft.id):
                self._archive.save({draft.id: self._graph.tree.snapshot_turtle(draft.id)})
            return replace(before, name=draft.name)
        save = self._archive.save if must_save else self._archive.save_or_defer
        self._graph.add_snapshot(parent_id, recipe, name, policy, save)
        for parent in self._rungs.parents:
            if parent.snapshot.id == draft.id:
                announce(self._graph, parent)
        audit.record(
            "snapshot_created", snapshot=draft.id, name=name, parent=draft.parent, owner=draft.owner
        )
        return replace(self._graph.snapshot(draft.id), name=draft.name)

    def refuse_banned(self, pins: Pins, fix: str = "") -> None:
        """Raise a refusal if the ontology or an advisory bans any of these versions."""
        for name, version in pins:
            if ban := self._graph.tree.ban_on([(name, version)]):
                other = f'Ask for another version, also of a dependency: add "{name}!={version}".'
                raise Refusal("package_banned", ban, fix or other)

    async def loaded_by(self, snapshot: Snapshot, rung: Rung) -> frozenset[str]:
        """Return the modules in the memory of a snapshot's parent, warming it if need be."""
        if not keeps_parents(rung):
            return frozenset(snapshot.provides)
        with await rung.borrow_parent(await self.blueprint(snapshot)) as parent:
            return parent.modules

    def revoke(self, id: str) -> tuple[list[str], bool]:
        """Revoke a snapshot and its descendants, and end what uses them, whatever the disk does.

        Return their ids, and whether the revocation is saved yet.
        """
        revoked = self._graph.tree.revoke(id, "It was revoked by an operator.")
        self._rungs.parents.retire(set(revoked), "its snapshot was revoked")
        self._workspaces.review()
        audit.record("snapshot_revoked", snapshot=id, revoked=revoked)
        return revoked, self._archive.save_or_defer({id: self._graph.tree.snapshot_turtle(id)})

    def reinstate(self, snapshot: Snapshot) -> None:
        """Undo the revocation of a snapshot and its descendants, unless a ban holds it."""
        if snapshot.parent and (parent := self._graph.snapshot(snapshot.parent)).state == "revoked":
            require_usable(parent)
        self.refuse_banned(
            tuple(self._graph.tree.holds(snapshot.id).items()), "Lift the ban first."
        )
        self._graph.tree.reinstate(snapshot.id, self._archive.save)
        audit.record("snapshot_reinstated", snapshot=snapshot.id)

    def delete(self, ref: str, principal: Principal = ADMIN) -> None:
        """Delete a name, or the snapshot itself if nothing else keeps it."""
        snapshot = self._graph.snapshot(ref, principal)
        was_alias = self._graph.tree.remove_alias(ref, principal, self._archive.save)
        if snapshot.owner is None and not was_alias:
            require(principal, "Administer", to="delete a shared snapshot")
        if was_alias or self._graph.tree.remove_name(ref, principal, self._archive.save):
            audit.record("snapshot_name_deleted", snapshot=snapshot.id, name=ref)
            return
        is_revoked = snapshot.state == "revoked"
        in_use = self._workspaces.snapshot_ids(with_stopped=not is_revoked)
        if not snapshot.declared and snapshot.id in in_use:
            detail = f'Open workspaces were forked from "{snapshot.name or snapshot.id}".'
            fix = "Delete them first." if is_revoked else "Delete them first, or revoke it."
            raise Refusal("snapshot_in_use", detail, fix)
        for id in self._graph.remove_snapshot(snapshot.id, self._archive.save):
            self._rungs.parents.retire([id], "its snapshot was deleted")
            self._blueprints.pop(id, None)
            audit.record("snapshot_deleted", snapshot=id)
        self._archive.drop_unused([digest for _, digest in snapshot.recipe.files])

    async def prune(self) -> None:
        """Delete the oldest ended branch points past a limit. A search leaves one at each step."""
        snapshots = self._graph.snapshots()
        gone = [each.id for each in snapshots if each.state == "gone"]
        needed = {each.parent for each in snapshots} | self._workspaces.snapshot_ids()
        surplus = max(len(gone) - _MOST_GONE, 0)
        unneeded = [id for id in gone if id not in needed]
        for id in unneeded[:surplus]:
            self.delete(id)

    def review(self) -> None:
        """Work out which snapshots can be used, after the ontology or an interpreter changed."""
        self.forget_blueprints()
        self._graph.tree.set_holds("base", self._guests.interpreter.distributions().items())
        snapshots = self._graph.snapshots()
        for snapshot in snapshots:
            tops = {module.partition(".")[0] for module in snapshot.recipe.imports}
            # Files, a layer or an ancestor's setup code may supply what the interpreter lacks.
            parent = snapshot.parent and self._graph.snapshot(snapshot.parent)
            plain = parent and parent.pure and not (snapshot.layer or snapshot.recipe.files)
            if plain and (missing := sorted(top for top in tops if not self._is_anywhere(top))):
                reason = f"The guests' interpreter has no {', '.join(missing)}."
                self._graph.tree.set_state(snapshot.id, "unavailable", reason)
            else:
                self._graph.tree.set_state(snapshot.id, "ready")
        revoked = {snapshot.id for snapshot in snapshots if snapshot.state == "revoked"}
        self._rungs.parents.retire(revoked, "its snapshot was revoked")
        self._workspaces.review()

    def describe(self, snapshots: list[Snapshot]) -> list[SnapshotReply]:
        """Return the API's description of each snapshot, with its live parents."""
        live: dict[str, list[LiveParent]] = {}
        unforkable: set[str] = set()
        for parent in self._rungs.parents:
            handle = parent.handle
            if handle.sets_up_each_child:
                unforkable.add(parent.snapshot.id)
            reply = LiveParent(rung=parent.rung, pid=handle.pid, memory_bytes=handle.memory_bytes)
            if handle.node:
                reply["node"] = handle.node
            live.setdefault(parent.snapshot.id, []).append(reply)
        return [
            {
                "id": each.id,
                "name": each.name,
                "names": list(each.names),
                "iri": each.iri,
                "parent": each.parent,
                "imports": list(each.recipe.imports),
                "packages": list(each.recipe.packages),
                "provides": list(each.provides),
                "state": each.state,
                "live": each.id in live,
                "reason": each.reason or None,
                "declared": each.declared,
                "policy": each.policy,
                "owner": each.owner,
                "has_setup": bool(each.recipe.setup),
                "setup_in_each_child": each.id in unforkable,
                "captured": bool(each.recipe.captured),
                "resolved": dict(each.holds),
                "parents": live.get(each.id, []),
            }
            for each in snapshots
        ]

    def _is_anywhere(self, module: str) -> bool:
        """Return whether the guests' interpreter, or some rung's own, has a module."""
        return self._guests.has_module(module) or bool(self._rungs.may_import(module))

    async def _try_out(self, rung: Rung, draft: Snapshot) -> None:
        """Run an empty snippet on a draft, to show that it warms and gives working children."""
        result = await rung.execute(Job(b"", await self.blueprint(draft)), Channel())
        if result.status == "fault":
            raise SandboxFatalError("its first child did not run")
        if result.status == "timeout" and draft.recipe.setup:
            message = "no run on it would end. If it starts a thread, make that a daemon"
            error = {"type": "NeverEnds", "message": message, "traceback": ""}
            raise WarmFailed(draft.id, None, error, "")
