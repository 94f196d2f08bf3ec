"""More work than there is room for, and callers that go away."""

import asyncio
import json
import socket
import time
from urllib.parse import urlsplit

import pytest
from support.services import Pause, RunningService, in_background, is_alive, wait_for
from warmgraph.client import AsyncClient, Refused
from warmgraph.sandboxes.host import capacity

AWAKE = 4 * capacity.cpus()


@pytest.fixture(scope="module")
def narrow():
    with RunningService(max_running=1, max_waiting=1) as running:
        yield running


def send(service, code):
    """The connection of a request whose reply is not awaited."""
    body = json.dumps({"code": code, "timeout_s": 60})
    head = f"POST /execute HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {service.token}\r\n"
    connection = socket.create_connection(("127.0.0.1", urlsplit(service.url).port))
    connection.sendall(f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode())
    return connection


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


def test_timeout_counts_neither_the_queue_nor_the_warm_up(narrow):
    assert not narrow.client.snapshot("pandas")["live"]
    held = narrow.hold()
    waiting, _ = fill(narrow, "import pandas; print(1)", timeout_s=0.5)
    wait_for(lambda: narrow.client.snapshot("pandas")["live"], "the warm-up", 60)
    time.sleep(1)
    held.end()
    result = waiting.result(60)
    assert (result.status, result.stdout, result.warm) == ("ok", "1\n", False)
    assert result.timings["queue_ms"] > 500


def test_snapshot_revoked_while_a_request_waits_runs_nothing(narrow):
    narrow.client.create_snapshot("doomed", setup="X = 1")
    held = narrow.hold()
    waiting, _ = fill(narrow, "print(X)", snapshot="doomed")
    narrow.client.revoke("doomed")
    held.end()
    assert waiting.exception(60).code == "snapshot_revoked"


def test_hanging_up_ends_the_run_and_frees_its_place(narrow):
    pause = Pause()
    with send(narrow, pause.code):
        pause.reached(narrow.process)
    wait_for(lambda: not is_alive(pause.sleep), "the run to end", 10)
    assert narrow.execute("print(1)").stdout == "1\n"


def test_hanging_up_in_the_queue_frees_its_place_and_runs_nothing(narrow):
    held = narrow.hold()
    with send(narrow, Pause().code):
        narrow.client.health()
        assert in_background(narrow.execute, "pass").exception(30).status == 429
    narrow.client.health()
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
    snapshot = service.client.create_snapshot(setup="import time; time.sleep(1)")
    service.client.revoke(snapshot["id"])
    service.client.reinstate(snapshot["id"])
    body = {"code": "print(1)", "snapshot": snapshot["id"]}
    impatient = in_background(service.http.post, "/execute", json=body, timeout=0.4)
    time.sleep(0.1)
    result = service.execute(**body)
    assert (result.stdout, result.warm) == ("1\n", False)
    assert impatient.exception(30)


def test_sleepers_do_not_block_a_short_run(new_service):
    count = min(AWAKE + 4, 100)
    service = new_service(max_running=count + 1)
    sleepers = [service.hold() for _ in range(count)]
    assert service.execute("print(1)").stdout == "1\n"
    assert not any(sleeper.reply.done() for sleeper in sleepers)
    for sleeper in sleepers:
        sleeper.end()
    assert {sleeper.reply.result(60).stdout for sleeper in sleepers} == {"before\nafter\n"}


def test_health_answers_while_snippets_use_every_core(service):
    spinners = [
        in_background(service.execute, "sum(range(10**10))", timeout_s=2)
        for _ in range(min(AWAKE, 64))
    ]
    answers = 0
    while not all(spinner.done() for spinner in spinners):
        assert service.http.get("/healthz", timeout=1.5).json() == {"status": "ok"}
        answers += 1
        time.sleep(0.05)
    assert answers > 5
    assert {spinner.result().status for spinner in spinners} == {"timeout"}
