"""Choosing the format of a query's answer from an Accept header."""

from collections.abc import Mapping
from contextlib import suppress

import mimeparse

from ..core.errors import QueryError

# Each format's own media type, and the other names that clients use for it. The first is the
# default. The reply carries the format's own type, since rdflib picks its parser by it.
SOLUTIONS: Mapping[str, tuple[str, ...]] = {
    "application/sparql-results+json": ("application/json",),
    "application/sparql-results+xml": ("application/xml", "text/xml"),
    "text/csv": (),
    "text/tab-separated-values": (),
}
TRIPLES: Mapping[str, tuple[str, ...]] = {
    "text/turtle": ("application/turtle", "application/x-turtle"),
    "application/rdf+xml": ("application/xml", "text/xml"),
    "application/n-triples": ("text/plain",),
    "application/ld+json": ("application/json",),
}


def negotiate(accept: str | None, formats: Mapping[str, tuple[str, ...]]) -> str:
    """Return the format with the highest quality; among equals, the one that was named first."""
    header = (accept or "").strip().lower() or "*/*"
    own_types = {media_type: media_type for media_type in formats}
    own_types |= {alias: own for own, aliases in formats.items() for alias in aliases}
    least_preferred_first = sorted(own_types, key=header.find)[::-1]
    with suppress(mimeparse.MimeTypeParseException):
        if best := mimeparse.best_match(least_preferred_first, header):
            return own_types[best]
    raise QueryError(
        "not_acceptable",
        "The Accept header allows no format in which this kind of query can be answered.",
        f"Accept one of: {', '.join(formats)}.",
    )
