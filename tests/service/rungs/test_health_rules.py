"""When a rung is set aside and when it comes back, by a clock that the test moves."""

import asyncio
from types import SimpleNamespace

import pytest
from warmgraph.sandboxes.protocol import Probe
from warmgraph.service.rungs.health import Health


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
