"""`map`: every item gets an outcome, in its place."""

import socket
from types import SimpleNamespace

import pytest
from support.services import Pause, in_background, is_alive, wait_for
from warmgraph.client import ConnectionLost, Refused, RefusedItem


def test_outcomes_are_in_the_order_of_the_items(service, through):
    items = ["import time; time.sleep(0.2); n", {"code": "n", "inputs": {"n": 2}}, "n * 3"]
    results = through(service, "map", iter(items), inputs={"n": 1})
    assert [each.result for each in results] == ["1", "2", "3"]
    assert through(service, "map", []) == []


def test_bad_item_fails_alone(service, through):
    bad = [{"cod": "1"}, 7, {"code": "", "inputs": {"x": {1}}}, {"code": "", "policy": "no"}]
    *refused, failed, fine = through(service, "map", [*bad, "1 / 0", "2"])
    assert all(isinstance(each, RefusedItem) and not each.ok for each in refused)
    codes = ["unknown_field", "invalid_request", "invalid_request", "unknown_policy"]
    assert [each.code for each in refused] == codes
    assert (failed.status, fine.result) == ("error", "2")


def test_bad_call_is_an_exception(wg):
    with pytest.raises(Refused, match="timeout"):
        wg.map(["1"], timeout=3)
    with pytest.raises(TypeError, match="list of items"):
        wg.map("print(1)")
    with pytest.raises(TypeError, match="`execute` and `stream`"):
        wg.map(["f()"], callbacks={"f": print})


@pytest.mark.slow
def test_batch_beyond_the_request_limit_is_split(wg):
    items = ({"code": f"{n}, len(input())", "stdin": "x" * (5 << 20)} for n in range(14))
    assert [each.result for each in wg.map(items)] == [str((n, 5 << 20)) for n in range(14)]


def test_lower_limit_is_found_and_an_item_beyond_it_fails_alone(tuned, through):
    items = [{"code": str(n), "stdin": "x" * (200_000 if n == 4 else 40_000)} for n in range(7)]
    outcomes = through(tuned, "map", items)
    assert outcomes.pop(4).code == "request_too_large"
    assert [each.result for each in outcomes] == list("012356")
    with pytest.raises(Refused, match="larger than"):
        through(tuned, "map", ["1", "2"], stdin="x" * 200_000)


def test_outcomes_come_as_they_end_and_leaving_cancels_the_rest(service, wg):
    pause = Pause()
    for index, outcome in wg.map_as_completed([pause.code, "7"], timeout_s=60):
        assert (index, outcome.result) == (1, "7")
        pause.reached(service.process)
        break
    wait_for(lambda: not is_alive(pause.sleep), "the run to end", 10)


@pytest.mark.parametrize(
    ("header", "rest"),
    [(b"", b""), (b"", b'{"index": 1, "i'), (b"Content-Length: 999\r\n", b"")],
    ids=["between lines", "within a line", "before its length"],
)
def test_reply_cut_short_by_a_proxy_is_an_error(through, header, rest):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        proxy = SimpleNamespace(url=f"http://127.0.0.1:{listener.getsockname()[1]}", token="t")
        call = in_background(through, proxy, "map", ["1", "2"])
        with listener.accept()[0] as connection:
            request = b""
            while not request.endswith(b"]}"):
                request += connection.recv(65536)
            first = b'{"index": 0, "id": "a", "status": "ok"}\n'
            connection.sendall(b"HTTP/1.1 200 OK\r\n%b\r\n%b%b" % (header, first, rest))
        assert isinstance(call.exception(), ConnectionLost)
