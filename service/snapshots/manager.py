"""The life of snapshots: made, warmed, revoked, deleted; in the graph, on disk and on the rungs."""

from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from math import inf

from ...kg import ADMIN, KnowledgeGraph, NameTaken, Principal, Recipe, Snapshot, UnknownName
from ...sandboxes.forkable import ForkableSandbox
from ...sandboxes.protocol import MIB, Blueprint, Channel, Job, Sandbox, SandboxFatalError
from .. import audit
from ..access.permissions import require
from ..rungs.interpreter import Guests
from ..rungs.local import Rungs, announce
from ..schema.refusals import Refusal
from ..schema.replies import LiveParent, SnapshotReply
from .archive import Archive
from .installer import Pins
from .layers import Layers

_MOST_BLUEPRINTS = 4096
_MOST_GONE = 2000


def require_usable(snapshot: Snapshot) -> Snapshot:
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


class Snapshots:
    def __init__(
        self, graph: KnowledgeGraph, rungs: Rungs, layers: Layers, archive: Archive, guests: Guests
    ) -> None:
        self._graph, self._rungs, self._layers = graph, rungs, layers
        self._archive, self._guests = archive, guests
        self._blueprints: dict[str, Blueprint] = {}
        self.on_revoked: Callable[[], None] = lambda: None
        self.under_workspaces: Callable[[], Collection[str]] = tuple

    def find(self, id: str) -> Snapshot | None:
        try:
            return self._graph.snapshot(id)
        except UnknownName:
            return None

    def is_usable(self, id: str) -> bool:
        found = self.find(id)
        return found is not None and found.state == "ready"

    def needed_by_workspaces(self) -> set[str]:
        """Those from which an open workspace descends."""
        needed: set[str] = set()
        for id in self.under_workspaces():
            while id not in needed and (snapshot := self.find(id)):
                needed.add(id)
                id = snapshot.parent or id
        return needed

    def held_by_owned(self, id: str) -> int:
        """The memory of this snapshot and its ancestors, as far as they are a principal's own."""
        held = {e.value.spec.snapshot.id: e.value.memory_bytes for e in self._rungs.parents()}
        lineage = (self._graph.snapshot(id), *self._graph.ancestors(id))
        return sum(held.get(each.id, 0) for each in lineage if each.owner)

    def check_shared_name(self, name: str, principal: Principal) -> None:
        """Its own snapshot of that name would hide the new one. The admin's stays unnamed."""
        for asker in (principal, ADMIN):
            with suppress(UnknownName):
                if (found := self._graph.snapshot(name, asker)).owner:
                    raise NameTaken(name, found.id if asker is principal else "of the admin's")

    def layer_directory(self, snapshot: Snapshot) -> str | None:
        """Where its packages are, if they are installed."""
        if snapshot.layer is None:
            return None
        return self._layers.installed(self._graph.snapshot(snapshot.layer).recipe.resolved)

    async def blueprint(self, snapshot: Snapshot) -> Blueprint:
        if found := self._blueprints.get(snapshot.id):
            return found
        recipe = snapshot.recipe
        parent = snapshot.parent and await self.blueprint(self._graph.snapshot(snapshot.parent))
        layer = parent.layer if parent else None
        if recipe.resolved and not recipe.captured:
            layer = await self._layers.directory(recipe.resolved)
        files = tuple((path, self._archive.path_of(digest, path)) for path, digest in recipe.files)
        # The root serves every request, so it goes without an import that cannot be done ahead.
        refused = () if parent else self._graph.unpreloadable.of()
        imports = tuple(module for module in recipe.imports if module not in refused)
        content = imports, recipe.setup, files, layer, bool(recipe.captured)
        owner = self._graph.principals.get(recipe.owner, ADMIN)
        quotas = owner.max_timeout_s or inf, (owner.max_memory_mb or inf) * MIB
        found = Blueprint(snapshot.id, parent or None, *content, *quotas)
        if len(self._blueprints) >= _MOST_BLUEPRINTS:
            self._blueprints.clear()
        if self.find(snapshot.id):  # a draft's files may yet be dropped
            self._blueprints[snapshot.id] = found
        return found

    def forget_blueprints(self) -> None:
        self._blueprints.clear()

    async def create(
        self,
        rung: Sandbox,
        parent: Snapshot,
        recipe: Recipe,
        *,
        files: Mapping[str, bytes] | None = None,
        name: str | None = None,
        policy: str | None = None,
    ) -> tuple[Snapshot, bool]:
        """The snapshot, warm on `rung`, and whether it is new. One that fails is not kept."""
        async with self._archive.holding(files or {}) as digests:
            recipe = replace(recipe, files=tuple(digests.items()))
            draft = require_usable(self._graph.draft_snapshot(parent.id, recipe, name, policy))
            try:
                if recipe.setup:  # whether or not it works
                    digest = audit.digest(recipe.setup.encode())
                    audit.record("setup_run", snapshot=draft.id, code_sha256=digest)
                await self._try_out(rung, draft)
                is_new = self.find(draft.id) is None
                return self.adopt(parent.id, recipe, name, policy), is_new
            finally:
                if not self.is_usable(draft.id):
                    self._rungs.retire([draft.id], "its snapshot was not kept")

    def adopt(
        self, parent_id: str, recipe: Recipe, name: str | None = None, policy: str | None = None
    ) -> Snapshot:
        """Add a draft that has been warmed."""
        self.refuse_banned(recipe.resolved)  # by an edit that came while it was warming
        draft = require_usable(self._graph.draft_snapshot(parent_id, recipe, name, policy))
        before = self.find(draft.id)
        if before and (name is None or name in before.names):
            return replace(before, name=draft.name)
        self._graph.add_snapshot(parent_id, recipe, name, policy)
        try:
            self._archive.save(draft.id)
        except OSError:
            if not before:
                self._graph.remove_snapshot(draft.id)
            raise
        for entry in self._rungs.parents():
            if entry.value.spec.snapshot.id == draft.id:
                announce(self._graph, entry)
        said = {"name": name, "parent": draft.parent, "owner": draft.owner}
        audit.record("snapshot_created", snapshot=draft.id, **said)
        return replace(self._graph.snapshot(draft.id), name=draft.name)

    def refuse_banned(self, pins: Pins, fix: str = "") -> None:
        for name, version in pins:
            if ban := self._graph.ontology.ban_on([(name, version)]):
                other = f'Ask for another version, also of a dependency: add "{name}!={version}".'
                raise Refusal("package_banned", ban, fix or other)

    async def loaded_by(self, snapshot: Snapshot, rung: Sandbox) -> frozenset[str]:
        """The modules in its parent's memory. It is warmed if need be."""
        if not isinstance(rung, ForkableSandbox):
            return frozenset(snapshot.provides)
        with await rung.borrow(rung.warm_spec(await self.blueprint(snapshot))) as parent:
            return parent.modules

    def revoke(self, id: str) -> list[str]:
        revoked = self._graph.tree.revoke(id, "It was revoked by an operator.")
        self._rungs.retire(set(revoked), "its snapshot was revoked")
        self.on_revoked()
        audit.record("snapshot_revoked", snapshot=id, revoked=revoked)
        self._archive.save(id)
        return revoked

    def reinstate(self, snapshot: Snapshot) -> None:
        if snapshot.parent and (parent := self._graph.snapshot(snapshot.parent)).state == "revoked":
            require_usable(parent)
        self.refuse_banned(
            tuple(self._graph.tree.holds(snapshot.id).items()), "Lift the ban first."
        )
        for id in self._graph.tree.reinstate(snapshot.id):
            self._archive.save(id)
        audit.record("snapshot_reinstated", snapshot=snapshot.id)

    def delete(self, ref: str, principal: Principal = ADMIN) -> None:
        snapshot = self._graph.snapshot(ref, principal)
        if snapshot.owner is None:
            require(principal, "Administer", to="delete a shared snapshot")
        if self._graph.tree.remove_name(ref, principal):
            audit.record("snapshot_name_deleted", snapshot=snapshot.id, name=ref)
            return self._archive.save(snapshot.id)
        if not snapshot.declared and snapshot.id in self.under_workspaces():
            detail = f'Open workspaces were forked from "{snapshot.name or snapshot.id}".'
            raise Refusal("snapshot_in_use", detail, "Delete them first, or revoke it.")
        for id in self._graph.remove_snapshot(snapshot.id):
            self._rungs.retire([id], "its snapshot was deleted")
            self._blueprints.pop(id, None)
            self._archive.delete(id)
            audit.record("snapshot_deleted", snapshot=id)
        self._archive.drop_unused([digest for _, digest in snapshot.recipe.files])

    async def prune(self) -> None:
        """A search leaves a branch point at each step. Only so many that are gone are kept."""
        snapshots = self._graph.snapshots()
        gone = [each.id for each in snapshots if each.state == "gone"]
        needed = {each.parent for each in snapshots} | {*self.under_workspaces()}
        for id in [id for id in gone if id not in needed][: max(len(gone) - _MOST_GONE, 0)]:
            self.delete(id)

    def review(self) -> None:
        """After the ontology or the guests' interpreter has changed: what can be used now?"""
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
        self._rungs.retire(revoked, "its snapshot was revoked")
        self.on_revoked()

    def describe(self, snapshots: list[Snapshot]) -> list[SnapshotReply]:
        live: dict[str, list[LiveParent]] = {}
        for entry in self._rungs.parents():
            parent = entry.value
            said = LiveParent(rung=entry.kind, pid=parent.pid, memory_bytes=parent.memory_bytes)
            if parent.node:
                said["node"] = parent.node
            live.setdefault(parent.spec.snapshot.id, []).append(said)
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
                "captured": bool(each.recipe.captured),
                "resolved": dict(each.holds),
                "parents": live.get(each.id, []),
            }
            for each in snapshots
        ]

    def _is_anywhere(self, module: str) -> bool:
        return self._guests.has_module(module) or bool(self._rungs.may_import(module))

    async def _try_out(self, rung: Sandbox, draft: Snapshot) -> None:
        """An empty run shows that it warms, and also that it gives working children."""
        result = await rung.execute(Job(b"", await self.blueprint(draft)), Channel())
        if result.status == "fault":
            raise SandboxFatalError("its first child did not run")
