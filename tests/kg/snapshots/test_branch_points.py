"""Snapshots whose state was captured from a process, and lasts only as long as that does."""

import pytest
from warmgraph.kg import Recipe, SnapshotRefused, snapshot_id


def branch(graph, parent, token):
    recipe = Recipe(captured=token)
    id = graph.draft_snapshot(graph.snapshot(parent).id, recipe).id
    graph.tree.set_alive(id, True)
    graph.add_snapshot(graph.snapshot(parent).id, recipe)
    return id


def states(graph, *ids):
    return [graph.snapshot(id).state for id in ids]


def test_each_capture_is_a_snapshot_of_its_own_and_is_not_pure(graph):
    assert len({snapshot_id("p", Recipe(captured=token)) for token in ("", "a", "b")}) == 3
    assert not graph.snapshot(branch(graph, "base", "a")).pure


async def test_a_branch_point_is_gone_with_its_process_and_its_descendants_are_not(graph, ask):
    first = branch(graph, "base", "a")
    second = branch(graph, first, "b")
    graph.tree.set_alive(first, False)
    graph.tree.set_state(first, "ready")
    assert states(graph, first, second) == ["gone", "ready"]
    query = f'SELECT ?id {{ [] :id "{second}" ; :derivedFrom [ :id ?id ; :state "gone" ] }}'
    assert await ask(query) == [{"id": first}]


def test_a_revocation_reaches_through_a_point_that_is_gone(graph):
    first = branch(graph, "numpy", "a")
    second = branch(graph, first, "b")
    graph.tree.set_alive(first, False)
    graph.tree.revoke("numpy")
    assert states(graph, first, second) == ["revoked", "revoked"]
    graph.tree.reinstate(graph.snapshot("numpy").id)
    assert states(graph, first, second) == ["gone", "ready"]


def test_no_recipe_can_be_built_on_a_branch_point(graph):
    with pytest.raises(SnapshotRefused, match="branch point"):
        graph.add_snapshot(branch(graph, "base", "a"), Recipe(imports=("csv",)))
