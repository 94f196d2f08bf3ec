import threading

from hypothesis import given, settings
from hypothesis import strategies as st
from support.properties import seeded
from warmgraph.kg import KnowledgeGraph, Match, Recipe
from warmgraph.kg.core.library import NamedQuery, library

MODULES = ["a", "a.x", "b", "c", "d", "numpy", "numpy.random", "pandas", "json", "csv", "ssl"]
modules = st.lists(st.sampled_from(MODULES), max_size=3).map(tuple)
recipes = st.builds(
    Recipe,
    imports=modules,
    setup=st.sampled_from([""] * 6 + ["x = 1"]),
    resolved=st.sampled_from([()] * 6 + [(("six", "1"),)]),
)
index = st.integers(0, 99)
trees = st.lists(
    st.tuples(index, recipes, st.sampled_from(["ready"] * 6 + ["revoked"])), max_size=8
)
rungs = st.sampled_from(["forkserver", "forkserver", "local"])
parents = st.lists(st.tuples(index, rungs, modules), min_size=2, max_size=10)


@settings(seeded, max_examples=120)
@given(trees, parents, modules)
def test_superset_and_derivation_base_equal_a_plain_oracle(shipped, tree, parents, needs):
    graph = KnowledgeGraph(shipped)
    ids = [snapshot.id for snapshot in graph.snapshots()]
    for parent, recipe, state in tree:
        ids.append(graph.add_snapshot(ids[parent % len(ids)], recipe).id)
        graph.tree.set_state(ids[-1], state)
    live = []
    for key, (which, rung, loaded) in enumerate(parents):
        snapshot = graph.snapshot(ids[-which % len(ids)])
        graph.parents.started(str(key), snapshot.id, rung, loaded, 1)
        if rung == "forkserver" and snapshot.pure and snapshot.state == "ready":
            live.append((snapshot, {*loaded, *snapshot.provides}))

    def best(candidates, weights):
        """Every answer that ties for the least weight missing, then alive, then fewest modules."""
        scored = [
            (
                (sum(weights[m] for m in set(needs).difference(has)), has is s.provides, len(has)),
                s.id,
                has,
            )
            for s, has in candidates
        ]
        return [
            Match(id, tuple(need for need in dict.fromkeys(needs) if need not in has))
            for score, id, has in scored
            if score == min(entry[0] for entry in scored)
        ] or [None]

    def native(snapshot):
        allowed = {*needs, *(need.partition(".")[0] for need in needs)}
        allowed |= {"numpy.random"} if "numpy" in allowed else set()
        chain = [snapshot, *graph.ancestors(snapshot.id)][:-1]
        return all(set(step.recipe.imports) <= allowed for step in chain)

    def imports_only_what_is_wanted(snapshot):
        tops = [{m.partition(".")[0] for m in each} for each in (snapshot.recipe.imports, needs)]
        return snapshot.parent is None or tops[0] <= tops[1]

    alike = dict.fromkeys(MODULES, 1)
    weighted = dict.fromkeys(MODULES, 1000) | {"json": 1, "csv": 1, "ssl": 1}
    for layer in {snapshot.layer for snapshot in graph.snapshots()}:
        here = [(snapshot, has) for snapshot, has in live if snapshot.layer == layer]
        assert graph.parents.superset(needs, "forkserver", layer) in best(here, weighted)
        base = graph.parents.derivation_base(needs, "forkserver", layer)
        related = [(snapshot, has) for snapshot, has in here if native(snapshot)]
        assert base in best(related, alike)

        ready = (s for s in graph.snapshots() if s.state == "ready" and s.layer == layer)
        cold = [(s, s.provides) for s in ready if s.declared]
        assert graph.parents.superset(needs, "forkserver", layer, True) in best(
            here + cold, weighted
        )
        related += [(s, has) for s, has in cold if imports_only_what_is_wanted(s)]
        assert graph.parents.derivation_base(needs, "forkserver", layer, True) in best(
            related, alike
        )


def test_the_weights_in_the_query_decide(graph, monkeypatch):
    def chosen(key):
        graph.parents.started(key, graph.snapshot("base").id, "forkserver", ["csv", "ssl"], 1)
        match = graph.parents.superset(["numpy", "csv", "ssl"], "forkserver", declared=True)
        return graph.snapshot(match.snapshot_id).name

    assert chosen("first") == "numpy"
    alike = library()["superset"].text.replace("1, 1000)", "1, 1)")
    monkeypatch.setitem(library(), "superset", NamedQuery.read("superset", alike))
    assert chosen("second") == "base"


def test_with_no_parent_alive_the_smallest_ready_declared_snapshot_is_taken(graph):
    def cover(*needs):
        match = graph.parents.superset(needs, "forkserver", declared=True)
        return graph.snapshot(match.snapshot_id).name, match.missing

    graph.add_snapshot("base", Recipe(imports=("csv",)))
    assert cover() == ("base", ())
    assert cover("csv", "json") == ("base", ("csv",))
    assert cover("numpy") == ("numpy", ())
    assert cover("matplotlib", "csv") == ("plotting", ("csv",))
    graph.tree.set_state("pandas", "unavailable", "pandas is not installed")
    assert cover("matplotlib", "numpy") == ("numpy", ("matplotlib",))
    assert graph.parents.superset([], "forkserver", graph.snapshot("numpy").id, True) is None


def test_a_parent_counts_only_while_it_lives(graph):
    numpy = graph.snapshot("numpy").id
    graph.parents.started("old", numpy, "forkserver", [], 1)
    graph.parents.started("new", numpy, "forkserver", [], 1)
    graph.parents.ended("old")
    assert graph.snapshot("numpy").live == ("forkserver",)
    assert graph.parents.superset(["numpy"], "forkserver") == Match(numpy, ())
    graph.parents.ended("new")
    assert graph.snapshot("numpy").live == ()
    assert graph.parents.superset(["numpy"], "forkserver") is None


def test_hostile_needs_stay_text(graph):
    base = graph.snapshot("base").id
    graph.parents.started("k> }", base, "forkserver", ["a b>"], 1)
    needs = ['x" } ?s ?p ?o { "', "$rung", "\\u0022\x00\n", "\ud800", ""]
    assert graph.parents.superset([*needs, "a b>"], "forkserver") == Match(base, tuple(needs))
    assert graph.parents.superset(needs, "forkserver", declared=True) == Match(base, tuple(needs))
    assert graph.parents.derivation_base(needs, "forkserver") == Match(base, tuple(needs))
    assert graph.parents.superset([], needs[0], needs[1]) is None


def test_the_store_is_replaced_when_dead_quads_pile_up_and_nothing_is_lost(graph):
    first, before = graph.store.engine, set(graph.store.engine)
    base = graph.snapshot("base").id
    for key in range(45):
        graph.parents.started(str(key), base, "forkserver", (f"m{i}" for i in range(300)), 1)
        graph.parents.ended(str(key))
    for thread in threading.enumerate():
        if thread.name == "warmgraph-compaction":
            thread.join()
    assert graph.parents.superset([], "forkserver") is None
    assert graph.store.engine is not first
    assert set(graph.store.engine) == before
