"""Branch points' saves, by which they outlast their processes and the service.

A frozen point reaches the disk in three steps, so that a branching waits only for the first: its
record with the workspace's last saved files, then its own files, and then its variables.
"""

import asyncio
import logging
import time
from collections.abc import Awaitable, Collection
from dataclasses import dataclass, field

from ....kg import KnowledgeGraph
from ....sandboxes.protocol import Blueprint, Job
from ....sandboxes.workspaces import Declined, Ended
from ...rungs.protocol import Rung, with_workspaces
from ..news import News
from .file_log import FileLog, Parts, parts_or_none
from .saving import SAVE_S, Save, Saver
from .state import WorkspaceState

log = logging.getLogger(__name__)

_SAVE_AFTER_S = 2  # a search drops most of its points sooner
_RETRY_S = 60
_UNUSED_LIFE_S = 300


@dataclass(eq=False)
class Point:
    """One branch point. Workspaces are restored from its `state` once it has no process.

    That counts as paused once the variables are saved. Until then its record says they are lost.
    """

    state: WorkspaceState
    files: asyncio.Future[Parts | None]
    rung: Rung | None = None  # which has its process
    is_new: bool = False  # it has no record yet
    is_saved: bool = False  # with its variables, or with the reason that they are lost
    save_at: float = field(default_factory=lambda: time.time() + _SAVE_AFTER_S)
    # Until when it is kept with no process and no workspace.
    kept_until: float = 0
    reviving: asyncio.Lock = field(default_factory=asyncio.Lock)  # held while it gets a process


class BranchPoints:
    """The branch points that are alive or saved."""

    def __init__(self, graph: KnowledgeGraph, saver: Saver) -> None:
        self._graph, self._saver = graph, saver
        self._points: dict[str, Point] = {}
        self._one_at_a_time = asyncio.Lock()

    def get(self, id: str) -> Point | None:
        """Return the branch point with this snapshot's id, if there is one."""
        return self._points.get(id)

    def all(self) -> list[Point]:
        """Return every branch point."""
        return list(self._points.values())

    def add_frozen(self, workspace: WorkspaceState, rung: Rung, files: Awaitable[Parts]) -> None:
        """Add the point that a workspace has just become. `save_due` saves its variables later."""
        saving = asyncio.ensure_future(parts_or_none(files))
        files_so_far = FileLog(workspace.files.latest(), start=saving)
        state = _state_of(workspace.blueprint, workspace, files_so_far)
        self._points[state.id] = Point(state, saving, rung, is_new=True)

    async def record_new(self, id: str) -> None:
        """Store the first record of a point that has just been frozen. Any other has one."""
        if (point := self._points.get(id)) and point.is_new:
            point.is_new = False
            await self._saver.record_new(point.state, is_point=True)

    async def record_files(self) -> None:
        """Store again the records of the points whose own files have been saved since."""
        for point in self.all():
            if not point.is_saved and point.state.is_unsaved and point.files.done():
                point.state.begin_save()
                await self._saver.write_record_or_later(point.state, is_point=True)

    async def add_saved(self, point: Blueprint, workspace: WorkspaceState, save: Save) -> None:
        """Add a workspace's save as a point that has no process. Raises OSError."""
        state = _state_of(point, workspace, FileLog(save.files))
        state.news.add(News(dropped=save.dropped))
        state.mark_paused(save.variables)
        await self._saver.write_record(state, is_point=True)
        self.add_loaded(state)

    def add_loaded(self, state: WorkspaceState) -> None:
        """Add a point whose record is on disk."""
        files: asyncio.Future[Parts | None] = asyncio.Future()
        files.set_result(state.files.parts)
        kept_until = time.time() + _UNUSED_LIFE_S
        self._points[state.id] = Point(state, files, is_saved=True, kept_until=kept_until)
        self._graph.tree.set_saved(state.id, True)

    def unsaved(self) -> set[str]:
        """Return the points whose variables only their processes hold."""
        return {id for id, point in self._points.items() if not point.is_saved}

    async def save_due(self, wanted: Collection[str], is_urgent: bool = False) -> None:
        """Save the variables of the `wanted` points, each in a child that is forked for that."""
        async with self._one_at_a_time:
            for id in self.unsaved().intersection(wanted):
                point = self._points.get(id)
                if point and (is_urgent or point.save_at <= time.time()):
                    try:
                        await self._save(point)
                    except Exception as cause:
                        point.save_at = time.time() + _RETRY_S
                        log.warning("branch point %s could not be saved: %s", id, cause)

    def drop_unused(self, needed: Collection[str], live: Collection[str]) -> None:
        """Drop the points that have no process, unless they are saved and still of use."""
        now = time.time()
        for id, point in list(self._points.items()):
            is_kept = point.is_saved and (id in needed or now < point.kept_until)
            if not (is_kept or id in live) or id not in self._graph.tree.views:
                del self._points[id]
                self._saver.store.delete_record(id)
                point.state.discard("no workspace descends from it")
                self._graph.tree.set_saved(id, False)

    async def _save(self, point: Point) -> None:
        state = point.state
        self._saver.require_room(state.terms.owner)
        if not state.is_paused:  # or an earlier attempt failed only to write the record
            await self._save_from_child(point)
        await self._saver.write_record(state, is_point=True)
        if self._points.get(state.id) is point:
            point.is_saved = True
            self._graph.tree.set_saved(state.id, True)

    async def _save_from_child(self, point: Point) -> None:
        """Save a point's variables, and its files if that failed when it was frozen."""
        state, rung = point.state, point.rung
        assert rung
        parts = await asyncio.shield(point.files)
        job = Job.for_workspace(state.blueprint, self._saver.limits(state))
        child = await with_workspaces(rung).open_workspace(job, 4 * SAVE_S)
        variables = None
        try:
            if parts is None:
                parts = await self._saver.save_files(state, child, "whole")
                point.files = asyncio.Future()
                point.files.set_result(parts)
            try:
                variables, state.news.dropped = await self._saver.save_variables(state, rung, child)
            except (Declined, Ended) as cause:
                state.news.lose_state(f"they could not be saved: {cause}")
        finally:
            child.close("the branch point is saved")
        state.mark_paused(variables)


def _state_of(point: Blueprint, workspace: WorkspaceState, files: FileLog) -> WorkspaceState:
    """Return the state of a new point, with the terms and packages of its workspace."""
    return WorkspaceState(
        workspace.terms,
        point,
        holds=workspace.holds | workspace.added,
        environment=workspace.environment,
        id=point.id,
        memory_mb=workspace.memory_mb,
        files=files,
    )
