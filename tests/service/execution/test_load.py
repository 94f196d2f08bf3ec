"""More work than there is room for, and callers that go away."""

import asyncio
import time
from contextlib import ExitStack

import pytest
from support.services import Pause, RunningService, in_background, is_alive, wait_for
from warmgraph.client import AsyncClient, Refused
from warmgraph.sandboxes.host import capacity

BUSY = capacity.cpus() + 1


@pytest.fixture(scope="module")
def narrow():
    with RunningService(max_running=1, max_waiting=1) as running:
        yield running


def wait_until_waiting(service, count):
    wait_for(lambda: service.client.status()["waiting"] == count, f"{count} to be waiting")


def fill(service, code, **fields):
    """Of two requests for the one place in line, the one that got it, and the other's refusal."""
    calls = [in_background(service.execute, code, **fields) for _ in range(2)]
    turned_away = wait_for(lambda: [call for call in calls if call.done()], "a refusal")[0]
    calls.remove(turned_away)
    return calls[0], turned_away.exception()


def test_past_the_queue_is_429_with_retry_after(narrow):
    held = narrow.hold()
    waiting, refusal = fill(narrow, "print(1)")
    assert (refusal.status, refusal.code, refusal.retry_after) == (429, "queue_full", 1)
    assert narrow.client.plan("pass")["rung"] == "forkserver"
    with pytest.raises(Refused, match="no policy"):  # waiting would not have helped
        narrow.execute("pass", policy="lenient")
    held.end()
    assert waiting.result(60).stdout == "1\n"
    assert narrow.execute("print(2)").stdout == "2\n"


@pytest.mark.slow
def test_timeout_counts_neither_the_queue_nor_the_warm_up(narrow):
    """Each of the two waits is longer than the time-out, and the run itself takes no time."""
    snapshot = narrow.client.create_snapshot(setup="import time; time.sleep(1.1)")["id"]
    narrow.client.reap()
    held = narrow.hold()
    waiting, _ = fill(narrow, "print(1)", snapshot=snapshot, timeout_s=1)
    wait_for(lambda: narrow.client.snapshot(snapshot)["live"], "the warm-up", 60)
    time.sleep(1.2)
    held.end()
    result = waiting.result(60)
    assert (result.status, result.stdout, result.warm) == ("ok", "1\n", False)
    assert min(result.timings["queue_ms"], result.timings["warm_ms"]) > 1000


def test_snapshot_revoked_while_a_request_waits_runs_nothing(narrow):
    narrow.client.create_snapshot("doomed", setup="X = 1")
    held = narrow.hold()
    waiting, _ = fill(narrow, "print(X)", snapshot="doomed")
    narrow.client.revoke("doomed")
    held.end()
    assert waiting.exception(60).code == "snapshot_revoked"


def test_hanging_up_ends_the_run_and_frees_its_place(narrow):
    pause = Pause()
    with narrow.send(pause.code):
        pause.reached(narrow.process)
    wait_for(lambda: not is_alive(pause.sleep), "the run to end", 10)
    assert narrow.execute("print(1)").stdout == "1\n"


def test_hanging_up_in_the_queue_frees_its_place_and_runs_nothing(narrow):
    held = narrow.hold()
    with narrow.send(Pause().code):
        wait_until_waiting(narrow, 1)
        assert in_background(narrow.execute, "pass").exception(30).status == 429
    wait_until_waiting(narrow, 0)
    waiting, _ = fill(narrow, "print(1)")
    held.end()
    assert waiting.result(30).stdout == "1\n"


async def test_cancelling_an_async_call_ends_the_run(service):
    pause = Pause()
    async with AsyncClient(service.url, service.token) as wg:
        call = asyncio.create_task(wg.execute(pause.code, timeout_s=60))
        await asyncio.to_thread(pause.reached, service.process)
        call.cancel()
        await asyncio.to_thread(wait_for, lambda: not is_alive(pause.sleep), "its end", 10)


def test_hanging_up_during_a_warm_up_does_not_fail_others_who_wait_for_it(service):
    pause = Pause()
    making = in_background(service.client.create_snapshot, setup=pause.code)
    pause.reached(service.process).end()
    snapshot = making.result(60)["id"]
    service.client.revoke(snapshot)
    service.client.reinstate(snapshot)

    with service.send("print(1)", snapshot=snapshot):
        pause.reached(service.process)
        patient = in_background(service.execute, "print(1)", snapshot=snapshot)
        wait_until_waiting(service, 2)
    wait_until_waiting(service, 1)
    pause.end()

    result = patient.result(60)
    assert (result.stdout, result.warm) == ("1\n", False)


@pytest.mark.slow
def test_sleepers_do_not_block_a_short_run(new_service):
    count = min(4 * BUSY, 100)
    service = new_service(max_running=count + 1)
    sleepers = [service.hold() for _ in range(count)]
    assert service.execute("print(1)").stdout == "1\n"
    assert not any(sleeper.reply.done() for sleeper in sleepers)
    for sleeper in sleepers:
        sleeper.end()
    assert {sleeper.reply.result(60).stdout for sleeper in sleepers} == {"before\nafter\n"}


def test_the_service_answers_before_snippets_that_use_every_core_have_ended(service):
    with ExitStack() as stack:
        spinners = [
            stack.enter_context(service.client.stream("print(1); sum(range(10**12))", timeout_s=60))
            for _ in range(min(BUSY, 64))
        ]
        for spinner in spinners:
            next(spinner)
        assert service.http.get("/healthz").json() == {"status": "ok"}
        assert service.client.status()["running"] == len(spinners)
        assert service.client.plan("")["rung"] == "forkserver"
        for spinner in spinners:
            spinner.cancel()
        assert {list(spinner)[-1].error["type"] for spinner in spinners} == {"Cancelled"}
