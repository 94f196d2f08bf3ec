"""`WS /execute/stream`: output as it is written."""

import time
from base64 import b64decode

import psutil
import pytest
from support.agents import LOCAL, MODES, Host, Stream, value_of
from support.jails import MIB, in_modes
from support.services import Pause, RunningService, wait_for
from websockets.exceptions import InvalidStatus

everywhere = in_modes([*MODES, LOCAL])


@pytest.fixture(scope="module")
def roomy(hosts):
    with RunningService("--helpers", hosts.helpers, max_output_bytes=256 * MIB) as service:
        yield Host(service)


def written(stream, kind):
    frames = [frame for frame in stream.seen if frame["type"] == kind]
    return b"".join(b64decode(f["base64"]) if "base64" in f else f["data"].encode() for f in frames)


@everywhere
def test_output_arrives_before_the_run_ends(host):
    pause = Pause()
    with host.stream(pause.code) as stream:
        assert stream.until("stdout")["data"].startswith("before")
        pause.reached(host.service.process).end()
        assert stream.until("result")["status"] == "ok"
    assert (stream.seen[0]["type"], written(stream, "stdout")) == ("start", b"before\nafter\n")


@everywhere
def test_streamed_bytes_are_exact(host):
    code = """import sys
sys.stdout.buffer.write(bytes(range(256)) * 3000 + "é".encode()[:1])
sys.stderr.write("€" * 300_000)"""
    with host.stream(code) as stream:
        stream.until("result")
    assert written(stream, "stdout") == bytes(range(256)) * 3000 + b"\xc3"
    assert "".join(f["data"] for f in stream.seen if f["type"] == "stderr") == "€" * 300_000


@pytest.mark.parametrize("in_workspace", [False, True])
@pytest.mark.slow
def test_a_caller_that_does_not_read_makes_the_run_wait(roomy, in_workspace):
    place = {"workspace": roomy.open().id} if in_workspace else {}
    code = f"import os\nfor _ in range(200): os.write(1, b'x' * {MIB})"
    service = psutil.Process(roomy.service.process.pid)
    before = service.memory_info().rss
    with roomy.stream(f"note({in_workspace})\n{code}", callbacks=["note"], **place) as stream:
        wait_for(lambda: roomy.helper("notes", in_workspace), "its start")
        time.sleep(1)  # a chance to run ahead; less of one could only hide a fault
        assert service.memory_info().rss - before < 60 * MIB
        stream.send(type="cancel")
        reply = stream.until("result")
    assert (reply["error"]["type"], reply["truncated"]) == ("Cancelled", False)
    assert len(written(stream, "stdout")) == len(reply["stdout"]) < 60 * MIB


@pytest.mark.slow
def test_a_run_that_was_made_to_wait_goes_on_when_its_caller_reads(roomy):
    with roomy.stream(f"for _ in range(30): print('x' * {MIB - 1})") as stream:
        time.sleep(0.5)
        assert stream.until("result")["status"] == "ok"
    assert len(written(stream, "stdout")) == 30 * MIB


@everywhere
def test_cancel_ends_the_run_with_its_output_so_far(host):
    with host.stream("print('so far', end='')\nwhile True: pass") as stream:
        stream.until("stdout")
        stream.send(type="cancel")
        reply = stream.until("result")
    assert (reply["status"], reply["error"]["type"]) == ("killed", "Cancelled")
    assert reply["stdout"] == "so far"


@pytest.mark.parametrize(
    ("first", "code"),
    [
        ("{", "malformed_json"),
        ("{}", "invalid_request"),
        ('{"code": "", "cod": 1}', "unknown_field"),
        ('{"code": "", "serves": {"f": "lazy"}}', "invalid_request"),
        ('{"code": "", "policy": "strict"}', "no_rung"),
        ('{"code": "", "workspace": "none"}', "unknown_workspace"),
    ],
)
def test_a_bad_first_frame_gets_a_refusal(host, first, code):
    with host.connect() as socket:
        socket.send(first)
        reply = Stream(socket).until("result")
    assert (reply["status"], reply["problem"]["code"]) == ("refused", code)


@pytest.mark.parametrize("headers", [{}, {"Authorization": "Bearer wrong"}])
def test_the_socket_needs_the_token(host, headers):
    with pytest.raises(InvalidStatus, match="401"):
        host.connect(additional_headers=headers)


@pytest.mark.slow
def test_a_foreign_page_is_refused_and_sigterm_lets_a_stream_finish(new_service):
    host = Host(new_service("--no-auth"))
    with pytest.raises(InvalidStatus, match="403"):
        host.connect(origin="http://page.example")
    with host.stream("mine()", callbacks=["mine"]) as stream:
        call, process = stream.until("call"), psutil.Process(host.service.process.pid)
        process.terminate()
        wait_for(lambda: all(c.status != "LISTEN" for c in process.net_connections()), "its stop")
        stream.send(type="return", id=call["id"], value=5)
        assert value_of(stream.until("result")) == 5
    assert host.service.process.wait(60) == 0
