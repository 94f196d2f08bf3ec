"""Parents and the service die, or are told to stop, while work is under way."""

import signal
import socket
from urllib.parse import urlsplit

import psutil
import pytest
from support.needs import lacking
from support.services import in_background, is_alive, send_to_all, wait_for
from warmgraph.client import ConnectionLost, Unreachable

JAILS = pytest.mark.parametrize(
    "jail", ["namespaces", pytest.param("landlock", marks=pytest.mark.slow)]
)


def jailed(new_service, jail):
    service = new_service(jail=jail)
    if not service.http.post("/plan", json={"code": ""}).is_success:
        lacking(f"this host has no {jail} jail")
    return service


def kill_parent(service, ref):
    (parent,) = service.client.snapshot(ref)["parents"]
    process = psutil.Process(parent["pid"])
    assert process in service.descendants()
    process.kill()
    return process.pid


def is_listening(service):
    try:
        return bool(service.client.health())
    except (Unreachable, ConnectionLost):
        return False


def assert_all_end(processes):
    assert processes
    wait_for(lambda: not any(map(is_alive, processes)), "every guest to end", 20)


@JAILS
@pytest.mark.slow
def test_parent_killed_under_runs_gives_them_an_answer_and_is_rebuilt(new_service, jail):
    service = jailed(new_service, jail)
    runs = [service.hold(snapshot="base") for _ in range(3)]
    killed = kill_parent(service, "base")

    def is_rebuilt():  # a child that was forked ahead may serve a call or two first
        assert service.execute("print(1)", snapshot="base").stdout == "1\n"
        return {each["pid"] for each in service.client.snapshot("base")["parents"]} - {killed}

    wait_for(is_rebuilt, "a new parent")
    for run in runs:
        run.end()
        result = run.reply.result(30)
        assert result.status in ("ok", "fault")
        assert result.stdout.count("before") == 1
        assert result.ok or result.error["type"] == "SandboxFault"


@JAILS
@pytest.mark.slow
def test_all_guests_killed_under_a_run_is_a_fault_with_the_output_so_far(new_service, jail):
    service = jailed(new_service, jail)
    run = service.hold()
    service.execute("import time; time.sleep(0.25)")  # a warden passes output on every 50 ms
    guests = service.descendants()
    for signal_number in (signal.SIGSTOP, signal.SIGKILL):
        send_to_all(guests, signal_number)
    result = run.reply.result(30)
    assert (result.status, result.stdout, result.completed) == ("fault", "before\n", False)
    assert result.timings["run_ms"] > 0
    assert service.execute("print(1)").stdout == "1\n"


@pytest.mark.slow
def test_derived_parent_outlives_the_one_it_came_from(new_service):
    service = new_service()
    service.client.create_snapshot("heir", setup="X = 1")
    kill_parent(service, "base")
    wait_for(lambda: not service.client.snapshot("base")["live"], "the death to be seen")
    result = service.execute("print(X)", snapshot="heir")
    assert (result.stdout, result.warm) == ("1\n", True)


@JAILS
@pytest.mark.slow
def test_killed_service_leaves_no_guest_and_the_next_start_tidies_up(new_service, jail):
    service = jailed(new_service, jail)
    token = service.token
    service.client.create_snapshot("kept", setup="X = 1")
    runs = [service.hold(snapshot=ref, files={"a/b": "data"}) for ref in ("base", "kept")]
    guests = service.descendants()
    assert runs[0].sleep in guests

    service.process.kill()
    assert_all_end(guests)
    assert all(isinstance(run.reply.exception(30), ConnectionLost) for run in runs)
    left = list(service.tmp_dir.iterdir())
    assert left

    service.restart()
    assert not any(path.exists() for path in left)
    assert service.token == token
    assert service.execute("print(X)", snapshot="kept").stdout == "1\n"


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGINT])
@pytest.mark.slow
def test_signal_lets_work_end_then_drains(new_service, how):
    service = new_service(max_running=1, max_waiting=1)
    run = service.hold()
    late = [in_background(service.execute, "print(1)") for _ in range(2)]
    wait_for(lambda: any(call.done() for call in late), "the queue to fill")
    (waiting,) = (call for call in late if not call.done())
    guests = service.descendants()

    service.process.send_signal(how)
    wait_for(lambda: not is_listening(service), "it to stop listening")
    assert is_alive(run.sleep)
    run.end()

    assert (run.reply.result(30).status, run.reply.result().stdout) == ("ok", "before\nafter\n")
    assert waiting.result(30).stdout == "1\n"
    assert service.process.wait(30) == 0
    assert_all_end(guests)
    assert list(service.tmp_dir.iterdir()) == []
    assert not (service.state_dir / "url").exists()


@pytest.mark.slow
def test_second_signal_ends_the_runs(new_service):
    service = new_service()
    run = service.hold()
    guests = service.descendants()
    service.process.terminate()
    wait_for(lambda: not is_listening(service), "it to stop listening")
    service.process.terminate()
    assert service.process.wait(30) == 0
    assert isinstance(run.reply.exception(30), ConnectionLost)
    assert_all_end(guests)
    assert list(service.tmp_dir.iterdir()) == []


@pytest.mark.slow
def test_stalled_callers_do_not_keep_a_stopping_service_up(new_service):
    service = new_service()
    address = ("127.0.0.1", urlsplit(service.url).port)
    head = f"POST /execute HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {service.token}\r\n"
    body = '{"code": "print(chr(1) * 4_000_000)"}'  # far more, escaped, than a socket holds
    request = f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode()
    with socket.create_connection(address) as mute, socket.create_connection(address) as deaf:
        mute.sendall(request[:-5])
        deaf.sendall(request)
        assert deaf.recv(12) == b"HTTP/1.1 200"
        service.process.terminate()
        assert service.process.wait(30) == 0
