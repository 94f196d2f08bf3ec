"""What the client raises when it gets no result."""

import pickle
import select
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
from warmgraph.client import (
    AsyncClient,
    Client,
    ConnectionLost,
    Refused,
    Unreachable,
    WarmgraphError,
)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"timeout": 5}, "timeout"),
        ({"policy": "lenient"}, "lenient"),
        ({"rung": "trapeze"}, "trapeze"),
        ({"snapshot": "nowhere"}, "nowhere"),
        ({"requires": ["Telepathy"]}, "Telepathy"),
    ],
)
def test_refusal_names_the_cause_and_the_fix(fields, cause, wg):
    with pytest.raises(Refused) as caught:
        wg.execute("print(1)", **fields)
    refusal = caught.value
    assert 400 <= refusal.status < 500
    assert refusal.code == refusal.problem["code"]
    assert cause in refusal.detail
    assert str(refusal) == f"{refusal.detail}\n{refusal.fix}"
    assert refusal.retry_after is None


@pytest.mark.parametrize("token", [None, "wrong"])
async def test_only_health_answers_without_the_token(token, service):
    async with AsyncClient(service.url, token) as wg:
        assert await wg.health()
        with pytest.raises(Refused) as refusal:
            await wg.execute("print(1)")
    assert refusal.value.status == 401


def test_refusal_crosses_a_process_boundary(wg):
    with pytest.raises(Refused) as refusal:
        wg.snapshot("nowhere")
    copy = pickle.loads(pickle.dumps(refusal.value))
    assert vars(copy) == vars(refusal.value)


async def test_absent_service_is_unreachable_with_the_fix(dead_url):
    with Client(dead_url) as wg, pytest.raises(Unreachable, match="warmgraph serve") as blocking:
        wg.health()
    assert dead_url in blocking.value.detail
    async with AsyncClient(dead_url) as wg:
        with pytest.raises(Unreachable, match="warmgraph serve"):
            await wg.execute("print(1)")


def test_run_whose_connection_drops_is_not_sent_again():
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        Client(f"http://127.0.0.1:{listener.getsockname()[1]}") as wg,
        ThreadPoolExecutor(1) as pool,
    ):
        call = pool.submit(wg.execute, "print(1)")
        with listener.accept()[0] as connection:
            assert connection.recv(65536).startswith(b"POST /execute ")
        assert isinstance(call.exception(), ConnectionLost)
        assert select.select([listener], [], [], 0)[0] == []


@pytest.mark.parametrize("url", ["127.0.0.1:8765", "ftp://host", "http://", "http://host:99999"])
def test_malformed_url_is_named(url):
    with pytest.raises(WarmgraphError, match="http://HOST:PORT"):
        Client(url)


def test_token_with_a_line_break_is_refused_without_being_shown(dead_url):
    with pytest.raises(WarmgraphError, match="line break") as caught:
        Client(dead_url, "secret\n")
    assert "secret" not in str(caught.value)


def test_input_that_is_not_json_is_refused_before_sending(dead_url):
    with Client(dead_url) as wg:
        with pytest.raises(TypeError, match="bytes is not JSON"):
            wg.execute("pass", inputs={"data": b"\x00"})
        with pytest.raises(ValueError, match="JSON"):
            wg.execute("pass", inputs={"ratio": float("nan")})
