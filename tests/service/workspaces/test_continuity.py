"""What a workspace keeps from call to call and through a branch, and how long points live."""

import pytest
from support.agents import refused
from support.services import wait_for
from warmgraph.sandboxes.registry import MOST_SPARE


@pytest.fixture
def space(host):
    return host.open()


def test_a_call_straight_after_a_branch_has_its_callbacks(space):
    for step in range(25):
        space.branch()[1].delete()
        assert space.value(f"add({step}, 1)", callbacks=["add"]) == step + 1


def test_locks_and_tasks_last_between_calls_and_through_a_branch(space):
    start = """
import asyncio
turn, go = asyncio.Semaphore(1), asyncio.Event()
async def take():
    async with turn: await asyncio.to_thread(int)
waiting = asyncio.create_task(go.wait())
await asyncio.gather(take(), take())"""
    assert space.value(start) == [None, None]
    assert space.run("await asyncio.sleep(50); late = 1", timeout_s=0.2)["state_lost"] is False
    for each in (*space.branch()[1:], space):
        code = "go.set(); await asyncio.gather(take(), take(), waiting), 'late' in globals()"
        assert each.value(code) == ([None, None, True], False)


def test_points_with_no_workspace_are_bounded_and_those_with_one_are_kept(host, space):
    def state(point):
        return host.http.get(f"/snapshots/{point}").json()["state"]

    space.value("kept = 1")
    checkpoint, branch = space.branch()
    branch.delete()
    space.value("kept = 2")
    space.branch()[1].delete()
    spare = []
    for _ in range(MOST_SPARE + 1):
        point, branch = (other := host.open()).branch()
        spare.append(point)
        for each in (other, branch):
            each.delete()
    wait_for(lambda: "gone" in map(state, spare), "one to go")
    assert state(spare[-1]) == "ready"
    assert host.value("kept", snapshot=checkpoint) == 1
    gone = next(point for point in spare if state(point) == "gone")
    assert "newer ones" in refused(host.post("", snapshot=gone), 410, "snapshot_gone")["detail"]


def test_a_shown_figure_is_not_drawn_over_by_the_next_call(space):
    assert len(space.run("import matplotlib.pyplot as p; p.plot([1]); p.show()")["outputs"]) == 1
    assert space.value("len(p.gca().lines)") == 0


def test_a_figure_that_cannot_be_drawn_says_why_once(space):
    reply = space.run(r"import matplotlib.pyplot as p; p.title(r'$\bad{$'); p.show()")
    (output,) = reply["outputs"]
    assert output["text/plain"].startswith("A figure could not be drawn. ValueError")
