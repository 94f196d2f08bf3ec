"""`warmgraph run` and `warmgraph plan`."""

import os
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from ....client import Output, Result, Stream, WarmgraphError
from .. import flags
from ..connect import any_service
from ..exits import INTERRUPTED, reader_has_gone
from ..flags import AsJson, StateDir
from ..inputs import piped_input, source_of
from ..outcome import exit_code, report, write_output
from ..printing import print_json, printable, progress

Source = Annotated[str | None, Argument(metavar="FILE", help="A script, or - for standard input.")]
Code = Annotated[str | None, Option("-c", metavar="CODE", help="The code itself.")]


def run(
    file: Source = None,
    args: Annotated[list[str] | None, Argument(help="Its arguments. Put -- before flags.")] = None,
    code: Code = None,
    stdin: Annotated[str | None, Option(help="Text, in place of our own standard input.")] = None,
    language: flags.LanguageName = None,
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
    compile_timeout_s: flags.CompileTimeout = None,
    memory_mb: flags.MemoryMb = None,
    labels: flags.Labels = None,
    as_json: AsJson = False,
    state_dir: StateDir = None,
    helpers: flags.Helpers = None,
    allow_unconfined: flags.Unconfined = False,
) -> None:
    """Run a script in the sandbox, with the same output and exit code as `python` gives."""
    try:
        if code is not None and file is not None:  # as for `python -c CODE ARG`
            file, args = None, [file, *(args or ())]
        if file and os.path.isdir(file):  # as for `python DIRECTORY`
            file, files = _main_of(file), [f".={file}", *(files or ())]
        source = source_of(file, code)
        fields = flags.request_fields(locals())
        fields["args"] = args
        if file and fields["files"].get("main.py") == source.encode(errors="surrogateescape"):
            del fields["files"]["main.py"]  # the script itself, in a directory that was sent
        if stdin is None and file != "-":
            modules = (text for name, text in fields["files"].items() if name.endswith(".py"))
            texts = [source, *(text.decode(errors="replace") for text in modules)]
            fields["stdin"] = piped_input(
                "\n".join(texts) if language in (None, "python") else None
            )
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
        report(result.raw, pictures)
    raise Exit(exit_code(result.raw))


def plan(
    file: Source = None,
    code: Code = None,
    language: flags.LanguageName = None,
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
    source = source_of(file, code)
    fields = flags.request_fields(locals())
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


def _main_of(directory: str) -> str:
    """Return the path of the script that runs a directory."""
    if not os.path.isfile(path := os.path.join(directory, "__main__.py")):
        detail = f"{directory} is a directory, and has no __main__.py."
        raise WarmgraphError(detail, "Name a script, and send the directory with --file.")
    return path


def _relay(events: Stream, waiting: ExitStack) -> Result:
    """Write a run's output as it comes, and return its result. The first output ends `waiting`."""
    with events:
        while isinstance(event := next(events), Output):
            waiting.close()
            write_output(event.stream, event.data)
    return event
