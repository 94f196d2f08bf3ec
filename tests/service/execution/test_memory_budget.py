"""The rules by which runs wait for memory, with a host and a clock that the test sets."""

import asyncio
from dataclasses import replace
from types import SimpleNamespace

import pytest
from support.in_process import scripted_service
from warmgraph.kg import ADMIN, Principal
from warmgraph.sandboxes.host import capacity
from warmgraph.service.access.memory_quota import MemoryQuotas
from warmgraph.service.execution.memory import MemoryBudget, MemoryClaim
from warmgraph.service.schema.refusals import Refusal
from warmgraph.service.schema.requests import ExecuteRequest

MIB = 1 << 20
TEAM = Principal("team", frozenset({"Execute"}))
CAPPED = replace(TEAM, max_total_memory_mb=500)


@pytest.fixture
async def host():
    state = SimpleNamespace(available_mb=1000, now=0, held_mb=0, idle_parents_mb=[], tasks=[])
    quotas = MemoryQuotas(
        lambda _: (state.held_mb + sum(state.idle_parents_mb)) * MIB,
        lambda _: bool(state.idle_parents_mb and state.idle_parents_mb.pop()),
    )
    budget = MemoryBudget(lambda: state.available_mb * MIB, lambda: state.now, 8000 * MIB)

    async def start(principal=ADMIN, held_mb=0, **fields):
        """A run that lasts until its task is cancelled."""
        claim = MemoryClaim(budget, quotas, principal, ExecuteRequest(code="", **fields))
        run = SimpleNamespace(claim=claim, started=asyncio.Event())

        async def live():
            with claim:
                await claim.wait_for_quota(held_mb * MIB)
                while not claim.try_start():
                    await claim.wait_for_host()
                run.started.set()
                await asyncio.Future()

        run.task = asyncio.create_task(live())
        state.tasks.append(run.task)
        await asyncio.sleep(0)
        return run

    state.start = start
    yield state
    for task in state.tasks:
        task.cancel()
    await asyncio.gather(*state.tasks, return_exceptions=True)


def started(*runs):
    return [run.started.is_set() for run in runs]


async def looked_again(host, now):
    """Move the clock, and let the budget act on it, as it does whenever a run ends."""
    host.now = now
    passing = await host.start(TEAM, memory_mb=8)
    assert started(passing) == [True]
    await ends(passing)


async def ends(run):
    run.task.cancel()
    await asyncio.wait([run.task])
    await asyncio.sleep(0)


async def starts(run):
    await asyncio.wait_for(run.started.wait(), 10)


async def test_a_named_limit_is_reserved_until_its_run_ends(host):
    runs = [await host.start(memory_mb=450) for _ in range(4)]
    assert started(*runs) == [True, True, False, False]
    runs[0].task.cancel()
    await starts(runs[2])
    assert started(runs[3]) == [False]


async def test_the_default_limit_reserves_only_a_typical_amount(host):
    assert started(*[await host.start() for _ in range(8)]) == [True] * 7 + [False]


async def test_a_lone_run_starts_however_little_there_is(host):
    host.available_mb = 0
    assert started(await host.start(), await host.start(TEAM)) == [True, False]


async def test_an_older_run_counts_by_what_it_has_taken(host):
    await host.start(memory_mb=900)
    waiting = await host.start(memory_mb=900)
    assert started(waiting) == [False]
    host.now = 11
    await starts(waiting)


async def test_a_run_larger_than_what_is_free_waits_for_the_runs_that_it_found(host):
    found = await host.start()
    giant = await host.start(memory_mb=5000)
    await looked_again(host, 500)
    later = [await host.start(), await host.start(memory_mb=300)]
    assert started(giant, *later) == [False, True, True]
    await ends(found)
    large, small = await host.start(TEAM, memory_mb=200), await host.start()
    assert started(giant, large, small) == [False, False, True]
    await ends(later[1])
    assert started(giant) == [True]


async def test_an_overdue_run_that_gives_up_holds_back_no_other(host):
    found = await host.start()
    giant = await host.start(memory_mb=5000)
    await host.start(memory_mb=300)
    host.now = 31
    await ends(found)
    held_back = await host.start(memory_mb=300)
    assert started(giant, held_back) == [False, False]
    await ends(giant)
    assert started(held_back) == [True]


async def test_a_principals_first_run_needs_what_it_names(host):
    await host.start()
    assert started(await host.start(TEAM, memory_mb=5000)) == [False]


async def test_a_limit_of_all_the_hosts_memory_counts_as_none_named(host):
    assert started(*[await host.start(memory_mb=8000) for _ in range(8)]) == [True] * 7 + [False]


async def test_runs_that_have_waited_long_start_one_at_a_time(host):
    host.available_mb = 500
    found = await host.start()
    runs = [await host.start(memory_mb=900) for _ in range(3)]
    await host.start()
    await ends(found)
    assert started(*runs) == [False] * 3
    for now in (31, 500):
        await looked_again(host, now)
        assert started(*runs) == [True, False, False]
    await ends(runs[0])
    assert started(*runs) == [True, True, False]


async def test_one_principals_reservations_do_not_keep_out_anothers_first_run(host):
    await host.start(memory_mb=1000)
    assert started(await host.start(TEAM), await host.start(TEAM)) == [True, False]


async def test_runs_wait_in_order_for_their_principals_total(host):
    runs = [await host.start(CAPPED, memory_mb=size) for size in (300, 300, 100)]
    assert started(*runs, await host.start()) == [True, False, False, True]
    runs[0].task.cancel()
    await starts(runs[2])
    assert started(runs[1]) == [True]


async def test_a_default_limit_is_cut_to_what_workspaces_leave(host):
    host.held_mb = 300
    run = await host.start(CAPPED)
    call = await host.start(CAPPED, held_mb=250)
    assert (run.claim.limit_mb, started(run, call)) == (128, [True, False])
    run.task.cancel()
    await starts(call)
    assert call.claim.limit_mb == 450


@pytest.mark.parametrize(
    ("quotas", "limit_mb", "at_once"),
    [
        ({"max_total_memory_mb": 500}, 250, 2),
        ({"max_total_memory_mb": 2000}, 1000, 2),
        ({"max_total_memory_mb": 3072}, 1024, 3),
        ({"max_total_memory_mb": 160}, 128, 1),
        ({"max_total_memory_mb": 1500, "max_memory_mb": 1024}, 1024, 1),
        ({"max_total_memory_mb": 1500, "max_concurrent": 1}, 1024, 1),
    ],
)
async def test_default_runs_share_a_small_total(host, quotas, limit_mb, at_once):
    runs = [await host.start(replace(TEAM, **quotas)) for _ in range(4)]
    assert [run.claim.limit_mb for run in runs if run.started.is_set()] == [limit_mb] * at_once


async def test_a_run_that_waits_for_memory_leaves_its_turn_to_others(tmp_path, monkeypatch):
    monkeypatch.setattr(capacity, "available_bytes", lambda: 500 * MIB)
    async with scripted_service(tmp_path) as scripted:
        queue, gate, run_forked = scripted.service.queue, asyncio.Event(), scripted.first.run_forked

        async def held_if_asked(parent, job, channel):
            if job.code == b"hold":
                await gate.wait()
            return await run_forked(parent, job, channel)

        scripted.first.run_forked = held_if_asked
        queue.resize(most_busy=2, most_running=2)
        await scripted.execute()
        runs = [asyncio.create_task(scripted.execute("hold"))]
        runs += [asyncio.create_task(scripted.execute(memory_mb=900)) for _ in range(3)]
        small = asyncio.create_task(scripted.execute())
        assert (await asyncio.wait_for(small, 20))["status"] == "ok"
        assert (queue.running, queue.awake, queue.waiting) == (1, 1, 3)
        runs.pop().cancel()
        gate.set()
        assert [each["status"] for each in await asyncio.gather(*runs)] == ["ok"] * 3
        assert (queue.running, queue.awake, queue.waiting) == (0, 0, 0)


async def test_idle_parents_are_evicted_before_a_run_is_refused(host):
    host.held_mb, host.idle_parents_mb = 200, [100, 150]
    assert started(await host.start(CAPPED, memory_mb=200)) == [True]
    assert host.idle_parents_mb == [100]
    with pytest.raises(Refusal, match="needs 400 MiB where its workspaces leave 300"):
        await (await host.start(CAPPED, memory_mb=400)).task
