"""What `warmgraph run` does with a run's output and reply, by the shortcut or the full command."""

from __future__ import annotations

import sys
from base64 import b64decode
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import count
from pathlib import Path

from ...client.errors import WarmgraphError
from .exits import FAILED, TIMED_OUT
from .printing import printable

TYPE_CHECKING = False  # importing `typing` would cost the shortcut milliseconds
if TYPE_CHECKING:
    from typing import Any

# Of a bundle that has several forms, the first of these is saved.
_SUFFIXES = {"image/png": "png", "image/jpeg": "jpg", "image/svg+xml": "svg"}


def write_output(stream: str, data: bytes) -> None:
    """Write to our own stream of that name. A slow reader holds the run up."""
    ours = (sys.stdout if stream == "stdout" else sys.stderr).buffer
    ours.write(data)
    ours.flush()


def report(reply: Mapping[str, Any], pictures: Path = Path()) -> None:
    """Save a run's files and pictures, and say on stderr what its output does not show."""
    status = reply["status"]
    error = reply["error"] or {}
    notes = [f"{path}: {why}" for path, why in reply.get("files_omitted", {}).items()]
    if reply["truncated"] and not notes:
        notes.append("the output was cut at the service's limit")
    if error and status not in ("ok", "error") and not error["traceback"]:
        notes.append(f"{status}: {error['message']}")
    notes += [f"refused: {each['reason']}" for each in reply.get("refused", ())]
    if "helper" in error:
        notes.append("to call a helper, name it with --callback")
    try:  # files first, so that no picture is given the name of one of them
        for path, file in reply["files"].items():
            _save_file(Path(path), b64decode(file["base64"]))
        notes += _save_pictures(reply["outputs"], pictures)
    finally:
        for note in notes:
            print(f"warmgraph: {printable(note)}", file=sys.stderr)


def exit_code(reply: Mapping[str, Any]) -> int:
    """Return the exit code that a shell would report for the run."""
    if reply["status"] == "timeout":
        return TIMED_OUT
    if (code := reply["exit_code"]) is None:
        return FAILED
    return code if code >= 0 else 128 - code


def _save_file(path: Path, content: bytes) -> None:
    try:
        if not path.resolve().is_relative_to(Path.cwd().resolve()):
            raise OSError(0, "it lies outside this directory")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    except OSError as cause:
        detail = f"Cannot save {printable(str(path))}: {cause.strerror}."
        raise WarmgraphError(detail, "Run it from another directory, or use --json.") from None


def _save_pictures(outputs: Sequence[Mapping[str, Any]], directory: Path) -> Iterator[str]:
    """Save each picture and yield a note on it. No one asked for them, so failure is no error."""
    numbers = count(1)
    for bundle in outputs:
        if kind := next((kind for kind in _SUFFIXES if kind in bundle), None):
            paths = (directory / f"figure-{number}.{_SUFFIXES[kind]}" for number in numbers)
            try:
                form = bundle[kind]
                content = str.encode(form) if kind.endswith("+xml") else b64decode(form)
                directory.mkdir(parents=True, exist_ok=True)
                yield f"saved a picture as {_write_new(paths, content)}"
            except (TypeError, ValueError):
                yield f"a picture was not saved: it is not valid as {kind}"
            except OSError as cause:
                yield f"cannot save a picture in {directory}: {cause.strerror}. Use --pictures DIR"


def _write_new(paths: Iterator[Path], content: bytes) -> Path:
    """Write to the first path that is free, never through a link, and return that path."""
    while True:
        with suppress(FileExistsError), open(path := next(paths), "xb") as file:
            file.write(content)
            return path
