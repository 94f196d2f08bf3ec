"""`warmgraph workspace …`: opening and closing workspaces, and running commands in them."""

import os
import sys
import threading
from contextlib import suppress
from typing import Annotated

from typer import Argument, Exit, Option, Typer

from ....client import Command, Output, Result, Stream, WarmgraphError, Workspace
from ....client.commands import CommandFields, Program
from .. import flags, terminal
from ..connect import attached, service_for_workspaces
from ..exits import INTERRUPTED, reader_has_gone
from ..flags import AsJson, StateDir, WorkspaceId
from ..inputs import source_of
from ..outcome import exit_code, report, write_output
from ..printing import print_json, print_table
from . import workspace_files
from .runs import Code, Source

app = Typer(help="Open workspaces, run commands in them, and copy files.", no_args_is_help=True)

Cwd = Annotated[str | None, Option(help="The directory. Default: the work directory.")]
CommandId = Annotated[str, Argument(metavar="COMMAND_ID")]

_PIECE = 1 << 18


@app.command("open")
def open_workspace(
    env: flags.Env = None,
    imports: flags.Imports = None,
    packages: flags.Packages = None,
    snapshot: flags.SnapshotRef = None,
    policy: flags.Policy = None,
    requires: flags.Requires = None,
    rung: flags.Rung = None,
    memory_mb: flags.MemoryMb = None,
    idle_timeout_s: Annotated[
        float | None, Option(callback=flags.finite, help="Pause it after this. Default: 1800.")
    ] = None,
    retention_s: Annotated[
        float | None,
        Option(callback=flags.finite, help="Keep it paused for this. Default: 7 days."),
    ] = None,
    state_dir: StateDir = None,
) -> None:
    """Open a workspace, and print its id."""
    with service_for_workspaces(state_dir) as client:
        workspace = client.workspace(
            env=flags.pairs(env, "--env"),
            imports=imports,
            packages=packages,
            snapshot=snapshot,
            policy=policy,
            requires=requires,
            rung=rung,
            memory_mb=memory_mb,
            idle_timeout_s=idle_timeout_s,
            retention_s=retention_s,
        )
    print(workspace.id)


@app.command("list")
def list_workspaces(as_json: AsJson = False, state_dir: StateDir = None) -> None:
    """List the workspaces."""
    with service_for_workspaces(state_dir) as client:
        found = client.workspaces()
    if as_json:
        return print_json(found)
    rows = []
    for each in found:
        state = "busy" if each["busy"] else each["state"]
        memory_mb = str(each["memory_bytes"] >> 20)
        rows.append([each["id"], each["owner"], state, each["rung"], memory_mb])
    print_table(("id", "owner", "state", "rung", "MiB"), rows)


@app.command()
def show(id: WorkspaceId, state_dir: StateDir = None) -> None:
    """Describe a workspace, as JSON."""
    with attached(id, state_dir) as workspace:
        print_json(workspace.info())


@app.command()
def delete(id: WorkspaceId, state_dir: StateDir = None) -> None:
    """Delete a workspace, with its files."""
    with attached(id, state_dir) as workspace:
        workspace.close()


@app.command()
def pause(id: WorkspaceId, state_dir: StateDir = None) -> None:
    """Save a workspace to disk, and end its processes. Its next use wakes it."""
    with attached(id, state_dir) as workspace:
        workspace.pause()


@app.command()
def rollback(
    id: WorkspaceId,
    snapshot: Annotated[str, Argument(help="A branch point: `show` gives the latest.")],
    state_dir: StateDir = None,
) -> None:
    """Take a workspace back to the variables and files of a branch point."""
    with attached(id, state_dir) as workspace:
        workspace.rollback(snapshot)


@app.command()
def branch(
    id: WorkspaceId,
    count: Annotated[int, Option(help="How many branches.")] = 1,
    allow_dropping: Annotated[
        bool, Option("--allow-dropping", help="Accept a copy that lacks some variables.")
    ] = False,
    state_dir: StateDir = None,
) -> None:
    """Branch a workspace, and print the id of each branch."""
    with attached(id, state_dir) as workspace:
        branches = workspace.branch(count, allow_dropping=allow_dropping)
        for each in branches:
            print(each.id)
        if branches.method == "copy":
            dropped = f" Dropped: {', '.join(branches.dropped)}." if branches.dropped else ""
            print(f"These are copies, since {branches.reason}.{dropped}", file=sys.stderr)


@app.command()
def call(
    id: WorkspaceId,
    file: Source = None,
    code: Code = None,
    language: flags.LanguageName = None,
    timeout_s: flags.Timeout = None,
    state_dir: StateDir = None,
) -> None:
    """Run Python in a workspace's interpreter, with the variables that earlier calls left."""
    source = source_of(file, code)
    with attached(id, state_dir) as workspace:
        result = _relay(workspace.stream(source, language=language, timeout_s=timeout_s))
    if result.result is not None:
        print(result.result)
    _finish(result)


@app.command()
def run(
    id: WorkspaceId,
    command: Annotated[list[str], Argument(help="One string for bash, or `-- PROGRAM ARG…`.")],
    cwd: Cwd = None,
    env: flags.Env = None,
    timeout_s: Annotated[
        float | None,
        Option("--timeout-s", "--timeout", callback=flags.finite, help="Default: an hour."),
    ] = None,
    background: Annotated[bool, Option("--background", help="Print its id, and leave it.")] = False,
    state_dir: StateDir = None,
) -> None:
    """Run a command in a workspace, with our standard streams, and exit as it does."""
    has_input = sys.stdin is not None and not sys.stdin.isatty()
    with attached(id, state_dir) as workspace:
        program = command[0] if len(command) == 1 else command
        fields: CommandFields = {
            "cwd": cwd,
            "env": flags.pairs(env, "--env"),
            "timeout_s": timeout_s,
        }
        if background:
            return print(workspace.run(program, background=True, **fields).id)
        result = _run_in_foreground(workspace, program, {**fields, "open_stdin": has_input})
    _finish(result, is_streamed=True)


@app.command()
def shell(id: WorkspaceId, cwd: Cwd = None, state_dir: StateDir = None) -> None:
    """Open an interactive bash in a workspace. What is piped in is run as a script."""
    with attached(id, state_dir) as workspace:
        if not terminal.is_interactive():
            result = _run_in_foreground(workspace, ["bash"], {"cwd": cwd, "open_stdin": True})
        else:
            rows, columns = terminal.size()
            fields: CommandFields = {
                "cwd": cwd,
                "env": {"TERM": os.environ.get("TERM", "xterm")},
                "pty": {"rows": rows, "columns": columns},
                "open_stdin": True,
            }
            with terminal.raw():
                result = _run_in_foreground(workspace, ["bash", "-i"], fields)
    _finish(result, is_streamed=True)


@app.command()
def ps(id: WorkspaceId, as_json: AsJson = False, state_dir: StateDir = None) -> None:
    """List a workspace's commands."""
    with attached(id, state_dir) as workspace:
        found = workspace.commands()
    if as_json:
        return print_json(found)
    rows = (
        (each["id"], str(each["pid"]), each["status"] or "running", _as_text(each["command"]))
        for each in found
    )
    print_table(("id", "pid", "status", "command"), rows)


@app.command()
def logs(
    id: WorkspaceId,
    command_id: CommandId,
    follow: Annotated[bool, Option("--follow", "-f", help="Go on until it ends.")] = False,
    state_dir: StateDir = None,
) -> None:
    """Print a command's output so far."""
    with attached(id, state_dir) as workspace:
        command = workspace.command(command_id)
        if follow:
            _finish(_relay(command.stream()), is_streamed=True)
        so_far = Result.from_reply({**command.info(), "status": "ok"})
    write_output("stdout", so_far.stdout_bytes)
    write_output("stderr", so_far.stderr_bytes)


@app.command()
def kill(
    id: WorkspaceId,
    command_id: CommandId,
    signal: Annotated[str | None, Option(help="Only send this signal, such as TERM.")] = None,
    state_dir: StateDir = None,
) -> None:
    """Kill a command and all that it started."""
    with attached(id, state_dir) as workspace:
        if signal:
            workspace.command(command_id).signal(signal)
        else:
            workspace.command(command_id).kill()


for _command in workspace_files.COMMANDS:
    app.command()(_command)


def _run_in_foreground(workspace: Workspace, program: Program, fields: CommandFields) -> Result:
    """Run a command with our standard streams until it ends. If we stop first, kill it.

    It is a background command, so that the workspace can be paused or branched while it waits.
    """
    started: list[Command] = []

    def on_start(command: Command) -> None:
        started.append(command)
        if fields.get("open_stdin"):
            threading.Thread(target=_send_input, args=[command], daemon=True).start()
        if fields.get("pty"):
            terminal.report_resizes(command.resize)

    events = workspace.stream_command(program, background=True, on_start=on_start, **fields)
    try:
        with terminal.exiting_on_hang_up():
            return _relay(events)
    except BaseException:
        with suppress(WarmgraphError):
            for command in started:
                command.kill()
        raise


def _send_input(command: Command) -> None:
    with suppress(WarmgraphError, OSError, RuntimeError):  # it has ended, or we are ending
        while data := os.read(0, _PIECE):
            command.send(data)
        command.close_stdin()


def _relay(events: Stream) -> Result:
    """Write output as it comes, and return the result."""
    try:
        with events:
            while isinstance(event := next(events), Output):
                write_output(event.stream, event.data)
    except KeyboardInterrupt:
        raise Exit(INTERRUPTED) from None
    except BrokenPipeError:
        raise Exit(reader_has_gone()) from None
    return event


def _finish(result: Result, is_streamed: bool = False) -> None:
    """Report what the output does not show, and exit as the code or command did."""
    report({**result.raw, "truncated": result.truncated and not is_streamed})
    raise Exit(exit_code(result.raw))


def _as_text(command: str | list[str]) -> str:
    return command if isinstance(command, str) else " ".join(command)
