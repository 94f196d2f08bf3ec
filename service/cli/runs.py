"""`warmgraph run` and `warmgraph plan`."""

import os
import re
import select
import signal
import stat
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, NoReturn

from typer import Argument, Exit, Option

from ...client import Output, Result, Stream, WarmgraphError
from . import flags
from .common import (
    FAILED,
    AsJson,
    StateDir,
    any_service,
    print_json,
    printable,
    progress,
    read_bytes,
    reader_has_gone,
)
from .saving import save_file, save_pictures

Source = Annotated[str | None, Argument(metavar="FILE", help="A script, or - for standard input.")]
Code = Annotated[str | None, Option("-c", metavar="CODE", help="The code itself.")]

_TIMED_OUT = 124  # as timeout(1) has it
_CODING = re.compile(rb"(?:.*\n)?.*coding[:=]")
_STDIN_PATIENCE_S = 0.05


def run(
    file: Source = None,
    code: Code = None,
    stdin: Annotated[str | None, Option(help="Text, in place of our own standard input.")] = None,
    inputs: flags.Inputs = None,
    env: flags.Env = None,
    files: flags.Files = None,
    fetch: Annotated[list[str] | None, Option(help="Save the files that match, here.")] = None,
    pictures: Annotated[Path, Option(metavar="DIR", help="Where to save pictures.")] = Path(),
    imports: flags.Imports = None,
    packages: flags.Packages = None,
    callbacks: flags.Callbacks = None,
    snapshot: flags.SnapshotRef = None,
    policy: flags.Policy = None,
    requires: flags.Requires = None,
    rung: flags.Rung = None,
    timeout_s: flags.Timeout = None,
    cpu_limit_s: flags.CpuLimit = None,
    memory_mb: flags.MemoryMb = None,
    labels: flags.Labels = None,
    as_json: AsJson = False,
    state_dir: StateDir = None,
    helpers: flags.Helpers = None,
    allow_unconfined: flags.Unconfined = False,
) -> None:
    """Run a script in the sandbox, with the same output and exit code as `python` gives."""
    try:
        source, fields = _source(file, code), flags.request_fields(locals())
        if stdin is None and file != "-":
            modules = (text for name, text in fields["files"].items() if name.endswith(".py"))
            texts = [source, *(text.decode(errors="replace") for text in modules)]
            fields["stdin"] = _piped_input("\n".join(texts))
        else:
            fields["stdin"] = stdin
        with (
            any_service(state_dir, helpers=helpers, allow_unconfined=allow_unconfined) as client,
            ExitStack() as waiting,
        ):
            if packages:
                waiting.enter_context(progress(f"Installing {', '.join(packages)}, then running"))
            if as_json:
                result = client.execute(source, **fields)
            else:
                result = _relay(client.stream(source, **fields), waiting)
    except KeyboardInterrupt:  # closing the connection has ended the run
        raise Exit(128 + signal.SIGINT) from None
    except BrokenPipeError:
        raise reader_has_gone() from None
    if as_json:
        print_json(result.raw)
    else:
        _report(result, pictures)
    _exit_as(result)


def plan(
    file: Source = None,
    code: Code = None,
    imports: flags.Imports = None,
    packages: flags.Packages = None,
    callbacks: flags.Callbacks = None,
    snapshot: flags.SnapshotRef = None,
    policy: flags.Policy = None,
    requires: flags.Requires = None,
    rung: flags.Rung = None,
    as_json: AsJson = False,
    state_dir: StateDir = None,
    helpers: flags.Helpers = None,
    allow_unconfined: flags.Unconfined = False,
) -> None:
    """Say where a script would run, and why not elsewhere."""
    source, fields = _source(file, code), flags.request_fields(locals())
    with any_service(state_dir, helpers=helpers, allow_unconfined=allow_unconfined) as client:
        answer = client.plan(source, **fields)
        if as_json:
            return print_json(answer)
        id = answer["snapshot"]
        name = id and client.snapshot(id)["name"]
    print(f"rung:     {answer['rung']}")
    print(f"snapshot: {printable(f'{name} ({id})' if name else id or 'a new package layer')}")
    print(f"imports:  {', '.join(answer['imports']) or 'none'}")
    for step in answer["chain"]:
        print(f"capable:  {step['rung']} (score {step['score']:g})")
    for rejection in answer["rejected"]:
        print(f"rejected: {rejection['rung']}. {rejection['reason']}")


def _source(file: str | None, code: str | None) -> str:
    if (file is None) == (code is None):
        raise WarmgraphError("Which code?", "Give one of FILE, - or -c CODE.")
    if file is None:
        return code or ""
    source = read_bytes(file)
    # Escaped bytes reach main.py as they are, so the guest reads them exactly as `python` would.
    return source.decode("ascii" if _CODING.match(source) else "utf-8", "surrogateescape")


def _piped_input(source: str) -> bytes | None:
    """It is sent whole, ahead of the run. A silent pipe is awaited only if the code may read it."""
    if sys.stdin is None or sys.stdin.isatty():
        return None
    may_read = re.search(r"input|stdin|\(\s*0\b|subprocess|system|popen", source)
    if may_read:
        return read_bytes("-")
    if stat.S_ISREG(os.fstat(0).st_mode):
        # Left unread, as `python` would leave it for the next turn of a shell's `while read`.
        position = os.lseek(0, 0, os.SEEK_CUR)
        content = read_bytes("-")
        os.lseek(0, position, os.SEEK_SET)
        return content
    return read_bytes("-") if select.select([0], [], [], _STDIN_PATIENCE_S)[0] else None


def _relay(events: Stream, waiting: ExitStack) -> Result:
    """A reader who is slow holds the run up, and one who has gone ends it."""
    with events:
        while isinstance(event := next(events), Output):
            waiting.close()
            ours = (sys.stdout if event.stream == "stdout" else sys.stderr).buffer
            ours.write(event.data)
            ours.flush()
    return event


def _report(result: Result, pictures: Path) -> None:
    notes = [f"{path}: {why}" for path, why in result.raw.get("files_omitted", {}).items()]
    if result.truncated and not notes:
        notes.append("the output was cut at the service's limit")
    if result.error and result.status not in ("ok", "error") and not result.error["traceback"]:
        notes.append(f"{result.status}: {result.error['message']}")
    if result.error and result.error["message"].endswith("to `callbacks`"):
        notes.append("to call a helper, name it with --callback")
    try:  # first, so that no picture is given the name of one of them
        for path, content in result.files.items():
            save_file(Path(path), content)
        notes += save_pictures(result.outputs, pictures)
    finally:
        for note in notes:
            print(f"warmgraph: {printable(note)}", file=sys.stderr)


def _exit_as(result: Result) -> NoReturn:
    code = result.exit_code
    if result.status == "timeout":
        raise Exit(_TIMED_OUT)
    raise Exit(FAILED if code is None else code if code >= 0 else 128 - code)
