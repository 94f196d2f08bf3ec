"""The namespace, the named graphs, and the one way in which Python values become RDF terms."""

import re
from functools import cache
from urllib.parse import quote

from pyoxigraph import Literal, NamedNode

NS = "urn:warmgraph:"
PREFIXES = {
    "": NS,
    "owl": "http://www.w3.org/2002/07/owl#",
    "prov": "http://www.w3.org/ns/prov#",
    "rdf": "http://www.w3.org/1999/02/22-rdf-syntax-ns#",
    "rdfs": "http://www.w3.org/2000/01/rdf-schema#",
    "xsd": "http://www.w3.org/2001/XMLSchema#",
}


@cache
def term(name: str) -> NamedNode:
    """Return a term of the vocabulary, written as in Turtle: ":rank" or "prov:used"."""
    prefix, _, local = name.partition(":")
    return NamedNode(PREFIXES[prefix] + local)


TYPE = term("rdf:type")
DECLARED = term(":declared")
RELEASE = term(":release")
RUNTIME = term(":runtime")
INFERRED = term(":inferred")
HISTORY = term(":history")


def encodable(text: str) -> str:
    """Return `text` without lone surrogates, which JSON can carry and RDF cannot."""
    return text if text.isascii() else text.encode(errors="replace").decode()


def with_line_feeds(text: str) -> str:
    """Return `text` with each CRLF or CR as LF, which is how Python reads source code."""
    return re.sub(r"\r\n?", "\n", text)


def literal(value: str | int | bool) -> Literal:
    """Return a Python value as an RDF literal."""
    return Literal(encodable(value) if isinstance(value, str) else value)


def minted(kind: str, *parts: str) -> NamedNode:
    """Return the IRI of something that the service names, such as urn:warmgraph:module:numpy."""
    escaped = ":".join(quote(part, safe="", errors="replace") for part in parts)
    return NamedNode(f"{NS}{kind}:{escaped}")


def local_name(iri: str) -> str:
    """Return the part of an IRI after its last colon, slash or hash."""
    return re.split(r"[:/#]", iri)[-1]
