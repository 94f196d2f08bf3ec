"""Children that stay, with their variables, imports and files."""

import os
import re
import signal
import socket
import time
from contextlib import ExitStack
from urllib.parse import urlsplit

import httpx
import psutil
import pytest
from support.agents import DISK_BYTES, MODES, Host, refused, taken, value_of
from support.answers import add_turtle
from support.jails import MIB, in_modes, running, unique_sleep, wait_until_gone
from support.services import in_background, is_alive, wait_for
from warmgraph.kg import shipped_text

in_each_jail = in_modes(MODES)
FILL = f"""import os
with open("full", "wb", buffering=0) as file:
    try:
        for _ in range({2 * DISK_BYTES // 4096}): file.write(bytes(4096))
    except OSError: pass"""


@pytest.fixture
def space(host):
    opened = host.open()
    opened.value("x = 1")
    return opened


def why_it_ended(space):
    wait_for(lambda: not space.look().is_success, "its end")
    for response in (space.look(), space.post("1"), space.get("a"), space.try_branch()):
        problem = refused(response, 410, "workspace_ended")
        assert re.search(r"at \d{4}-\d\d-\d\dT\d\d:\d\d:\d\dZ", problem["detail"])
        assert problem["reason"] in problem["detail"]
    return problem["reason"]


def why_it_was_stopped(space):
    for response in (space.post("1"), space.put("a", b""), space.try_branch()):
        problem = refused(response, 410, "workspace_ended")
        assert problem["ended_at"] in problem["detail"] and "files are kept" in problem["fix"]
    described = taken(space.look())
    assert (described["state"], described["stopped"]) == ("paused", problem["reason"])
    return problem["reason"]


@in_each_jail
def test_variables_imports_and_files_last_and_are_its_own(host, space):
    space.value("import colorsys\ndef f(): return x + 1\nopen('a', 'w').write('kept')")
    assert space.value("f(), colorsys.__name__, open('a').read()") == (2, "colorsys", "kept")
    assert host.open().value("import os; 'x' in dir(), os.listdir()") == (False, [])


@in_each_jail
@pytest.mark.parametrize(
    ("code", "status"),
    [
        ("1 / 0", "error"),
        ("def f(): f()\nf()", "error"),
        ("raise SystemExit(3)", "error"),
        ("exit()", "ok"),
        ("raise KeyboardInterrupt", "killed"),
        ("import os; os.closerange(64, 99)", "ok"),
        ("import os; os.getpid = os.dup2 = None", "ok"),
    ],
)
def test_an_exception_keeps_the_state(space, code, status):
    reply = space.run(f"x = 2\n{code}", callbacks=["add"])
    assert (reply["status"], reply["state_lost"]) == (status, False)
    assert space.run("x = (")["error"]["type"] == "SyntaxError"
    assert space.value("import sys; x, sys.stdin.read()") == (2, "")


def test_a_traceback_shows_the_source_of_an_earlier_call(space):
    space.value("def f():\n    return 1 / 0")
    assert "return 1 / 0" in space.run("f()")["stderr"]


@in_each_jail
@pytest.mark.parametrize(
    "code", ["while True: pass", "time.sleep(50)", "await asyncio.sleep(50)", "await hang('')"]
)
def test_a_timeout_interrupts_and_the_state_survives(space, code):
    space.value("import asyncio, time")
    reply = space.run(code, timeout_s=0.2, callbacks=["hang"])
    assert (reply["status"], reply["state_lost"]) == ("timeout", False)
    assert space.value("x") == 1


def test_a_timeout_that_comes_before_the_code_has_begun_keeps_the_state(space):
    slow_to_compile = "a = 0\n" * 2000
    reply = space.run(f"{slow_to_compile}while True: pass", timeout_s=0.001)
    assert (reply["status"], reply["state_lost"]) == ("timeout", False)
    assert space.value("x") == 1


def test_the_code_is_interrupted_once_and_may_clean_up(space):
    space.value("import time")
    code = "try:\n    time.sleep(50)\nfinally:\n    time.sleep(0.3); x = 2"
    assert space.run(code, timeout_s=1)["status"] == "timeout"
    assert space.value("x") == 2


def test_an_interrupt_that_comes_while_a_value_is_being_sent_keeps_the_state(host, space):
    code = f"print(flush=True)\nwhile True: FINAL_VAR('a', 'x' * {3 * MIB})"
    for _ in range(8):  # it does not land there every time
        with host.stream(code, workspace=space.id) as stream:
            stream.until("stdout")
            time.sleep(0.05)
            stream.send(type="cancel")
            reply = stream.until("result")
        assert (reply["error"]["type"], reply["state_lost"]) == ("Cancelled", False)


def test_an_alarm_ends_with_the_call_that_set_it(space):
    space.value("import signal; signal.alarm(50)")
    assert space.value("signal.alarm(0)") == 0


def test_the_cpu_limit_is_for_one_call_and_interrupts_too(space):
    code = "import time\ntry:\n    while True: pass\nfinally:\n    time.sleep(0.2)"
    reply = space.run(code, cpu_limit_s=0.3)
    assert (reply["error"]["type"], reply["state_lost"]) == ("CpuLimit", False)
    assert space.value("import time; time.sleep(0.1); x", cpu_limit_s=0.2) == 1


@pytest.mark.parametrize("method", ["__repr__", "_repr_html_"])
def test_a_value_that_never_describes_itself_does_not_cost_the_state(host, space, method):
    command = unique_sleep()
    code = f"import subprocess\nclass Slow:\n def {method}(self): subprocess.run({command})\nSlow()"
    with host.stream(code, workspace=space.id) as stream:
        if method != "__repr__":  # which is given up on sooner
            wait_for(lambda: running(command), "the method to be called")
            stream.send(type="cancel")
        reply = stream.until("result")
    assert (reply["status"], reply["state_lost"], space.value("x")) == ("ok", False, 1)


@in_each_jail
@pytest.mark.parametrize(
    ("code", "status", "reason"),
    [
        ("sum(range(10**12))", "timeout", "timeout_s"),
        ("import os; os._exit(3)", "error", "exited"),
        ("import os; os.abort()", "killed", "signal 6"),
        ("held = b'x' * (300 << 20)", "memory", "memory_mb"),
    ],
)
def test_a_call_that_ends_the_process_says_that_the_state_is_lost(host, code, status, reason):
    space = host.open(memory_mb=64)
    reply = space.run(f"print('so far')\n{code}", timeout_s=0.5 if status == "timeout" else 30)
    assert (reply["status"], reply["state_lost"], reply["stdout"]) == (status, True, "so far\n")
    assert reason in reply["notices"][0]
    assert space.value("1") == 1


@in_each_jail
def test_the_memory_limit_counts_what_earlier_calls_hold(host):
    space = host.open(memory_mb=64)
    space.value(f"a = b'x' * {40 * MIB}")
    assert taken(space.look())["memory_bytes"] > 40 * MIB
    assert space.run(f"b = b'x' * {40 * MIB}")["status"] == "memory"


@in_each_jail
def test_memory_that_one_call_was_given_and_freed_is_not_held_against_the_next(host):
    space = host.open(memory_mb=32)
    space.value(f"x = len(b'x' * {80 * MIB})", memory_mb=200)
    assert space.value("x") == 80 * MIB


@in_each_jail
def test_the_memory_limit_holds_between_calls(host):
    def has_interpreter():
        return any(each.info["name"] == name for each in psutil.process_iter(["name"]))

    space, name = host.open(memory_mb=32), os.urandom(6).hex()
    space.value(f"import ctypes; ctypes.CDLL(None).prctl(15, b'{name}')")  # PR_SET_NAME
    space.value("""import os, threading, time
def grow():
    while not os.path.exists("go"): time.sleep(0.01)
    held = b"x" * (200 << 20); time.sleep(50)
threading.Thread(target=grow).start()""")
    assert has_interpreter()
    space.put("go", b"")
    wait_for(lambda: not has_interpreter(), "the limit to be noticed")
    assert "memory" in space.run("1")["notices"][0]


def test_calls_run_one_at_a_time_in_the_order_they_came(host, space):
    def send(code):
        """A request that the service has read, as the reply to a later one shows."""
        stream = sockets.enter_context(host.stream(code, workspace=space.id, callbacks=["mine"]))
        stream.socket.ping().wait(60)
        host.value("1")
        return stream

    with ExitStack() as sockets:
        first = send("order = []; mine(); order.append(0)")
        later = [send(f"order.append({n})") for n in range(1, 6)]
        assert taken(space.look())["busy"]
        first.send(type="return", id=first.until("call")["id"])
        for stream in later:
            value_of(stream.until("result"))
    assert space.value("order") == list(range(6))


@in_each_jail
def test_a_call_takes_stdin_inputs_env_files_and_fetch(space):
    code = "import os, lib; open('out', 'w').write('o'); input(), n, os.environ['A'], lib.B"
    fields = {"stdin": "one\ntwo\n", "inputs": {"n": 2}, "env": {"A": "a"}, "fetch": ["out"]}
    reply = space.run(code, files={"lib.py": {"text": "B = 4"}}, **fields)
    assert (value_of(reply), reply["files"]) == (("one", 2, "a", 4), {"out": {"base64": "bw=="}})
    assert space.value("import sys; sys.stdin.read(), n") == ("", 2)


def test_a_module_can_be_imported_as_soon_as_it_is_sent(space):
    """The directory's time, by which Python knows to list it again, is coarser than a call."""
    for n in range(2):
        files = {f"m{n}.py": {"text": ""}}
        space.value(f"import os; os.utime('.', (1, 1)); import m{n}", files=files)


def test_a_full_disk_does_not_cost_the_state(space):
    space.value(FILL)
    refused(space.post("x", files={"more": {"text": "x" * 9999}}), 409, "call_declined")
    assert space.value("x, input()", stdin="in") == (1, "in")
    assert space.value("x") == 1


def test_a_call_is_refused_what_only_an_opening_can_choose(space):
    refused(space.post("1", policy="trusted"), 422, "unknown_field")
    refused(space.post("1", env={"PYTHONHASHSEED": "1"}), 422, "env_too_late")
    assert space.value("x") == 1


@in_each_jail
def test_a_call_can_stream_use_callbacks_and_be_cancelled(host, space):
    code = "kept = mine; x = mine(add(x, 1)); print(x, end=''); mine()"
    with host.stream(code, workspace=space.id, callbacks=["mine", "add"]) as stream:
        call = stream.until("call")
        stream.send(type="return", id=call["id"], value=call["args"][0] * 10)
        assert stream.until("stdout")["data"] == "20"
        stream.send(type="cancel")
        reply = stream.until("result")
    assert (reply["error"]["type"], reply["state_lost"]) == ("Cancelled", False)
    assert space.run("add(1)")["error"]["type"] == "NameError"
    assert "does not name mine" in space.run("kept()", callbacks=["add"])["error"]["message"]
    assert space.value("x") == 20


def test_a_caller_that_vanishes_interrupts_its_call_and_the_state_survives(host, space):
    with host.stream("x = 2; mine(); x = 3", workspace=space.id, callbacks=["mine"]) as stream:
        stream.until("call")
        stream.socket.socket.shutdown(2)
    assert space.value("x") == 2


@in_each_jail
@pytest.mark.parametrize("size", [0, 3 * MIB + 1])
def test_files_go_in_and_out_as_raw_bytes(space, size):
    content = os.urandom(size)
    assert space.put("é d/a.bin", content).status_code == 204
    space.value("import shutil; shutil.copy('é d/a.bin', 'b')")
    assert space.get("b").content == content


def test_a_file_that_is_replaced_is_counted_once(space):
    def added_after_a_put():
        space.put("a", bytes(4 * MIB))
        return taken(space.look())["memory_bytes"] - before

    before = taken(space.look())["memory_bytes"]
    # A save that is reading an old file keeps that in memory too, until it has read it all.
    assert max(added_after_a_put() for _ in range(10)) < 9 * MIB
    wait_for(lambda: 4 * MIB <= added_after_a_put() < 5 * MIB, "only the newest to be counted")


def test_a_path_in_the_url_stays_in_the_work_directory(space):
    for path in ("%2e%2e/home/a", "a/%2e%2e/%2e%2e/a", "/tmp/a", "a%00", "x" * 256):
        refused(space.get(path), 422, "invalid_path")
        refused(space.put(path, b"new"), 422, "invalid_path")


@in_each_jail
def test_an_upload_that_is_too_large_or_cut_short_replaces_nothing(host, space):
    space.put("a", b"old")
    refused(space.put("a", bytes(DISK_BYTES + 1)), 413, "file_too_large")
    url = urlsplit(host.service.url)
    with socket.create_connection((url.hostname, url.port)) as connection:
        connection.sendall(
            f"PUT {space.path}/files/a HTTP/1.1\r\nHost: localhost\r\nContent-Length: 99\r\n"
            f"Authorization: Bearer {host.service.token}\r\n\r\nhalf".encode()
        )
        wait_for(lambda: taken(space.look())["busy"], "the upload")
    assert space.get("a").content == b"old"
    wait_for(lambda: space.value("import os; os.listdir()") == ["a"], "its draft to go")


@in_each_jail
def test_uploads_that_together_pass_the_disk_are_refused_and_the_state_survives(space):
    assert space.put("a", bytes(DISK_BYTES * 2 // 3)).is_success
    refused(space.put("b", bytes(DISK_BYTES * 2 // 3)), 413, "file_too_large")
    assert space.value("import time; time.sleep(0.2); x") == 1


@pytest.mark.parametrize("size", [1, 14 * MIB])
def test_a_download_of_a_file_that_changes_is_cut_short_and_not_mixed(host, space, size):
    space.value(f"open('a', 'wb').write(b'o' * {14 * MIB})")
    narrow = [(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 16)]
    with (
        httpx.Client(transport=httpx.HTTPTransport(socket_options=narrow)) as http,
        http.stream(
            "GET", f"{host.service.url}{space.path}/files/a", headers=host.http.headers
        ) as response,
    ):
        space.value(f"open('a', 'wb').write(b'n' * {size})")
        with pytest.raises(httpx.RemoteProtocolError):
            response.read()
    assert "Traceback" not in host.service.log()


@in_each_jail
def test_a_package_can_be_added_later_but_not_changed_once_imported(space):
    assert space.run("import leaf")["error"]["type"] == "ModuleNotFoundError"
    space.value("x = 2", packages=["leaf==2.0"])
    assert space.value("import leaf; leaf.VERSION, x", packages=["leaf==1.0"]) == ("1.0", 2)
    problem = refused(space.post("x = 3", packages=["leaf==2.0"]), 409, "version_conflict")
    assert "leaf 1.0" in problem["detail"]
    assert space.post("x = 3", packages=["absent"]).status_code == 422
    assert space.value("import app; leaf.VERSION, x", packages=["app"]) == ("1.0", 2)


def test_an_idle_workspace_is_paused_and_a_busy_one_is_not(host):
    space = host.open(idle_timeout_s=0.1)
    with host.stream("mine()", workspace=space.id, callbacks=["mine"]) as stream:
        call = stream.until("call")
        idle = host.open(idle_timeout_s=0.1)
        wait_for(lambda: taken(idle.look())["state"] == "paused", "its pause")
        assert taken(space.look())["state"] == "running"
        stream.send(type="return", id=call["id"], value=1)
        assert value_of(stream.until("result")) == 1


def test_revoking_its_snapshot_stops_a_workspace_and_its_branches(host, space):
    snapshot = host.snapshot("doomed = True")
    doomed = host.open(snapshot=snapshot)
    _, branch = doomed.branch()
    taken(host.http.post(f"/snapshots/{snapshot}/revoke"))
    assert "revoked" in why_it_was_stopped(doomed)
    assert "revoked" in why_it_was_stopped(branch)
    assert space.value("x") == 1


def test_a_ban_stops_the_workspaces_that_hold_the_package_however_it_came(host, space):
    opened, added, branched = host.open(packages=["leaf==1.0"]), host.open(), host.open()
    for each in (added, branched):
        each.value("import leaf", packages=["leaf==1.0"])
    point, branch = branched.branch()
    assert branch.value("import app; leaf.VERSION", packages=["app"]) == "1.0"
    add_turtle(host.service, ':old a :PackageBan ; :requirement "leaf<2" .')
    try:
        for each in (opened, added, branched, branch):
            assert "leaf" in why_it_was_stopped(each)
        refused(host.post("1", snapshot=point), 410, "snapshot_revoked")
        refused(space.post("1", packages=["leaf==1.0"]), 403, "package_banned")
        assert space.value("x") == 1
    finally:
        host.service.client.apply_ontology(shipped_text())


@in_each_jail
def test_deleting_ends_the_call_under_way_and_leaves_nothing(host, space):
    command, name = unique_sleep(), os.urandom(8).hex()
    space.value(f"open('{name}', 'w').close()")
    call = in_background(space.run, f"import subprocess; subprocess.run({command})")
    wait_for(lambda: running(command), "the call")
    space.delete()
    reply = call.result(60)
    assert (reply["state_lost"], "deleted" in reply["error"]["message"]) == (True, True)
    assert why_it_ended(space) == "it was deleted"
    wait_until_gone(command)
    wait_for(lambda: not any(name in f for _, _, f in os.walk(host.service.home)), "its files")


@pytest.mark.parametrize("jail", ["namespaces", "landlock"])
@pytest.mark.slow
def test_workspaces_are_counted_and_none_outlives_a_killed_service(new_service, hosts, jail):
    hosts[MODES[jail == "landlock"]]  # skips where the mechanism is lacking
    host = Host(new_service(jail=jail, max_workspaces=3, parents_memory_mb=100))
    spaces = [host.open() for _ in range(3)]
    refused(host.http.post("/workspaces"), 429, "too_many_workspaces")
    spaces.pop().delete()
    spaces[0].value(f"held = b'x' * {120 * MIB}")
    with host.stream("mine()", workspace=spaces[0].id, callbacks=["mine"]) as stream:
        call = stream.until("call")  # busy, so that it cannot be paused to make room
        refused(host.http.post("/workspaces"), 429, "memory_budget_full")
        stream.send(type="return", id=call["id"])
        stream.until("result")
    spaces[1].value("1")
    spaces[0].value("del held")
    if jail == "namespaces":
        refused(spaces[0].try_branch(2), 429, "too_many_workspaces")
    last = spaces[0].branch()[1] if jail == "namespaces" else host.open()
    last.value(f"import subprocess; open('left', 'w'); child = subprocess.Popen({unique_sleep()})")
    processes = host.service.descendants()
    host.service.stop(signal.SIGKILL)
    wait_for(lambda: not any(map(is_alive, processes)), "every process to end")
    assert list(host.service.tmp_dir.rglob("left")) == []
