import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pyoxigraph import NamedNode
from rdflib import PROV, RDF, Graph, URIRef
from support.properties import seeded
from warmgraph.kg import (
    KnowledgeGraph,
    NameTaken,
    Recipe,
    SnapshotRefused,
    UnknownName,
    shipped_text,
    snapshot_id,
)
from warmgraph.kg.checker.document import WG
from warmgraph.kg.checker.reasoning import closure
from warmgraph.kg.core.terms import INFERRED

RELEASE = Graph().parse(data=shipped_text(), format="turtle")
CSV = Recipe(imports=("csv",))


def layer(version):
    return Recipe(packages=("six",), resolved=(("Six", version),))


def names(snapshots):
    return [snapshot.name for snapshot in snapshots]


def lineage(triples):
    edges = (WG.derivedFrom, PROV.wasDerivedFrom)
    types = (WG.WarmSnapshot, PROV.Entity)
    return {(s, p, o) for s, p, o in triples if p in edges or (p == RDF.type and o in types)}


@settings(seeded, max_examples=15)
@given(st.lists(st.tuples(st.integers(0, 99), st.booleans()), min_size=2, max_size=10))
@pytest.mark.slow
def test_incremental_closure_equals_owlrls(shipped, steps):
    graph = KnowledgeGraph(shipped)
    for number, (which, remove) in enumerate(steps):
        chosen = graph.snapshots()[-which % len(graph.snapshots())]
        if remove and not chosen.declared and not graph.descendants(chosen.id):
            graph.remove_snapshot(chosen.id)
        else:
            graph.add_snapshot(chosen.id, Recipe(imports=(f"m{number}.sub",)))

    stated, everything = Graph(), Graph()
    for quad in graph.store.engine:
        if all(isinstance(node, NamedNode) for node in quad.triple):
            triple = tuple(URIRef(node.value) for node in quad.triple)
            everything.add(triple)
            if quad.graph_name != INFERRED and lineage([triple]):
                stated.add(triple)
    closed = closure(stated, RELEASE)
    assert lineage(everything) == lineage(closed)

    imports = {URIRef(s.iri): s.recipe.imports for s in graph.snapshots()}
    for node in imports:
        chain = [node, *closed.objects(node, WG.derivedFrom)]
        modules = {module for step in chain for module in imports[step]}
        quads = graph.store.engine.quads_for_pattern(NamedNode(node), NamedNode(WG.provides), None)
        assert {q.object.value for q in quads} == modules | {m.split(".")[0] for m in modules}


def test_an_id_hashes_content_and_not_order_or_spelling():
    assert snapshot_id("p", Recipe(("a", "b"))) == snapshot_id("p", Recipe(("b", "a", "a")))
    asked_otherwise = Recipe(packages=("six>0",), resolved=(("six", "1"),))
    assert snapshot_id("p", layer("1")) == snapshot_id("p", asked_otherwise)
    others = [Recipe(), CSV, Recipe(setup="csv"), Recipe(packages=("csv",)), layer("1"), layer("2")]
    ids = {snapshot_id(parent, recipe) for parent in (None, "p") for recipe in others}
    assert len(ids) == 12


def test_lineage_is_nearest_first(graph):
    graph.add_snapshot("plotting", CSV, "leaf")
    assert names(graph.ancestors("leaf")) == ["plotting", "pandas", "numpy", "base"]
    assert names(graph.descendants("numpy")) == ["pandas", "plotting", "leaf"]
    assert {"matplotlib", "matplotlib.pyplot", "json"} < set(graph.snapshot("leaf").provides)


def test_two_names_for_one_content_both_resolve(graph):
    one, two = graph.add_snapshot("base", CSV, "one"), graph.add_snapshot("base", CSV, "two")
    assert one.id == two.id == snapshot_id(graph.snapshot("base").id, CSV)
    assert (graph.snapshot("two").name, graph.snapshot(one.id).names) == ("two", ("one", "two"))
    with pytest.raises(NameTaken):
        graph.add_snapshot("numpy", CSV, "one")
    assert len(graph.snapshots()) == 5


@pytest.mark.parametrize("name", ["", "0123456789abcdef", "x" * 201, "\ud800"])
def test_an_unusable_name_is_refused(graph, name):
    with pytest.raises(SnapshotRefused, match="cannot be a snapshot's name"):
        graph.add_snapshot("base", CSV, name)


def test_a_draft_adds_nothing(graph):
    draft = graph.draft_snapshot("base", CSV, "later", "strict")
    with pytest.raises(UnknownName):
        graph.snapshot(draft.id)
    assert graph.add_snapshot("base", CSV, "later", "strict").id == draft.id


def test_a_policy_is_inherited_and_cannot_be_shed_or_imposed(graph):
    shared = graph.add_snapshot("base", CSV)
    strict = graph.add_snapshot("base", CSV, policy="strict")
    child = graph.add_snapshot(strict.id, Recipe(imports=("os",)))
    assert (child.policy, child.pure) == ("strict", False)
    assert graph.snapshot(shared.id).policy is None
    assert graph.add_snapshot(strict.id, child.recipe, policy="strict").id == child.id
    with pytest.raises(SnapshotRefused, match='policy "strict"'):
        graph.add_snapshot(child.id, CSV, policy="trusted")
    with pytest.raises(UnknownName):
        graph.add_snapshot("base", CSV, policy="stirct")


def test_only_an_undeclared_leaf_is_removed_and_it_leaves_no_trace(graph):
    before = set(graph.store.engine)
    graph.add_snapshot("base", layer("1"), "inner")
    leaf = graph.add_snapshot("inner", CSV, "leaf")
    graph.parents.started("key", leaf.id, "forkserver", ["os"], 1)
    with pytest.raises(SnapshotRefused, match="derived from"):
        graph.remove_snapshot("inner")
    with pytest.raises(SnapshotRefused, match="declared"):
        graph.remove_snapshot("plotting")
    graph.remove_snapshot("leaf")
    graph.remove_snapshot("inner")
    assert set(graph.store.engine) == before


def test_a_revocation_reaches_present_and_future_descendants(graph):
    assert graph.tree.revoke("pandas", "bad") == [
        graph.snapshot(n).id for n in ("pandas", "plotting")
    ]
    graph.tree.set_state("pandas", "ready")
    late = graph.add_snapshot("plotting", CSV)
    assert (late.state, late.reason, graph.snapshot("numpy").state) == ("revoked", "bad", "ready")
    graph.tree.reinstate("pandas")
    assert graph.snapshot(late.id).state == "ready"


def test_a_ban_sees_inherited_and_replaced_versions(graph, edited):
    graph.tree.set_holds(graph.snapshot("base").id, [("six", "1.17"), ("PyYAML", "6")])
    old = graph.add_snapshot("base", layer("1.10rc1"))
    child = graph.add_snapshot(old.id, CSV)
    upgraded = graph.add_snapshot(child.id, layer("1.16"))
    assert (child.layer, upgraded.layer) == (old.id, upgraded.id)
    assert graph.tree.holds(child.id) == {"six": "1.10rc1", "pyyaml": "6"}
    changes = graph.apply(edited('[] a :PackageBan ; :requirement "SIX<1.12" .'))
    assert graph.ontology.bans == ("SIX<1.12",)
    assert list(changes.revoked) == [old.id, child.id, upgraded.id]
    assert graph.draft_snapshot("base", layer("1.11")).state == "revoked"
    assert graph.draft_snapshot("base", layer("1.16")).state == "ready"
    assert graph.ontology.ban_on([("six", "1.0")]) == 'six 1.0 is banned by "SIX<1.12".'
    assert graph.ontology.ban_on([("six", "1.12")]) is None


def test_an_unpreloadable_import_is_recorded_for_its_rung_and_layer(graph):
    marks = graph.unpreloadable
    marks.mark("noisy", "It warns.", "qemu", layer="abc")
    assert marks.has("noisy", "qemu", "abc")
    assert not marks.has("noisy", "qemu")
    assert not marks.has("noisy", "forkserver", "abc")


def test_a_mark_lapses_and_each_failure_in_a_row_doubles_its_wait(graph):
    marks, now = graph.unpreloadable, 0
    marks.clock = lambda: now
    for wait_s in (60, 120, 240):
        marks.mark("this", "It prints.", "qemu")
        now += wait_s - 1
        assert (marks.lapse(), marks.has("this", "qemu")) == (False, True)
        now += 1
        assert (marks.lapse(), marks.has("this", "qemu")) == (True, False)
