"""The workspaces that are open: opening and ending them, and running calls in them."""

import time
from collections import Counter, OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager

from ...kg import ADMIN, KnowledgeGraph, Principal
from ...sandboxes.protocol import MIB, Blueprint, Job, Sandbox
from ...sandboxes.workspaces import Declined, Resident, WorkspaceSandbox
from ..access.permissions import admitted, current, over_quota
from ..execution.executor import Executor
from ..execution.queue import Queue
from ..execution.run import Caller, Run, Runs
from ..planning.router import Router
from ..planning.scan_imports import analyse
from ..rungs.local import Rungs
from ..schema.refusals import Refusal
from ..schema.replies import ExecuteReply
from ..schema.requests import CallRequest, ExecuteRequest, WorkspaceRequest
from ..snapshots.manager import Snapshots, require_usable
from .packages import Additions
from .workspace import Terms, Workspace

_SMALLEST_BYTES = 4 * MIB
_REMEMBERED = 10_000
# Its warden ends it a little after we do, so that the reason given is ours.
_SELF_EXPIRY_LAG_S = 3
_NO_SNAPSHOT = Blueprint("")


class Workspaces:
    def __init__(
        self,
        runs: Runs,
        router: Router,
        rungs: Rungs,
        snapshots: Snapshots,
        executor: Executor,
        additions: Additions,
        queue: Queue,
    ) -> None:
        self._runs, self._router, self._rungs, self._snapshots = runs, router, rungs, snapshots
        self._executor, self._additions, self._queue = executor, additions, queue
        self._graph: KnowledgeGraph = runs.graph
        self._open: dict[str, Workspace] = {}
        self._ended: OrderedDict[str, Workspace] = OrderedDict()
        self._promised: Counter[str] = Counter()  # those that are being opened, by owner
        self._promised_bytes = 0
        rungs.registry.held_elsewhere = self._held_bytes
        snapshots.on_revoked = self.review
        snapshots.under_workspaces = lambda: {each.snapshot for each in self._open.values()}

    def all(self, principal: Principal = ADMIN) -> list[Workspace]:
        return [each for each in self._open.values() if principal.sees(each.terms.principal)]

    def get(self, id: str, principal: Principal) -> Workspace:
        found = self._open.get(id) or self._ended.get(id)
        if found and principal.sees(found.terms.principal):
            if id in self._ended:
                raise found.gone()
            return found
        detail = f"There is no workspace {id[:100]!r}. None outlasts a restart of the service."
        raise Refusal("unknown_workspace", detail, "Open one with POST /workspaces.")

    async def open(self, request: WorkspaceRequest, principal: Principal) -> Workspace:
        request = admitted(self._graph, principal, request)
        given = request.model_dump(exclude_unset=True, exclude={"idle_timeout_s"})
        as_run = ExecuteRequest(code="", **given)
        named = None if request.snapshot is None else self._graph.snapshot(request.snapshot)
        policy, requires = given.get("policy"), (*request.requires, "Workspaces")
        routing = await self._router.route(
            principal, named and require_usable(named), policy, requires, request.rung
        )
        rung = self._rungs.capable(routing)[0]
        (shown,) = (
            frozenset(r.capabilities) for r in self._graph.routes.rungs() if r.name == rung.name
        )
        with self.room_for(principal.name, 1, 0):
            choice, job = await self._executor.prepare(
                Run(self._runs, as_run, principal), as_run, analyse(""), rung
            )
            inherited = choice.snapshot.policy
            terms = Terms(
                principal.name,
                rung.name,
                shown,
                policy,
                inherited,
                requires,
                request.memory_mb,
                request.idle_timeout_s,
            )
            return await self.start(terms, rung, job)

    async def start(self, terms: Terms, rung: Sandbox, job: Job) -> Workspace:
        expires_at = time.time() + self._rungs.registry.max_age_s - _SELF_EXPIRY_LAG_S
        holds = dict(self._graph.tree.holds(job.snapshot.id))
        workspace = Workspace(terms, job.snapshot.id, None, expires_at, holds)
        await self.house(workspace, rung, job)
        self._open[workspace.id] = workspace
        self._end_unless_allowed(workspace)  # while it was being forked
        return workspace

    async def house(self, workspace: Workspace, rung: Sandbox, job: Job) -> None:
        """Fork the process that holds its state."""
        life_s = workspace.expires_at - time.time() + _SELF_EXPIRY_LAG_S
        resident = await with_workspaces(rung).open_workspace(job, life_s)
        if resident.container_started_at is not None:
            left_s = (
                resident.container_started_at + self._rungs.registry.max_age_s - time.monotonic()
            )
            ends_at = time.time() + left_s - _SELF_EXPIRY_LAG_S
            workspace.expires_at = min(workspace.expires_at, ends_at)
        resident.on_death = lambda reason: self.end(workspace, reason)
        if workspace.ended:
            return resident.close(workspace.ended[1])
        workspace.resident, workspace.node = resident, resident.node

    async def execute(
        self, id: str, request: CallRequest, principal: Principal, caller: Caller | None = None
    ) -> ExecuteReply:
        principal = current(self._graph, principal)
        workspace = self.get(id, principal)
        terms = workspace.terms
        if "memory_mb" not in request.model_fields_set:
            memory_mb = min(terms.memory_mb, principal.max_memory_mb or terms.memory_mb)
            request = request.model_copy(update={"memory_mb": memory_mb})
        request = admitted(self._graph, principal, request)
        run = Run(self._runs, request, principal, caller)
        run.workspace = id
        self.check_route(workspace, principal, *["HostCallbacks"] * bool(request.callbacks))
        run.charge("plan_ms")
        with self._queue.join(principal.name) as place:
            async with workspace.turn() as resident:
                run.charge("queue_ms")
                workspace.has_changed = True
                try:
                    if request.packages:
                        await self._additions.add(workspace, resident, request.packages)
                        run.charge("warm_ms")
                    await run.take_turn(place)
                    reply = await self._call(workspace, resident, run, request)
                except Declined as refusal:
                    detail = f"The workspace is unchanged, and did not start the call: {refusal}."
                    fix = (
                        "Check `files` against what it holds, and `memory_mb` against what it uses."
                    )
                    raise Refusal("call_declined", detail, fix) from None
        return reply

    def end(self, workspace: Workspace, reason: str) -> None:
        workspace.ended = workspace.ended or (time.time(), reason)
        if workspace.resident:
            workspace.resident.close(reason)
        workspace.resident = None
        if self._open.pop(workspace.id, None):
            self._ended[workspace.id] = workspace
            if len(self._ended) > _REMEMBERED:
                self._ended.popitem(last=False)

    async def reap(self) -> None:
        now = time.time()
        for workspace in self.all():
            idle_s = workspace.terms.idle_timeout_s
            if workspace.ended:  # it was found dead by a call
                self.end(workspace, workspace.ended[1])
            elif now >= workspace.expires_at:
                self.end(workspace, "it expired, at the maximum age")
            elif not workspace.users and now - workspace.used_at >= idle_s:
                self.end(workspace, f"it expired, after being idle for {idle_s:g} s")

    def end_idle(self, for_s: float, reason: str) -> int:
        since = time.time() - for_s
        idle = [each for each in self.all() if not each.users and each.used_at <= since]
        for workspace in idle:
            self.end(workspace, reason)
        return len(idle)

    def review(self) -> None:
        """After a revocation or an edit of the ontology."""
        for workspace in self.all():
            self._end_unless_allowed(workspace)

    def close(self) -> None:
        for workspace in self.all():
            self.end(workspace, "the service stopped")

    def check_route(self, workspace: Workspace, principal: Principal, *also: str) -> Sandbox:
        """Its rung, if that may still serve it: the ontology may have changed."""
        terms, requires = workspace.terms, [*workspace.terms.requires, *also]
        policies = terms.snapshot_policy, terms.policy
        routing = self._router.route_under(principal, *policies, requires, terms.rung, terms.shown)
        self._rungs.confirm(rung := self._rungs.capable(routing)[0], workspace.node)
        return rung

    @contextmanager
    def room_for(self, owner: str, count: int, file_bytes: int) -> Iterator[None]:
        most, needed = self._runs.settings.max_workspaces, count * (_SMALLEST_BYTES + file_bytes)
        fix = "Delete workspaces that are no longer needed, or wait for idle ones to end."
        if (principal := self._graph.principals.get(owner, ADMIN)).team:
            # With no quota, it still leaves half to the others.
            quota = -(-most // 2) if principal.max_workspaces is None else principal.max_workspaces
            own = self._promised[owner] + sum(each.terms.principal == owner for each in self.all())
            if own + count > quota:
                raise over_quota(
                    owner, "maxWorkspaces", quota, f"has {own} open", fix, temporary=True
                )
        if len(self._open) + self._promised.total() + count > most:
            detail = f"{len(self._open)} workspaces are open, and the limit is {most}."
            raise Refusal("too_many_workspaces", detail, fix)
        if not self._rungs.registry.make_room(needed):
            detail = (
                f"There is no room for {needed // MIB} MiB more in the service's memory budget."
            )
            raise Refusal("memory_budget_full", detail, fix)
        self._promised[owner] += count
        self._promised_bytes += needed
        try:
            yield
        finally:
            self._promised[owner] -= count
            self._promised_bytes -= needed

    async def _call(
        self, workspace: Workspace, resident: Resident, run: Run, request: CallRequest
    ) -> ExecuteReply:
        rung, job = workspace.terms.rung, run.job(_NO_SNAPSHOT, request.memory_mb)
        result = await run.outcome(rung, workspace.snapshot, resident.execute(job, run))
        result.snapshot = workspace.snapshot
        reply = run.record(rung, result)
        reply["state_lost"] = resident.ended is not None
        return reply

    def _end_unless_allowed(self, workspace: Workspace) -> None:
        snapshot = self._snapshots.find(workspace.snapshot)
        if workspace.terms.principal not in self._graph.principals:
            self.end(workspace, "its principal was removed from the ontology")
        elif snapshot and snapshot.state == "revoked":
            self.end(workspace, f"its snapshot was revoked ({snapshot.reason.rstrip('.')})")
        elif ban := self._graph.ontology.ban_on((workspace.holds | workspace.added).items()):
            self.end(workspace, ban.rstrip("."))

    def _held_bytes(self) -> int:
        residents = (each.resident for each in self._open.values())
        return self._promised_bytes + sum(each.memory_bytes for each in residents if each)


def with_workspaces(rung: Sandbox) -> WorkspaceSandbox:
    assert isinstance(rung, WorkspaceSandbox), "its probe showed Workspaces"
    return rung
