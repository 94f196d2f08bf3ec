"""One command in a workspace, from its start until it is forgotten, and a workspace's table."""

import asyncio
import errno
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime

from ...sandboxes.guest.system.core_waits import longest_wait_s
from ...sandboxes.guest.system.messages.sessions import CommandEndedFrame, FromSession
from ...sandboxes.protocol import Limits, SandboxResult
from ...sandboxes.verdicts import judge
from ...sandboxes.workspaces import Session, SessionLost
from ..schema.commands import CommandReply, CommandRequest, TerminalSize
from ..schema.refusals import Refusal
from ..schema.replies import ExecuteReply, output_fields
from .command_output import STREAMS, Follower, KeptOutput

MOST_RUNNING = 64

_MOST_ENDED = 100
# The output that a workspace's ended commands may keep, as a multiple of one stream's limit.
_KEPT_STREAMS = 4
_KEPT_WHILE_PAUSED = 128 << 10
_INPUT_PIECE = 1 << 18
_LONGEST_SHOWN = 10_000  # characters of a command, in its description
# A supervisor enforces the deadline. This is for one that has stopped answering.
_GRACE_S = 20
# A background command that has filled its buffer, and that no one reads, must not load the service.
_UNREAD_PAUSE_S = 0.02


class WorkspaceCommand:
    """The service's end of one command's session."""

    def __init__(
        self, id: str, request: CommandRequest, limits: Limits, session: Session, pid: int
    ) -> None:
        self.id, self.pid = id, pid
        self.command = _shortened(request.command)
        self.is_background, self.has_terminal = request.background, bool(request.pty)
        self.output = KeptOutput(limits.output_bytes, keeps_latest=request.background)
        self.limits = limits
        self.started_at = time.time()
        self.has_processes = True  # its own, or any that it left running
        self._session = session
        self._reply: ExecuteReply | None = None  # without the output
        self._has_ended = asyncio.Event()
        self._has_no_processes = asyncio.Event()
        self._followers: set[Follower] = set()
        self._owes_credit = False
        self._takes_input = request.keeps_stdin_open
        self._input_lock = asyncio.Lock()
        self._input_taken = asyncio.Event()
        self._end_reason: str | None = None

    async def follow(self, stdin: bytes, conclude: Callable[[SandboxResult], ExecuteReply]) -> None:
        """Feed it and take its output until it ends, and then wait for what it left running."""
        feeding = None
        if stdin or (self.has_terminal and not self._takes_input):
            feeding = asyncio.create_task(self._feed(stdin, then_close=not self._takes_input))
        began = time.perf_counter()
        result, has_survivors = SandboxResult("killed"), False
        try:
            result, has_survivors = await self._take_output()
        finally:
            if feeding:
                feeding.cancel()
            self.has_processes = has_survivors
            result.run_ms = (time.perf_counter() - began) * 1000
            self._reply = conclude(result)
            self._has_ended.set()
            self._input_taken.set()
            for follower in self._followers:
                follower.add(None)
        try:
            with suppress(SessionLost):  # by which its supervisor says that the last has gone
                while has_survivors:
                    await self._session.receive()
        finally:
            self._session.close()
            self.has_processes = False
            self._has_no_processes.set()

    @property
    def is_running(self) -> bool:
        """Whether its own process has yet to end."""
        return self._reply is None

    async def wait(self, within_s: float | None = None) -> None:
        """Wait until it has ended, or for this long."""
        with suppress(TimeoutError):
            async with asyncio.timeout(within_s):
                await self._has_ended.wait()

    def reply(self) -> ExecuteReply:
        """Return how it ended, with its output."""
        assert self._reply
        return self._reply | self._output_fields()  # type: ignore[return-value]

    def describe(self, with_output: bool = False) -> CommandReply:
        """Return the API's description of the command."""
        started_at = datetime.fromtimestamp(self.started_at, UTC)
        described: CommandReply = {
            "id": self.id,
            "command": self.command,
            "pid": self.pid,
            "state": "ended" if self._reply else "running",
            "background": self.is_background,
            "pty": self.has_terminal,
            "started_at": started_at.strftime("%Y-%m-%dT%H:%M:%SZ"),
            "status": self._reply["status"] if self._reply else None,
            "exit_code": self._reply["exit_code"] if self._reply else None,
        }
        if with_output:
            described |= {**(self._reply or {}), **self._output_fields()}  # type: ignore[arg-type]
        return described

    @contextmanager
    def following(self) -> Iterator[Follower]:
        """Yield a follower that gets the output that is kept, and then all that comes."""
        follower = Follower(self._give_credit)
        for name, kept in self.output.streams.items():
            for start in range(0, len(kept), _INPUT_PIECE):
                follower.add((name, bytes(kept[start : start + _INPUT_PIECE])))
        if self._reply:
            follower.add(None)
        self._followers.add(follower)
        try:
            yield follower
        finally:
            self._followers.remove(follower)
            self._give_credit()

    async def write(self, data: bytes, then_close: bool = False) -> None:
        """Add to its standard input, and wait until that has taken it."""
        self._require_running()
        if not self._takes_input:
            detail = f"The standard input of command {self.id} is closed."
            raise Refusal("command_closed", detail, "Start it with `open_stdin`.")
        # A terminal's input stays open, since its end is only a key.
        self._takes_input = self.has_terminal or not then_close
        await asyncio.shield(self._feed(data, then_close))

    def signal(self, name: str) -> None:
        """Send a signal to its process group."""
        self._require_running()
        self._session.send({"op": "signal", "name": name})

    def resize(self, size: TerminalSize) -> None:
        """Set the size of its terminal."""
        self._require_running()
        if not self.has_terminal:
            detail = f"Command {self.id} has no terminal."
            raise Refusal("command_closed", detail, "Start it with `pty`.")
        self._session.send({"op": "resize", "rows": size.rows, "columns": size.columns})

    def pause(self) -> None:
        """Do nothing. A command's followers set its pace, and not the run that records it."""

    resume = pause

    def cancel(self) -> None:
        """Have its whole tree killed, with what it left running if it has ended."""
        self._session.send({"op": "stop"})

    async def kill(self) -> None:
        """Do as `cancel`, and wait until all its processes have gone."""
        self.cancel()
        try:
            await asyncio.wait_for(self._has_no_processes.wait(), _GRACE_S)
        except TimeoutError:
            self.end("it was deleted")
            await self._has_no_processes.wait()

    def end(self, reason: str) -> None:
        """Close its session, on which its supervisor kills its whole tree."""
        self._end_reason = self._end_reason or reason
        self._session.close(reason)

    async def _take_output(self) -> tuple[SandboxResult, bool]:
        """Take frames until its end. Returns its result, and whether it left any process."""
        timeout_s = self.limits.timeout_s
        try:
            async with asyncio.timeout(timeout_s + longest_wait_s(timeout_s) + _GRACE_S):
                while True:
                    message, blob = await self._session.receive()
                    if message["op"] == "finished":
                        return self._result(message), message["has_survivors"]
                    self._handle_frame(message, blob)
        except SessionLost as loss:
            error = {"type": "CommandEnded", "message": self._end_reason or str(loss)}
            return SandboxResult("killed", -9, error=error | {"traceback": ""}), False
        except TimeoutError:
            self._session.close()
            status, error = judge("time", None, self.limits)
            return SandboxResult(status, error=error), False

    def _handle_frame(self, message: FromSession, blob: bytes) -> None:
        if message["op"] == "more":
            self._input_taken.set()
        elif message["op"] == "printed":
            split = message["stdout_bytes"]
            for name, data in zip(STREAMS, (blob[:split], blob[split:]), strict=True):
                if data:
                    self._take(name, data)
            self._owes_credit = True
            if self.is_background and self.output.overflowed and not self._followers:
                asyncio.get_running_loop().call_later(_UNREAD_PAUSE_S, self._give_credit)
            else:
                self._give_credit()
        else:
            raise SessionLost(f"its supervisor failed: {message.get('message', message['op'])}")

    def _take(self, stream: str, data: bytes) -> None:
        """Keep output and pass it on. What no one will ever read is no longer sent."""
        self.output.add(stream, data)
        for follower in self._followers:
            follower.add((stream, data))
        if stream in self.output.overflowed and not (self.is_background or self._followers):
            self._session.send({"op": "discard_stdout" if stream == "stdout" else "discard_stderr"})

    def _give_credit(self) -> None:
        """Let the supervisor send more output, unless a follower is behind."""
        if self._owes_credit and not any(each.is_behind for each in self._followers):
            self._owes_credit = False
            self._session.send({"op": "more"})

    async def _feed(self, data: bytes, then_close: bool) -> None:
        """Send input piece by piece, each once the one before has been taken."""
        pieces = [data[start : start + _INPUT_PIECE] for start in range(0, len(data), _INPUT_PIECE)]
        async with self._input_lock:
            for piece in [*pieces, b""] if then_close else pieces:
                if self._reply:
                    return
                self._input_taken.clear()
                self._session.send({"op": "piece" if piece else "end_of_data"}, piece)
                await self._input_taken.wait()

    def _result(self, ended: CommandEndedFrame) -> SandboxResult:
        status, error = judge(ended["ending"], ended["exit_code"], self.limits)
        if number := ended["exec_errno"]:
            program = self.command if isinstance(self.command, str) else self.command[0]
            reason = "no such program" if number == errno.ENOENT else os.strerror(number)
            kind = type(OSError(number, "")).__name__
            error = {"type": kind, "message": f"{program!r}: {reason}", "traceback": ""}
        return SandboxResult(
            status,
            ended["exit_code"],
            error=error,
            completed=status in ("ok", "error") and not error,
            cpu_ms=ended["cpu_ms"],
            peak_memory_bytes=ended["peak_memory_bytes"],
        )

    def _output_fields(self) -> dict[str, str | bool]:
        streams = self.output.streams
        truncated = bool(self.output.overflowed)
        return {**output_fields(streams["stdout"], streams["stderr"]), "truncated": truncated}

    def _require_running(self) -> None:
        if self._reply:
            detail = f"Command {self.id} has ended."
            raise Refusal("command_closed", detail, "Read its result, or start another.")


class CommandTable:
    """A workspace's commands: those that have processes, and the latest background ones."""

    def __init__(self) -> None:
        self.starting = 0
        self._commands: dict[str, WorkspaceCommand] = {}

    def all(self) -> list[WorkspaceCommand]:
        """Return every command that is remembered, oldest first."""
        return list(self._commands.values())

    def running(self) -> list[WorkspaceCommand]:
        """Return the commands that are running, or that have left a process running."""
        return [each for each in self._commands.values() if each.has_processes]

    @property
    def reserved_bytes(self) -> int:
        """The memory that its running commands may take, which is the workspace's limit."""
        return max((each.limits.memory_bytes for each in self.running()), default=0)

    @property
    def output_bytes(self) -> int:
        """The service's memory that their output takes."""
        return sum(each.output.size for each in self._commands.values())

    def get(self, id: str) -> WorkspaceCommand:
        """Return a command, or refuse if it is unknown."""
        if id not in self._commands:
            detail = f"The workspace has no command {id[:100]!r}."
            raise Refusal("unknown_command", detail, "GET /workspaces/{id}/commands lists them.")
        return self._commands[id]

    def add(self, command: WorkspaceCommand) -> None:
        """Add a command that has just started."""
        self._commands[command.id] = command

    def tidy(self) -> None:
        """Forget ended commands: foreground ones at once, and others when there are too many."""
        ended = [each for each in self._commands.values() if not each.has_processes]
        kept = [each for each in ended if each.is_background][-_MOST_ENDED:]
        for command in set(ended).difference(kept):
            del self._commands[command.id]
        if kept:
            _cut_output(kept, _KEPT_STREAMS * kept[-1].limits.output_bytes)

    def shrink(self) -> None:
        """Keep only the end of the latest output, as the workspace is paused."""
        _cut_output([each for each in self.all() if each.is_background], _KEPT_WHILE_PAUSED)

    def end_all(self, reason: str) -> None:
        """End every command, for a reason that each one's result gives."""
        for command in self.running():
            command.end(reason)


def _cut_output(commands: list[WorkspaceCommand], room_bytes: int) -> None:
    """Fit these commands' output in this much room, from which the later ones take first."""
    for command in reversed(commands):
        if command.output.size > room_bytes:
            command.output.cut_to(room_bytes // len(STREAMS))
        room_bytes -= command.output.size


def _shortened(command: str | list[str]) -> str | list[str]:
    """Return a command as it is shown, with the end of a very long one left out."""
    if sum(map(len, [command] if isinstance(command, str) else command)) <= _LONGEST_SHOWN:
        return command
    text = command if isinstance(command, str) else " ".join(command)
    return f"{text[:_LONGEST_SHOWN]} …"
