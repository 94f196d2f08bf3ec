"""Puts what a run returned on the user's disk: the files that they fetched, and its pictures."""

from base64 import b64decode
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

from ...client import WarmgraphError
from .common import printable

# Of a bundle that has several forms, the first of these is saved.
_SUFFIXES = {"image/png": "png", "image/jpeg": "jpg", "image/svg+xml": "svg"}


def save_file(path: Path, content: bytes) -> None:
    try:
        if not path.resolve().is_relative_to(Path.cwd().resolve()):
            raise OSError(0, "it lies outside this directory")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    except OSError as cause:
        detail = f"Cannot save {printable(str(path))}: {cause.strerror}."
        raise WarmgraphError(detail, "Run it from another directory, or use --json.") from None


def save_pictures(outputs: Sequence[Mapping[str, Any]], directory: Path) -> Iterator[str]:
    """Says what became of each. No one asked for them, so a failure is no more than a note."""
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
    """Under the first name that nothing has, not even a link or another run at this moment."""
    while True:
        with suppress(FileExistsError), open(path := next(paths), "xb") as file:
            file.write(content)
            return path
