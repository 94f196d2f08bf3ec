"""The process that checks an ontology: a request on stdin and a report on stdout, as JSON."""

import gc
import json
import logging
import sys
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from rdflib import BNode, Graph, URIRef

from ..core.errors import OntologyError
from ..core.formats import TURTLE, format_of
from ..core.ontology import shipped_text
from ..core.workers import limit_self
from . import imports, rules, slips, syntax, upgrade
from .declarations import read_snapshots, strip_snapshots
from .destinations import check_destinations, secret_names
from .document import WG, Document
from .facts import facts
from .reasoning import definitions, infer

MEMORY_BYTES = 1536 << 20


def check(text: str, imported: Mapping[str, str] | None = None) -> dict[str, Any]:
    """Validate an ontology and return the fields of an Ontology, or raise OntologyError.

    If it imports files that `imported` lacks, return only their names, as `needs`.
    """
    document = Document(text)
    converted = "" if format_of(text) == TURTLE else syntax.write(document.graph, TURTLE)
    if needs := imports.include_imports(document, imported or {}):
        return {"needs": needs}
    if not document.graph:
        raise OntologyError(
            "The ontology is empty.",
            "Start from the output of `warmgraph ontology show`: an edit replaces the whole file.",
        )
    release = Document(shipped_text()).graph
    shapes = Document(shipped_text("shapes.ttl")).graph
    warnings = slips.borrowed_terms(document, release)
    added = upgrade.additions(document, release, upgrade.earlier_release(document, release), shapes)
    added -= document.graph
    upgrade.drop_redefined_terms(document, release)
    document.graph += added
    document.graph += definitions(release, document.graph)

    rules.check_terms(document, release)
    rules.check_kinds(document)
    rules.check_shapes(document, shapes)
    rules.check_patterns(document)
    check_destinations(document)
    policies = rules.names(document, WG.Policy)
    if "default" not in policies:
        raise OntologyError(
            'The ontology has no policy named "default", which requests use unless they name one.',
            'Add `:default a :Policy ; :name "default" ; :requires :Confined, :NativeRuntime .`',
        )
    rules.check_default_policies(document)
    rules.names(document, WG.Language)
    report: dict[str, Any] = {
        "policies": policies,
        "rungs": rules.names(document, WG.Rung),
        "capabilities": rules.names(document, WG.Capability),
        "principals": rules.names(document, WG.Principal),
        "destinations": rules.names(document, WG.Destination),
        "secrets": secret_names(document),
        "bans": rules.bans(document),
    }
    snapshots = read_snapshots(document, rules.names(document, WG.WarmSnapshot))
    faults = [*imports.remote_imports(document), *slips.empty_bans(document)]
    report |= {
        "converted": converted,
        "facts": facts(document.graph, release),
        "omissions": upgrade.omissions(document.graph, release),
        "faults": [_fields(fault) for fault in faults],
        "setup_faults": [_fields(fault) for fault in slips.broken_setups(document)],
        "warnings": [str(each) for each in (*warnings, *slips.versions_in_names(document))],
    }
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


def _fields(error: OntologyError) -> list[object]:
    return [error.detail, error.fix, error.line, error.column]


def _forbid_network(event: str, _: object) -> None:
    """Stop a parser from fetching anything that `syntax` has failed to refuse."""
    if event in ("socket.connect", "socket.getaddrinfo", "urllib.Request"):
        raise PermissionError("an ontology is read with no network")


def main() -> None:
    """Check the text on stdin, or with `to` convert it. Write the report to stdout."""
    # The caller kills this process at its deadline. The extra second is for a caller that died.
    limit_self(float(sys.argv[1]) + 1, MEMORY_BYTES)
    sys.addaudithook(_forbid_network)
    gc.freeze()  # or collections, and the exit, would walk over all that the imports made
    logging.disable()  # rdflib logs a traceback for each ill-typed literal.
    request = json.load(sys.stdin.buffer)
    try:
        if "to" in request:
            report = {"text": syntax.write(Document(request["text"]).graph, request["to"])}
        else:
            report = check(request["text"], request["imported"])
    except OntologyError as error:
        report = {"refused": _fields(error)}
    json.dump(report, sys.stdout)


if __name__ == "__main__":
    main()
