"""What an edit does to the revocations, names and policies that are there before it."""

import pytest
from warmgraph.kg import KnowledgeGraph, OntologyError, QueryError, Recipe, SnapshotRefused

NEW_ROOT = ':base :imports "csv" .'


def states(graph, *names):
    return [graph.snapshot(name).state for name in names]


def test_a_revocation_follows_a_snapshot_that_is_rebuilt_on_a_new_parent(graph, edited):
    graph.tree.revoke("pandas")
    old = graph.snapshot("pandas").id
    stored = {"file": graph.tree.snapshot_turtle("pandas")}
    changes = graph.apply(edited(NEW_ROOT))
    assert "pandas" in changes.rebuilt
    assert (changes.revoked, changes.reinstated) == ({}, ())
    restarted = KnowledgeGraph(edited(NEW_ROOT))
    restarted.tree.load_snapshots(stored)
    for each in (graph, restarted):
        assert states(each, "numpy", "pandas", "plotting") == ["ready", "revoked", "revoked"]
        assert each.tree.reinstate("pandas") == [old]
        assert states(each, "pandas", "plotting") == ["ready", "ready"]


def test_a_new_recipe_is_not_revoked_and_the_report_says_so(graph, edited):
    graph.tree.revoke("pandas")
    changes = graph.apply(edited(':pandas :imports "csv" .'))
    assert changes.reinstated == ("pandas", "plotting")
    assert states(graph, "pandas") == ["ready"]


def test_declaring_an_export_adds_and_drops_nothing(graph, shipped):
    graph.add_snapshot("base", Recipe(setup="X = 1"), "made")
    there = graph.apply(type(shipped).parse(graph.tree.export()))
    back = graph.apply(shipped)
    assert (there.added, back.dropped) == ((), ())


def test_a_policy_that_a_snapshot_has_cannot_be_dropped(graph, edited, shipped):
    graph.apply(edited(':mine a :Policy ; :name "mine" .'))
    graph.add_snapshot("base", Recipe(), "bound", "mine")
    with pytest.raises(OntologyError, match='"bound" has the policy "mine"'):
        graph.apply(shipped)
    graph.remove_snapshot("bound")
    graph.apply(shipped)
    assert "mine" not in graph.routes.policies()


def test_one_of_two_names_is_removed_alone(graph):
    id = graph.add_snapshot("base", Recipe(setup="T = 2"), "kept").id
    graph.add_snapshot("base", Recipe(setup="T = 2"), "scratch")
    with pytest.raises(SnapshotRefused, match="kept, scratch"):
        graph.remove_snapshot(id)
    assert graph.tree.remove_name("scratch")
    assert graph.snapshot(id).names == ("kept",)
    assert not graph.tree.remove_name("kept")


@pytest.mark.parametrize(
    ("held", "asked", "is_found"),
    [
        ("1.16.0", "1.16", True),
        ("1.16", "1.16.0", True),
        ("2.1.0+cpu", "2.1", True),
        ("1.10", "1.1", False),
        ("1.16.1", "1.16", False),
        ("4.9.0", "<4.10", True),
        ("4.10.0", "<4.10", False),
        ("2.0rc1", ">=1.9", True),
        ("1.1", "1.0,1.1", True),
        ("3.0", "==1.0 || >=2,<4", True),
        ("2020d", "2020d", True),
        ("2020d", "<1", True),
    ],
)
async def test_holders_compares_versions_and_not_their_spelling(graph, ask, held, asked, is_found):
    graph.add_snapshot("base", Recipe(resolved=(("six", held),)))
    assert len(await ask("holders", package="six", version=asked)) == is_found


@pytest.mark.parametrize(
    ("text", "cause"),
    [(" ", "it is empty"), ('SELECT * { ?s rdf:type "a:b" ; foaf:name ?o }', "prefix foaf: is")],
)
async def test_common_mistakes_in_a_query_are_named(queries, text, cause):
    with pytest.raises(QueryError, match=cause):
        await queries.query(text)
