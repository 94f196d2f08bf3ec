"""An ontology's files as one graph, and errors that point at places in them."""

import re
from collections.abc import Iterator
from functools import cached_property
from urllib.parse import urljoin

import rdflib
from rdflib import XSD, BNode
from rdflib.term import Node

from ..core.errors import OntologyError
from ..core.formats import TURTLE, format_of
from ..core.terms import NS, PREFIXES, with_line_feeds
from . import syntax

WG = rdflib.Namespace(NS)

_TOKEN = re.compile(
    r'''"""(?:\\.|[^\\])*?"""|\'\'\'(?:\\.|[^\\])*?\'\'\'|"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'
    | \#[^\n]*
    | <(?P<iri>[^<>\s]*)>
    | (?<![\w-])(?P<prefix>[\w-]*):(?P<local>(?:[\w:%-]|\.(?=[\w:%-]))*)
    | (?P<stop>\.(?!\d))''',
    re.VERBOSE | re.DOTALL,
)


class _File:
    """One text and its graph. Its name is "" for the ontology's own file."""

    def __init__(self, name: str, text: str) -> None:
        self.name = name
        # A checkout's line ends would otherwise reach setup code, and so a snapshot's id.
        self._text = with_line_feeds(text.removeprefix("\ufeff"))
        try:
            self.graph, self._prefixes = syntax.read(self._text, name)
        except OntologyError as error:
            raise error.in_file(name) from None

    def place(self, subject: Node, *then: Node | None) -> tuple[int, int] | tuple[None, None]:
        """Return the line and column of `subject`, or of the terms `then` if they follow it."""
        offset = self._offset_of_value(subject, *then) if isinstance(subject, BNode) else None
        if offset is None and format_of(self._text) == TURTLE:
            mine = [(iri, at) for about, iri, at in self._places if about == str(subject)]
            mine = mine or [(iri, at) for _, iri, at in self._places]
            for wanted in (subject, *then):
                later = (at for iri, at in mine if iri == str(wanted) and at >= (offset or 0))
                offset = next(later, offset)
        if offset is None:
            return None, None
        return self._text.count("\n", 0, offset) + 1, offset - self._text.rfind("\n", 0, offset)

    def _offset_of_value(self, blank: Node, *then: Node | None) -> int | None:
        """Return where a blank node's string for one of these properties is. It has no name."""
        strings = (value for prop, value in self.graph.predicate_objects(blank) if prop in then)
        offsets = [self._text.find(f'"{value}"') for value in strings]
        # With several, which is meant is not known, but they are side by side.
        return min((offset for offset in offsets if offset >= 0), default=None)

    @cached_property
    def _places(self) -> list[tuple[str, str, int]]:
        return list(self._tokens())

    def _tokens(self) -> Iterator[tuple[str, str, int]]:
        """Yield each IRI outside strings and comments, between its subject and its offset."""
        subject = None
        for token in _TOKEN.finditer(self._text):
            if token["iri"] is not None:
                iri = token["iri"]
                if ":" not in iri:
                    iri = urljoin(syntax.base_of(self.name), iri)
            elif token["prefix"] is not None:
                iri = self._prefixes.get(token["prefix"], "") + (token["local"] or "")
            else:
                subject = None if token["stop"] else subject
                continue
            if token["iri"] and iri in self._prefixes.values():
                subject = None  # A PREFIX line has no full stop.
            else:
                subject = subject or syntax.absolute(iri)
                yield subject, syntax.absolute(iri), token.start()


class Document:
    """An ontology's text and the files that it imports. Bad syntax raises OntologyError."""

    def __init__(self, text: str) -> None:
        self.graph = rdflib.Graph()
        self._files: list[_File] = []
        self.include("", text)

    def include(self, name: str, text: str) -> None:
        """Add the statements of an imported file."""
        self._files.append(_File(name, text))
        self.graph += self._files[-1].graph

    def refuse(self, detail: str, fix: str, subject: Node, *then: Node | None) -> OntologyError:
        """Build an error that points at `subject`, or at the terms `then` if they follow it."""

        def relevance(file: _File) -> int:
            said = {node for pair in file.graph.predicate_objects(subject) for node in pair}
            return bool(said) + len(said.intersection(then))

        file = max(self._files, key=relevance)
        return OntologyError(detail, fix, *file.place(subject, *then)).in_file(file.name)


def show(node: Node, most: int | None = 80) -> str:
    """Return a term as its author would write it, with at most `most` characters of a literal."""
    if isinstance(node, BNode):
        return "A blank node"
    if isinstance(node, rdflib.Literal):
        if node.datatype in (XSD.integer, XSD.decimal, XSD.boolean) and not node.ill_typed:
            return node[:most]
        if node.datatype:
            return f'"{node[:most]}"^^{show(node.datatype)}'
        return f'"{node[:most]}"' + (f"@{node.language}" if node.language else "")
    for prefix, namespace in PREFIXES.items():
        if str(node).startswith(namespace):
            return f"{prefix}:{str(node).removeprefix(namespace)}"
    return f"<{str(node).removeprefix(syntax.RELATIVE)}>"
