"""`POST /execute/batch`."""

import json
import os
import signal
from contextlib import ExitStack

import pytest
from support.agents import Host, refused, strict_json, value_of
from support.jails import running, unique_sleep, wait_until_gone
from support.services import RunningService, in_background, wait_for


@pytest.fixture(scope="module")
def narrow(hosts):
    with RunningService("--helpers", hosts.helpers, max_running=4, max_waiting=2) as service:
        yield Host(service)


def batch(host, items, **fields):
    """The replies, in the order of the items."""
    response = host.http.post("/execute/batch", json={"items": items, **fields})
    assert response.headers["content-type"] == "application/x-ndjson", response.text
    replies = sorted(map(strict_json, response.text.splitlines()), key=lambda each: each["index"])
    assert [each["index"] for each in replies] == list(range(len(items)))
    return replies


def test_a_bad_item_fails_alone(host):
    bad = [3, {"cod": ""}, {"code": 1}, {"code": "", "snapshot": "absent"}]
    first, *refusals, failed, last = batch(
        host, [{"code": "1"}, *bad, {"code": "1 / 0"}, {"code": "2"}]
    )
    assert (value_of(first), failed["status"], value_of(last)) == (1, "error", 2)
    codes = ["invalid_request", "unknown_field", "invalid_request", "unknown_snapshot"]
    assert [(r["status"], r["problem"]["code"]) for r in refusals] == [
        ("refused", c) for c in codes
    ]


def test_defaults_fill_what_an_item_leaves_out(host):
    defaults = {"code": "add(n, 1)", "inputs": {"n": 1}, "callbacks": ["add"]}
    replies = batch(host, [{}, {"inputs": {"n": 5}}, {"code": "-n"}], defaults=defaults)
    assert list(map(value_of, replies)) == [2, 6, -1]
    assert batch(host, []) == []


def test_bad_defaults_refuse_the_whole_batch(host):
    body = {"items": [{"code": ""}], "defaults": {"timeout": 1}}
    refused(host.http.post("/execute/batch", json=body), 422, "unknown_field")


@pytest.mark.slow
def test_batches_larger_than_the_queue_wait_their_turn(narrow):
    items = [{"code": str(n)} for n in range(60)]
    for each in [in_background(batch, narrow, items) for _ in range(3)]:
        assert list(map(value_of, each.result(120))) == list(range(60))


def test_a_batch_that_blocks_leaves_a_turn_for_another_caller(narrow):
    items = [{"code": "wait_at_gate('one')", "callbacks": ["wait_at_gate"]}] * 20
    blocked = in_background(batch, narrow, items)
    wait_for(lambda: len(narrow.helper("notes", "one")) == 3, "the batch to take its share")
    narrow.helper("open_gate", "one")
    assert {each["status"] for each in blocked.result(60)} == {"ok"}


def test_batches_that_hold_every_turn_leave_room_in_the_queue(narrow):
    def waiting():
        return narrow.service.client.status()["waiting"]

    command = unique_sleep()
    body = {"items": [{"code": f"import os; os.execvp('sleep', {command})"}] * 20}
    with ExitStack() as stack:
        for _ in range(3):
            stack.enter_context(narrow.http.stream("POST", "/execute/batch", json=body))
        wait_for(lambda: len(running(command)) == 4, "the batches to take every turn")
        wait_for(lambda: waiting() == 1, "them to take half the queue")
        other = in_background(narrow.value, "1")
        wait_for(lambda: other.done() or waiting() == 2, "another caller to join it")
        for pid in running(command)[:2]:  # a turn for each of the two in the queue
            os.kill(pid, signal.SIGKILL)
        assert other.result(20) == 1
    wait_until_gone(command)


def test_replies_come_as_items_end_and_hanging_up_cancels_the_rest(narrow):
    command = unique_sleep()
    slow = {"code": f"note('three'); import os; os.execvp('sleep', {command})"}
    body = {"items": [slow, {"code": "1"}, *[slow] * 20], "defaults": {"callbacks": ["note"]}}
    with narrow.http.stream("POST", "/execute/batch", json=body) as response:
        lines = response.iter_lines()
        assert json.loads(next(lines))["index"] == 1
        wait_for(lambda: len(running(command)) == 3, "the batch to take its share")
    wait_until_gone(command)
    assert len(narrow.helper("notes", "three")) == 3
