"""Starting commands in workspaces. Each is admitted, queued and recorded as a run is."""

import asyncio
import errno
from collections.abc import AsyncIterator, Iterator
from contextlib import ExitStack, asynccontextmanager, contextmanager

from ...kg import Principal, Routing
from ...sandboxes.protocol import Job, Limits, NotStarted, SandboxResult
from ...sandboxes.workspaces import Declined, Resident, Session, SessionLost
from ..access.permissions import admitted, current, with_defaults
from ..execution.context import RunContext
from ..execution.queue import QUICK_S, Queue, Ticket
from ..execution.run import Run
from ..schema.commands import LONGEST_COMMAND_S, CommandRequest
from ..schema.refusals import Refusal
from ..schema.replies import ExecuteReply
from ..schema.requests import CallRequest
from .command import MOST_RUNNING, WorkspaceCommand
from .executor import WorkspaceExecutor
from .file_refusals import file_refusal
from .manager import Workspaces
from .pausing import Pausing
from .workspace import Workspace

_START_S = 90
_ABOUT_THE_DIRECTORY = (errno.ENOENT, errno.ENOTDIR, errno.EACCES, errno.ELOOP, errno.ENAMETOOLONG)


class _CommandRun(Run):
    """A command's place in the queue and the history. Its text stands for a run's code."""

    def __init__(
        self, context: RunContext, request: CommandRequest, principal: Principal, of: Workspace
    ) -> None:
        call = CallRequest.model_construct(code="", labels=request.labels)
        call = with_defaults(call, timeout_s=request.timeout_s, memory_mb=of.terms.memory_mb)
        super().__init__(context, admitted(context.graph, principal, call), principal, None, of.id)
        self._code = request.as_json


class CommandRunner:
    """The request path for commands, as `WorkspaceExecutor` is for calls."""

    def __init__(
        self,
        context: RunContext,
        workspaces: Workspaces,
        executor: WorkspaceExecutor,
        queue: Queue,
        pausing: Pausing,
    ) -> None:
        self._context, self._graph = context, context.graph
        self._workspaces, self._executor, self._queue = workspaces, executor, queue
        self._pausing = pausing
        self._tasks: set[asyncio.Task[None]] = set()

    async def run(self, id: str, request: CommandRequest, principal: Principal) -> ExecuteReply:
        """Run a command to its end. If this is cancelled, a foreground command is killed."""
        async with self.running(id, request, principal) as command:
            await command.wait()
            return command.reply()

    async def start(
        self, id: str, request: CommandRequest, principal: Principal
    ) -> WorkspaceCommand:
        """Start a background command, and return it."""
        async with self.running(id, request, principal) as command:
            return command

    @asynccontextmanager
    async def running(
        self, id: str, request: CommandRequest, principal: Principal
    ) -> AsyncIterator[WorkspaceCommand]:
        """Start a command for a block. One in the foreground is killed if the block ends first."""
        principal = current(self._graph, principal)
        workspace = self._workspaces.get(id, principal)
        if request.background and "timeout_s" not in request.model_fields_set:
            request = with_defaults(request, timeout_s=LONGEST_COMMAND_S)
        request = admitted(self._graph, principal, request)
        run = _CommandRun(self._context, request, principal, workspace)
        needs = ["Commands", "Terminals"] if request.pty else ["Commands"]
        routing = self._executor.routing_for(workspace, principal, needs)
        run.end_phase("plan_ms")
        with self._queue.join(principal.name) as ticket:
            self._pausing.require_room(workspace)
            await self._pausing.renew_for_command(workspace, request.timeout_s, request.background)
            async with workspace.access() as resident:
                command = await self._start(workspace, resident, request, run, routing, ticket)
                if not request.background:
                    async with _in_foreground(command, ticket):
                        yield command
        if request.background:
            yield command

    async def close(self) -> None:
        """Wait until the commands, whose workspaces have been closed, are on record."""
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def _start(
        self,
        workspace: Workspace,
        resident: Resident,
        request: CommandRequest,
        run: Run,
        routing: Routing,
        ticket: Ticket,
    ) -> WorkspaceCommand:
        """Wait for a turn and for memory, start the command, and follow it in a task of its own."""
        table, terms = workspace.commands, workspace.terms
        rung, losses = terms.rung, workspace.losses

        def begin_record() -> None:
            run.begin_attempt(
                routing, rung, workspace.snapshot, self._executor.environment_of(workspace)
            )

        def conclude(result: SandboxResult) -> ExecuteReply:
            begin_record()  # again, since packages may have been added while it ran
            result.snapshot, result.node = snapshot, workspace.node
            workspace.note_change()
            reply = run.record(rung, result)
            reply["state_lost"] = workspace.losses != losses
            return reply

        # Its claim on memory is given back once it has started, and the table reserves that.
        with run.memory, _counted_as_starting(workspace), ExitStack() as leaving:
            await run.wait_for_quota(workspace.quota_bytes)
            await run.take_turn(ticket)
            leaving.callback(run.leave_network)
            run.join_network(terms.owner, terms.policy, terms.snapshot_policy)
            job = run.job(workspace.blueprint)
            limits, snapshot = job.limits, workspace.snapshot
            variables = await _proxy_variables(resident, job)
            session = await resident.connect("command", limits.memory_bytes)
            begin_record()
            workspace.note_change()
            try:
                pid = await _spawn(session, request, limits, variables)
            except BaseException as failure:
                session.close()
                if not isinstance(failure, Refusal):  # it may have started, so it goes on record
                    conclude(SandboxResult("killed"))
                raise workspace.gone() if workspace.ending else failure from None
            command = WorkspaceCommand(run.id, request, limits, session, pid)
            table.add(command)
            leaving.pop_all()  # it has started, so `conclude` will leave the network
        run.started(command)
        task = asyncio.create_task(command.follow(request.stdin_bytes, conclude))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        task.add_done_callback(lambda _: _after_last_process(workspace))
        return command


def _after_last_process(workspace: Workspace) -> None:
    workspace.note_change()
    workspace.commands.tidy()


@contextmanager
def _counted_as_starting(workspace: Workspace) -> Iterator[None]:
    """Count a command against its workspace's limit while it starts, or refuse it."""
    table = workspace.commands
    if len(table.running()) + table.starting >= MOST_RUNNING:
        detail = f"The workspace has {MOST_RUNNING} commands running, which is the limit."
        raise Refusal("too_many_commands", detail, "Wait for one, or delete one.")
    table.starting += 1
    try:
        yield
    finally:
        table.starting -= 1


@asynccontextmanager
async def _in_foreground(command: WorkspaceCommand, ticket: Ticket) -> AsyncIterator[None]:
    """Kill the command if the block ends before it. A long one does not keep a core's turn.

    Commands wait for each other, as a client does for its server, so one must not shut another out.
    """
    timer = asyncio.get_running_loop().call_later(QUICK_S, ticket.sleeping, True)
    try:
        yield
    finally:
        timer.cancel()
        if command.is_running:
            command.cancel()


async def _proxy_variables(resident: Resident, job: Job) -> dict[str, str]:
    """Give the workspace the job's network access, if any, and return the proxy's variables."""
    try:
        return await resident.use_network(job.network) if job.network else {}
    except Declined as cause:
        detail = f"The command was not started: {cause}."
        raise Refusal("not_started", detail, "End what listens on that port.") from None


async def _spawn(
    session: Session, request: CommandRequest, limits: Limits, proxy_variables: dict[str, str]
) -> int:
    """Send the order to start a command, and return its process id."""
    terminal = request.terminal
    session.send(
        {
            "op": "spawn",
            "cwd": request.cwd,
            "env": request.env,
            "proxy_variables": proxy_variables,
            "timeout_s": limits.timeout_s,
            "has_input": bool(request.stdin_bytes) or request.keeps_stdin_open,
            "terminal": [terminal.rows, terminal.columns] if terminal else None,
        },
        request.as_json,
    )
    try:
        async with asyncio.timeout(_START_S):
            answer, _ = await session.receive()
    except (SessionLost, TimeoutError) as loss:
        raise NotStarted(str(loss) or "the workspace does not answer") from None
    if answer["op"] == "spawned":
        return answer["pid"]
    reason, number = answer.get("message", answer["op"]), answer.get("errno")
    if number in _ABOUT_THE_DIRECTORY:
        raise file_refusal(request.cwd, number, f"it is the `cwd`: {reason}")
    detail = f"The command was not started: {reason}."
    raise Refusal("not_started", detail, "End other commands of the workspace, and try again.")
