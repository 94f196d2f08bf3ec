"""One workspace: who it is for, what it may do, and the process that holds its state."""

import asyncio
import os
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import NamedTuple

from ...kg import Environment
from ...sandboxes.protocol import Blueprint
from ...sandboxes.workspaces import Ended, Resident
from ..schema.refusals import Refusal
from ..schema.replies import WorkspaceReply
from .command import CommandTable


class Ending(NamedTuple):
    """When a workspace ended, in Unix time, and why."""

    at: float
    reason: str


@dataclass(frozen=True)
class Terms:
    """The owner, route and limits under which a workspace was opened. Its branches inherit them."""

    principal: str
    owner: str  # that principal's key
    token: str  # the id of the one that opened it
    rung: str
    shown: frozenset[str]  # the rung's capabilities as it was opened
    policy: str | None  # as it was asked for
    snapshot_policy: str | None
    requires: tuple[str, ...]
    memory_mb: int
    idle_timeout_s: float


@dataclass(eq=False)
class Workspace:
    """A workspace's record in the service."""

    terms: Terms
    blueprint: Blueprint  # of the snapshot that its process was forked from
    resident: Resident | None  # None only while it is being forked again, after a branch
    expires_at: float
    holds: dict[str, str]  # that snapshot's distributions, which outlast an edit that drops it
    environment: Environment  # all that it could have imported so far
    id: str = field(default_factory=lambda: os.urandom(12).hex())
    added: dict[str, str] = field(default_factory=dict)  # distributions, since `snapshot`
    has_changed: bool = True  # since it was a branch point
    used_at: float = field(default_factory=time.time)
    node: str | None = None  # in a cluster
    users: int = 0
    ended: Ending | None = None
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    writing: asyncio.Lock = field(default_factory=asyncio.Lock)  # held by a change to its files
    commands: CommandTable = field(default_factory=CommandTable)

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

    @property
    def memory_bytes(self) -> int:
        """The memory that its process holds beyond its parent's, with its commands' output."""
        return (self.resident.memory_bytes if self.resident else 0) + self.commands.output_bytes

    @property
    def quota_bytes(self) -> int:
        """What it counts for in its owner's quota. While a command runs, that is its limit."""
        return max(self.memory_bytes, self.commands.reserved_bytes)

    def note_change(self) -> None:
        """Note that its files may have changed, other than by a call."""
        self.has_changed = True

    @asynccontextmanager
    async def access(self) -> AsyncIterator[Resident]:
        """Yield the workspace's process at once, also while a call is running."""
        self.users += 1
        try:
            if self.resident is None or self.resident.ended:  # it may be being branched
                async with self.lock:
                    pass
            if self.ended or self.resident is None:
                raise self.gone()
            yield self.resident
        except Ended as cause:
            self.ended = self.ended or Ending(time.time(), str(cause))
            raise self.gone() from None
        finally:
            self.users -= 1
            self.used_at = time.time()

    @asynccontextmanager
    async def turn(self) -> AsyncIterator[Resident]:
        """Yield the workspace's process to one caller at a time, in the order that they came."""
        self.users += 1
        try:
            async with self.lock:
                if self.ended or self.resident is None:
                    raise self.gone()
                yield self.resident
        except Ended as cause:
            self.ended = self.ended or Ending(time.time(), str(cause))
            raise self.gone() from None
        finally:
            self.users -= 1
            self.used_at = time.time()

    def gone(self) -> Refusal:
        """Return the refusal that says when and why the workspace ended."""
        when, reason = self.ended or (time.time(), "it was lost")
        detail = f"Workspace {self.id} ended at {_timestamp(when)}: {reason}."
        fix = "Open a new one. Its variables and files are gone."
        return Refusal("workspace_ended", detail, fix, ended_at=_timestamp(when), reason=reason)

    def describe(self) -> WorkspaceReply:
        """Return the API's description of the workspace."""
        described: WorkspaceReply = {
            "id": self.id,
            "owner": self.terms.owner,
            "rung": self.terms.rung,
            "snapshot": self.snapshot,
            "expires_at": _timestamp(self.expires_at),
            "idle_timeout_s": self.terms.idle_timeout_s,
            "memory_bytes": self.memory_bytes,
            "busy": self.users > 0,
        }
        if self.node:
            described["node"] = self.node
        return described


def _timestamp(moment: float) -> str:
    return datetime.fromtimestamp(moment, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
