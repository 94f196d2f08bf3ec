"""The rules by which runs wait for memory, with a host and a clock that the test sets."""

import asyncio
from dataclasses import replace
from types import SimpleNamespace

import pytest
from warmgraph.kg import ADMIN, Principal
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
    budget = MemoryBudget(lambda: state.available_mb * MIB, quotas, lambda: state.now, 8000 * MIB)

    async def start(principal=ADMIN, held_mb=0, **fields):
        """A run that lasts until its task is cancelled."""
        claim = MemoryClaim(budget, principal, ExecuteRequest(code="", **fields))
        run = SimpleNamespace(claim=claim, started=asyncio.Event())

        async def live():
            with claim:
                await claim.wait_for_quota(held_mb * MIB)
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


async def test_a_run_larger_than_what_is_free_neither_blocks_others_nor_waits_for_ever(host):
    await host.start()
    giant = await host.start(memory_mb=5000)
    assert started(giant, await host.start()) == [False, True]
    host.now = 31
    await starts(giant)


async def test_a_limit_of_all_the_hosts_memory_counts_as_none_named(host):
    assert started(*[await host.start(memory_mb=8000) for _ in range(8)]) == [True] * 7 + [False]


async def test_runs_that_have_waited_long_do_not_all_start_at_once(host):
    await host.start()
    host.available_mb = 500
    runs = [await host.start(memory_mb=900) for _ in range(3)]
    for now, count in ((31, 1), (42, 2)):
        host.now = now
        while sum(started(*runs)) < count:
            (await host.start(TEAM)).task.cancel()  # a run's end wakes all that wait
        await asyncio.sleep(0.01)
        assert sum(started(*runs)) == count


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
    assert (run.claim.limit_mb, started(run, call)) == (200, [True, False])
    run.task.cancel()
    await starts(call)
    assert call.claim.limit_mb == 450


async def test_idle_parents_are_evicted_before_a_run_is_refused(host):
    host.held_mb, host.idle_parents_mb = 200, [100, 150]
    assert started(await host.start(CAPPED, memory_mb=200)) == [True]
    assert host.idle_parents_mb == [100]
    with pytest.raises(Refusal, match="needs 400 MiB where its workspaces leave 300"):
        await (await host.start(CAPPED, memory_mb=400)).task
