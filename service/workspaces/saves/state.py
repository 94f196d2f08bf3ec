"""What a workspace and a branch point both have: all that is saved, and no process."""

import asyncio
import os
import time
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any

from ....kg import Environment
from ....sandboxes.protocol import Blueprint
from ..endings import Ending
from ..news import News
from ..terms import Terms
from .file_log import FileLog
from .store import Blob


@dataclass(eq=False, slots=True)
class WorkspaceState:
    """The terms, packages and save of a workspace, or of the branch point that one has become."""

    terms: Terms
    blueprint: Blueprint  # of the snapshot that it was opened on, or its last branch point
    holds: dict[str, str]  # that snapshot's distributions, which outlast an edit that drops it
    environment: Environment  # all that it could have imported so far
    id: str = field(default_factory=lambda: os.urandom(12).hex())
    added: dict[str, str] = field(default_factory=dict)  # distributions, since `snapshot`
    notes: dict[str, Any] = field(default_factory=dict)  # JSON that a way in saves with it
    memory_mb: int = 0  # the limit of its last call, or at first that of its terms
    is_blueprint_whole: bool = True  # one that was read from a record has only the ids
    has_snapshot_state: bool = False  # its recipe has setup code, files or packages

    used_at: float = field(default_factory=time.time)
    paused_at: float | None = None
    stopped: Ending | None = None  # by a ban or a revocation, until it is next given a process
    ended: Ending | None = None

    files: FileLog = field(default_factory=FileLog)
    variables: Blob | None = None  # while it is paused
    news: News = field(default_factory=News)
    is_unsaved: bool = True  # its files or its record may have changed since they were written
    record_lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    # It was woken with its owner's quota of saves full, so its files can only be read or deleted.
    lacks_room: bool = False
    woken_variable_bytes: int = 0  # the size of the save that it was woken from

    def __post_init__(self) -> None:
        self.memory_mb = self.memory_mb or self.terms.memory_mb
        steps = self.blueprint.lineage()
        self.has_snapshot_state |= any(step.setup or step.files or step.layer for step in steps)

    @property
    def is_paused(self) -> bool:
        """Whether it is only a save on disk."""
        return self.paused_at is not None

    @property
    def snapshot(self) -> str:
        """The id of the snapshot that its process was forked from."""
        return self.blueprint.id

    @property
    def distributions(self) -> list[tuple[str, str]]:
        """The names and versions to check against bans.

        They include those that an upgrade has replaced, since its process may have imported them.
        """
        seen = {each[:2] for each in self.environment.held if each[2] != "image"}
        return sorted(seen.union((self.holds | self.added).items()))

    def mark_unsaved(self) -> None:
        """Have its files and its record written with the next routine save."""
        self.is_unsaved = True

    def begin_save(self) -> None:
        """Count it as saved from now, so that a change during the save leads to another."""
        self.is_unsaved = False

    def mark_paused(self, variables: Blob | None) -> None:
        """Note that it is now only a save, which has these variables."""
        self.variables, self.paused_at = variables, time.time()
        self.holds = _shared_dict(tuple(self.holds.items()))
        self.terms = replace(self.terms, shown=_shared_set(self.terms.shown))

    def discard(self, reason: str) -> None:
        """Let go of its save for good. It keeps its first reason."""
        self.ended = self.ended or Ending(time.time(), reason)
        self.files, self.variables = FileLog(), None


@lru_cache(maxsize=64)
def _shared_dict(items: tuple[tuple[str, str], ...]) -> dict[str, str]:
    """Return one dictionary for all that have these items. Thousands of workspaces may."""
    return dict(items)


@lru_cache(maxsize=64)
def _shared_set(names: frozenset[str]) -> frozenset[str]:
    """Return one object for all sets of these names."""
    return names
