"""Reads the files that an ontology imports, and notes their state so that a change is seen."""

from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from ...kg import FORMAT_OF_SUFFIX, MAX_ONTOLOGY_BYTES, OntologyError

Stamp = tuple[int, ...]


def stamp(path: Path) -> Stamp:
    """Return a value that changes whenever a file does, or () if it is missing."""
    with suppress(OSError, ValueError):
        status = path.stat()
        return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    return ()


def imported_path(ontology: Path, name: str) -> Path:
    """Return the path of a file that an ontology imports, or with "" its own."""
    return ontology.resolve().parent / name if name else ontology


class ImportReader:
    """Reads the imports of the ontology at `path`. `stamps` has each as it was before the reading.

    For a text that came over HTTP, give `already_imported`. Such a text may import only those, and
    RDF files in the ontology's folder, or it could read any file of the host's.
    """

    def __init__(self, path: Path, already_imported: Collection[str] | None = None) -> None:
        self._path = path
        self._already_imported = already_imported
        self.stamps: dict[str, Stamp] = {}

    def __call__(self, name: str) -> bytes:
        path = imported_path(self._path, name)
        try:
            self._check_allowed(name, path.resolve())
            if path.resolve() == self._path.resolve():  # a cycle, back to the text being checked
                return b""
            self.stamps[name] = stamp(path)
            if not path.is_file():
                raise OSError("there is no such file")
            with path.open("rb") as file:
                return file.read(MAX_ONTOLOGY_BYTES + 1)
        except (OSError, ValueError, RuntimeError) as cause:  # RuntimeError is a loop of links
            raise OntologyError(
                f"The ontology imports {name}, but {path} cannot be read: {cause}.",
                "Put the file there first, or remove the owl:imports.",
            ) from None

    def is_current(self) -> bool:
        """Return whether every file is still as it was read."""
        return all(stamp(imported_path(self._path, n)) == s for n, s in self.stamps.items())

    def _check_allowed(self, name: str, path: Path) -> None:
        if self._already_imported is None or name in self._already_imported:
            return
        folder = self._path.resolve().parent
        if not path.is_relative_to(folder) or path.suffix not in FORMAT_OF_SUFFIX:
            raise OntologyError(
                f"An ontology that is sent to the service may not import {name}.",
                f"Import a file under {folder} whose name ends in {', '.join(FORMAT_OF_SUFFIX)}. "
                "For any other, edit the ontology's file on the service's host.",
            )
