"""The one retry loop: what is tried again, where, and what never is."""

import asyncio
import time

import pytest
from warmgraph.kg import ADMIN
from warmgraph.sandboxes.protocol import (
    NoSpace,
    NotStarted,
    SandboxFatalError,
    SandboxResult,
    Unfit,
    WarmFailed,
)
from warmgraph.service.execution.caller import Caller
from warmgraph.service.execution.dispatch import MOST_ATTEMPTS
from warmgraph.service.planning.planner import SnapshotWithdrawn
from warmgraph.service.schema.refusals import Refusal
from warmgraph.service.schema.requests import WorkspaceRequest


class Listener(Caller):
    streams = True
    heard = b""

    def output(self, stream, data):
        self.heard += data


def raising(error, started=False, output=b""):
    def run(job, channel):
        if started:
            channel.started(object())
        if output:
            channel.output("stdout", output)
        raise error

    return run


def unfit(stdout):
    return Unfit("not here", SandboxResult("error", 1, bytearray(stdout)))


async def test_the_first_rung_runs_it_and_keeps_its_parent(scripted):
    replies = [await scripted.execute() for _ in range(2)]
    assert [(each["rung"], each["warm"]) for each in replies] == [("first", False), ("first", True)]
    assert (len(scripted.first.parents), scripted.second.parents) == (1, [])


async def test_no_run_starts_on_a_parent_that_could_end_while_it_waits_for_a_core(scripted):
    await scripted.execute()
    scripted.first.registry.max_age_s = 200
    assert (await scripted.execute(timeout_s=40))["warm"]
    assert not (await scripted.execute(timeout_s=90))["warm"]  # which may last 210 s


async def test_dead_parents_are_rebuilt_on_the_same_rung_and_cost_it_nothing(scripted):
    parent = "base"
    for depth in range(4):
        parent = (await scripted.snapshot(parent=parent, setup=f"x = {depth}")).id
    dead = list(scripted.first.parents)
    for each in dead:
        each.is_dead = True
    reply = await scripted.execute(snapshot=parent)
    assert (reply["rung"], reply["status"], reply["snapshot"]) == ("first", "ok", parent)
    assert [each.closed for each in dead] == ["it cannot fork"] * 5
    assert scripted.state_of("first").reward == 1


async def test_a_rung_that_cannot_start_is_tried_three_times_and_fails_once(scripted):
    scripted.first.is_wedged = True
    assert (await scripted.execute())["rung"] == "second"
    assert len(scripted.first.parents) == 3
    assert scripted.state_of("first").reward == pytest.approx(0.7)


async def test_a_run_that_had_an_effect_is_not_repeated_though_its_start_was_lost(scripted):
    scripted.first.on_run = raising(NotStarted("the machine died"), output=b"once")
    listener = Listener()
    reply = await scripted.execute(caller=listener)
    assert (reply["rung"], reply["status"], listener.heard) == ("first", "fault", b"once")
    assert (len(scripted.first.jobs), scripted.second.jobs) == (1, [])


async def test_a_failure_that_the_caller_may_have_caused_does_not_count(scripted):
    scripted.first.is_wedged = True
    assert (await scripted.execute(env={"A": "b"}))["rung"] == "second"
    assert scripted.state_of("first").reward == 1


async def test_a_full_disk_costs_neither_the_parent_nor_the_reward(scripted):
    scripted.first.on_run = raising(NoSpace("full"))
    assert (await scripted.execute())["rung"] == "second"
    assert [each.closed for each in scripted.first.parents] == [None]
    assert scripted.state_of("first").reward == 1


async def test_when_no_rung_starts_it_the_failure_outranks_being_unfit(scripted):
    scripted.first.on_run = raising(Unfit("not here"))
    scripted.second.is_wedged = True
    with pytest.raises(NotStarted, match="it cannot fork"):
        await scripted.execute()
    assert (scripted.service.queue.running, scripted.service.queue.waiting) == (0, 0)


@pytest.mark.parametrize("kind", [NotStarted, SandboxFatalError])
async def test_a_snippet_that_has_started_never_runs_again(scripted, kind):
    scripted.first.on_run = raising(kind("lost"), started=True)
    assert (await scripted.execute())["status"] == "fault"
    assert (len(scripted.first.jobs), scripted.second.jobs) == (1, [])


async def test_an_unfit_run_with_an_effect_stays_and_streams_the_rest_once(scripted):
    scripted.first.on_run = raising(unfit(b"one two"), started=True, output=b"one ")
    reply = await scripted.execute(caller=(listener := Listener()))
    assert (reply["rung"], listener.heard, scripted.second.jobs) == ("first", b"one two", [])


async def test_an_unfit_rungs_answer_is_the_reply_if_no_other_rung_has_one(scripted):
    scripted.first.on_run = raising(unfit(b"held back"))
    scripted.second.is_wedged = True
    reply = await scripted.execute(caller=(listener := Listener()))
    assert (reply["rung"], reply["stdout"], listener.heard) == ("first", "held back", b"held back")


async def test_imports_that_cannot_be_preloaded_are_learned_and_left_to_the_child(scripted):
    scripted.first.bad_imports = {"wave", "sched"}
    reply = await scripted.execute(imports=["wave", "sched", "colorsys"])
    graph = scripted.service.graph
    assert [job.code for job in scripted.first.jobs] == [b"", b"pass"]  # a trial, then the run
    assert graph.snapshot(reply["snapshot"]).recipe.imports == ("colorsys",)
    assert all(graph.unpreloadable.has(module, "first") for module in ("wave", "sched"))


async def test_a_failed_warm_up_counts_on_its_own_rung_and_only_for_a_while(scripted):
    async def provides_numpy(**fields):
        reply = await scripted.execute("import numpy", **fields)
        return "numpy" in scripted.service.graph.snapshot(reply["snapshot"]).provides

    scripted.first.bad_imports = {"numpy"}
    assert not await provides_numpy()
    assert await provides_numpy(rung="second")
    scripted.first.bad_imports = set()
    assert not await provides_numpy()
    scripted.service.graph.unpreloadable.clock = lambda: time.monotonic() + 60
    assert await provides_numpy()


async def test_a_named_snapshot_that_no_longer_warms_is_the_callers_to_hear_of(scripted):
    named = await scripted.snapshot(imports=["wave"])
    scripted.service.rungs.parents.retire([named.id], "to be warmed again")
    scripted.first.bad_imports = {"wave"}
    with pytest.raises(WarmFailed):
        await scripted.execute(snapshot=named.id)
    assert scripted.second.parents == []


async def test_a_snapshot_revoked_while_the_run_waits_is_not_used(scripted):
    named, queue = await scripted.snapshot(setup="x = 1"), scripted.service.queue
    scripted.first.jobs.clear()
    queue.resize(1, 1)
    with queue.join(ADMIN.name) as ticket:
        await ticket.turn()
        waiting = asyncio.create_task(scripted.execute(snapshot=named.id))
        while not queue.waiting:
            await asyncio.sleep(0)
        scripted.service.snapshots.revoke(named.id)
    with pytest.raises(Refusal) as refused:
        await waiting
    assert (refused.value.code, scripted.first.jobs) == ("snapshot_revoked", [])


async def test_the_loop_is_bounded(scripted):
    scripted.first.on_run = raising(SnapshotWithdrawn())
    with pytest.raises(NotStarted, match="attempts"):
        await scripted.execute()
    assert len(scripted.first.jobs) == MOST_ATTEMPTS


async def test_opening_a_workspace_falls_back_and_reports_to_health(scripted):
    scripted.first.is_wedged = True
    workspace = await scripted.service.workspace_executor.open(WorkspaceRequest(), ADMIN)
    assert workspace.terms.rung == "second"
    assert scripted.state_of("first").reward == pytest.approx(0.7)
