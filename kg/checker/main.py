"""The process that checks an ontology: Turtle on stdin, a verdict and JSON on stdout."""

import json
import logging
import sys
from dataclasses import asdict
from typing import Any

from rdflib import BNode, Graph, URIRef

from ..core.errors import OntologyError
from ..core.ontology import shipped_text
from ..core.workers import limit_self
from . import rules, upgrade
from .declarations import read_snapshots, strip_snapshots
from .document import WG, Document
from .reasoning import definitions, infer

MEMORY_BYTES = 1536 << 20


def check(text: str) -> dict[str, Any]:
    """Validate an ontology and return the fields of an Ontology, or raise OntologyError."""
    document = Document(text)
    if not document.graph:
        raise OntologyError(
            "The ontology is empty.",
            "Start from the output of `warmgraph ontology show`: an edit replaces the whole file.",
        )
    release = Document(shipped_text()).graph
    shapes = Document(shipped_text("shapes.ttl")).graph
    added = upgrade.additions(document, release, upgrade.earlier_release(document, release), shapes)
    document.graph += definitions(release, document.graph)
    added -= document.graph
    document.graph += added

    rules.check_terms(document, release)
    rules.check_kinds(document)
    rules.check_shapes(document, shapes)
    rules.check_patterns(document)
    policies = rules.names(document, WG.Policy)
    if "default" not in policies:
        raise OntologyError(
            'The ontology has no policy named "default", which requests use unless they name one.',
            'Add `:default a :Policy ; :name "default" ; :requires :Confined, :NativeRuntime .`',
        )
    rules.check_default_policies(document)
    report = {
        "policies": policies,
        "rungs": rules.names(document, WG.Rung),
        "capabilities": rules.names(document, WG.Capability),
        "principals": rules.names(document, WG.Principal),
        "bans": rules.bans(document),
    }
    snapshots = read_snapshots(document, rules.names(document, WG.WarmSnapshot))
    strip_snapshots(document)
    return report | {
        "snapshots": [asdict(snapshot) for snapshot in snapshots],
        "stated": _n_triples(document.graph - added),
        "added": _n_triples(document.graph & added),
        "additions": upgrade.summary(added),
        "inferred": _n_triples(infer(document.graph, release, URIRef(policies["default"]))),
    }


def _n_triples(graph: Graph) -> str:
    """Serialise a graph, with IRIs for blank nodes, which each copy of the store would rename."""
    named = Graph()
    for triple in graph:
        subject, prop, value = (WG[f"blank:{n}"] if isinstance(n, BNode) else n for n in triple)
        named.add((subject, prop, value))
    return named.serialize(format="nt")


def main() -> None:
    """Check the Turtle on stdin, and write the verdict and its report to stdout."""
    # The caller kills this process at its deadline. The extra second is for a caller that died.
    limit_self(float(sys.argv[1]) + 1, MEMORY_BYTES)
    logging.disable()  # rdflib logs a traceback for each ill-typed literal.
    try:
        verdict, report = "accepted", check(sys.stdin.buffer.read().decode())
    except OntologyError as error:
        verdict, report = "refused", [error.detail, error.fix, error.line, error.column]
    sys.stdout.write(f"{verdict}\n{json.dumps(report)}")


if __name__ == "__main__":
    main()
