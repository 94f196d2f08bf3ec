"""The operator's ontology file, and edits to it: applied whole or not at all, however they come."""

import asyncio
import logging
import shlex
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from ...kg import (
    Changes,
    GraphError,
    KnowledgeGraph,
    Ontology,
    OntologyError,
    Resolved,
    shipped_text,
)
from ...sandboxes.protocol import SetupError
from .. import audit
from ..schema.refusals import Refusal, as_refusal
from ..settings import Settings
from ..snapshots.layers import Layers
from ..state import ONTOLOGY_FILE, State, cache_directory, write_atomically

log = logging.getLogger(__name__)

# An editor may write a file in several steps, and half an ontology can be a valid one.
_SETTLE_S = 0.2


class InvalidOntologyFile(SetupError):
    """The service cannot start, because its ontology file is not valid."""


class OntologyFile:
    """The ontology's file. If none is named, the shipped one is copied to the state directory."""

    def __init__(self, settings: Settings, state: State) -> None:
        self.path: Path = settings.ontology or state.path / ONTOLOGY_FILE
        if not settings.ontology and not self.path.exists():
            self.path = state.place_for(ONTOLOGY_FILE)
            write_atomically(self.path, shipped_text().encode(), 0o644)
        self.stamp_at_start = self.stamp()

    def stamp(self) -> tuple[int, ...]:
        """Return a value that changes whenever the file does, or () if it is missing."""
        with suppress(OSError):
            status = self.path.stat()
            return status.st_ino, status.st_size, status.st_mtime_ns
        return ()

    def read_at_start(self) -> Ontology:
        """Parse and check the file, or raise SetupError."""
        try:
            return Ontology.parse(self.path.read_bytes(), cache_directory())
        except OSError as cause:
            raise SetupError(
                f"Cannot read the ontology {self.path}: {cause.strerror}.",
                "`warmgraph ontology show` prints one to start from.",
            ) from None
        except OntologyError as fault:
            detail = f"The ontology {self.path} is refused. {fault}"
            command = f"warmgraph ontology check {shlex.quote(str(self.path))}"
            raise InvalidOntologyFile(detail, f"Correct it until `{command}` passes.") from None


async def resolve_declared(ontology: Ontology, layers: Layers, strict: bool) -> Resolved:
    """Resolve the packages of the declared snapshots to exact versions.

    Unless `strict`, a package that cannot be had only makes its snapshot unavailable.
    """
    resolved = {}
    for requirements in ontology.requirement_sets():
        try:
            resolved[requirements] = await layers.resolve(requirements)
        except Refusal as refusal:
            if strict:
                raise
            log.error("a declared snapshot is unavailable: %s", refusal.detail)
    return resolved


def summary(changes: Changes) -> dict[str, object]:
    """Return what an edit changes, as the reply and the audit log have it."""
    return {
        "routes": {policy: asdict(change) for policy, change in changes.routes.items()},
        "snapshots": {
            "added": changes.added,
            "rebuilt": changes.rebuilt,
            "dropped": changes.dropped,
            "revoked": list(changes.revoked),
            "reinstated": changes.reinstated,
        },
        "reasons": changes.revoked,
        "principals": {"added": changes.principals_added, "removed": changes.principals_removed},
    }


class OntologyEditor:
    """Applies edits one at a time, whether they come by `PUT /ontology` or by saving the file.

    `fault_on_disk` says why the saved file is not the one that is serving, if it is not.
    """

    def __init__(
        self,
        settings: Settings,
        file: OntologyFile,
        graph: KnowledgeGraph,
        layers: Layers,
        on_applied: Callable[[Changes], None],
    ) -> None:
        self._file = file
        self._graph = graph
        self._layers = layers
        self._on_applied = on_applied
        self._seen = file.stamp_at_start
        self._unconfined = settings.allow_unconfined
        self._one_at_a_time = asyncio.Lock()
        self._refused_on_disk: bytes | None = None
        self.path = file.path
        self.fault_on_disk = ""

    async def put(self, text: bytes, if_match: str | None, dry_run: bool) -> Changes:
        """Check, save and apply a new ontology, and return what changed. A dry run only checks."""
        async with self._one_at_a_time:
            await self._reload()
            self._check_tag(if_match)
            ontology, resolved = await self._check(text)
            # The check takes a second or so, in which someone may have saved the file.
            await self._reload()
            self._check_tag(if_match)
            if dry_run:
                return self._graph.preview(ontology, resolved, self._unconfined)
            return self._apply(ontology, resolved, save=lambda: self._save(text))

    async def reload_if_changed(self) -> None:
        """Apply the file, if someone has saved it since it was last read."""
        if self._file.stamp() != self._seen:
            async with self._one_at_a_time:
                await self._reload()

    async def _reload(self) -> None:
        """Apply the file if it has changed, once it has stopped changing. Hold the lock first."""
        while (stamp := self._file.stamp()) != self._seen:
            await asyncio.sleep(_SETTLE_S)
            if self._file.stamp() == stamp:
                try:
                    await self._take_from_disk()
                finally:  # only now, so that a reader waits for the outcome
                    self._seen = stamp

    async def _take_from_disk(self) -> None:
        """Apply the saved file, or record why it is refused and keep the old ontology."""
        text = b""
        try:
            text = self._file.path.read_bytes()
            if text != self._graph.ontology.text.encode():
                ontology, resolved = await self._check(text)
                with audit.acting_as(None):  # whoever saved it, and not whoever noticed
                    self._apply(ontology, resolved)
                log.info("reloaded %s", self._file.path)
            self._refused_on_disk = None
            self.fault_on_disk = ""
        except (GraphError, Refusal, OSError) as fault:
            self._refused_on_disk = text
            self.fault_on_disk = str(fault)
            audit.record("ontology_refused", principal=None, file=str(self._file.path))
            log.error("%s is refused, and the old ontology serves on. %s", self._file.path, fault)

    def _check_tag(self, if_match: str | None) -> None:
        tags = [tag.strip().removeprefix("W/").strip('"') for tag in (if_match or "*").split(",")]
        if "*" not in tags and self._graph.ontology.etag not in tags:
            detail = "If-Match is stale: the ontology has changed since it was read."
            raise Refusal("stale_etag", detail, "Fetch it again, and make the edit on that.")

    async def _check(self, text: bytes) -> tuple[Ontology, Resolved]:
        """Parse and validate an ontology, and resolve its packages."""
        ontology = await asyncio.to_thread(Ontology.parse, text, cache_directory())
        return ontology, await resolve_declared(ontology, self._layers, strict=True)

    def _save(self, text: bytes) -> None:
        """Write the file. A refused version on disk is first copied to `*.refused`."""
        path = self._file.path
        try:
            if self._refused_on_disk:  # someone's unfinished work, which must not be lost
                write_atomically(path.with_name(f"{path.name}.refused"), self._refused_on_disk)
            write_atomically(path, text, 0o644)
        except OSError as cause:
            raise as_refusal(cause) or Refusal(
                "ontology_not_writable",
                f"Cannot write {path}: {cause.strerror}. Nothing was changed.",
                "Make it writable, or edit the file itself.",
            ) from None
        self._seen = self._file.stamp()
        self._refused_on_disk = None
        self.fault_on_disk = ""

    def _apply(
        self, ontology: Ontology, resolved: Resolved, save: Callable[[], None] | None = None
    ) -> Changes:
        """Check an edit against the graph, call `save`, and serve it, with no await between."""
        changes = self._graph.apply(ontology, resolved, self._unconfined, save)
        audit.record("ontology_applied", etag=ontology.etag, **summary(changes))
        self._on_applied(changes)
        return changes
