"""What this part raises. Each error has a stable code, the cause and the remedy."""

import difflib
from collections.abc import Iterable

_MOST_LISTED = 12


def closest(name: str, known: Iterable[str]) -> str | None:
    """Return the known name that `name` is most likely a misspelling of, or None."""
    known = sorted(known)
    # Case decides first, because :Policy and :policy are both terms.
    if found := difflib.get_close_matches(name[:200], known, n=1, cutoff=0.8):
        return found[0]
    folded = {candidate.lower(): candidate for candidate in known}
    found = difflib.get_close_matches(name[:200].lower(), folded, n=1)
    return folded[found[0]] if found else None


class GraphError(Exception):
    """The base of this part's errors: `detail` is the cause, and `fix` the remedy."""

    code = "graph_error"

    def __init__(self, detail: str, fix: str) -> None:
        super().__init__(detail, fix)
        self.detail = detail
        self.fix = fix

    def __str__(self) -> str:
        return f"{self.detail} {self.fix}"


class OntologyError(GraphError):
    """An ontology was refused. `line` and `column` count from 1, where there is a place."""

    code = "invalid_ontology"

    def __init__(
        self, detail: str, fix: str, line: int | None = None, column: int | None = None
    ) -> None:
        super().__init__(detail, fix)
        self.line = line
        self.column = column

    def __str__(self) -> str:
        place = f"Line {self.line}, column {self.column}: " if self.line else ""
        return place + super().__str__()

    def in_file(self, name: str) -> "OntologyError":
        """Return the error for an imported file. `line` is only ever one of the ontology's own."""
        if not name:
            return self
        place = f", line {self.line}, column {self.column}" if self.line else ""
        return OntologyError(f"In {name}{place}: {self.detail}", self.fix)


class CheckerLost(GraphError):
    """The process that checks an ontology was killed, so there is no verdict."""

    code = "checker_lost"


class UnknownName(GraphError):
    """No policy, capability, rung, snapshot, principal or query (the `kind`) has this name."""

    def __init__(self, kind: str, name: str, known: Iterable[str]) -> None:
        self.code = f"unknown_{kind}"
        self.kind = kind
        self.name = name
        self.known = tuple(sorted(known))
        # Comparing is slow, and there can be thousands of snapshot names.
        self.suggestion = closest(name, self.known[:500])
        listed = ", ".join(self.known[:_MOST_LISTED]) or "none"
        more = len(self.known) - _MOST_LISTED
        fix = f"Known: {listed}" + (f" and {more} more." if more > 0 else ".")
        if self.suggestion:
            fix = f'Did you mean "{self.suggestion}"? {fix}'
        super().__init__(f'There is no {kind} named "{name[:200]}".', fix)


class NameTaken(GraphError):
    """A snapshot's name already belongs to one with another recipe."""

    code = "name_taken"

    def __init__(self, name: str, holder: str) -> None:
        super().__init__(
            f'The name "{name}" belongs to snapshot {holder}, which has another recipe.',
            "Choose another name, or delete that snapshot first.",
        )
        self.name = name
        self.holder = holder


class SnapshotRefused(GraphError):
    """A snapshot cannot be added or removed as asked."""

    def __init__(self, code: str, detail: str, fix: str) -> None:
        super().__init__(detail, fix)
        self.code = code


class QueryError(GraphError):
    """A caller's query was refused, or did not finish."""

    def __init__(self, code: str, detail: str, fix: str) -> None:
        super().__init__(detail, fix)
        self.code = code
