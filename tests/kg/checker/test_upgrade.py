"""An ontology written for an earlier release gets what was added since, without an edit."""

import pytest
from rdflib import RDF, RDFS, BNode, Graph
from support.needs import CHECKOUT
from warmgraph.kg import KnowledgeGraph, Ontology, OntologyError, shipped_text
from warmgraph.kg.checker import upgrade
from warmgraph.kg.checker.document import WG, Document
from warmgraph.kg.checker.main import check
from warmgraph.kg.checker.reasoning import VOCABULARY
from warmgraph.kg.core.terms import RELEASE

FIRST = (CHECKOUT / "tests/promises/ontology-1.ttl").read_text()
SHAPES = Document(shipped_text("shapes.ttl")).graph
PREFIXES = f"@prefix : <urn:warmgraph:> . @prefix rdf: <{RDF}> ."


def outside_the_vocabulary(text):
    graph = Document(text).graph
    vocabulary = {term for kind in VOCABULARY for term in graph.subjects(RDF.type, kind)}
    return {
        triple
        for term in set(graph.subjects(RDF.type)) - vocabulary
        for triple in graph.triples((term, None, None))
        if triple[1] not in (RDFS.label, RDFS.comment)
    }


def test_the_record_of_the_first_release_is_what_it_shipped():
    assert set(Document(shipped_text("release_1.ttl")).graph) == outside_the_vocabulary(FIRST)


def test_every_earlier_release_is_recorded_and_nothing_to_compare_is_a_blank_node():
    current = int(Document(shipped_text()).graph.value(WG.thisFile, WG.writtenFor))
    for number in range(1, current):
        assert Document(shipped_text(f"release_{number}.ttl")).graph
    nodes = {node for triple in outside_the_vocabulary(shipped_text()) for node in triple}
    assert not any(isinstance(node, BNode) for node in nodes)


def test_the_first_releases_file_has_todays_rules_in_a_graph_of_their_own(shipped, graph):
    first = Ontology.parse(FIRST)
    rules = graph.routes.code_rules("light")
    changes = graph.apply(first)
    assert graph.routes.code_rules("light") == rules != []
    assert graph.routes.code_rules("default") is None
    assert all(route.before == route.after for route in changes.routes.values())
    assert ":threadModules" in first.additions
    assert shipped.additions == ()
    added = {quad.triple for quad in first.quads() if quad.graph_name == RELEASE}
    others = {quad.triple for quad in first.quads() if quad.graph_name != RELEASE}
    assert added and added.isdisjoint(others)


def test_new_permissions_are_listed_and_so_is_what_the_file_goes_without():
    report = check(FIRST.replace(":Workspaces, :Branching ;", ":Workspaces ;", 1))
    assert ":ReadMetrics" in report["additions"]
    assert report["omissions"] == [":forkserver :hasCapability :Branching"]


def test_a_rule_that_is_withheld_or_deleted_from_a_current_file_stays_out():
    report = check(FIRST + ":thisFile :withholds :hostPaths .")
    assert ":hostPaths" not in report["additions"] and ":threadModules" in report["additions"]
    assert check(FIRST + ":thisFile :writtenFor 2 .")["added"].strip() == ""


@pytest.mark.parametrize(
    ("added", "message"),
    [
        (":thisFile :writtenFor 99 .", "needs a newer warmgraph"),
        (':thisFile :writtenFor "1" .', "as a number"),
        (":thisFile :writtenFor 1, 2 .", "Give it once"),
        (":thisFile :withholds :hostPath .", ":hostPath is withheld, but is no term"),
        (":r a :CodeRule ; :needsCapability :Threads .", "Give it any of :onImport"),
        (':r a :CodeRule ; :onImport "a" .', "has no :needsCapability"),
        (':threadModules :onImport "a.b" .', "one top-level module"),
        (':threadNames :onName "(" .', "does not compile"),
    ],
)
@pytest.mark.slow
def test_a_mistake_is_refused_by_name(added, message):
    with pytest.raises(OntologyError, match=message):
        check(FIRST + added)


EARLIER = """
:Confined a :Capability .
:box a :Rung ; :rank 1 ; :hasCapability :Confined .
:agent a :Principal .
"""
LATER = EARLIER.replace(":rank 1", ":rank 2") + (
    """
:Egress a :Capability .
:box :hasCapability :Egress .
:online a :Policy ; :name "online" ; :requires :Confined, :Egress .
:agent :allowedPolicy :online ; :maxQueued 5 .
"""
)
OFFER = ":box :hasCapability :Egress"
GRANT = ":agent :allowedPolicy :online"
QUOTA = ":agent :maxQueued 5"
EVERYTHING = {":Egress", ":online", OFFER, GRANT, QUOTA}


@pytest.mark.parametrize(
    ("file", "left_out"),
    [
        (EARLIER, set()),
        (EARLIER.replace("; :hasCapability :Confined", ""), set()),
        (":agent a :Principal .", {OFFER}),
        (EARLIER + ":agent :maxQueued 9 .", {QUOTA}),
        (EARLIER + ":online a :Policy .", {":online", GRANT}),
        (EARLIER + ':mine a :Policy ; :name "online" .', {":online", GRANT}),
        (EARLIER + ":thisFile :withholds :Egress .", EVERYTHING - {QUOTA}),
        (
            EARLIER + ":thisFile :withholds "
            "[ rdf:subject :box ; rdf:predicate :hasCapability ; rdf:object :Egress ] .",
            {OFFER},
        ),
    ],
)
def test_additions_never_go_against_what_the_operator_decided(file, left_out):
    later, earlier = (Graph().parse(data=PREFIXES + text) for text in (LATER, EARLIER))
    added = upgrade.additions(Document(PREFIXES + file), later, earlier, SHAPES)
    assert set(upgrade.summary(added)) == EVERYTHING - left_out


def test_taking_confined_from_a_rung_in_an_old_file_still_works():
    text = FIRST.replace(":hasCapability :Confined, ", ":hasCapability ", 1)
    graph = KnowledgeGraph(Ontology.parse(text))
    graph.routes.set_probe("forkserver", True, frozenset(graph.routes.capabilities()))
    assert graph.routes.route("default").chain == []
    assert graph.routes.route("trusted", allow_unconfined=True).chain == [("forkserver", 10)]


@pytest.mark.slow
def test_an_old_file_keeps_a_term_that_the_history_now_has_too():
    own = ':source a owl:DatatypeProperty . :numpy :source "git" .'
    assert '"git"' in Ontology.parse(FIRST + own).stated
    with pytest.raises(OntologyError, match="only the service writes"):
        Ontology.parse(FIRST + ':numpy :source "git" .')
