"""The operator's ontology on disk: reading it, noticing a change, and writing an edit to it."""

import hashlib
import json
import logging
import shlex
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from ...kg import GraphError, Ontology, OntologyError, differences, shipped_text
from ...sandboxes.protocol import SetupError
from .. import audit
from ..logs import timestamp
from ..schema.refusals import Refusal, as_refusal
from ..settings import Settings
from ..state import ONTOLOGY_FILE, State, cache_directory, change_files, write_atomically
from .ontology_imports import ImportReader, Stamp, imported_path, stamp
from .ontology_report import without_code
from .ontology_versions import Source, Version, Versions, texts_of

log = logging.getLogger(__name__)

# Exists from when an edit's version is stored until the operator's files all hold it.
_UNFINISHED = "ontology-unfinished.json"


class InvalidOntologyFile(SetupError):
    """The service cannot start, because its ontology file is not valid."""


class OntologyFile:
    """The ontology's file and those that it imports.

    If none is named, the shipped one is copied to the state directory. `fault` says why the saved
    file is not the one that is serving, if it is not.
    """

    def __init__(self, settings: Settings, state: State) -> None:
        self._state = state
        self._own_path = state.path / ONTOLOGY_FILE
        # Another Python may compile what this one cannot.
        self._checks_setup = settings.python == sys.executable
        self.versions = Versions(state)
        self.path: Path = settings.ontology or self._default_path()
        self.fault: Exception | None = None
        self._seen: dict[str, Stamp] = {"": ()}

    def stamps(self) -> dict[str, Stamp]:
        """Return the present stamp of each file that was last read."""
        return {name: stamp(imported_path(self.path, name)) for name in self._seen}

    def has_changed(self) -> bool:
        """Return whether any of the files has been saved since it was last read."""
        return self.stamps() != self._seen

    def mark_seen(self, stamps: Mapping[str, Stamp]) -> None:
        """Watch these files from now on, for a change from these stamps."""
        self._seen = dict(stamps)

    def set_fault(self, fault: Exception | None) -> None:
        """Record why the saved file is not serving, or with None that it is."""
        self.fault = fault

    def mark_unread(self) -> None:
        """Have the files count as changed, so that they are read again."""
        self._seen[""] = (0,)

    def parse(
        self, text: str | bytes, read_import: Callable[[str], bytes], has_served: bool = False
    ) -> Ontology:
        """Check a text as the next version. This blocks. Raises GraphError."""
        ontology = Ontology.parse(
            text,
            cache_directory(),
            read_import=read_import,
            checks_setup=self._checks_setup,
            has_served=has_served,
        )
        latest = self.versions.latest
        return replace(ontology, first_holders=latest.first_holders if latest else {})

    def read(self, reader: ImportReader, has_served: bool = False) -> Ontology:
        """Check the files as they are on disk. This blocks. Raises GraphError or OSError."""
        reader.stamps[""] = stamp(self.path)
        return self.parse(self.path.read_bytes(), reader, has_served)

    def read_version(self, tag: str) -> Ontology:
        """Check a stored version again. This blocks. Raises GraphError or a Refusal."""
        texts = self.versions.texts(tag)
        return self.parse(texts[""], lambda name: texts.get(name, "").encode(), has_served=True)

    def read_at_start(self) -> Ontology:
        """Return the file's ontology, or if it is bad the last good one, or raise SetupError."""
        reader = ImportReader(self.path)
        try:
            self._finish_edit()
            return self.read(reader)
        except (GraphError, OSError) as fault:
            if (ontology := self._last_good(fault)) is None:
                raise self._cannot_start(fault) from None
            self.fault = fault
            log.error("%s is refused, and the last good version is serving. %s", self.path, fault)
            return ontology
        finally:
            self.mark_seen({"": stamp(self.path)} | reader.stamps)

    def record_start(self, ontology: Ontology) -> None:
        """Store and log the ontology with which the service starts, if it is a new version."""
        latest = self.versions.latest
        for warning in ontology.warnings:
            log.warning("%s: %s", self.path, warning)
        if latest and latest.tag == ontology.etag and (self.fault or self._is_path_of(latest)):
            return
        before = ontology
        if latest:
            with suppress(GraphError, Refusal):  # which an upgrade or a damaged file can cause
                before = self.read_version(latest.tag)
        version = self.new_version(before, ontology, "start")
        self.versions.store_or_defer(version, ontology)
        audit.record("ontology_applied", etag=version.tag, source="start", changes=version.changes)

    def new_version(self, before: Ontology, ontology: Ontology, source: Source) -> Version:
        """Return the record for applying `ontology` now, by the acting principal."""
        return Version(
            number=self.versions.next_number,
            tag=ontology.etag,
            time=timestamp(time.time()),
            author=audit.actor.get(),
            source=source,
            files=sorted(ontology.imported),
            changes=without_code(differences(before, ontology)),
            path="" if self.path == self._own_path else str(self.path.absolute()),
            first_holders={**ontology.principals, **ontology.first_holders},
        )

    def save(self, version: Version, ontology: Ontology, serving: Ontology) -> None:
        """Store a version and write it to the operator's files, or raise with nothing changed.

        Only a restore writes the imported files. A file that holds someone's unapplied work is
        first copied to `*.refused`.
        """
        texts = texts_of(ontology) if version.source == "restore" else {"": ontology.text}
        stored = self.versions.files_for(version, ontology)
        try:
            replaced = {name: _digest(imported_path(self.path, name)) for name in texts}
        except OSError as cause:
            raise self._not_writable(cause) from None
        unfinished = json.dumps({"tag": version.tag, "replaced": replaced}).encode()
        self._state.commit({_UNFINISHED: unfinished, **stored})
        try:
            self._write(texts, texts_of(serving))
        except OSError as cause:
            self._state.commit_or_defer(dict.fromkeys([*reversed(stored), _UNFINISHED]))
            raise self._not_writable(cause) from None
        self._state.commit_or_defer({_UNFINISHED: None})
        self.versions.mark_stored(version)

    def _default_path(self) -> Path:
        """Return the file for a service that names none, and write the shipped one if need be.

        An embedded service takes the file that was last served, so that its bans hold.
        """
        latest = self.versions.latest
        if self._state.is_read_only and latest:
            return Path(latest.path) if latest.path else self._own_path
        if self._own_path.exists():
            return self._own_path
        path = self._state.place_for(ONTOLOGY_FILE)
        write_atomically(path, shipped_text().encode(), 0o644)
        return path

    def _is_path_of(self, version: Version) -> bool:
        return self.path.absolute() == Path(version.path or self._own_path).absolute()

    def _write(self, texts: Mapping[str, str], applied: Mapping[str, str]) -> None:
        """Write these of the operator's files. Keep a copy of one that differs from `applied`."""
        # By path, where the ontology's own text, which is last, replaces an import of itself.
        in_order = sorted(texts, reverse=True)
        names = {imported_path(self.path, name).resolve(): name for name in in_order}
        contents: dict[Path, bytes | None] = {}
        for path, name in names.items():
            new = texts[name].encode()
            old = path.read_bytes() if path.exists() else b""
            if old and old not in (new, applied.get(name, "").encode()):
                contents[path.with_name(f"{path.name}.refused")] = old
            if old != new or not path.exists():
                path.parent.mkdir(parents=True, exist_ok=True)
                contents[path] = new
        change_files(contents, 0o644)

    def _finish_edit(self) -> None:
        """Complete an edit that a crash cut short, in the files that no one has saved since."""
        if self._state.is_read_only or not (note := self._state.find(_UNFINISHED)):
            return
        edit = json.loads(note.read_bytes())
        latest = self.versions.latest
        if latest and latest.tag == edit["tag"] and self._is_path_of(latest):
            texts = self.versions.texts(latest.tag)
            behind = {
                name: texts[name]
                for name, digest in edit["replaced"].items()
                if digest == _digest(imported_path(self.path, name))
            }
            self._write(behind, applied={})
        self._state.commit_or_defer({_UNFINISHED: None})

    def _last_good(self, fault: Exception) -> Ontology | None:
        """Return the ontology to serve in place of a file that has this fault, if there is one."""
        with suppress(GraphError, Refusal, OSError):
            if latest := self.versions.latest:
                # A new path that cannot be read is more likely a slip in the flag.
                if not isinstance(fault, OSError) or self._is_path_of(latest):
                    return self.read_version(latest.tag)
            elif self._was_used_before_versions():
                return self.read(ImportReader(self.path), has_served=True)
        return None

    def _was_used_before_versions(self) -> bool:
        """Return whether the first release, which kept no versions, may have served this file."""
        has_content = self._state.listing("snapshots") or self._state.find("tokens.json")
        return self.path == self._own_path or bool(has_content)

    def _cannot_start(self, fault: GraphError | OSError) -> SetupError:
        if isinstance(fault, OSError):
            return SetupError(
                f"Cannot read the ontology {self.path}: {fault.strerror}.",
                "`warmgraph ontology show` prints one to start from.",
            )
        if not isinstance(fault, OntologyError):
            return SetupError(fault.detail, fault.fix)
        detail = f"The ontology {self.path} is refused. {fault}"
        command = f"warmgraph ontology check {shlex.quote(str(self.path))}"
        return InvalidOntologyFile(detail, f"Correct it until `{command}` passes.")

    def _not_writable(self, cause: OSError) -> Refusal:
        return as_refusal(cause) or Refusal(
            "ontology_not_writable",
            f"Cannot write {self.path}: {cause.strerror}. Nothing was changed.",
            "Make it writable, or edit the file itself.",
        )


def _digest(path: Path) -> str:
    """Return a hash of a file's content, or "" if it is missing."""
    return hashlib.sha256(path.read_bytes()).hexdigest() if path.exists() else ""
