"""The RDF syntaxes of an ontology, by media type."""

import re

TURTLE = "text/turtle"
N_TRIPLES = "application/n-triples"
RDF_XML = "application/rdf+xml"
JSON_LD = "application/ld+json"

FORMAT_OF_SUFFIX = {
    ".ttl": TURTLE,
    ".nt": N_TRIPLES,
    ".rdf": RDF_XML,
    ".owl": RDF_XML,
    ".jsonld": JSON_LD,
}

# An IRI has no white space, and an XML document's first tag has some before its namespaces.
_XML = re.compile(r"\s*<([?!]|[\w:.-]+\s)")
_JSON = re.compile(r"\s*(\[\s*)?\{")


def format_of(text: str) -> str:
    """Return a text's syntax, by how it begins. N-Triples counts as Turtle, of which it is part."""
    text = text.removeprefix("\ufeff")
    if _XML.match(text):
        return RDF_XML
    return JSON_LD if _JSON.match(text) else TURTLE
