"""Sandboxes and their snapshots, as workspaces with a note that is saved along with them."""

import asyncio
import logging
import secrets
import time
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Any, TypedDict
from weakref import WeakValueDictionary

from ....kg import ADMIN, Principal, UnknownName
from ...app import Service
from ...schema.reading import validate
from ...schema.refusals import Refusal, as_refusal
from ...schema.requests import BranchRequest, WorkspaceRequest
from ...workspaces.workspace import RETAINED_FROM, Workspace
from .messages import A_CENTURY_S, NewSandbox, not_supported

log = logging.getLogger(__name__)

HOME = "/home/user"

_SANDBOX, _SNAPSHOT = "e2b_sandbox", "e2b_snapshot"  # keys of `Workspace.notes`
_INTERPRETER = "code-interpreter-v1"
_CANNOT_SERVE = ("unknown_snapshot", "snapshot_unavailable", "import_failed")


class SandboxNote(TypedDict):
    """What a sandbox has beyond its workspace. Times are Unix times."""

    template: str
    metadata: dict[str, str]
    salt: str  # of its access tokens
    idempotency_key: str | None
    started_at: float
    ends_at: float
    is_paused: bool  # to its callers. The service may pause a workspace unseen.
    auto_pause: bool
    auto_resume: bool
    forbids_network: bool
    contexts: dict[str, str]  # the first directory of each but the default one, by id
    executions: dict[str, int]  # by context


class SnapshotNote(TypedDict):
    """Marks a paused branch whose only job is to keep its branch point from being dropped."""

    sandbox: str
    name: str | None
    made_at: float


@dataclass(frozen=True)
class E2bSandbox:
    """A workspace that was opened through E2B's API."""

    workspace: Workspace

    @property
    def id(self) -> str:
        """The id of both the sandbox and the workspace."""
        return self.workspace.id

    @property
    def note(self) -> SandboxNote:
        """Its note. After a change, call `save`."""
        return self.workspace.notes[_SANDBOX]

    def save(self) -> None:
        """Have the note written with the workspace's next save."""
        self.workspace.mark_unsaved()


class E2bSandboxes:
    """Creates, finds, pauses and forks sandboxes, and acts on their deadlines."""

    def __init__(self, service: Service) -> None:
        self._service, self._workspaces = service, service.workspaces
        self._timers: dict[str, asyncio.TimerHandle] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._creating: WeakValueDictionary[tuple[str, str], asyncio.Lock] = WeakValueDictionary()
        for workspace in self._workspaces.all():
            if _SANDBOX in workspace.notes and not E2bSandbox(workspace).note["is_paused"]:
                self._watch_deadline(E2bSandbox(workspace))

    def all(self, principal: Principal) -> list[E2bSandbox]:
        """Return the sandboxes that a caller's listings show."""
        listed = self._workspaces.all(principal)
        return [E2bSandbox(each) for each in listed if _SANDBOX in each.notes]

    def get(self, id: str, principal: Principal) -> E2bSandbox:
        """Return a sandbox, or refuse with why it has ended or is unknown."""
        workspace = self._workspaces.get(id, principal)
        if _SANDBOX not in workspace.notes:
            detail = f"Workspace {id} was not opened through /e2b."
            raise Refusal("unknown_workspace", detail, "Use the routes under /workspaces.")
        return E2bSandbox(workspace)

    async def create(
        self, new: NewSandbox, principal: Principal, idempotency_key: str | None = None
    ) -> E2bSandbox:
        """Open a workspace on the snapshot that a template stands for."""
        if not new.auto_pause_memory:
            raise not_supported("pausing only the files")
        workspace = await self._open(new, principal)
        note: SandboxNote = {
            "template": new.template,
            "metadata": new.metadata,
            "salt": "",
            "idempotency_key": None,
            "started_at": 0,
            "ends_at": 0,
            "is_paused": False,
            "auto_pause": new.auto_pause,
            "auto_resume": bool(new.auto_resume and new.auto_resume.enabled),
            "forbids_network": new.forbids_network,
            "contexts": {},
            "executions": {},
        }
        sandbox = self._begin(workspace, note, new.timeout)
        try:
            self.refuse_unwanted_network(sandbox)
        except Refusal:
            self.kill(sandbox, "its caller wanted no network")
            raise
        note["idempotency_key"] = idempotency_key
        await self._service.workspace_executor.record_new([workspace])  # again, with its note
        return sandbox

    def refuse_unwanted_network(self, sandbox: E2bSandbox) -> None:
        """Refuse to use a sandbox that was to have no network, if its policy now grants a host."""
        terms, gate = sandbox.workspace.terms, self._service.gate
        if sandbox.note["forbids_network"] and gate.network_for(
            terms.owner, terms.policy, terms.snapshot_policy, "workspace", sandbox.id
        ):
            fix = "Use a key or a template whose policy has no :mayReach."
            raise not_supported("denying one sandbox the hosts that its policy grants", fix)

    async def create_once(self, new: NewSandbox, principal: Principal, key: str) -> E2bSandbox:
        """Create a sandbox, unless one that the caller made with this idempotency key is open."""
        async with self._creating.setdefault((principal.key, key), asyncio.Lock()):
            for each in self.all(principal):
                is_own = each.workspace.terms.owner == principal.key
                if is_own and each.note["idempotency_key"] == key:
                    return each
            return await self.create(new, principal, key)

    def kill(self, sandbox: E2bSandbox, reason: str) -> None:
        """End a sandbox, with its files."""
        self._forget_deadline(sandbox)
        self._workspaces.end(sandbox.workspace, reason)

    def set_timeout(self, sandbox: E2bSandbox, timeout_s: float) -> None:
        """Put a sandbox's deadline this far from now."""
        sandbox.note["ends_at"] = time.time() + timeout_s
        sandbox.save()
        if not sandbox.note["is_paused"]:
            self._watch_deadline(sandbox)

    async def resume(self, sandbox: E2bSandbox, timeout_s: float) -> None:
        """Wake a sandbox if it is paused, and have it last for at least `timeout_s`."""
        note = sandbox.note
        async with sandbox.workspace.access():
            left_s = 0 if note["is_paused"] else note["ends_at"] - time.time()
            note["is_paused"] = False
            self.set_timeout(sandbox, max(timeout_s, left_s))

    async def pause(self, sandbox: E2bSandbox, reason: str, is_forced: bool = False) -> None:
        """Save a sandbox to disk. It has no deadline until it is resumed."""
        self._forget_deadline(sandbox)
        sandbox.note["is_paused"] = True
        sandbox.workspace.notes[RETAINED_FROM] = time.time()
        sandbox.save()
        try:
            await self._service.pausing.pause(sandbox.workspace, reason, is_forced)
        except Refusal:
            if not is_forced:
                sandbox.note["is_paused"] = False
                self._watch_deadline(sandbox)
            raise

    async def fork(
        self, sandbox: E2bSandbox, count: int, timeout_s: float, principal: Principal
    ) -> list[E2bSandbox]:
        """Branch a sandbox into `count` new ones."""
        branches = await self._branch(sandbox, count, principal)
        forks = [self._begin(each, deepcopy(sandbox.note), timeout_s) for each in branches]
        await self._service.workspace_executor.record_new(branches)  # again, with their notes
        return forks

    async def snapshot(
        self, sandbox: E2bSandbox, name: str | None, principal: Principal
    ) -> Workspace:
        """Keep a sandbox's state until it is deleted. Returns the branch that keeps it."""
        [keeper] = await self._branch(sandbox, 1, principal)
        keeper.terms = replace(keeper.terms, retention_s=A_CENTURY_S, token=principal.token)
        keeper.notes[_SNAPSHOT] = SnapshotNote(sandbox=sandbox.id, name=name, made_at=time.time())
        try:
            await self._service.pausing.pause(keeper, "it only keeps a snapshot")
        except BaseException:
            self._workspaces.end(keeper, "the snapshot was not made")
            raise
        return keeper

    def snapshots(self, principal: Principal) -> list[tuple[Workspace, SnapshotNote]]:
        """Return the keepers of the snapshots that a caller's listings show, with their notes."""
        listed = self._workspaces.all(principal)
        return [(each, each.notes[_SNAPSHOT]) for each in listed if _SNAPSHOT in each.notes]

    def find_snapshot(self, ref: str, principal: Principal) -> Workspace | None:
        """Return the keeper of the snapshot with this id, or of the newest with this name.

        Each principal has its own names.
        """
        found = [
            (note["made_at"], keeper)
            for keeper, note in self.snapshots(ADMIN)
            if (ref == keeper.id and principal.sees(keeper.terms.owner))
            or (ref == note["name"] and keeper.terms.owner == principal.key)
        ]
        return max(found, key=lambda pair: pair[0])[1] if found else None

    async def _open(self, new: NewSandbox, principal: Principal) -> Workspace:
        fields: dict[str, Any] = {
            "env": new.env_vars,
            "requires": ["Commands", "PrivatePaths"],
        }
        if new.memory_mb is not None:
            fields["memory_mb"] = new.memory_mb
        if "paused_retention_seconds" in new.model_fields_set:
            fields["retention_s"] = new.paused_retention_seconds or A_CENTURY_S

        async def open_on(snapshot: str) -> Workspace:
            request = validate(fields | {"snapshot": snapshot}, WorkspaceRequest)
            return await self._service.workspace_executor.open(request, principal)

        if keeper := self.find_snapshot(new.template, principal):
            return await open_on(keeper.snapshot)
        if new.template != _INTERPRETER:
            return await open_on(new.template)
        if self._has_snapshot(_INTERPRETER, principal):
            return await open_on(_INTERPRETER)
        try:
            return await open_on("pandas")  # which only saves the time of an import
        except Exception as error:
            if (refusal := as_refusal(error)) is None or refusal.code not in _CANNOT_SERVE:
                raise
        return await open_on("base")

    def _has_snapshot(self, name: str, principal: Principal) -> bool:
        try:
            return bool(self._service.graph.snapshot(name, principal))
        except UnknownName:
            return False

    async def _branch(
        self, sandbox: E2bSandbox, count: int, principal: Principal
    ) -> list[Workspace]:
        request = validate({"count": count}, BranchRequest)
        return (await self._service.branching.branch(sandbox.id, request, principal)).workspaces

    def _begin(self, workspace: Workspace, note: SandboxNote, timeout_s: float) -> E2bSandbox:
        """Make a new workspace a sandbox, with tokens and a deadline of its own."""
        note.update(salt=secrets.token_hex(16), started_at=time.time(), is_paused=False)
        note["idempotency_key"] = None
        workspace.notes[_SANDBOX] = note
        self.set_timeout(sandbox := E2bSandbox(workspace), timeout_s)
        return sandbox

    def _watch_deadline(self, sandbox: E2bSandbox) -> None:
        """Act at the sandbox's deadline. Until then it is kept, even if paused for being idle."""
        self._forget_deadline(sandbox)
        sandbox.workspace.notes[RETAINED_FROM] = sandbox.note["ends_at"]
        left_s = sandbox.note["ends_at"] - time.time()
        loop = asyncio.get_running_loop()
        self._timers[sandbox.id] = loop.call_later(left_s, self._at_deadline, sandbox)

    def _forget_deadline(self, sandbox: E2bSandbox) -> None:
        if timer := self._timers.pop(sandbox.id, None):
            timer.cancel()

    def _at_deadline(self, sandbox: E2bSandbox) -> None:
        if sandbox.workspace.ended or not sandbox.note["auto_pause"]:
            return self.kill(sandbox, "it reached its timeout")
        self._tasks.add(task := asyncio.create_task(self._pause_at_deadline(sandbox)))
        task.add_done_callback(self._tasks.discard)

    async def _pause_at_deadline(self, sandbox: E2bSandbox) -> None:
        try:
            await self.pause(sandbox, "it reached its timeout", is_forced=True)
        except Refusal as refusal:
            log.warning("sandbox %s was not paused: %s", sandbox.id, refusal.detail)
