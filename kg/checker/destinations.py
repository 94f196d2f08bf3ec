"""The rules on destinations that a shape cannot state."""

import re
from ipaddress import IPv4Address, IPv6Address

from rdflib import RDF
from rdflib.term import Node

from .document import WG, Document, show

_AUTHORITY = re.compile(r"(?:https?://)?(\[.*\]|[^:/]*)(?::([0-9]+))?/?", re.IGNORECASE)
_NUMBER = re.compile(r"[0-9]+|0x[0-9a-f]*")


def check_destinations(document: Document) -> None:
    """Refuse an address that no request could match, and two names with one variable."""
    graph = document.graph
    by_variable: dict[str, Node] = {}
    for destination in sorted(graph.subjects(RDF.type, WG.Destination), key=str):
        for prop in (WG.origin, WG.connectTo):
            value = graph.value(destination, prop)
            if value is not None and (fix := _fault_in(str(value))):
                detail = (
                    f"{show(destination)} has {show(prop)} {show(value)}, which is not allowed."
                )
                raise document.refuse(detail, fix, destination, prop)
        variable = str(graph.value(destination, WG.name)).upper().replace("-", "_")
        if (other := by_variable.setdefault(variable, destination)) != destination:
            detail = (
                f"{show(other)} and {show(destination)} would both be "
                f"WARMGRAPH_DESTINATION_{variable} in a guest."
            )
            raise document.refuse(detail, "Rename one of them.", destination, WG.name)


def secret_names(document: Document) -> dict[str, str]:
    """Return the name of each destination's secret, by the destination's name."""
    graph = document.graph
    return {
        str(graph.value(destination, WG.name)): str(secret)
        for destination, secret in sorted(graph.subject_objects(WG.secret), key=str)
        if (destination, RDF.type, WG.Destination) in graph
    }


def _fault_in(text: str) -> str | None:
    """Return the fix for a port or an IP address that is not in the form that the proxy asks by."""
    found = _AUTHORITY.fullmatch(text.lower())
    assert found, "the shapes allow no other"
    host, port = found.groups()
    if port and int(port) > 65535:
        return "Give a port from 1 to 65535."
    try:
        if host.startswith("[") and (usual := f"[{IPv6Address(host[1:-1])}]") != host:
            return f"Write the address as {usual}."
        if _NUMBER.fullmatch(host.rpartition(".")[2]):
            IPv4Address(host)
    except ValueError:
        return "Write an IP address in full, as in 192.0.2.1 or [2001:db8::1], with no wildcard."
    return None
