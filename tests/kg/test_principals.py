"""Principals in the ontology: what is refused, what follows, and what belongs to whom."""

import pytest
from warmgraph.kg import ADMIN, KnowledgeGraph, Ontology, OntologyError, Recipe, UnknownName

TEAMS = """
:a a :Principal ; :name "a" ; :allowedPolicy :light .
:b a :Principal ; :name "b" ; :defaultPolicy :trusted ; :maxQueued 0 ; :maxTimeoutS 1.5 .
"""


@pytest.mark.parametrize(
    ("facts", "said"),
    [
        (':name "admin"', "The admin is built in"),
        (':name "agent"', 'Duplicate principal name "agent"'),
        (':name "x" ; :may :Exec', "Did you mean :Execute?"),
        (':name "x" ; :maxConcurrent 0', "at least 1"),
        (':name "x" ; :allowedPolicy :light ; :defaultPolicy :strict', "which it is not allowed"),
    ],
)
@pytest.mark.slow
def test_a_wrong_principal_is_refused_at_its_line(edited, facts, said):
    with pytest.raises(OntologyError) as caught:
        edited(f":x a :Principal ; {facts} .")
    assert said in str(caught.value) and caught.value.line


def test_a_principal_has_only_what_it_is_given(edited):
    a, b = map(KnowledgeGraph(edited(TEAMS)).principals.get, "ab")
    assert (a.policies, a.default_policy, a.may, a.callbacks) == ({"light"}, "light", set(), set())
    assert (b.policies, b.max_queued, b.max_timeout_s, a.max_queued) == ({"trusted"}, 0, 1.5, None)


def test_the_admin_keeps_everything_in_an_ontology_with_no_principal(graph):
    prefix = "@prefix : <urn:warmgraph:> ."
    policy, root = ':default a :Policy ; :name "default" .', ':b a :WarmSnapshot ; :name "base" .'
    assert graph.apply(Ontology.parse(prefix + policy + root)).principals_removed == ("agent",)
    assert graph.principals == {"admin": ADMIN}


def test_an_export_keeps_owners_ids_and_each_owners_names(edited):
    graph = KnowledgeGraph(edited(TEAMS))
    made = {
        owner: graph.add_snapshot("base", Recipe(setup="1", owner=owner), "same").id
        for owner in ("a", "b", "")
    }
    exported = Ontology.parse(graph.tree.export())
    assert graph.apply(exported).added == ()
    for each in (graph, KnowledgeGraph(exported)):
        askers = {owner: each.principals[owner or "admin"] for owner in made}
        assert {owner: each.snapshot("same", who).id for owner, who in askers.items()} == made
        with pytest.raises(UnknownName):
            each.snapshot(made[""], askers["a"])


def test_owner_follows_a_principal_to_a_new_iri(edited):
    graph = KnowledgeGraph(edited(TEAMS))
    graph.add_snapshot("base", Recipe(setup="1", owner="a"))
    graph.apply(edited(TEAMS.replace(":a a", ":renamed a")))
    query = "SELECT ?o { ?s <urn:warmgraph:owner> ?o }"
    found = graph.store.engine.query(query, use_default_graph_as_union=True)
    assert [row["o"].value for row in found] == ["urn:warmgraph:renamed"]
