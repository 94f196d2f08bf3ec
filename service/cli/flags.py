"""The flags that several commands share, most of which mirror the fields of `/execute`."""

import json
import math
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, BadParameter, Option

from ...client import WarmgraphError
from .inputs import read_bytes


def finite(seconds: float | None) -> float | None:
    """Return a flag's number of seconds, or refuse an infinity or a NaN."""
    if seconds is not None and not math.isfinite(seconds):
        raise BadParameter("give a number of seconds")
    return seconds


StateDir = Annotated[Path | None, Option("--state-dir", help="The service's state directory.")]
WorkspaceId = Annotated[str, Argument(metavar="ID", help="The workspace's id.")]
AsJson = Annotated[bool, Option("--json", help="Print the whole reply as JSON.")]
DryRun = Annotated[bool, Option("--dry-run", help="Only say what would change.")]
Imports = Annotated[list[str] | None, Option("--import", "--imports", help="Have it warm.")]
Packages = Annotated[list[str] | None, Option("--package", "--packages", help="Install it.")]
SnapshotRef = Annotated[str | None, Option(help="The name or id of a snapshot to fork from.")]
Policy = Annotated[str | None, Option(help="The routing policy.")]
Requires = Annotated[list[str] | None, Option(help="A capability that the rung must have.")]
Rung = Annotated[str | None, Option(help="Use only this rung.")]
Files = Annotated[
    list[str] | None,
    Option("--file", "--files", help="Send a file or directory: PATH, or NAME=PATH."),
]
Unconfined = Annotated[
    bool, Option("--allow-unconfined", help="Let an embedded service use rungs with no jail.")
]
Helpers = Annotated[
    str | None, Option("--helpers", help="The helpers of an embedded service, as for `serve`.")
]
Callbacks = Annotated[
    list[str] | None, Option("--callback", "--callbacks", help="A helper that the code may call.")
]
Inputs = Annotated[list[str] | None, Option("--input", "--inputs", help="A global, as NAME=JSON.")]
Env = Annotated[list[str] | None, Option(help="A variable, as NAME=VALUE.")]
Labels = Annotated[list[str] | None, Option("--label", "--labels", help="NAME=VALUE.")]
LanguageName = Annotated[str | None, Option(help="Such as bash or cpp. Default: python.")]
CompileTimeout = Annotated[
    float | None, Option("--compile-timeout-s", callback=finite, help="Default: 30.")
]
Timeout = Annotated[
    float | None, Option("--timeout-s", "--timeout", callback=finite, help="Default: 30.")
]
CpuLimit = Annotated[
    float | None, Option("--cpu-limit-s", "--cpu-limit", callback=finite, help="CPU time.")
]
MemoryMb = Annotated[int | None, Option("--memory-mb", help="Default: 1024.")]

_MOST_FILES = 10_000  # in one request
_PLACEMENT = ("imports", "packages", "snapshot", "policy", "requires", "rung")
_LIMITS = ("timeout_s", "cpu_limit_s", "compile_timeout_s", "memory_mb")
_AS_GIVEN = (*_PLACEMENT, *_LIMITS, "language", "fetch", "callbacks")


def request_fields(flags: Mapping[str, Any]) -> dict[str, Any]:
    """Return the fields of `/execute` that a command's arguments give."""
    return {name: flags.get(name) for name in _AS_GIVEN} | {
        "inputs": _inputs(flags.get("inputs")),
        "env": pairs(flags.get("env"), "--env"),
        "files": files_from(flags.get("files")),
        "labels": pairs(flags.get("labels"), "--label"),
    }


def pairs(texts: Iterable[str] | None, flag: str) -> dict[str, str]:
    """Parse `NAME=VALUE` arguments. `flag` names them in an error."""
    found = {}
    for text in texts or ():
        name, has_value, value = text.partition("=")
        if not has_value:
            raise WarmgraphError(f"{flag} {text!r} has no value.", "Write it as NAME=VALUE.")
        found[name] = value
    return found


def files_from(texts: Iterable[str] | None) -> dict[str, bytes]:
    """Read the files of `--file`, by name. `NAME=PATH` gives a file or directory another name."""
    files = {}
    for text in texts or ():
        name, is_renamed, path = text.partition("=")
        if not is_renamed or os.path.exists(text):
            path = text
            is_inside = not os.path.isabs(path) and ".." not in Path(path).parts
            name = path if is_inside else os.path.basename(os.path.abspath(path))
        if not os.path.isdir(path):
            files[name] = read_bytes(Path(path))
            continue
        for inner in _files_within(Path(path)):
            files[str(name / inner.relative_to(path))] = read_bytes(inner)
    return files


def _files_within(directory: Path) -> list[Path]:
    """Return the files in a directory, at any depth, without Python's caches.

    A link is followed if it stays inside. One that leaves could send what no one meant to.
    """
    top = directory.resolve()
    found: list[Path] = []

    def visit(folder: Path, above: tuple[Path, ...]) -> None:
        for path in sorted(folder.iterdir()):
            real = Path(os.path.realpath(path))
            if not real.is_relative_to(top) or real in above:
                detail = f"The link {path} leads outside {directory}, or in a circle."
                raise WarmgraphError(detail, "Remove it, or name the parts that are needed.")
            if path.is_dir() and path.name != "__pycache__":
                visit(path, (*above, real))
            elif path.is_file():
                found.append(path)
            if len(found) > _MOST_FILES:
                detail = f"{directory} has more than {_MOST_FILES} files."
                raise WarmgraphError(detail, "Name a part of it, or use `warmgraph workspace put`.")

    visit(directory, (top,))
    return found


def _inputs(given: list[str] | None) -> dict[str, Any]:
    """Parse the arguments of `--input`: each `NAME=JSON`, or a JSON object of several."""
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
