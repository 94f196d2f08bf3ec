"""The ontology as one principal may read it. Setup code often holds passwords."""

from pyoxigraph import NamedNode, RdfFormat, Triple, serialize

from .core.principals import Principal
from .core.terms import DECLARED, NS, PREFIXES, term
from .graph import KnowledgeGraph

# No term of the vocabulary, so that a text which has it is refused.
_HIDDEN = NamedNode(f"{NS}hidden")
_NOTE = (
    "# This is not the operator's text, which has setup code that only :Administer may read.\n"
    "# It has the same statements, with :hidden in place of that code, so it cannot be applied.\n"
)


def ontology_for(graph: KnowledgeGraph, reader: Principal) -> str:
    """Return the ontology's text, or its statements alone if it has setup code to hide."""
    has_setup = any(each.recipe.setup for each in graph.ontology.snapshots)
    if reader.reads_setup(None) or not has_setup:
        return graph.ontology.turtle
    triples = [
        Triple(subject, prop, _HIDDEN if prop == term(":setup") else value)
        for subject, prop, value, _ in graph.store.engine.quads_for_pattern(
            None, None, None, DECLARED
        )
    ]
    turtle = serialize(sorted(triples, key=str), format=RdfFormat.TURTLE, prefixes=PREFIXES)
    return _NOTE + (turtle or b"").decode()
