"""The shipped files agree with each other, and every term explains itself."""

import re
from pathlib import Path

import pyshacl
import pytest
from pyoxigraph import Store
from rdflib import RDF, RDFS, Graph
from support.manual import example, page
from warmgraph import kg
from warmgraph.kg import shipped_text
from warmgraph.kg.core.library import library
from warmgraph.kg.core.terms import NS
from warmgraph.kg.query_worker.evaluation import FUNCTIONS

RELEASE = Graph().parse(data=shipped_text(), format="turtle")
TERMS = {str(subject).removeprefix(NS) for subject in RELEASE.subjects(RDF.type)}
GRAPHS = {"declared", "release", "runtime", "inferred", "history"}


def test_every_term_has_a_label_and_a_sentence():
    for subject in set(RELEASE.subjects(RDF.type)):
        assert RELEASE.value(subject, RDFS.label), subject
        assert str(RELEASE.value(subject, RDFS.comment)).endswith("."), subject


def test_the_shapes_are_valid_shacl_over_defined_terms():
    shapes = Graph().parse(data=shipped_text("shapes.ttl"), format="turtle")
    assert pyshacl.validate(RELEASE, shacl_graph=shapes, meta_shacl=True)[0]
    used = {str(node) for node in set(shapes.objects()) - set(shapes.subjects())}
    used = {iri for iri in used if iri.startswith(NS)}
    assert {iri.removeprefix(NS) for iri in used} <= TERMS


def test_the_code_writes_only_defined_terms():
    source = "".join(path.read_text() for path in Path(kg.__file__).parent.rglob("*.py"))
    assert set(re.findall(r'":(\w+)"', source)) <= TERMS | GRAPHS


@pytest.mark.parametrize("query", library().values(), ids=lambda query: query.name)
def test_a_query_file_asks_a_question_and_runs_as_it_stands(query):
    assert "?" in query.question
    Store().query(query.text, custom_functions=FUNCTIONS)
    assert set(re.findall(r"\$(\w+)", query.text)) == {v.name for v in query.variables}
    assert set(re.findall(r"(?<=[\s|]):(\w+)", query.text)) <= TERMS | GRAPHS


def test_the_manual_names_every_query():
    manual = page("sparql")
    assert [name for name in library() if f"`{name}`" not in manual] == []


def test_the_manuals_policy_leads_to_containers(graph, edited):
    graph.routes.set_probe("container_fork", True, frozenset(graph.routes.capabilities()))
    report = graph.apply(edited(example("container-policy")))
    assert report.routes["boxed"].after == ("container_fork",)


def test_the_manuals_examples_work(graph, edited):
    assert graph.apply(edited(example("ontology-additions"))).routes["audited"].after == (
        "forkserver",
    )
    graph.add_snapshot("reports", kg.Recipe(resolved=(("six", "1.0"),)))
    rows = graph.store.engine.query(
        example("holders-of-six"), prefixes={"": NS}, use_default_graph_as_union=True
    )
    assert (
        [row["id"].value for row in rows]
        == [each.id for each in graph.snapshots() if each.state == "revoked"]
        != []
    )
