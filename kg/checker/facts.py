"""What an ontology means, in a form in which two versions can be compared."""

from collections import defaultdict

from rdflib import OWL, RDF, RDFS, BNode, Graph
from rdflib.term import Node

from .document import WG, show
from .reasoning import VOCABULARY

_WORDING = (RDFS.label, RDFS.comment)
_DEEPEST = 8


def facts(graph: Graph, release: Graph) -> dict[str, dict[str, list[str]]]:
    """Return each subject's values by property, as Turtle writes them.

    Labels, comments and the release's vocabulary are left out, since editing them does nothing.
    """
    vocabulary = {term for kind in VOCABULARY for term in release.subjects(RDF.type, kind)}
    found: defaultdict[str, defaultdict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
    for subject, prop, value in graph:
        if subject in vocabulary or prop in _WORDING or value == OWL.NamedIndividual:
            continue
        # A blank node is shown within the value that refers to it. A ban acts wherever it is.
        is_inner = isinstance(subject, BNode) and (None, None, subject) in graph
        if not is_inner or prop == WG.requirement:
            found[_written(graph, subject)][show(prop)].add(_written(graph, value))
    return {
        subject: {prop: sorted(values) for prop, values in properties.items()}
        for subject, properties in found.items()
    }


def _written(graph: Graph, node: Node, within: tuple[Node, ...] = ()) -> str:
    """Return a term in full. A blank node has no lasting name, so it is given by its statements."""
    if not isinstance(node, BNode):
        return show(node, most=None)
    if node in within or len(within) == _DEEPEST:
        return "[ … ]"
    statements = sorted(
        f"{show(prop)} {_written(graph, value, (*within, node))}"
        for prop, value in graph.predicate_objects(node)
        if prop not in (*_WORDING, RDF.type)
    )
    return f"[ {' ; '.join(statements)} ]"
