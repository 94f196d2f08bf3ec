"""Workspaces and branch points as JSON records, and back."""

import time
from copy import deepcopy
from dataclasses import asdict
from typing import Any, TypeVar

from ....kg import Environment
from ....sandboxes.protocol import Blueprint
from ..endings import Ending
from ..news import News
from ..terms import Terms
from .file_log import FileLog
from .state import WorkspaceState
from .store import Blob, SaveStore

T = TypeVar("T", bound=WorkspaceState)

_RESTARTED = (
    "the service stopped before it could save the variables. The files are as they were last "
    "saved, so the latest changes to them may be missing"
)


def blobs_of(workspace: WorkspaceState) -> list[Blob]:
    """Return the blobs that a workspace's record names."""
    return [*workspace.files.latest(), *filter(None, [workspace.variables])]


def as_record(workspace: WorkspaceState, is_point: bool) -> dict[str, Any]:
    """Return all that a new service needs in order to wake a workspace."""
    terms, variables = workspace.terms, workspace.variables
    return {
        "id": workspace.id,
        "is_point": is_point,
        "terms": vars(terms) | {"shown": sorted(terms.shown)},
        "lineage": [step.id for step in workspace.blueprint.lineage()],
        "has_state": workspace.has_snapshot_state,
        "holds": workspace.holds,
        "added": workspace.added,
        "environment": workspace.environment.held,
        "memory_mb": workspace.memory_mb,
        "files": [asdict(part) for part in workspace.files.latest()],
        "file_bytes": workspace.files.file_bytes,
        "variables": variables and asdict(variables),
        "paused_at": workspace.paused_at,
        "stopped": workspace.stopped,
        "news": asdict(workspace.news),
        "notes": deepcopy(workspace.notes),
    }


class RecordReader:
    """Makes paused workspaces of records. Equal values are shared, since there may be thousands."""

    def __init__(self, store: SaveStore) -> None:
        self._store = store
        self._shared: dict[str, Any] = {}

    def read(self, record: dict[str, Any], kind: type[T]) -> T:
        """Return what a record holds. Raises a built-in error for a damaged one."""
        fields = record["terms"]
        terms = Terms(
            **fields
            | {"shown": self._share(frozenset(fields["shown"]))}
            | {name: tuple(fields[name]) for name in ("requires", "imports")}
        )
        blueprint = None
        for id in reversed(record["lineage"]):  # only the ids: waking asks the graph for the rest
            blueprint = Blueprint(id, blueprint)
        if blueprint is None or not record["id"].isalnum():
            raise ValueError("it has no id or no snapshot")
        held = tuple(map(tuple, record["environment"]))
        environment = self._shared.setdefault(repr(held), Environment(held))
        files = FileLog(tuple(self._store.blob(terms.owner, **part) for part in record["files"]))
        files.file_bytes = int(record["file_bytes"])
        variables, stopped = record["variables"], record.get("stopped")
        news, was_running = News(**record["news"]), record["paused_at"] is None
        if was_running:
            news.lose_state(_RESTARTED)
        paused_at = float(record["paused_at"] or time.time())
        return kind(
            terms,
            blueprint,
            holds=self._share(record["holds"]),
            environment=environment,
            id=record["id"],
            added=dict(record["added"]),
            used_at=paused_at,
            stopped=Ending(float(stopped[0]), str(stopped[1])) if stopped else None,
            notes=dict(record["notes"]),
            memory_mb=int(record["memory_mb"]),
            files=files,
            variables=self._store.blob(terms.owner, **variables) if variables else None,
            paused_at=paused_at,
            news=news,
            is_unsaved=was_running,
            is_blueprint_whole=False,
            has_snapshot_state=bool(record["has_state"]),
        )

    def _share(self, value: Any) -> Any:
        return self._shared.setdefault(repr(value), value)
