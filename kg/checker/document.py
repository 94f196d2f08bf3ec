"""Parses a user's Turtle, and points at places in it."""

import re
from collections.abc import Iterator

import rdflib
from pyoxigraph import BlankNode, Literal, NamedNode, RdfFormat, Store, parse
from rdflib.term import Node

from ..core.errors import OntologyError
from ..core.terms import NS, PREFIXES

WG = rdflib.Namespace(NS)

_TOKEN = re.compile(
    r'''"""(?:\\.|[^\\])*?"""|\'\'\'(?:\\.|[^\\])*?\'\'\'|"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'
    | \#[^\n]*
    | <(?P<iri>[^<>\s]*)>
    | (?<![\w-])(?P<prefix>[\w-]*):(?P<local>(?:[\w:%-]|\.(?=[\w:%-]))*)
    | (?P<stop>\.(?!\d))''',
    re.VERBOSE | re.DOTALL,
)


class Document:
    """A Turtle text and its graph. Making one raises OntologyError for bad syntax."""

    def __init__(self, text: str) -> None:
        self.text = text.removeprefix("\ufeff")
        self.graph = rdflib.Graph()
        # pyoxigraph is the stricter parser and reports positions. Its store puts literals in the
        # form in which the service will see them.
        parser = parse(self.text, RdfFormat.TURTLE)
        store = Store()
        try:
            store.extend(parser)
        except SyntaxError as error:
            cause = re.sub(r"^Parser error [^:]*: ", "", error.msg)[:300].rstrip(".")
            raise OntologyError(
                f"The ontology is not valid Turtle: {cause}.",
                "Correct the syntax there. A missing `;` or `.` shows up on the line after it.",
                error.lineno,
                error.offset,
            ) from None
        self._prefixes = parser.prefixes
        for quad in store:
            self.graph.add((_node(quad.subject), _node(quad.predicate), _node(quad.object)))

    def refuse(self, detail: str, fix: str, subject: Node, *then: Node | None) -> OntologyError:
        """Build an error that points at `subject`, or at the terms `then` if they follow it."""
        tokens = list(self._tokens())
        mine = [(iri, at) for about, iri, at in tokens if about == str(subject)]
        mine = mine or [(iri, at) for _, iri, at in tokens]
        offset = None
        for wanted in (subject, *then):
            later = (at for iri, at in mine if iri == str(wanted) and at >= (offset or 0))
            offset = next(later, offset)
        if offset is None:
            return OntologyError(detail, fix)
        line = self.text.count("\n", 0, offset) + 1
        return OntologyError(detail, fix, line, offset - self.text.rfind("\n", 0, offset))

    def _tokens(self) -> Iterator[tuple[str, str, int]]:
        """Yield each IRI outside strings and comments, between its subject and its offset."""
        subject = None
        for token in _TOKEN.finditer(self.text):
            if token["stop"] or token["iri"] in self._prefixes.values():
                subject = None  # A PREFIX line has no full stop.
            elif token["iri"] is not None or token["prefix"] is not None:
                iri = token["iri"] or self._prefixes.get(token["prefix"], "") + (
                    token["local"] or ""
                )
                subject = subject or iri
                yield subject, iri, token.start()


def show(node: Node) -> str:
    """Return a term as its author would write it."""
    if isinstance(node, rdflib.BNode):
        return "A blank node"
    if isinstance(node, rdflib.Literal):
        return f'"{node[:80]}"' if node.datatype is None else str(node)[:80]
    for prefix, namespace in PREFIXES.items():
        if str(node).startswith(namespace):
            return f"{prefix}:{str(node).removeprefix(namespace)}"
    return f"<{node}>"


def _node(term: object) -> Node:
    """Convert a pyoxigraph term to an rdflib one."""
    if isinstance(term, NamedNode):
        return rdflib.URIRef(term.value)
    if isinstance(term, BlankNode):
        return rdflib.BNode("b" + term.value.encode().hex())
    if isinstance(term, Literal):
        if term.language or term.datatype.value == str(rdflib.XSD.string):
            return rdflib.Literal(term.value, lang=term.language)
        return rdflib.Literal(term.value, datatype=term.datatype.value, normalize=False)
    # Nested deeply enough, these crash whichever process loads them.
    raise OntologyError(
        "The ontology has a triple term (<< ... >>), which warmgraph does not take.",
        "State the fact as plain triples.",
    )
