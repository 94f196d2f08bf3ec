"""Every version of the ontology that has been applied, in the state directory.

`ontology-versions/` has a numbered record for each time that one was applied. `ontology-texts/` has
each distinct set of texts once, by its tag.
"""

import json
import logging
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from typing import Any, Literal

from ...kg import Ontology
from ..schema.refusals import Refusal
from ..state import State

log = logging.getLogger(__name__)

Source = Literal["api", "file", "start", "restore"]

_RECORDS = "ontology-versions"
_TEXTS = "ontology-texts"


@dataclass(frozen=True)
class Version:
    """The record of one application of an ontology."""

    number: int
    tag: str
    time: str
    author: str | None
    """None if it was read from the disk."""
    source: Source
    files: list[str]
    """Those that it imports."""
    changes: list[dict[str, Any]]
    path: str
    """The operator's file, or "" for the state directory's own."""
    first_holders: Mapping[str, str]
    """For `Ontology.first_holders`, with this version's own principals."""


def texts_of(ontology: Ontology) -> dict[str, str]:
    """Return an ontology's imported texts by name, and its own under ""."""
    return {**ontology.imported, "": ontology.text}


class Versions:
    """Reads the stored versions, and gives the files that store a new one."""

    def __init__(self, state: State) -> None:
        self._state = state
        self._unsaved: dict[str, bytes] = {}
        self._last_number = max(self._stored_numbers(), default=0)
        self.latest = next(self.newest_first(), None)

    @property
    def next_number(self) -> int:
        """The number for a new version."""
        return self._last_number + 1

    def newest_first(self) -> Iterator[Version]:
        """Yield the records. A damaged one is logged and left out."""
        for number in range(self._last_number, 0, -1):
            try:
                if content := self._read(_record_name(number)):
                    yield Version(**json.loads(content))
            except (OSError, ValueError, TypeError) as cause:
                log.error("%s is damaged, and is left out: %s", _record_name(number), cause)

    def texts(self, tag: str) -> dict[str, str]:
        """Return a version's texts, as `texts_of` gives them, or raise a Refusal."""
        fix = "`warmgraph ontology versions` lists them."
        content = self._read(_texts_name(tag)) if len(tag) == 32 and tag.isalnum() else None
        if content is None:
            detail = f"No version of the ontology has the tag {tag[:100]!r}."
            raise Refusal("unknown_version", detail, fix)
        try:
            return json.loads(content)
        except ValueError:
            detail = f"{_texts_name(tag)} in the state directory is damaged."
            raise Refusal("unknown_version", detail, "Restore it from a backup.") from None

    def files_for(self, version: Version, ontology: Ontology) -> dict[str, bytes]:
        """Return the files that storing a version adds, its texts first."""
        files = {}
        texts = json.dumps(texts_of(ontology), sort_keys=True).encode()
        if self._read(_texts_name(version.tag)) != texts:
            files[_texts_name(version.tag)] = texts
        files[_record_name(version.number)] = json.dumps(asdict(version), indent=1).encode()
        return files

    def mark_stored(self, version: Version) -> None:
        """Make a version the latest, once its files have been committed."""
        self._last_number = version.number
        self.latest = version

    def store_or_defer(self, version: Version, ontology: Ontology) -> None:
        """Store a version that the operator's file already holds, so a full disk cannot stop it."""
        files = self.files_for(version, ontology)
        if not self._state.commit_or_defer(files):
            self._unsaved |= files
        self.mark_stored(version)

    def _stored_numbers(self) -> Iterator[int]:
        return (int(path.stem) for path in self._state.listing(_RECORDS) if path.stem.isdecimal())

    def _read(self, name: str) -> bytes | None:
        path = self._state.find(name)
        return path.read_bytes() if path else self._unsaved.get(name)


def _record_name(number: int) -> str:
    return f"{_RECORDS}/{number:06}.json"


def _texts_name(tag: str) -> str:
    return f"{_TEXTS}/{tag}.json"
