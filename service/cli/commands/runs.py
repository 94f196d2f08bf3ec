"""`warmgraph run` and `warmgraph plan`."""

import sys
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from ....client import Output, Result, Stream
from .. import flags
from ..common import AsJson, StateDir, any_service, print_json, printable, progress
from ..exits import FAILED, INTERRUPTED, TIMED_OUT, reader_has_gone
from ..inputs import piped_input, source_of
from ..saving import save_file, save_pictures

Source = Annotated[str | None, Argument(metavar="FILE", help="A script, or - for standard input.")]
Code = Annotated[str | None, Option("-c", metavar="CODE", help="The code itself.")]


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
        source, fields = source_of(file, code), flags.request_fields(locals())
        if stdin is None and file != "-":
            modules = (text for name, text in fields["files"].items() if name.endswith(".py"))
            texts = [source, *(text.decode(errors="replace") for text in modules)]
            fields["stdin"] = piped_input("\n".join(texts))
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
        raise Exit(INTERRUPTED) from None
    except BrokenPipeError:
        raise Exit(reader_has_gone()) from None
    if as_json:
        print_json(result.raw)
    else:
        report(result, pictures)
    raise Exit(exit_code(result))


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
    source, fields = source_of(file, code), flags.request_fields(locals())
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


def _relay(events: Stream, waiting: ExitStack) -> Result:
    """A reader who is slow holds the run up, and one who has gone ends it."""
    with events:
        while isinstance(event := next(events), Output):
            waiting.close()
            ours = (sys.stdout if event.stream == "stdout" else sys.stderr).buffer
            ours.write(event.data)
            ours.flush()
    return event


def report(result: Result, pictures: Path = Path()) -> None:
    notes = [f"{path}: {why}" for path, why in result.raw.get("files_omitted", {}).items()]
    if result.truncated and not notes:
        notes.append("the output was cut at the service's limit")
    if result.error and result.status not in ("ok", "error") and not result.error["traceback"]:
        notes.append(f"{result.status}: {result.error['message']}")
    if result.error and "helper" in result.error:
        notes.append("to call a helper, name it with --callback")
    try:  # first, so that no picture is given the name of one of them
        for path, content in result.files.items():
            save_file(Path(path), content)
        notes += save_pictures(result.outputs, pictures)
    finally:
        for note in notes:
            print(f"warmgraph: {printable(note)}", file=sys.stderr)


def exit_code(result: Result) -> int:
    if result.status == "timeout":
        return TIMED_OUT
    code = result.exit_code
    return FAILED if code is None else code if code >= 0 else 128 - code
