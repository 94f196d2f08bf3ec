"""Reads and writes the RDF syntaxes that an ontology may have. Nothing is ever fetched."""

import json
import math
import posixpath
import re
import warnings
from collections.abc import Iterator
from decimal import Decimal
from urllib.parse import quote
from xml.sax import SAXParseException

import rdflib
from pyoxigraph import BlankNode, Literal, NamedNode, RdfFormat, Store, parse
from rdflib.term import Node

from ..core.errors import OntologyError
from ..core.formats import JSON_LD, N_TRIPLES, RDF_XML, TURTLE, format_of
from ..core.terms import PREFIXES

RELATIVE = "urn:warmgraph-file:"
"""What a relative IRI starts with once read. The rest is relative to the ontology's folder."""

# Relative IRIs are resolved in a made-up folder, so that moving the files changes none of them.
# It is deep so that `..` has somewhere to go.
_ORIGIN = "file://warmgraph"
_FOLDER = "/-" * 32
# JSON-LD drops a key that its context does not define. With this default, such a key shows.
_UNDEFINED = "urn:warmgraph-undefined:"
_RDFLIB_FORMATS = {TURTLE: "turtle", N_TRIPLES: "nt", RDF_XML: "xml", JSON_LD: "json-ld"}


def base_of(file: str) -> str:
    """Return the base IRI for an imported file, or with "" for the ontology's own."""
    return _ORIGIN + quote(posixpath.join(_FOLDER, file))


def absolute(iri: str) -> str:
    """Return an IRI as it is kept: one from the made-up folder moves to `RELATIVE`."""
    if not (found := re.fullmatch(rf"{_ORIGIN}(/[^#?]*)(.*)", iri)):
        return iri
    path, rest = found.groups()
    if path.startswith(f"{_FOLDER}/"):
        path = path.removeprefix(f"{_FOLDER}/")
    elif path.startswith("/-/"):
        path = posixpath.relpath(path, _FOLDER)
    return RELATIVE + path + rest


def read(text: str, file: str = "") -> tuple[rdflib.Graph, dict[str, str]]:
    """Return a text's graph and its prefixes, or raise OntologyError for bad syntax."""
    if (syntax := format_of(text)) != TURTLE:
        with warnings.catch_warnings(action="ignore"):  # rdflib uses its own deprecated names
            text = _as_n_triples(text, syntax, base_of(file))
    # pyoxigraph is the stricter parser and reports positions. Its store puts literals in the form
    # in which the service will see them.
    parser = parse(text, RdfFormat.TURTLE, base_iri=base_of(file), rename_blank_nodes=True)
    store = Store()
    try:
        store.extend(parser)
    except SyntaxError as error:
        cause = re.sub(r"^Parser error [^:]*: ", "", error.msg)
        if syntax != TURTLE:
            raise _invalid(syntax, cause) from None
        raise OntologyError(
            f"The ontology is not valid Turtle: {cause[:300].rstrip('.')}.",
            "Correct the syntax there. A missing `;` or `.` shows up on the line after it.",
            error.lineno,
            error.offset,
        ) from None
    graph = rdflib.Graph()
    for quad in store:
        graph.add((_node(quad.subject), _node(quad.predicate), _node(quad.object)))
    return graph, parser.prefixes


def write(graph: rdflib.Graph, syntax: str) -> str:
    """Return a graph as a text in the syntax of this media type."""
    for prefix, namespace in PREFIXES.items():
        graph.bind(prefix, namespace)
    try:
        return graph.serialize(format=_RDFLIB_FORMATS[syntax])
    except ValueError as error:
        raise OntologyError(
            f"The ontology cannot be written as {syntax}: {error}.", "Use Turtle."
        ) from None


def _as_n_triples(text: str, syntax: str, base: str) -> str:
    """Parse RDF/XML or JSON-LD with rdflib, and return the triples of all its graphs."""
    dataset = rdflib.Dataset()
    try:
        if syntax == JSON_LD:
            _refuse_outside_contexts(json.loads(text))
            context = {"@vocab": _UNDEFINED}
            dataset.parse(data=text, format="json-ld", publicID=base, context=context)
        else:
            _refuse_outside_entities(text)
            dataset.parse(data=text, format="xml", publicID=base)
        graph = rdflib.Graph()
        for subject, prop, value, _ in dataset.quads():
            graph.add((subject, prop, _plain_number(value) if syntax == JSON_LD else value))
        triples = graph.serialize(format="nt")
    except OntologyError:
        raise
    except json.JSONDecodeError as error:
        raise _invalid(syntax, error.msg, error.lineno, error.colno) from None
    except SAXParseException as error:
        column = (error.getColumnNumber() or 0) + 1
        raise _invalid(syntax, error.getMessage(), error.getLineNumber(), column) from None
    except Exception as error:  # rdflib raises errors of many kinds for a bad document
        raise _invalid(syntax, str(error) or type(error).__name__) from None
    if undefined := re.search(f"<{_UNDEFINED}([^>]*)>", triples):
        raise OntologyError(
            f'The JSON-LD uses "{undefined[1][:80]}", which its @context does not define.',
            'Add "@vocab": "urn:warmgraph:" to the @context, or write the whole IRI.',
        )
    return triples


def _refuse_outside_contexts(document: object) -> None:
    """Refuse JSON-LD that names a context by its address, which rdflib would fetch or open."""
    for address in _context_addresses(document, is_context=False):
        raise OntologyError(
            f"The JSON-LD takes a context from {address[:200]!r}, and none is ever fetched.",
            "Write the @context into the document.",
        )


def _context_addresses(value: object, is_context: bool) -> Iterator[str]:
    if isinstance(value, str) and is_context:
        yield value
    elif isinstance(value, list):
        for item in value:
            yield from _context_addresses(item, is_context)
    elif isinstance(value, dict):
        for key, item in value.items():
            yield from _context_addresses(item, key in ("@context", "@import"))


def _refuse_outside_entities(text: str) -> None:
    """Refuse XML with an external entity, which the parser would leave out in silence."""
    if re.search(r"<!(ENTITY|DOCTYPE)\s+(%\s+)?\S+\s+(SYSTEM|PUBLIC)\b", text):
        raise OntologyError(
            "The RDF/XML has an external entity, and none is ever read.",
            "Write its text into the document, or use owl:imports.",
        )


def _plain_number(value: Node) -> Node:
    """Return a JSON number such as 20.5 as the decimal that it would be in Turtle."""
    number = value.value if isinstance(value, rdflib.Literal) else None
    if isinstance(number, float) and math.isfinite(number):
        return rdflib.Literal(Decimal(repr(number)))
    return value


def _invalid(
    syntax: str, cause: str, line: int | None = None, column: int | None = None
) -> OntologyError:
    name = "JSON-LD" if syntax == JSON_LD else "RDF/XML"
    detail = f"The ontology is not valid {name}: {cause[:300].rstrip('.')}."
    return OntologyError(detail, "Correct the syntax.", line, column)


def _node(term: object) -> Node:
    """Convert a pyoxigraph term to an rdflib one."""
    if isinstance(term, NamedNode):
        return rdflib.URIRef(absolute(term.value))
    if isinstance(term, BlankNode):
        return rdflib.BNode("b" + term.value)
    if isinstance(term, Literal):
        if term.language or term.datatype.value == str(rdflib.XSD.string):
            return rdflib.Literal(term.value, lang=term.language)
        return rdflib.Literal(term.value, datatype=term.datatype.value, normalize=False)
    # Nested deeply enough, these crash whichever process loads them.
    raise OntologyError(
        "The ontology has a triple term (<< ... >>), which warmgraph does not take.",
        "State the fact as plain triples.",
    )
