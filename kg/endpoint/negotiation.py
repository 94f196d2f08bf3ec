"""Choosing the format of a query's answer from an Accept header."""

from collections.abc import Mapping

from ..errors import QueryError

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
    """The format with the highest quality; among equals, the one that the client named first."""
    ranges = _ranges(accept if accept and accept.strip() else "*/*")
    choices: list[tuple[float, int, int, int, str]] = []
    for order, (media_type, aliases) in enumerate(formats.items()):
        # The most specific range that matches decides, so "text/csv;q=0, */*" excludes CSV.
        names = (media_type, *aliases, media_type.partition("/")[0] + "/*", "*/*")
        name = next((name for name in names if name in ranges), None)
        if name and ranges[name][0] > 0:
            quality, position = ranges[name]
            choices.append((-quality, name.count("*"), position, order, media_type))
    if not choices:
        raise QueryError(
            "not_acceptable",
            "The Accept header allows no format in which this kind of query can be answered.",
            f"Accept one of: {', '.join(formats)}.",
        )
    return min(choices)[-1]


def _ranges(accept: str) -> dict[str, tuple[float, int]]:
    ranges: dict[str, tuple[float, int]] = {}
    for position, entry in enumerate(accept.lower().split(",")):
        name, *parameters = (part.strip() for part in entry.split(";"))
        try:
            quality = next((float(p[2:]) for p in parameters if p.startswith("q=")), 1.0)
        except ValueError:
            quality = 1.0
        ranges.setdefault(name, (quality, position))
    return ranges
