"""Answering one query. It may crash or never return, so it runs only in a throwaway process."""

import io
import re
from collections.abc import Mapping, Sequence
from typing import Any

from pyoxigraph import (
    Literal,
    NamedNode,
    QueryResultsFormat,
    QueryTriples,
    RdfFormat,
    Store,
    parse_query_results,
)

from ..core.errors import QueryError
from ..core.library import NamedQuery
from ..core.terms import NS, PREFIXES, term
from ..core.versions import is_among
from ..core.workers import no_new_descriptors
from .negotiation import SOLUTIONS, TRIPLES, negotiate
from .slips import likely_slips, unknown_package

# What rdflib sends to mean the default graph. Taken at its word, it would select an empty one.
_RDFLIB_DEFAULT = "urn:x-rdflib:default"
FUNCTIONS: dict[NamedNode, Any] = {
    term(":versionIn"): lambda version, wanted: Literal(is_among(version.value, wanted.value))
}
# The characters that XML cannot hold in any form, in UTF-8. One would spoil the whole answer.
_NOT_IN_XML = re.compile(rb"[\x00-\x08\x0b\x0c\x0e-\x1f]|\xef\xbf[\xbe\xbf]")
_LIMIT_REACHED = "There may be more rows than these {:,}. Raise `limit`, or go on with `until`."


class _CappedBuffer(io.BytesIO):
    """A buffer that refuses an answer larger than its cap."""

    def __init__(self, cap: int) -> None:
        super().__init__()
        self._cap = cap

    def write(self, data: Any, /) -> int:
        """Append data, or raise QueryError if that would pass the cap."""
        if self.tell() + len(data) > self._cap:
            raise QueryError(
                "result_too_large",
                f"The answer is larger than {self._cap:,} bytes.",
                "Add a LIMIT, or select fewer variables.",
            )
        return super().write(data)


def evaluate(
    store: Store,
    text: str,
    values: Mapping[str, str] | None,
    accept: str | None,
    default_graphs: Sequence[str],
    named_graphs: Sequence[str],
    max_bytes: int,
) -> tuple[str, bytes, list[str]]:
    """Run a query. Return the answer's media type, its body and warnings, or raise QueryError.

    With `values`, the text is read as a file of `queries/` is.
    """
    text = text.removeprefix("\ufeff")
    limit = None
    warnings: list[str] = []
    if values is not None:
        query = NamedQuery.read("your own", text, given=values)
        values = query.checked(values)
        text = query.bind(values)
        limit = query.row_limit(values)
        for variable in query.variables:
            if variable.kind == "distribution" and values.get(variable.name):
                warnings += unknown_package(store, values[variable.name])
    with no_new_descriptors():  # since parsing a query also runs it
        _check(text)
        dataset = _dataset(text, default_graphs, named_graphs)
    buffer = _CappedBuffer(max_bytes)
    warnings += likely_slips(store, text)
    try:
        result = store.query(
            text, base_iri=NS, prefixes=PREFIXES, custom_functions=FUNCTIONS, **dataset
        )
        if isinstance(result, QueryTriples):
            media_type = negotiate(accept, TRIPLES)
            result.serialize(buffer, RdfFormat.from_media_type(media_type))
        else:
            media_type = negotiate(accept, SOLUTIONS)
            if limit is not None:  # rows can be read only once, so they are counted as lines
                table = _CappedBuffer(max_bytes)
                result.serialize(table, QueryResultsFormat.TSV)
                if table.getvalue().count(b"\n") > limit:
                    warnings.append(_LIMIT_REACHED.format(limit))
                result = parse_query_results(table.getvalue(), QueryResultsFormat.TSV)
            result.serialize(buffer, QueryResultsFormat.from_media_type(media_type))
    except (OSError, RuntimeError, ValueError) as failure:
        detail = f"The query failed: {str(failure)[:300]}."
        raise QueryError("query_failed", detail, "Keep to SPARQL 1.1's own functions.") from None
    body = buffer.getvalue()
    if media_type.endswith("xml"):
        body = _NOT_IN_XML.sub("\N{REPLACEMENT CHARACTER}".encode(), body)
    return media_type, body, warnings


def _check(text: str) -> None:
    """Refuse text that is not a query, or that uses SERVICE."""
    if error := _syntax_error(text):
        raise _refusal(text, error)
    if _uses_keyword(text, "service"):
        raise QueryError(
            "service_refused",
            "SERVICE is not allowed: a query cannot reach the network.",
            "Query the other endpoint from your own client.",
        )


def _syntax_error(text: str) -> SyntaxError | None:
    """Return a query's syntax error, or None. Parsing also runs it, so the store is empty."""
    try:
        Store().query(text, base_iri=NS, prefixes=PREFIXES)
    except SyntaxError as error:
        return error
    except (OSError, RuntimeError):
        pass  # It parsed, and then failed as it will again on the real store.
    return None


def _uses_keyword(text: str, keyword: str) -> bool:
    """Return whether a query uses a word as a keyword.

    It misspells the word everywhere, which breaks a query only at a keyword. No pattern can tell,
    because the parser needs no space around one.
    """
    misspelt, count = re.subn(f"({keyword[0]})({keyword[1:]})", r"\1qq\2", text, flags=re.I)
    return count > 0 and _syntax_error(misspelt) is not None


def _refusal(text: str, error: SyntaxError) -> QueryError:
    """Build the error for text that does not parse as a query."""
    has_verb = re.search("insert|delete|load|clear|drop|create|add|move|copy", text, re.I)
    if has_verb and _is_update(text):
        return QueryError(
            "update_refused",
            "This is a SPARQL update, and the endpoint answers only queries.",
            "Change the graph by editing the ontology, or through /snapshots.",
        )
    place = re.search(r"at (\d+):(\d+)", error.msg)
    where = f" at line {place[1]}, column {place[2]}" if place else ""
    cause = " ".join(re.sub(r"^error at \d+:\d+: ", "", error.msg).split())[:200]
    if not text.strip():
        cause = "it is empty"
    elif "Prefix not found" in error.msg and (prefix := _undeclared_prefix(text)):
        cause = f"the prefix {prefix}: is not declared"
    return QueryError(
        "query_syntax",
        f"The query is not valid SPARQL{where}: {cause}.",
        f"Correct it there or just before. Predeclared prefixes: {': '.join(PREFIXES)}:",
    )


def _undeclared_prefix(text: str) -> str | None:
    """Return the first prefix that a query uses and does not declare, or None."""
    code = re.sub(r"""<[^<>\s]*>|"[^"\n]*"|'[^'\n]*'|#.*""", " ", text)
    declared = {*PREFIXES, *re.findall(r"(?i)\bprefix\s+([\w.-]+):", code)}
    used = re.findall(r"(?<![\w.:?$-])([A-Za-z][\w.-]{0,100}):", code)
    return next((prefix for prefix in used if prefix not in declared), None)


def _is_update(text: str) -> bool:
    """Return whether the text parses as a SPARQL update."""
    try:
        Store().update(text, base_iri=NS, prefixes=PREFIXES)
    except SyntaxError:
        return False
    except (OSError, RuntimeError):
        pass  # Such as LOAD, which can open nothing here.
    return True


def _dataset(text: str, default: Sequence[str], named: Sequence[str]) -> dict[str, Any]:
    """Return the arguments that choose a query's graphs.

    The protocol's graphs override FROM, and FROM overrides the union of all graphs.
    """
    default = [iri for iri in default if iri != _RDFLIB_DEFAULT]
    if not default and not named:
        return {"use_default_graph_as_union": not _uses_keyword(text, "from")}
    try:
        return {
            "default_graph": [NamedNode(iri) for iri in dict.fromkeys(default)],
            "named_graphs": [NamedNode(iri) for iri in dict.fromkeys(named)],
        }
    except ValueError as error:
        raise QueryError(
            "invalid_graph",
            f"A graph's name is not an IRI: {error}.",
            f"The graphs are {NS}declared, {NS}release, {NS}runtime, {NS}inferred and {NS}history.",
        ) from None
