"""Edits, restarts and exports lose nothing that was acknowledged."""

import pytest
from warmgraph.kg import KnowledgeGraph, Ontology, OntologyError, Recipe, RouteChange, UnknownName

HOSTILE = 'a" } ; <b> \\ \'\'\' """ $snapshot\r\n# \x00 é'
CSV = Recipe(imports=("csv",))
RICH = Recipe(
    imports=("sqlite3", "csv"),
    packages=("six>=1",),
    resolved=(("six", "1.16.0"),),
    setup=f"TEXT = {HOSTILE}",
    files=(("data/a b.csv", "0" * 64),),
)
ADDED = """
:reports a :WarmSnapshot ; :name "reports" ; :derivedFrom :base ; :keepWarm true ;
    :imports "sqlite3", "csv" ; :setup "RATE = 0.19" ; :policy :boxed .
:boxed a :Policy ; :name "boxed" ; :requires :Confined, :ContainerIsolation .
"""
RESHAPE = (
    (':imports "pandas"', ':imports "pandas", "csv"'),
    (':name "plotting"', ':name "charts"'),
    (":rank 30", ":rank 3"),
)
NEW_ROOT = (':imports "bisect", ', ":imports ")


def populate(graph):
    graph.add_snapshot("pandas", RICH, HOSTILE, "strict")
    graph.add_snapshot(HOSTILE, CSV, "leaf")
    graph.add_snapshot("numpy", Recipe(imports=("pandas",)), "frames")
    graph.tree.revoke(graph.add_snapshot("base", CSV).id)
    graph.tree.revoke("plotting")


def files(graph):
    return {snapshot.id: graph.tree.snapshot_turtle(snapshot.id) for snapshot in graph.snapshots()}


def summary(graph):
    return {s.id: (s.parent, s.recipe, s.policy, set(s.names), s.state) for s in graph.snapshots()}


def snapshot_facts(graph):
    nodes = {snapshot.iri for snapshot in graph.snapshots()}
    return {quad for quad in graph.store.engine if quad.subject.value in nodes}


def test_a_preview_says_what_apply_does_and_changes_nothing(graph, edited):
    before = set(graph.store.engine)
    changes = graph.preview(edited(ADDED, *RESHAPE), allow_unconfined=True)
    assert set(graph.store.engine) == before
    assert changes.routes["trusted"] == RouteChange(
        ("forkserver", "local"), ("local", "forkserver")
    )
    assert changes.routes["boxed"] == RouteChange(None, ())
    assert (changes.added, changes.rebuilt) == (("reports", "charts"), ("pandas",))
    assert changes.dropped == ("plotting",)
    assert graph.apply(edited(ADDED, *RESHAPE), allow_unconfined=True) == changes
    reports = graph.snapshot("reports")
    assert (reports.keep_warm, reports.policy, reports.pure) == (True, "boxed", False)


def test_an_edit_keeps_rewards_revocations_and_surviving_parents(graph, shipped, edited):
    graph.routes.set_reward("forkserver", 0.5)
    graph.tree.revoke("plotting")
    numpy, pandas = graph.snapshot("numpy").id, graph.snapshot("pandas").id
    graph.parents.started("kept", numpy, "forkserver", [], 1)
    graph.parents.started("lost", pandas, "forkserver", [], 1)
    assert pandas in graph.apply(edited(ADDED, *RESHAPE)).removed_ids
    assert graph.routes.route("default").chain == [("forkserver", 15)]
    assert graph.parents.superset(["pandas"], "forkserver").snapshot_id == numpy
    graph.parents.ended("lost")
    graph.apply(shipped)
    assert graph.snapshot("plotting").state == "revoked"


def test_a_changed_ancestor_stays_for_its_run_time_descendants(graph, edited):
    old = graph.snapshot("pandas").id
    mine = graph.add_snapshot("pandas", CSV, "mine")
    graph.apply(edited(ADDED, *RESHAPE))
    assert graph.snapshot("mine") == mine
    assert graph.snapshot("pandas").id != old
    assert [s.name for s in graph.ancestors("mine")] == [None, "numpy", "base"]
    assert graph.remove_snapshot("mine") == [mine.id, old]


def test_a_tree_on_an_earlier_root_is_used_only_by_name(graph, edited):
    mine = graph.add_snapshot("base", CSV, "mine")
    graph.parents.started("key", mine.id, "forkserver", [], 1)
    graph.apply(edited("", NEW_ROOT))
    assert graph.snapshot("mine").live == ("forkserver",)
    assert graph.parents.superset(["csv"], "forkserver") is None


def test_an_edit_that_takes_a_run_time_name_changes_nothing(graph, shipped, edited):
    graph.add_snapshot("base", CSV, "reports")
    before = set(graph.store.engine)
    with pytest.raises(OntologyError, match='Duplicate snapshot name "reports"'):
        graph.apply(edited(ADDED, *RESHAPE))
    assert (graph.ontology, set(graph.store.engine)) == (shipped, before)


def test_declared_twins_are_one_snapshot(graph, edited):
    twins = """
    :twin a :WarmSnapshot ; :name "twin" ; :derivedFrom :base ; :imports "numpy.random", "numpy" .
    :child a :WarmSnapshot ; :name "child" ; :derivedFrom :twin ; :imports "csv" .
    """
    graph.apply(edited(twins))
    assert graph.snapshot("twin").id == graph.snapshot("numpy").id
    assert [s.names for s in graph.ancestors("child")] == [("numpy", "twin"), ("base",)]


def test_declared_packages_wait_for_their_versions(graph, edited):
    ontology = edited("""
    :a a :WarmSnapshot ; :name "a" ; :derivedFrom :base ; :package "six" .
    :b a :WarmSnapshot ; :name "b" ; :derivedFrom :a ; :imports "six" .
    :c a :WarmSnapshot ; :name "c" ; :derivedFrom :b ; :package "idna>3" .
    """)
    assert ontology.requirement_sets() == [("six",), ("idna>3", "six")]
    graph.apply(ontology)
    assert [graph.snapshot(name).state for name in "abc"] == ["unavailable"] * 3
    assert graph.apply(ontology, {("six",): (("six", "1.16"),)}).rebuilt == ("a", "b", "c")
    assert [graph.snapshot(name).state for name in "abc"] == ["ready", "ready", "unavailable"]
    b = graph.snapshot("b")
    assert graph.parents.superset(["six"], "forkserver", b.layer, declared=True).snapshot_id == b.id


@pytest.mark.parametrize("edit", [(), RESHAPE, (NEW_ROOT,)], ids=["same", "ancestor", "root"])
def test_a_restart_gives_the_same_graph_as_a_live_edit(graph, edited, edit):
    populate(graph)
    saved = files(graph)
    ontology = edited(ADDED if edit == RESHAPE else "", *edit)
    graph.apply(ontology)
    restarted = KnowledgeGraph(ontology)
    assert restarted.tree.load_snapshots(saved) == {}
    assert summary(restarted) == summary(graph)
    assert snapshot_facts(restarted) == snapshot_facts(graph)
    triples = [quad.triple for quad in graph.store.engine]
    assert len(triples) == len(set(triples))


def test_a_damaged_file_is_named_and_skipped(graph, shipped):
    populate(graph)
    leaf, inner = graph.tree.snapshot_turtle("leaf"), graph.tree.snapshot_turtle(HOSTILE)
    damaged = {
        "empty": "",
        "bytes": b"\xff\x00",
        "cut mid-statement": inner[:-5],
        "cut between statements": inner[: inner.rindex("\n<")],
        "altered": inner.replace("sqlite3", "socket"),
    }
    restarted = KnowledgeGraph(shipped)
    assert restarted.tree.load_snapshots({**damaged, "leaf": leaf}).keys() == damaged.keys()
    assert restarted.ancestors("leaf")[0].recipe == RICH.canonical()
    with pytest.raises(UnknownName):
        restarted.snapshot(HOSTILE)


def test_an_export_applies_again_with_the_same_ids(graph, edited):
    populate(graph)
    graph.apply(edited("", NEW_ROOT))
    graph.add_snapshot("numpy", Recipe(imports=("pandas",)), "alias")
    text, before = graph.tree.export(), summary(graph)
    assert text.startswith(graph.ontology.text)
    exported = Ontology.parse(text)
    assert summary(KnowledgeGraph(exported)) == before
    graph.apply(exported)
    assert summary(graph) == before
    assert graph.tree.export() == text


def test_an_export_can_be_edited_applied_and_exported_again(graph):
    old = graph.add_snapshot("pandas", CSV, "mine").id
    changes = graph.apply(Ontology.parse(graph.tree.export().replace(*RESHAPE[0])))
    assert "mine" in changes.added
    assert graph.snapshot("mine").parent == graph.snapshot("pandas").id
    assert graph.snapshot(old).name is None
    graph.add_snapshot("mine", Recipe(imports=("os",)), "below")
    assert summary(KnowledgeGraph(Ontology.parse(graph.tree.export()))) == summary(graph)


@pytest.mark.slow
def test_a_snapshot_that_was_revoked_with_crlf_in_its_setup_stays_revoked(graph, edited):
    declared = ':x a :WarmSnapshot ; :name "x" ; :derivedFrom :base ; :setup """a = 1{}b = 2""" .'
    graph.apply(edited(declared.format(r"\r\n")))  # as the first release read a real CRLF
    (old,) = graph.tree.revoke("x", "It leaks.")
    graph.apply(edited(declared.format("\r\n")))
    assert graph.snapshot("x").id != old and graph.snapshot("x").state == "revoked"
