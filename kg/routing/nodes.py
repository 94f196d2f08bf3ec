"""A cluster's nodes in the graph, each with what its own probes have shown."""

from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from pyoxigraph import Literal, NamedNode, Quad

from ..core.ontology import Ontology
from ..core.terms import RUNTIME, TYPE, literal, minted, term


class NodeInfo(NamedTuple):
    """A machine of the cluster."""

    name: str
    fingerprint: str
    cpus: int
    shown: Mapping[str, frozenset[str]]
    """For each rung that is up there."""


def node_quads(nodes: Iterable[NodeInfo], ontology: Ontology) -> Iterator[Quad]:
    """Yield the quads that describe each node, and each rung that is up on it."""

    def say(subject: NamedNode, prop: str, value: NamedNode | Literal) -> Quad:
        return Quad(subject, term(prop), value, RUNTIME)

    for node in nodes:
        it = minted("node", node.name)
        yield Quad(it, TYPE, term(":Node"), RUNTIME)
        yield say(it, ":name", literal(node.name))
        yield say(it, ":fingerprint", literal(node.fingerprint))
        yield say(it, ":cpus", literal(node.cpus))
        for rung in node.shown.keys() & ontology.rungs.keys():
            site = minted("site", node.name, rung)
            yield Quad(site, TYPE, term(":Site"), RUNTIME)
            yield say(site, ":siteOf", NamedNode(ontology.rungs[rung]))
            yield say(site, ":onNode", literal(node.name))
            for shown in node.shown[rung] & ontology.capabilities.keys():
                yield say(site, ":shown", NamedNode(ontology.capabilities[shown]))
