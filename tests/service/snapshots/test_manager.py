"""Changes to snapshots keep the graph, the parents and the workspaces in step."""

import pytest
from warmgraph.kg import ADMIN
from warmgraph.sandboxes.protocol import WarmFailed
from warmgraph.service.schema.refusals import Refusal
from warmgraph.service.schema.requests import WorkspaceRequest


async def open_on(scripted, snapshot):
    request = WorkspaceRequest(snapshot=snapshot.id)
    return await scripted.service.workspace_executor.open(request, ADMIN)


async def test_the_same_recipe_is_one_snapshot_with_one_parent(scripted):
    one, two = [await scripted.snapshot(name=name, setup="x = 1") for name in ("one", "two")]
    (described,) = scripted.service.snapshots.describe([two])
    assert (one.id, sorted(described["names"])) == (two.id, ["one", "two"])
    assert [parent["rung"] for parent in described["parents"]] == ["first"]


async def test_one_whose_setup_fails_is_not_kept_nor_tried_elsewhere(scripted):
    before = len(scripted.service.graph.snapshots())
    with pytest.raises(WarmFailed):
        await scripted.snapshot(setup="raise RuntimeError")
    assert (len(scripted.service.graph.snapshots()), scripted.second.parents) == (before, [])


async def test_making_one_moves_on_from_a_rung_that_cannot_fork(scripted):
    scripted.first.is_wedged = True
    assert (await scripted.snapshot(setup="x = 1")).live == ("second",)


async def test_revoking_ends_descendants_parents_and_workspaces(scripted):
    snapshots = scripted.service.snapshots
    parent = await scripted.snapshot(setup="x = 1")
    child = await scripted.snapshot(parent=parent.id, setup="y = 2")
    workspace = await open_on(scripted, child)
    assert snapshots.revoke(parent.id) == ([parent.id, child.id], True)
    closed = [each.closed for each in scripted.first.parents]
    assert closed == [None, "its snapshot was revoked", "its snapshot was revoked"]
    assert "revoked" in workspace.stopped.reason and workspace.resident is None
    snapshots.reinstate(parent)
    assert (await scripted.execute(snapshot=child.id))["status"] == "ok"


async def test_one_is_not_deleted_under_an_open_workspace(scripted):
    made = await scripted.snapshot(setup="x = 1")
    workspace = await open_on(scripted, made)
    with pytest.raises(Refusal) as refused:
        scripted.service.snapshots.delete(made.id)
    assert refused.value.code == "snapshot_in_use"
    scripted.service.workspaces.end(workspace, "done")
    scripted.service.snapshots.delete(made.id)
    assert scripted.first.parents[-1].closed == "its snapshot was deleted"


async def test_a_workspace_counts_in_the_memory_budget_until_it_ends(scripted):
    registry = scripted.service.rungs.registry
    workspace = await open_on(scripted, await scripted.snapshot(setup="x = 1"))
    workspace.resident.memory_bytes = 1234
    assert registry.held_bytes() == 1234
    scripted.service.workspaces.end(workspace, "done")
    assert registry.held_bytes() == 0
