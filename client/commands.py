"""A workspace's commands, with and without asyncio."""

from collections.abc import Callable, Mapping, Sequence
from signal import Signals
from typing import Literal, TypedDict, Unpack, overload

from .results import Result
from .streams import AsyncStream, Stream
from .transport import AsyncTransport, Listener, Transport
from .wire import commands
from .wire.calls import Json

Program = str | Sequence[str]
"""A string for bash, or a program and its arguments."""

_LONGEST_WAIT_S = 3600


class CommandFields(TypedDict, total=False):
    """The fields of a command. One that is absent or None takes the service's default."""

    cwd: str | None
    env: Mapping[str, str] | None
    stdin: str | bytes | None
    open_stdin: bool | None
    timeout_s: float | None
    pty: bool | Mapping[str, int] | None
    labels: Mapping[str, str] | None


class Command:
    """A command that has been started. `pid` is its process id within the workspace."""

    def __init__(self, transport: Transport, workspace: str, described: Json) -> None:
        self._transport, self._workspace = transport, workspace
        self.id: str = described["id"]
        self.pid: int = described["pid"]

    def info(self) -> Json:
        """Return its `state`, which is "running" or "ended", and its output so far."""
        return self._transport.send(commands.describe(self._workspace, self.id))

    def wait(self, timeout_s: float | None = None) -> Result:
        """Wait for it to end, and return how. After `timeout_s`, raise TimeoutError."""
        call = commands.describe(self._workspace, self.id, _one_wait_s(timeout_s))
        while (result := _result_of(self._transport.send(call), timeout_s)) is None:
            pass
        return result

    def stream(self) -> Stream:
        """Return an iterator over its output so far, all that follows, and last its `Result`.

        Leaving the loop leaves a background command running. `cancel` kills it.
        """
        return self._transport.stream_command({"id": self.id}, self._workspace)

    def send(self, data: str | bytes) -> None:
        """Add to its standard input, and wait until it has taken that. It needs `open_stdin`."""
        self._transport.send(commands.send_input(self._workspace, self.id, data, close=False))

    def close_stdin(self) -> None:
        """End its standard input. In a terminal, this types Ctrl-D."""
        self._transport.send(commands.send_input(self._workspace, self.id, b"", close=True))

    def signal(self, signal: str | Signals) -> None:
        """Send a signal, such as "SIGINT", to its process group."""
        self._transport.send(commands.signal(self._workspace, self.id, _name_of(signal)))

    def resize(self, rows: int, columns: int) -> None:
        """Set the size of its terminal."""
        self._transport.send(commands.resize(self._workspace, self.id, rows, columns))

    def kill(self) -> None:
        """Kill it and all that it started, and wait until they have gone."""
        self._transport.send(commands.kill(self._workspace, self.id))

    def __repr__(self) -> str:
        return f"<Command {self.id}>"


class AsyncCommand:
    """`Command` for asyncio, with the same methods."""

    def __init__(self, transport: AsyncTransport, workspace: str, described: Json) -> None:
        self._transport, self._workspace = transport, workspace
        self.id: str = described["id"]
        self.pid: int = described["pid"]

    async def info(self) -> Json:
        """Return its `state`, and its output so far."""
        return await self._transport.send(commands.describe(self._workspace, self.id))

    async def wait(self, timeout_s: float | None = None) -> Result:
        """Wait for it to end, and return how. After `timeout_s`, raise TimeoutError."""
        call = commands.describe(self._workspace, self.id, _one_wait_s(timeout_s))
        while (result := _result_of(await self._transport.send(call), timeout_s)) is None:
            pass
        return result

    def stream(self) -> AsyncStream:
        """Return an async iterator over its output, and last its `Result`."""
        return self._transport.stream_command({"id": self.id}, self._workspace)

    async def send(self, data: str | bytes) -> None:
        """Add to its standard input, and wait until it has taken that."""
        await self._transport.send(commands.send_input(self._workspace, self.id, data, close=False))

    async def close_stdin(self) -> None:
        """End its standard input."""
        await self._transport.send(commands.send_input(self._workspace, self.id, b"", close=True))

    async def signal(self, signal: str | Signals) -> None:
        """Send a signal to its process group."""
        await self._transport.send(commands.signal(self._workspace, self.id, _name_of(signal)))

    async def resize(self, rows: int, columns: int) -> None:
        """Set the size of its terminal."""
        await self._transport.send(commands.resize(self._workspace, self.id, rows, columns))

    async def kill(self) -> None:
        """Kill it and all that it started."""
        await self._transport.send(commands.kill(self._workspace, self.id))

    def __repr__(self) -> str:
        return f"<AsyncCommand {self.id}>"


class CommandMethods:
    """The methods of `Workspace` that run commands."""

    id: str
    _transport: Transport

    @overload
    def run(
        self,
        command: Program,
        *,
        background: Literal[False] = False,
        on_stdout: Listener | None = None,
        on_stderr: Listener | None = None,
        **fields: Unpack[CommandFields],
    ) -> Result: ...

    @overload
    def run(
        self, command: Program, *, background: Literal[True], **fields: Unpack[CommandFields]
    ) -> Command: ...

    def run(
        self,
        command: Program,
        *,
        background: bool = False,
        on_stdout: Listener | None = None,
        on_stderr: Listener | None = None,
        **fields: Unpack[CommandFields],
    ) -> Result | Command:
        """Run a string with bash, or a program with its arguments, and return how it ended.

        It runs on the workspace's files and under its limits, beside calls and other commands.

        Args:
            background: Return a `Command` as soon as it has started.
            on_stdout, on_stderr: Called with text as it is written.
            cwd: Its directory. By default, the work directory.
            env: Variables to add to the workspace's.
            stdin: Text or bytes for standard input.
            open_stdin: Keep its input open for `Command.send`.
            timeout_s: When its whole tree is killed. Default: 30 s; in the background, an hour.
            pty: True, or `{"rows": …, "columns": …}`, for a terminal. All output is then `stdout`.
            labels: Strings to keep with its record in the graph.
        """
        body = {"command": command, **fields}
        if background:
            _refuse_listeners(on_stdout, on_stderr)
            described = self._transport.send(commands.start(self.id, body))
            return Command(self._transport, self.id, described)
        if on_stdout is None and on_stderr is None:
            return self._transport.send(commands.run(self.id, body))
        events = self._transport.stream_command(body, self.id)
        return self._transport.listen(events, on_stdout, on_stderr)

    def stream_command(
        self,
        command: Program,
        *,
        background: bool = False,
        on_start: Callable[[Command], object] | None = None,
        **fields: Unpack[CommandFields],
    ) -> Stream:
        """Return an iterator over a new command: all of its `Output`, and last the `Result`.

        Leaving the loop kills the command, unless it is in the `background`. `on_start` is given
        its `Command`, by which to send input and signals.
        """
        body = {"command": command, "background": background, **fields}
        hook = on_start and (lambda frame: on_start(Command(self._transport, self.id, frame)))
        return self._transport.stream_command(body, self.id, hook)

    def commands(self) -> list[Json]:
        """Describe the commands that are running, and the latest background ones."""
        return self._transport.send(commands.listing(self.id))

    def command(self, id: str) -> Command:
        """Return the command with this id, which any client may have started."""
        described = self._transport.send(commands.describe(self.id, id))
        return Command(self._transport, self.id, described)


class AsyncCommandMethods:
    """The methods of `AsyncWorkspace` that run commands."""

    id: str
    _transport: AsyncTransport

    @overload
    async def run(
        self,
        command: Program,
        *,
        background: Literal[False] = False,
        on_stdout: Listener | None = None,
        on_stderr: Listener | None = None,
        **fields: Unpack[CommandFields],
    ) -> Result: ...

    @overload
    async def run(
        self, command: Program, *, background: Literal[True], **fields: Unpack[CommandFields]
    ) -> AsyncCommand: ...

    async def run(
        self,
        command: Program,
        *,
        background: bool = False,
        on_stdout: Listener | None = None,
        on_stderr: Listener | None = None,
        **fields: Unpack[CommandFields],
    ) -> Result | AsyncCommand:
        """Run a command, as `Workspace.run` does. Cancelling kills one in the foreground."""
        body = {"command": command, **fields}
        if background:
            _refuse_listeners(on_stdout, on_stderr)
            described = await self._transport.send(commands.start(self.id, body))
            return AsyncCommand(self._transport, self.id, described)
        if on_stdout is None and on_stderr is None:
            return await self._transport.send(commands.run(self.id, body))
        events = self._transport.stream_command(body, self.id)
        return await self._transport.listen(events, on_stdout, on_stderr)

    def stream_command(
        self,
        command: Program,
        *,
        background: bool = False,
        on_start: Callable[[AsyncCommand], object] | None = None,
        **fields: Unpack[CommandFields],
    ) -> AsyncStream:
        """Return an async iterator over a new command. `on_start` is a plain function."""
        body = {"command": command, "background": background, **fields}
        hook = on_start and (lambda frame: on_start(AsyncCommand(self._transport, self.id, frame)))
        return self._transport.stream_command(body, self.id, hook)

    async def commands(self) -> list[Json]:
        """Describe the commands that are running, and the latest background ones."""
        return await self._transport.send(commands.listing(self.id))

    async def command(self, id: str) -> AsyncCommand:
        """Return the command with this id."""
        described = await self._transport.send(commands.describe(self.id, id))
        return AsyncCommand(self._transport, self.id, described)


def _refuse_listeners(*listeners: Listener | None) -> None:
    if any(listeners):
        raise TypeError("A background command takes no listener. Iterate over its `stream()`.")


def _name_of(signal: str | int) -> str:
    return signal if isinstance(signal, str) else Signals(signal).name


def _one_wait_s(timeout_s: float | None) -> float:
    return _LONGEST_WAIT_S if timeout_s is None else min(timeout_s, _LONGEST_WAIT_S)


def _result_of(described: Json, timeout_s: float | None) -> Result | None:
    """Return an ended command's result, or None if it is to be waited for again."""
    if described["state"] == "ended":
        return Result.from_reply(described)
    if timeout_s is not None:
        raise TimeoutError(f"Command {described['id']} is still running after {timeout_s:g} s.")
    return None
