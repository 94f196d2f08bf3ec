"""Edits to the ontology: applied whole or not at all, however they come."""

import asyncio
import logging
from collections.abc import Callable
from math import inf
from time import monotonic

from ...kg import (
    Changes,
    GraphError,
    KnowledgeGraph,
    Ontology,
    Resolved,
    convert,
    format_of,
)
from .. import audit
from ..access.tokens import Tokens
from ..schema.refusals import Refusal, as_refusal
from ..settings import Settings
from ..snapshots.layers import Layers
from ..workspaces.manager import Workspaces
from ..workspaces.saves.points import BranchPoints
from .ontology_file import OntologyFile
from .ontology_imports import ImportReader, imported_path, stamp
from .ontology_report import Report, for_the_log, report
from .ontology_versions import Source, texts_of

log = logging.getLogger(__name__)

# An editor may write a file in several steps, and half an ontology can be a valid one.
_SETTLE_S = 0.2
_RETRY_S = 5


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


class OntologyEditor:
    """Applies edits one at a time, whether they come through the API or by saving a file."""

    def __init__(
        self,
        settings: Settings,
        file: OntologyFile,
        graph: KnowledgeGraph,
        layers: Layers,
        workspaces: Workspaces,
        points: BranchPoints,
        tokens: Tokens,
        on_applied: Callable[[Changes], None],
    ) -> None:
        self.file = file
        self._graph = graph
        self._layers = layers
        self._workspaces = workspaces
        self._points = points
        self._tokens = tokens
        self._on_applied = on_applied
        self._unconfined = settings.allow_unconfined
        self._one_at_a_time = asyncio.Lock()
        self._set_fault(file.fault)

    async def put(self, text: bytes, if_match: str | None, dry_run: bool) -> Report:
        """Check, save and apply a new ontology, and report what changed. A dry run only checks."""

        def parse(reader: ImportReader) -> Ontology:
            ontology = self.file.parse(text, reader)
            syntax = format_of(self._graph.ontology.text)  # which the operator's file keeps
            if format_of(ontology.text) == syntax:
                return ontology
            return self.file.parse(convert(ontology.text, syntax), reader)

        return await self._edit(parse, "api", if_match, dry_run)

    async def restore(self, tag: str, if_match: str | None, dry_run: bool) -> Report:
        """Apply an earlier version again, with the files that it imported, as `put` would."""
        return await self._edit(lambda _: self.file.read_version(tag), "restore", if_match, dry_run)

    async def reload_if_changed(self) -> None:
        """Apply the files, if someone has saved one since they were last read."""
        if self.file.has_changed():
            async with self._one_at_a_time:
                await self._reload()

    async def follow_file(self) -> None:
        """Apply the files if they have changed, or if the cause of a refusal may have passed."""
        if monotonic() >= self._retry_at:
            self.file.mark_unread()
        await self.reload_if_changed()

    async def _edit(
        self,
        parse: Callable[[ImportReader], Ontology],
        source: Source,
        if_match: str | None,
        dry_run: bool,
    ) -> Report:
        async with self._one_at_a_time:
            await self._reload()
            self._check_tag(if_match)
            reader = ImportReader(self.file.path, self._graph.ontology.imported)
            ontology = await asyncio.to_thread(parse, reader)
            resolved = await resolve_declared(ontology, self._layers, strict=True)
            # The check takes a second or so, in which someone may have saved the file.
            await self._reload()
            self._check_tag(if_match)
            ontology = ontology.following(self._graph.ontology)
            if dry_run:
                changes = self._graph.preview(ontology, resolved, self._unconfined)
                return self._report(changes, self._graph.ontology, ontology)
            outcome = self._apply(ontology, resolved, source)
            written = {
                name: stamp(imported_path(self.file.path, name)) for name in texts_of(ontology)
            }
            self.file.mark_seen(written | reader.stamps)
            self._set_fault(None)
            return outcome

    async def _reload(self) -> None:
        """Apply the files if they have changed, once they have stopped. Hold the lock first."""
        while self.file.has_changed():
            stamps = self.file.stamps()
            await asyncio.sleep(_SETTLE_S)
            if self.file.stamps() == stamps:
                with audit.acting_as(None):  # whoever saved it, and not whoever noticed
                    await self._take_from_disk()

    async def _take_from_disk(self) -> None:
        """Apply the saved files, or record why they are refused and keep the old ontology."""
        reader = ImportReader(self.file.path)
        try:
            ontology = await asyncio.to_thread(self.file.read, reader)
            if ontology.etag != self._graph.ontology.etag:
                resolved = await resolve_declared(ontology, self._layers, strict=True)
                if reader.is_current():  # or it may be a mixture of two commits
                    self._apply(ontology.following(self._graph.ontology), resolved, "file")
                    log.info("reloaded %s", self.file.path)
            self._set_fault(None)
        except (GraphError, Refusal, OSError) as fault:
            if str(fault) != str(self.file.fault):
                audit.record("ontology_refused", file=str(self.file.path))
                log.error(
                    "%s is refused, and the old ontology serves on. %s", self.file.path, fault
                )
            self._set_fault(fault)
        except Exception:
            self.file.mark_seen(reader.stamps)  # or a bug would be met again at every check
            raise
        # Only now, so that a reader waits for the outcome.
        self.file.mark_seen(reader.stamps)

    def _set_fault(self, fault: Exception | None) -> None:
        """Record why the saved file is not serving, and when to try it again unchanged."""
        self.file.set_fault(fault)
        refusal = as_refusal(fault) if fault else None
        may_pass = refusal is not None and refusal.status == 503
        self._retry_at = monotonic() + _RETRY_S if may_pass else inf

    def _check_tag(self, if_match: str | None) -> None:
        tags = [tag.strip().removeprefix("W/").strip('"') for tag in (if_match or "*").split(",")]
        if "*" not in tags and self._graph.ontology.etag not in tags:
            detail = "If-Match is stale: the ontology has changed since it was read."
            raise Refusal("stale_etag", detail, "Fetch it again, and make the edit on that.")

    def _apply(self, ontology: Ontology, resolved: Resolved, source: Source) -> Report:
        """Check an edit against the graph, store it and serve it, with no await between."""
        before = self._graph.ontology
        version = self.file.new_version(before, ontology, source)

        def save() -> None:
            if source == "file":
                self.file.versions.store_or_defer(version, ontology)
            else:
                self.file.save(version, ontology, before)

        changes = self._graph.apply(ontology, resolved, self._unconfined, save)
        outcome = self._report(changes, before, ontology)
        logged = for_the_log(outcome, changes)
        audit.record("ontology_applied", etag=ontology.etag, source=source, **logged)
        self._on_applied(changes)
        return outcome

    def _report(self, changes: Changes, before: Ontology, after: Ontology) -> Report:
        points = [point.state for point in self._points.all()]
        return report(changes, before, after, self._workspaces.running(), points, self._tokens)
