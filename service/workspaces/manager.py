"""The table of open workspaces: finding them, making room for more, and ending them."""

import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from math import ceil
from typing import Protocol

from cachetools import FIFOCache

from ...kg import ADMIN, KnowledgeGraph, Principal, Snapshot
from ...sandboxes.protocol import MIB
from ..access.memory_quota import MemoryQuotas
from ..access.permissions import over_quota
from ..rungs.protocol import Rungs
from ..schema.refusals import Refusal
from ..snapshots.manager import find_snapshot
from .endings import Ending
from .saves.state import WorkspaceState
from .saves.store import SaveStore
from .workspace import Workspace, WorkspaceHooks

_MAKE_ROOM = "Pause or delete workspaces that are not in use, or wait for idle ones to pause."
_SMALLEST_BYTES = 4 * MIB
_REMEMBERED = 10_000
_READER_IDLE_S = 60


@dataclass(eq=False)
class _Reservation:
    """Room for workspaces that are being opened."""

    owner: str
    count: int
    memory_bytes: int


class Stopper(Protocol):
    """Stops the processes of workspaces that a ban or a revocation disallows."""

    def stop(self, workspace: Workspace, reason: str) -> None: ...

    def review_waking(self) -> None: ...


class Workspaces:
    """The open workspaces, running or paused, and why the most recent others ended."""

    def __init__(
        self, graph: KnowledgeGraph, rungs: Rungs, store: SaveStore, most_open: int
    ) -> None:
        self._graph, self._store, self._most_open = graph, store, most_open
        self._hooks: WorkspaceHooks | None = None
        self._stopper: Stopper | None = None
        self._registry, self._parents = rungs.registry, rungs.parents
        self._open: dict[str, Workspace] = {}
        self._ended: FIFOCache[str, tuple[str, Ending]] = FIFOCache(_REMEMBERED)  # with the owner
        self._point_tokens: FIFOCache[str, str] = FIFOCache(_REMEMBERED)
        self._point_distributions: dict[str, list[tuple[str, str]]] = {}
        self._reservations: set[_Reservation] = set()
        self.memory_quotas = MemoryQuotas(self._memory_held_by, self._evict_parent_of)

    def connect(self, hooks: WorkspaceHooks, stopper: Stopper) -> None:
        """Take the parts that are made after this one. It must come before the first `add`."""
        self._hooks, self._stopper = hooks, stopper

    def all(self, principal: Principal = ADMIN) -> list[Workspace]:
        """Return the open workspaces that a caller's token opened. An administrator gets all."""
        return [each for each in self._open.values() if principal.lists(each.terms.token)]

    def running(self) -> list[Workspace]:
        """Return the workspaces that are not paused."""
        return [each for each in self._open.values() if not each.is_paused]

    def is_listed(self, snapshot: Snapshot, principal: Principal) -> bool:
        """Return whether a caller's listings show a snapshot.

        A branch point holds a workspace's state, so it is listed as that workspace is.
        """
        if snapshot.recipe.captured:
            return principal.lists(self._point_tokens.get(snapshot.id, ""))
        return principal.sees(snapshot.owner)

    def add_branch_point(self, id: str, workspace: WorkspaceState) -> None:
        """Record the token and the packages of the workspace that a branch point was made from."""
        self._point_tokens[id] = workspace.terms.token
        self._point_distributions[id] = workspace.distributions

    def get(self, id: str, principal: Principal) -> Workspace:
        """Return an open workspace, or refuse with why it has ended or is unknown."""
        if (found := self._open.get(id)) and principal.sees(found.terms.owner):
            return found
        if id in self._ended:
            owner, ending = self._ended[id]
            if principal.sees(owner):
                raise ending.refusal(id)
        if id in self._store.damaged:
            detail = f"The record workspaces/{id}.json in the state directory is damaged."
            fix = "Have the operator mend it from a backup, and restart. Its files are kept."
            raise Refusal("save_damaged", detail, fix)
        detail = f"There is no workspace {id[:100]!r}."
        raise Refusal("unknown_workspace", detail, "Open one with POST /workspaces.")

    def snapshot_ids(self, with_stopped: bool = True) -> set[str]:
        """Return the snapshots from which open workspaces were forked."""
        return {each.snapshot for each in self._open.values() if with_stopped or not each.stopped}

    def needed_snapshots(self) -> set[str]:
        """Return the snapshots from which open workspaces descend."""
        return self._with_ancestors(self.snapshot_ids())

    def needed_in_memory(self) -> set[str]:
        """Return the snapshots from which running workspaces descend."""
        return self._with_ancestors(each.snapshot for each in self.running())

    def _with_ancestors(self, ids: Iterable[str]) -> set[str]:
        needed: set[str] = set()
        for id in ids:
            while id not in needed and (snapshot := find_snapshot(self._graph, id)):
                needed.add(id)
                id = snapshot.parent or id
        return needed

    def add(self, workspace: Workspace) -> None:
        """Add a workspace that has been loaded, forked or woken. A disallowed one is stopped."""
        if workspace.ended:
            return
        self._open[workspace.id] = workspace
        assert self._hooks
        workspace.use_hooks(self._hooks)
        if not workspace.is_paused:
            self._registry.charge(workspace)
            self._stop_unless_allowed(workspace)

    def end(self, workspace: Workspace, reason: str) -> None:
        """End a workspace, with its process and its save."""
        workspace.end(reason)
        self._store.delete_record(workspace.id)
        self._registry.release(workspace)
        if self._open.pop(workspace.id, None) and workspace.ended:
            self._ended[workspace.id] = workspace.terms.owner, workspace.ended

    def reap_branch_points(self, needed: set[str]) -> None:
        """Close old branch points that are not `needed`. A search leaves many."""
        self._parents.reap_branch_points(needed, self._owner_of)
        live = {parent.snapshot.id for parent in self._parents}
        for id in self._point_distributions.keys() - live:
            del self._point_distributions[id]

    async def trim_to_quotas(self) -> None:
        """Close idle parents of the principals that a warm-up has taken past their total."""
        for principal in self._graph.principals.values():
            self.memory_quotas.trim(principal)

    async def reap(self) -> None:
        """End the workspaces whose retention is over, idle readers, and processes at the cap."""
        now = time.time()
        for workspace in self._open.copy().values():
            if workspace.resident and now >= workspace.expires_at:  # it could not be paused
                workspace.lose_process(workspace.resident, "it reached the maximum age")
            elif workspace.is_paused and not workspace.users:
                if now >= workspace.used_at + _READER_IDLE_S:
                    workspace.close_reader("it was idle")
                if not workspace.reader:
                    self._registry.release(workspace)
                if now >= workspace.ends_at:
                    kept_s = workspace.terms.retention_s
                    self.end(workspace, f"it expired, after being paused for {kept_s:g} s")

    def review(self) -> None:
        """Stop the workspaces, and end the branch points, that a revocation or a ban disallows.

        A paused workspace runs nothing, so it is checked when it is woken.
        """
        for workspace in self.running():
            self._stop_unless_allowed(workspace)
        if self._stopper:
            self._stopper.review_waking()
        for workspace in self._open.values():
            if workspace.reader and self._revoked([workspace.reader.snapshot]):
                workspace.close_reader("its snapshot was revoked")
        for id, distributions in self._point_distributions.items():
            if ban := self._graph.tree.ban_on(distributions):
                self._parents.retire([id], ban.rstrip("."))

    @staticmethod
    def memory_for(count: int, file_bytes: int) -> int:
        """Return the memory that new workspaces with these files need."""
        return count * (_SMALLEST_BYTES + file_bytes)

    @contextmanager
    def room_for(self, owner: str, count: int, file_bytes: int) -> Iterator[None]:
        """Reserve room while `count` workspaces are opened, or refuse by the limit in the way."""
        most = self._most_open
        if (principal := self._graph.owners.get(owner, ADMIN)).team:
            # With no quota, it still leaves half to the others.
            quota = ceil(most / 2) if principal.max_workspaces is None else principal.max_workspaces
            own = sum(each.terms.owner == owner for each in self.running())
            own += sum(each.count for each in self._reservations if each.owner == owner)
            if own + count > quota:
                fact = f"has {own} running"
                raise over_quota(
                    principal.name, "maxWorkspaces", quota, fact, _MAKE_ROOM, temporary=True
                )
        running = len(self.running())
        if running + sum(each.count for each in self._reservations) + count > most:
            detail = f"{running} workspaces are running, and the limit is {most}."
            raise Refusal("too_many_workspaces", detail, _MAKE_ROOM)
        with self.memory_reserved(owner, self.memory_for(count, file_bytes), count):
            yield

    @contextmanager
    def memory_reserved(self, owner: str, size: int, count: int = 0) -> Iterator[None]:
        """Reserve memory, and places for `count` workspaces, or refuse if there is too little."""
        self.memory_quotas.require_room(self._graph.owners.get(owner, ADMIN), size)
        if not self._registry.make_room(size):
            detail = f"There is no room for {size // MIB} MiB more in the service's memory budget."
            raise Refusal("memory_budget_full", detail, _MAKE_ROOM)
        self._reservations.add(reservation := _Reservation(owner, count, size))
        self._registry.charge(reservation)
        try:
            yield
        finally:
            self._reservations.remove(reservation)
            self._registry.release(reservation)

    def _memory_held_by(self, owner: str) -> int:
        """Return the memory of a principal's workspaces, and of its own snapshots' parents."""
        holders = [
            *(each for each in self._reservations if each.owner == owner),
            *(each.handle for each in self._parents if self._owner_of(each.snapshot.id) == owner),
        ]
        own = (each for each in self._open.values() if each.terms.owner == owner)
        return sum(each.quota_bytes for each in own) + sum(each.memory_bytes for each in holders)

    def _evict_parent_of(self, owner: str) -> bool:
        """Close one idle parent of a principal's that no workspace needs. False if it has none."""
        needed = self.needed_in_memory()
        return self._parents.discard_one_idle(
            lambda id: id not in needed and self._owner_of(id) == owner,
            "its memory was needed (its owner's :maxTotalMemoryMb)",
        )

    def _owner_of(self, id: str) -> str | None:
        snapshot = find_snapshot(self._graph, id)
        return snapshot and snapshot.owner

    def _stop_unless_allowed(self, workspace: Workspace) -> None:
        assert self._stopper
        if snapshot := self._revoked(step.id for step in workspace.blueprint.lineage()):
            reason = f"its snapshot was revoked ({snapshot.reason.rstrip('.')})"
            self._stopper.stop(workspace, reason)
        elif ban := self._graph.tree.ban_on(workspace.distributions):
            self._stopper.stop(workspace, ban.rstrip("."))

    def _revoked(self, lineage: Iterable[str]) -> Snapshot | None:
        """Return the first of these snapshots that the graph has, if that one is revoked."""
        snapshot = next(filter(None, (find_snapshot(self._graph, id) for id in lineage)), None)
        return snapshot if snapshot and snapshot.state == "revoked" else None
