"""When a rung is set aside and when it comes back, by a clock that the test moves."""

import asyncio
from types import SimpleNamespace

import pytest
from support.services import until
from warmgraph.sandboxes.protocol import NotStarted, Probe, SandboxFatalError
from warmgraph.service.execution.batch import BatchRunner
from warmgraph.service.rungs.health import Health
from warmgraph.service.schema.batches import Items
from warmgraph.service.schema.requests import ExecuteRequest


@pytest.fixture
async def timed(scripted):
    service, time = scripted.service, SimpleNamespace(now=0.0)
    await service.health.close()
    health = Health(service.graph.routes, service.rungs, clock=lambda: time.now)
    health.update(await service.rungs.probe())

    async def wait(seconds):
        for _ in range(int(seconds * 4)):
            time.now += 0.25
            await health.probe_due()
            for _ in range(5):
                await asyncio.sleep(0)

    await wait(0.25)
    yield SimpleNamespace(health=health, time=time, wait=wait)
    await health.close()


async def test_three_failures_set_it_aside_until_a_probe_passes(scripted, timed):
    for _ in range(3):
        assert scripted.state_of("first").available
        timed.health.failed("first", "wedged")
    assert (await scripted.execute())["rung"] == "second"
    await timed.wait(0.5)
    assert not scripted.state_of("first").available
    await timed.wait(1)
    assert (await scripted.execute())["rung"] == "first"


async def test_a_warm_up_that_dies_is_done_again_for_all_who_waited(scripted, monkeypatch):
    warm = scripted.first.warm

    async def die_once(*arguments):
        monkeypatch.setattr(scripted.first, "warm", warm)
        await asyncio.sleep(0)
        raise SandboxFatalError("its process was killed")

    monkeypatch.setattr(scripted.first, "warm", die_once)
    replies = await asyncio.gather(*(scripted.execute() for _ in range(6)))
    assert {reply["rung"] for reply in replies} == {"first"}


async def test_runs_that_fail_together_count_as_one_failure(scripted, monkeypatch):
    async def die(*_):
        await asyncio.sleep(0.01)
        raise NotStarted("its process was killed")

    monkeypatch.setattr(scripted.first, "warm", die)
    await asyncio.gather(*(scripted.execute() for _ in range(6)))
    state = scripted.state_of("first")
    assert (state.available, state.reward) == (True, pytest.approx(0.7))


async def test_a_batch_waits_for_its_rung_to_recover(scripted):
    service = scripted.service
    scripted.first.is_wedged = True

    async def read(_):
        return ExecuteRequest(code="", rung="first")

    async def statuses():
        batch = BatchRunner(service.executor, service.queue, Items(20, b"\n" * 20), read)
        return [reply["status"] async for group in batch.replies() for reply in group]

    running = asyncio.create_task(statuses())
    await until(lambda: not scripted.state_of("first").available)
    scripted.first.is_wedged = False
    await service.health.probe_unless_up("first")
    assert await running == ["ok"] * 20


async def test_a_success_ends_a_row_of_failures(scripted, timed):
    for _ in range(3):
        timed.health.failed("first", "wedged")
        timed.health.failed("first", "wedged")
        timed.health.succeeded("first")
    assert scripted.state_of("first").available


@pytest.mark.parametrize("passes", [True, False])
async def test_a_suspicion_counts_only_if_the_probe_fails(scripted, timed, passes):
    if not passes:
        scripted.first.shows = Probe(False, detail="wedged")
    timed.health.suspect("first", "a fault")
    await timed.wait(0.5)
    state = scripted.state_of("first")
    assert (state.available, state.reward == 1) == (passes, passes)


async def test_failures_just_after_the_service_was_held_up_do_not_count(scripted, timed):
    timed.time.now += 5
    for _ in range(3):
        timed.health.failed("first", "its timer ran out")
    assert scripted.state_of("first").reward == 1
    await timed.wait(20)
    timed.health.failed("first", "wedged")
    assert scripted.state_of("first").reward < 1
