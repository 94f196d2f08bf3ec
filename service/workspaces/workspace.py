"""One workspace: who it is for, what it may do, and the process that holds its state."""

import asyncio
import os
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from datetime import UTC, datetime

from ...sandboxes.workspaces import Ended, Resident
from ..schema.refusals import Refusal
from ..schema.replies import WorkspaceReply


@dataclass(frozen=True)
class Terms:
    """What a workspace's branches inherit from it."""

    principal: str
    rung: str
    shown: frozenset[str]  # the rung's capabilities as it was opened
    policy: str | None  # as it was asked for
    snapshot_policy: str | None
    requires: tuple[str, ...]
    memory_mb: int
    idle_timeout_s: float


@dataclass(eq=False)
class Workspace:
    terms: Terms
    snapshot: str  # the one that its process was forked from
    resident: Resident | None  # None only while it is being forked again, after a branch
    expires_at: float
    holds: dict[str, str]  # that snapshot's distributions, which outlast an edit that drops it
    id: str = field(default_factory=lambda: os.urandom(12).hex())
    added: dict[str, str] = field(default_factory=dict)  # distributions, since `snapshot`
    has_changed: bool = True  # since it was a branch point
    used_at: float = field(default_factory=time.time)
    node: str | None = None  # in a cluster
    users: int = 0
    ended: tuple[float, str] | None = None
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)

    @asynccontextmanager
    async def turn(self) -> AsyncIterator[Resident]:
        """Callers get it one at a time, in the order in which they came."""
        self.users += 1
        try:
            async with self.lock:
                if self.ended or self.resident is None:
                    raise self.gone()
                yield self.resident
        except Ended as cause:
            self.ended = self.ended or (time.time(), str(cause))
            raise self.gone() from None
        finally:
            self.users -= 1
            self.used_at = time.time()

    def gone(self) -> Refusal:
        when, reason = self.ended or (time.time(), "it was lost")
        detail = f"Workspace {self.id} ended at {_timestamp(when)}: {reason}."
        fix = "Open a new one. Its variables and files are gone."
        return Refusal("workspace_ended", detail, fix, ended_at=_timestamp(when), reason=reason)

    def describe(self) -> WorkspaceReply:
        described: WorkspaceReply = {
            "id": self.id,
            "owner": self.terms.principal,
            "rung": self.terms.rung,
            "snapshot": self.snapshot,
            "expires_at": _timestamp(self.expires_at),
            "idle_timeout_s": self.terms.idle_timeout_s,
            "memory_bytes": self.resident.memory_bytes if self.resident else 0,
            "busy": self.users > 0,
        }
        if self.node:
            described["node"] = self.node
        return described


def _timestamp(moment: float) -> str:
    return datetime.fromtimestamp(moment, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
