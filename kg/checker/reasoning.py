"""The release's definitions, and what owlrl infers with them."""

import owlrl
from rdflib import OWL, RDF, RDFS, Graph, Literal, URIRef

from ..core.terms import local_name
from .document import WG

VOCABULARY = (OWL.Class, OWL.ObjectProperty, OWL.DatatypeProperty, OWL.AnnotationProperty)
_AXIOMS = (OWL.propertyChainAxiom, RDF.first, RDF.rest, RDFS.subClassOf, RDFS.subPropertyOf)
_CLOSED = (WG.implies, WG.hasCapability)


def definitions(release: Graph, stated: Graph) -> Graph:
    """Return what every ontology gets from the release: its vocabulary and what is built in.

    So `:probed true` cannot be edited away. A capability that the file defines keeps the file's own
    `:implies`.
    """
    found = Graph()
    for kind in (*VOCABULARY, WG.Capability, WG.Permission):
        for subject in release.subjects(RDF.type, kind):
            found += release.cbd(subject)
    for capability in stated.subjects(RDF.type, WG.Capability):
        found.remove((capability, WG.implies, None))
    for prop, _ in stated.subject_objects(OWL.propertyChainAxiom):
        # Lists are blank nodes, which would not merge with the file's copy.
        for chain in list(found.objects(prop, OWL.propertyChainAxiom)):
            found -= found.cbd(chain)
            found.remove((prop, OWL.propertyChainAxiom, chain))
    return found


def closure(facts: Graph, release: Graph) -> Graph:
    """Return the OWL RL closure of `facts` under the release's axioms.

    A file's own axioms are left out, or owl:sameAs could lend one rung another's probe.
    """
    closed = Graph()
    closed += facts
    closed += release.triples((None, RDF.type, OWL.TransitiveProperty))
    for axiom in _AXIOMS:
        closed += release.triples((None, axiom, None))
    owlrl.DeductiveClosure(owlrl.OWLRL_Semantics).expand(closed)
    return closed


def infer(stated: Graph, release: Graph, default: URIRef) -> Graph:
    """Return what follows and is not stated, but for snapshots. `default` is that policy."""
    facts, inferred = Graph(), Graph()
    for prop in _CLOSED:
        facts += stated.triples((None, prop, None))
    closed = closure(facts, release)
    for prop in _CLOSED:
        inferred += closed.triples((None, prop, None))
    for capability in stated.subjects(RDF.type, WG.Capability):
        inferred.add((capability, WG.name, Literal(local_name(str(capability)))))
    for policy in stated.subjects(WG.mayReach):
        inferred.add((policy, WG.requires, WG.Egress))
    for principal in stated.subjects(RDF.type, WG.Principal):
        allowed = list(stated.objects(principal, WG.allowedPolicy))
        own = stated.value(principal, WG.defaultPolicy)
        own = own or (allowed[0] if len(allowed) == 1 else default)
        inferred.add((principal, WG.defaultPolicy, own))
        if not allowed:
            inferred.add((principal, WG.allowedPolicy, own))
    return inferred - stated
