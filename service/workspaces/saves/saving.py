"""Writes a workspace's files, variables and record to the state directory."""

import asyncio
from contextlib import suppress
from copy import copy
from dataclasses import replace
from typing import Any, NamedTuple

from cachetools import LRUCache

from ....kg import ADMIN
from ....kg.snapshots.process_settings import process_settings
from ....sandboxes.guest.system.messages.file_log import ScanKind
from ....sandboxes.protocol import MIB, Blueprint, Job, Limits
from ....sandboxes.workspaces import Declined, Resident
from ...execution.context import RunContext
from ...rungs.protocol import Rung, with_workspaces
from ...schema.refusals import Refusal
from ...snapshots.manager import find_snapshot
from ..news import News
from . import records
from .file_log import FileLog, Parts
from .state import WorkspaceState
from .store import Blob, DamagedSave, SaveStore

SAVE_S = 60  # the longest that saving or loading the variables may take
SAVE_FAILURES = (OSError, Declined, DamagedSave)  # after which the workspace is still alive
_SLACK_BYTES = 64 * MIB


class Save(NamedTuple):
    """A workspace's files and variables at one moment, and the reasons for those `dropped`."""

    files: Parts
    variables: Blob
    dropped: dict[str, str]


class Saver:
    """Saves workspaces, and holds their owners to the quota on disk."""

    def __init__(self, context: RunContext, store: SaveStore) -> None:
        self._context = context
        self.store = store
        self._digests = LRUCache[tuple[str, str], dict[str, str]](256)

    async def save(self, workspace: WorkspaceState, rung: Rung, resident: Resident) -> Save:
        """Save a workspace, which goes on running. Raises OSError, Declined or Ended."""
        variables, dropped = await self.save_variables(workspace, rung, resident)
        return Save(await self.save_files(workspace, resident, "thorough"), variables, dropped)

    async def save_files(
        self, workspace: WorkspaceState, resident: Resident, kind: ScanKind
    ) -> Parts:
        """Bring the saved files up to date. No quota stops that, since work would be lost."""
        return await self.update_log(workspace.files, workspace, resident, kind)

    async def update_log(
        self, files: FileLog, workspace: WorkspaceState, resident: Resident, kind: ScanKind
    ) -> Parts:
        """Do as `save_files`, for a log that the workspace may since have left behind."""
        most_bytes = 2 * self._context.settings.max_disk_bytes + 4 * _SLACK_BYTES
        known = files.left_out
        parts = await files.update(self.store, workspace.terms.owner, resident, kind, most_bytes)
        if files.left_out and files.left_out != known:
            warning = f"No save or branch of this workspace holds its {files.left_out}."
            workspace.news.add(News(notices=[warning]))
        return parts

    async def save_variables(
        self, workspace: WorkspaceState, rung: Rung, resident: Resident
    ) -> tuple[Blob, dict[str, str]]:
        """Save the variables that can be pickled and that fit. Return them, and those dropped."""
        owner, limits = workspace.terms.owner, self.limits(workspace)
        digests = await self._snapshot_digests(workspace, rung)
        # Being woken only to have its files read must not cost it the variables that it had.
        least_bytes = MIB + (workspace.woken_variable_bytes if workspace.lacks_room else 0)
        most_bytes = min(max(self._room_bytes(owner), least_bytes), 2 * limits.memory_bytes)
        with self.store.new_blob(owner) as blob:

            async def add(data: bytes) -> None:
                if blob.size > most_bytes + _SLACK_BYTES:
                    raise Declined("they are too large for the space that is left for saves")
                await blob.write(data)

            settings = process_settings(self._context.graph.store)
            dropped = await resident.save_variables(add, limits, digests, most_bytes, settings)
            return await blob.finish(), dropped

    async def write_record(
        self, workspace: WorkspaceState, is_point: bool = False, **changes: Any
    ) -> None:
        """Store a workspace's record, as it will be with these changes. Raises OSError."""
        await workspace.files.settled()
        await self._write_record(workspace, is_point, changes)

    async def write_record_or_later(
        self, workspace: WorkspaceState, is_point: bool = False
    ) -> None:
        """Store a workspace's record now or, if the disk refuses, with its next changes."""
        try:
            await self.write_record(workspace, is_point)
        except OSError:
            workspace.mark_unsaved()

    async def record_new(self, workspace: WorkspaceState, is_point: bool = False) -> None:
        """Store the record of a new workspace or branch point, before its id is given out.

        This does not wait for a branch point's files, so the record has the save from before them.
        A full disk does not stop the caller: a new one `is_unsaved`, and is written again soon.
        """

        async def write() -> None:
            with suppress(OSError):
                await self._write_record(workspace, is_point, {})

        await asyncio.shield(write())  # the record's lock must be held until the write has ended

    async def _write_record(
        self, workspace: WorkspaceState, is_point: bool, changes: dict[str, Any]
    ) -> None:
        async with workspace.record_lock:
            if not workspace.ended:
                state = copy(workspace)
                for name, value in changes.items():
                    setattr(state, name, value)
                record, blobs = records.as_record(state, is_point), records.blobs_of(state)
                await self.store.write_record(workspace.id, workspace.terms.owner, record, blobs)

    def limits(self, workspace: WorkspaceState) -> Limits:
        """Return the limits for saving or loading. Pickling needs memory besides the values'."""
        limits = self._context.limits(workspace.memory_mb, SAVE_S)
        return replace(limits, memory_bytes=limits.memory_bytes * 3 // 2 + _SLACK_BYTES)

    def require_room(self, owner: str, own_bytes: int = 0) -> None:
        """Refuse if an owner's saves, apart from `own_bytes` of them, have filled the quota."""
        if self._room_bytes(owner) + own_bytes <= 0:
            detail = (
                f"Saved workspaces take {self.store.used_bytes[owner] // MIB} MiB of disk for this "
                "principal, and no room is left. A team may use half of WARMGRAPH_MAX_SAVED_BYTES."
            )
            fix = "Delete workspaces that are no longer needed, or have that setting raised."
            raise Refusal("saves_full", detail, fix)

    def _room_bytes(self, owner: str) -> int:
        most, used = self._context.settings.max_saved_bytes, self.store.used_bytes
        room = most - used.total()
        if self._context.graph.owners.get(owner, ADMIN).team:
            return min(room, most // 2 - used[owner])
        return room

    async def _snapshot_digests(self, workspace: WorkspaceState, rung: Rung) -> dict[str, str]:
        """Return the digests of the large values that setup code made, as a new child has them."""
        recipe = recipe_of(workspace.blueprint)
        key = recipe.id, rung.name
        snapshot = find_snapshot(self._context.graph, recipe.id)
        if snapshot and snapshot.state == "revoked":  # meanwhile, so its setup must not run
            return {}
        if key not in self._digests and any(step.setup for step in recipe.lineage()):
            with suppress(Exception):  # without them, those values are only saved again
                job = Job.for_workspace(recipe, self.limits(workspace))
                child = await with_workspaces(rung).open_workspace(job, 2 * SAVE_S)
                try:
                    self._digests[key] = await child.digest_variables(job.limits)
                finally:
                    child.close("it has been measured")
        return self._digests.get(key, {})


def recipe_of(snapshot: Blueprint) -> Blueprint:
    """Return the snapshot, or its nearest ancestor, that can be made again from a recipe."""
    return next(step for step in snapshot.lineage() if not step.captured)
