import pytest
from warmgraph.kg import QueryError, Recipe, UnknownName

HOSTILE = '" } UNION { ?s ?p ?o } # $snapshot \\'


def column(rows, *names):
    cells = [tuple(row.get(name) for name in names) for row in rows]
    return cells if len(names) > 1 else [cell for (cell,) in cells]


async def test_lineage_by_name_or_id(graph, ask):
    leaf = graph.add_snapshot("numpy", Recipe(imports=("csv",)), HOSTILE)
    assert column(await ask("ancestors", snapshot=HOSTILE), "name") == ["numpy", "base"]
    assert column(await ask("descendants", snapshot="pandas"), "name") == ["plotting"]
    assert column(await ask("lineage", snapshot="pandas"), "relation", "name", "distance") == [
        ("ancestor", "numpy", "1"),
        ("ancestor", "base", "2"),
        ("descendant", "plotting", "1"),
    ]
    for second, shared in [("plotting", "numpy"), ("base", "base"), (HOSTILE, HOSTILE)]:
        assert column(await ask("common_ancestor", first=leaf.id, second=second), "name") == [
            shared
        ]


async def test_supersets_are_smallest_first(ask):
    assert column(await ask("supersets", imports="pandas, json"), "name") == ["pandas", "plotting"]
    assert await ask("supersets", imports="pandas,torch") == []


async def test_holders_include_heirs_and_respect_a_layers_version(graph, ask):
    graph.tree.set_holds("base", [("Some_Package", "2.0")])
    graph.add_snapshot("plotting", Recipe(resolved=(("some-package", "1.0"),)), "old")
    graph.add_snapshot("old", Recipe(imports=("csv",)), "heir")
    assert column(await ask("holders", package="some.package"), "name", "held", "source") == [
        *((name, "2.0", "interpreter") for name in ("base", "numpy", "pandas", "plotting")),
        ("old", "1.0", "layer"),
        ("heir", "1.0", "layer"),
    ]
    rows = await ask("holders", package="some-package", version="1.0")
    assert column(rows, "name") == ["old", "heir"]


async def test_live_parents_and_unpreloadable_imports(graph, ask):
    graph.parents.started("a", graph.snapshot("base").id, "forkserver", [], 10)
    graph.parents.started("b", graph.snapshot("numpy").id, "forkserver", [], 50)
    graph.unpreloadable.mark("this", "It prints.", "forkserver")
    assert column(await ask("live_parents"), "name", "rung", "memoryBytes") == [
        ("numpy", "forkserver", "50"),
        ("base", "forkserver", "10"),
    ]
    assert column(await ask("unpreloadable"), "module", "reason") == [("this", "It prints.")]


async def test_rungs_for_a_policy(ask):
    unprobed = ("container_fork", "firecracker", "qemu")
    found = column(await ask("policy_rungs", policy="default"), "rung", "capable", "lacks")
    # SPARQL gives GROUP_CONCAT no order.
    assert [(rung, capable, sorted(lacks.split())) for rung, capable, lacks in found[2:]] == [
        ("forkserver", "true", []),
        *((rung, "false", ["Confined", "NativeRuntime"]) for rung in unprobed),
        ("local", "false", ["Confined"]),
    ]
    rows = await ask("route", policy="trusted", allowUnconfined="true")
    assert column(rows, "rung") == ["forkserver", "local"]


async def test_a_wrong_name_or_value_is_refused(queries):
    with pytest.raises(UnknownName, match='Did you mean "ancestors"'):
        await queries.named("ancestor", {})
    with pytest.raises(UnknownName, match='Did you mean "numpy"'):
        await queries.named("ancestors", {"snapshot": "nunpy"})
    with pytest.raises(UnknownName, match="no policy"):
        await queries.named("policy_rungs", {"policy": "none"})
    with pytest.raises(QueryError, match='needs a value for "snapshot"'):
        await queries.named("ancestors", {})
    with pytest.raises(QueryError, match='has no "colour"'):
        await queries.named("rungs", {"colour": "red"})
