"""`warmgraph run` and `warmgraph plan`."""

import json
import math
import os
import re
import select
import signal
import stat
import sys
from pathlib import Path
from typing import Annotated, Any, NoReturn

from typer import Argument, BadParameter, Exit, Option

from ...client import Result, WarmgraphError
from .common import (
    FAILED,
    AsJson,
    StateDir,
    any_service,
    files_from,
    pairs,
    print_json,
    printable,
    progress,
    read_bytes,
)

Source = Annotated[str | None, Argument(metavar="FILE", help="A script, or - for standard input.")]
Code = Annotated[str | None, Option("-c", metavar="CODE", help="The code itself.")]
Imports = Annotated[list[str] | None, Option("--import", "--imports", help="Have it warm.")]
Packages = Annotated[list[str] | None, Option("--package", "--packages", help="Install it.")]
SnapshotRef = Annotated[str | None, Option(help="The name or id of a snapshot to fork from.")]
Policy = Annotated[str | None, Option(help="The routing policy.")]
Requires = Annotated[list[str] | None, Option(help="A capability that the rung must have.")]
Rung = Annotated[str | None, Option(help="Use only this rung.")]
Files = Annotated[list[str] | None, Option("--file", "--files", help="Send PATH, or NAME=PATH.")]
Unconfined = Annotated[
    bool, Option("--allow-unconfined", help="Let an embedded service use rungs with no jail.")
]

_TIMED_OUT = 124  # as timeout(1) has it
_CODING = re.compile(rb"(?:.*\n)?.*coding[:=]")
_STDIN_PATIENCE_S = 0.05


def _finite(seconds: float | None) -> float | None:
    if seconds is not None and not math.isfinite(seconds):
        raise BadParameter("give a number of seconds")
    return seconds


def run(
    file: Source = None,
    code: Code = None,
    stdin: Annotated[str | None, Option(help="Text, in place of our own standard input.")] = None,
    inputs: Annotated[
        list[str] | None, Option("--input", "--inputs", help="A global, as NAME=JSON.")
    ] = None,
    env: Annotated[list[str] | None, Option(help="A variable, as NAME=VALUE.")] = None,
    files: Files = None,
    fetch: Annotated[list[str] | None, Option(help="Save the files that match, here.")] = None,
    imports: Imports = None,
    packages: Packages = None,
    snapshot: SnapshotRef = None,
    policy: Policy = None,
    requires: Requires = None,
    rung: Rung = None,
    timeout_s: Annotated[
        float | None, Option("--timeout-s", "--timeout", callback=_finite, help="Default: 30.")
    ] = None,
    cpu_limit_s: Annotated[
        float | None, Option("--cpu-limit-s", "--cpu-limit", callback=_finite, help="CPU time.")
    ] = None,
    memory_mb: Annotated[int | None, Option("--memory-mb", help="Default: 1024.")] = None,
    labels: Annotated[list[str] | None, Option("--label", "--labels", help="NAME=VALUE.")] = None,
    as_json: AsJson = False,
    state_dir: StateDir = None,
    allow_unconfined: Unconfined = False,
) -> None:
    """Run a script in the sandbox, with the same output and exit code as `python` gives."""
    try:
        source = _source(file, code)
        fields: dict[str, Any] = {
            "stdin": stdin if stdin is not None or file == "-" else _piped_input(source),
            "inputs": _inputs(inputs),
            "env": pairs(env, "--env"),
            "files": files_from(files),
            "labels": pairs(labels, "--label"),
        }
        with (
            any_service(state_dir, allow_unconfined=allow_unconfined) as client,
            progress(f"Installing {', '.join(packages)}, then running" if packages else None),
        ):
            result = client.execute(
                source,
                fetch=fetch,
                imports=imports,
                packages=packages,
                snapshot=snapshot,
                policy=policy,
                requires=requires,
                rung=rung,
                timeout_s=timeout_s,
                cpu_limit_s=cpu_limit_s,
                memory_mb=memory_mb,
                **fields,
            )
    except KeyboardInterrupt:  # closing the connection has ended the run
        raise Exit(128 + signal.SIGINT) from None
    if as_json:
        print_json(result.raw)
    else:
        _show(result)
    _exit_as(result)


def plan(
    file: Source = None,
    code: Code = None,
    imports: Imports = None,
    packages: Packages = None,
    snapshot: SnapshotRef = None,
    policy: Policy = None,
    requires: Requires = None,
    rung: Rung = None,
    as_json: AsJson = False,
    state_dir: StateDir = None,
    allow_unconfined: Unconfined = False,
) -> None:
    """Say where a script would run, and why not elsewhere."""
    source = _source(file, code)
    with any_service(state_dir, allow_unconfined=allow_unconfined) as client:
        answer = client.plan(
            source,
            imports=imports,
            packages=packages,
            snapshot=snapshot,
            policy=policy,
            requires=requires,
            rung=rung,
        )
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


def _inputs(given: list[str] | None) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for text in given or ():
        try:
            if text.lstrip().startswith("{"):
                values = json.loads(text)
            else:
                values = {k: json.loads(v) for k, v in pairs([text], "--input").items()}
            json.dumps(values, allow_nan=False)
        except (ValueError, RecursionError) as cause:
            fix = """Write it as n=3 or name='"text"'."""
            raise WarmgraphError(f"--input {text[:200]!r} is not JSON: {cause}.", fix) from None
        found |= values
    return found


def _show(result: Result) -> None:
    for stream, output in ((sys.stdout, result.stdout_bytes), (sys.stderr, result.stderr_bytes)):
        stream.buffer.write(output)
        stream.buffer.flush()
    notes = [f"{path}: {why}" for path, why in result.raw.get("files_omitted", {}).items()]
    if result.truncated and not notes:
        notes.append("the output was cut at the service's limit")
    if result.error and result.status not in ("ok", "error") and not result.error["traceback"]:
        notes.append(f"{result.status}: {result.error['message']}")
    for note in notes:
        print(f"warmgraph: {printable(note)}", file=sys.stderr)
    for path, content in result.files.items():
        _save(Path(path), content)


def _save(path: Path, content: bytes) -> None:
    try:
        if not path.resolve().is_relative_to(Path.cwd().resolve()):
            raise OSError(0, "it lies outside this directory")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    except OSError as cause:
        detail = f"Cannot save {printable(str(path))}: {cause.strerror}."
        raise WarmgraphError(detail, "Run it from another directory, or use --json.") from None


def _exit_as(result: Result) -> NoReturn:
    code = result.exit_code
    if result.status == "timeout":
        raise Exit(_TIMED_OUT)
    raise Exit(FAILED if code is None else code if code >= 0 else 128 - code)
