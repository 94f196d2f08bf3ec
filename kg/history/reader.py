"""Reading the journal into an RDF store: the index on disk, or a query's own copy in memory."""

import json
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from pyoxigraph import NamedNode, Quad, RdfFormat, Store

from ..core.terms import HISTORY, TYPE, literal, term
from .records import INTERRUPTED, PARTS, RUNNING, Decision, Execution, SharedPart
from .statements import cohort_of, cohort_statements, execution_statements, part_statements

# A segment's path, and how many of its bytes have been written.
Extent = tuple[str, int]


@dataclass
class Progress:
    """How far the journal has been read, and what must be remembered to go on. It is plain JSON."""

    segment: str = ""
    offset: int = 0
    unended: dict[str, list[Any]] = field(default_factory=dict)
    """For each run that has only a start, by id: the lines of its parts, and then its own."""
    principals: dict[str, str] = field(default_factory=dict)
    """The name that each IRI had."""
    damaged: list[str] = field(default_factory=list)
    """The segments that have a line which could not be read."""


class Reader:
    """Turns the journal's lines into N-Quads. Reading a line twice gives the same quads."""

    def __init__(self, progress: Progress) -> None:
        self.progress = progress
        self._parts: dict[str, SharedPart] = {}

    def load_all(
        self,
        store: Store,
        unwritten: bytes,
        extents: Sequence[Extent],
        running: Collection[str],
        declared: Mapping[str, str],
    ) -> None:
        """Add to a store the runs of these segments, and of the lines that follow on from them."""
        texts = [self.read(*stretch, declared) for stretch in self.unread(extents)]
        texts.append(self.translate(unwritten.splitlines(), declared))
        texts.append(self.interrupted(running, declared))
        store.load("".join(texts), RdfFormat.N_QUADS)
        self.name_past_principals(store)

    def unread(self, extents: Sequence[Extent]) -> list[tuple[Path, int, int]]:
        """Return the path, first byte and end of each stretch that is yet to be read."""
        stretches = []
        for name, size in extents:
            path = Path(name)
            start = self.progress.offset if path.stem == self.progress.segment else 0
            if path.stem >= self.progress.segment and start < size:
                stretches.append((path, start, size))
        return stretches

    def read(self, path: Path, start: int, end: int, declared: Mapping[str, str]) -> str:
        """Return the N-Quads for one stretch of a segment."""
        self.progress.segment = path.stem
        self.progress.offset = end
        try:
            with open(path, "rb") as file:
                before = file.read(start)
                stretch = file.read(end - start)
        except FileNotFoundError:  # it has just expired
            return ""
        self._parts.clear()
        self.translate([line for line in before.splitlines() if not line.startswith(b'["run"')], {})
        # What follows the last newline was cut short by a crash, which is a gap already.
        return self.translate(stretch.split(b"\n")[:-1], declared)

    def translate(self, lines: Iterable[bytes], declared: Mapping[str, str]) -> str:
        """Return the N-Quads for lines that follow on from those read last."""
        statements: list[str] = []
        cohorts: set[str] = set()
        for text in lines:
            try:
                statements += self._statements(json.loads(text), declared, cohorts)
            except (ValueError, LookupError, TypeError, AttributeError):
                if self.progress.segment not in self.progress.damaged:
                    self.progress.damaged.append(self.progress.segment)
        return "".join(dict.fromkeys(statements))

    def interrupted(self, running: Collection[str], declared: Mapping[str, str]) -> str:
        """Return the N-Quads for runs that never ended and are not `running`. Read all first."""
        statements: list[str] = []
        for id in self.progress.unended.keys() - set(running):
            *definitions, line = self.progress.unended.pop(id)
            parts = {key: PARTS[kind](**fields) for kind, key, fields in definitions}
            execution = replace(Execution.from_line(line, parts), status=INTERRUPTED)
            statements += cohort_statements(execution) + execution_statements(execution, declared)
        return "".join(statements)

    def name_past_principals(self, store: Store) -> None:
        """State the name of each principal that has runs, for as long as no other graph does."""
        for iri, name in self.progress.principals.items():
            node = NamedNode(iri)
            named = store.quads_for_pattern(node, term(":name"), None)
            is_declared = any(quad.graph_name != HISTORY for quad in named)
            for prop, value in ((TYPE, term("prov:Agent")), (term(":name"), literal(name))):
                quad = Quad(node, prop, value, HISTORY)
                if is_declared and quad in store:
                    store.remove(quad)
                elif not is_declared and quad not in store:
                    store.add(quad)

    def _statements(
        self, line: list[Any], declared: Mapping[str, str], cohorts: set[str]
    ) -> list[str]:
        """Return the N-Quads for one line. `cohorts` has those that are described already."""
        if line[0] in PARTS:
            kind, key, fields = line
            part = self._parts[key] = PARTS[kind](**fields)
            if isinstance(part, Decision):
                self.progress.principals[NamedNode(part.principal_iri).value] = part.principal
            return part_statements(part)
        execution = Execution.from_line(line, self._parts)
        if execution.status == RUNNING:
            self.progress.unended[execution.id] = [*(p.line() for p in execution.parts), line]
            return []
        self.progress.unended.pop(execution.id, None)
        statements = execution_statements(execution, declared)
        if (cohort := cohort_of(execution)) not in cohorts:
            cohorts.add(cohort)
            statements += cohort_statements(execution)
        return statements
