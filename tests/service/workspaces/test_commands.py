"""Programs that run in a workspace, on its files and under its limits."""

import os
import shlex
from base64 import b64decode, b64encode
from contextlib import contextmanager

import pytest
from support.agents import MODES, Stream, refused, taken
from support.commands import Background, output, post_command, run
from support.jails import LIMITED, MIB, Mode, in_modes, running, unique_sleep, wait_until_gone
from support.services import in_background, timed_out, wait_for
from websockets.sync.client import connect

in_each_jail = in_modes(MODES)
in_each_meter = in_modes(LIMITED, quick=[Mode("namespaces", limits="cgroups")])
HOG = "python3 -c \"held = b'x' * (300 << 20); import time; time.sleep(50)\""


@pytest.fixture
def space(host):
    opened = host.open(env={"OPENED": "o"})
    opened.value("x = 1")
    return opened


def until_file(name):
    return f"until [ -e {name} ]; do sleep 0.01; done"


@in_each_jail
def test_a_command_shares_the_files_and_variables_of_the_calls(space):
    space.value("import os; os.environ['SET'] = 's'; os.mkdir('d'); open('d/a', 'w').write('A')")
    script = "cat a; echo $OPENED$SET$OWN; cat; echo made > b; echo bad >&2; exit 3"
    reply = run(space, script, cwd="d", env={"OWN": "w"}, stdin="in")
    assert (reply["status"], reply["exit_code"], reply["state_lost"]) == ("error", 3, False)
    assert (reply["stdout"], reply["stderr"]) == ("Aosw\nin", "bad\n")
    assert space.value("open('d/b').read(), 'OWN' in os.environ") == ("made\n", False)


def test_an_argument_list_passes_through_no_shell(space):
    assert output(space, ["printf", "%s|", "$HOME", "a b", "*"]) == "$HOME|a b|*|"
    assert output(space, ["sh", "-c", "echo $#", "sh", *["x" * 65536] * 16]) == "16\n"


def test_bytes_go_in_and_out_as_they_are(space):
    data = os.urandom(3 * MIB)
    reply = run(space, "cat", stdin_base64=b64encode(data).decode())
    assert b64decode(reply["stdout_base64"]) == data
    assert output(space, "cat; head -c 1") == ""
    assert output(space, "head -c 1", stdin="x" * MIB) == "x"


@in_each_jail
def test_a_program_that_cannot_be_started_exits_as_under_a_shell(space):
    space.put("plain", b"text")
    for command, code, kind in (
        (["absent"], 127, "FileNotFoundError"),
        (["./plain"], 126, "PermissionError"),
    ):
        reply = run(space, command)
        assert (reply["exit_code"], reply["error"]["type"]) == (code, kind)
        assert command[0] in reply["stderr"]
    assert run(space, "absent")["exit_code"] == 127
    assert "cwd" in refused(post_command(space, "true", cwd="no"), 404, "no_such_file")["detail"]
    refused(post_command(space, "true", cwd="plain"), 409, "not_a_directory")


def test_a_malformed_command_is_refused(space):
    for command in ("", [], [""], ["a", 1], 7, "a\0", "x" * (128 << 10)):
        assert "command" in refused(post_command(space, command), 422, "invalid_request")["detail"]
    refused(space.host.http.get(f"{space.path}/commands/none"), 404, "unknown_command")


def test_a_command_starts_as_a_shell_would_start_it(space):
    assert output(space, "setsid sh -c 'sleep 0.05; exit 7'; echo $?") == "7\n"
    assert run(space, ["setsid", "sh", "-c", "exit 7"])["exit_code"] == 7
    assert output(space, "yes | head -n 1; ls /proc/self/fd").split() == ["y", "0", "1", "2", "3"]
    assert run(space, "kill -TERM $$")["exit_code"] == -15


@in_each_jail
def test_the_deadline_ends_the_whole_tree(space):
    sleeps = [unique_sleep() for _ in range(3)]
    first, second, third = map(shlex.join, sleeps)
    script = f"(setsid {first} &); nohup {second} & trap '' TERM; echo so far; {third}"
    reply = timed_out(lambda s: run(space, script, timeout_s=s), lambda reply: reply["stdout"])
    assert (reply["status"], reply["error"]["type"]) == ("timeout", "Timeout")
    assert reply["stdout"] == "so far\n"
    assert not any(map(running, sleeps))
    assert space.value("x") == 1


@in_each_jail
def test_a_command_that_kills_its_supervisor_ends_whole_and_alone(space):
    sleeps = [unique_sleep() for _ in range(4)]
    daemon, child, neighbour, calls_child = map(shlex.join, sleeps)
    script = f"(setsid {daemon} &); {child} & {until_file('go')}; kill -9 $PPID; wait"
    killer = Background(space, script)
    run(space, f"(setsid {neighbour} &)")
    space.output(f"import os; os.system('{calls_child} &')")
    wait_for(lambda: all(map(running, sleeps)), "all four to start")
    space.put("go", "")
    wait_for(lambda: not any(map(running, sleeps[:2])), "the command's processes to end")
    assert killer.wait()["status"] == "killed"
    assert space.value("x") == 1
    assert all(map(running, sleeps[2:]))


def test_a_command_that_stops_its_process_group_still_has_a_deadline(space):
    assert run(space, "kill -STOP 0", timeout_s=0.2)["exit_code"] == -9


@in_each_jail
def test_what_a_command_leaves_running_goes_on_until_it_is_deleted(space):
    sleep = unique_sleep()
    script = f"({until_file('go')}; echo late; touch done; exec {shlex.join(sleep)}) & echo early"
    reply = run(space, script)
    assert (reply["status"], reply["stdout"]) == ("ok", "early\n")
    assert output(space, f"touch go; {until_file('done')}") == ""
    assert space.run("1")["stdout"] == ""
    wait_for(lambda: running(sleep), "its survivor")
    assert space.host.http.delete(f"{space.path}/commands/{reply['id']}").status_code == 204
    assert not running(sleep)


@in_each_jail
def test_commands_run_at_once_beside_a_call_and_their_output_never_mixes(space):
    code = """import os, time
while len(os.listdir()) < 4: time.sleep(0.01)
open('go', 'w'); print('p')"""
    call = in_background(space.run, code)
    wait_for(lambda: taken(space.look())["busy"], "the call")
    script = "touch {0}; " + until_file("go") + "; for i in $(seq 200); do echo {0}; done"
    commands = {name: in_background(output, space, script.format(name)) for name in "abcd"}
    assert {name: each.result(60) for name, each in commands.items()} == {
        name: f"{name}\n" * 200 for name in "abcd"
    }
    assert call.result(60)["stdout"] == "p\n"


@in_each_jail
def test_a_background_command_takes_input_and_signals(space):
    command = Background(
        space, "trap 'echo term; exit 5' TERM; cat; sleep 50 & wait", open_stdin=True
    )
    assert command.post("stdin", content=b"one\n").status_code == 204
    wait_for(lambda: command.look()["stdout"] == "one\n", "its output so far")
    (listed,) = taken(space.host.http.get(f"{space.path}/commands"))
    assert (listed["id"], listed["state"]) == (command.id, "running")
    assert output(space, f"kill -0 {listed['pid']}") == ""
    command.post("stdin", content=b"two\n", params={"close": True})
    refused(command.post("stdin", content=b"three"), 409, "command_closed")
    refused(command.post("resize", json={}), 409, "command_closed")
    refused(command.post("signal", json={"signal": "NOPE"}), 422, "invalid_request")
    wait_for(lambda: command.look()["stdout"].endswith("two\n"), "the rest")
    command.post("signal", json={"signal": "TERM"})
    reply = command.wait()
    assert (reply["exit_code"], reply["stdout"]) == (5, "one\ntwo\nterm\n")
    refused(command.post("signal", json={"signal": "TERM"}), 409, "command_closed")


@in_each_jail
def test_a_command_ends_with_its_deletion_or_its_workspace(space):
    sleeps = unique_sleep(), unique_sleep()
    first, _ = (Background(space, f"setsid {shlex.join(each)}; :") for each in sleeps)
    wait_for(lambda: all(map(running, sleeps)), "both")
    space.host.http.delete(first.path)
    assert (first.look()["status"], running(sleeps[0])) == ("killed", [])
    space.delete()
    wait_until_gone(sleeps[1])


def test_a_stream_takes_input_and_signals_and_a_bad_frame_ends_its_command(host, space):
    @contextmanager
    def streaming(**first):
        address = f"ws{host.service.url.removeprefix('http')}{space.path}/commands/stream"
        token = {"Authorization": host.http.headers["Authorization"]}
        with connect(address, additional_headers=token, proxy=None) as socket:
            (stream := Stream(socket)).send(**first)
            yield stream

    with streaming(command="od -An -tx1; exec sleep 50", open_stdin=True) as stream:
        stream.send(type="stdin", data="a")
        stream.send(type="stdin", base64="/w==")
        stream.send(type="close_stdin")
        assert stream.until("stdout")["data"].split() == ["61", "ff"]
        stream.send(type="signal", signal="SIGHUP")
        assert stream.until("result")["exit_code"] == -1
    with streaming(command=(sleep := unique_sleep())) as stream:
        wait_for(lambda: running(sleep), "the command")
        stream.send(type="junk")
        assert stream.until("result")["problem"]["code"] == "bad_frame"
        wait_until_gone(sleep)


def test_a_flood_is_cut_and_the_command_still_ends(space):
    flood = f"echo first; head -c {6 * MIB} /dev/zero | tr '\\0' x; echo last"
    reply = run(space, f"{flood}; echo end >&2")
    assert (reply["status"], reply["truncated"], reply["stderr"]) == ("ok", True, "end\n")
    assert (len(reply["stdout"]), reply["stdout"][:6]) == (4 * MIB, "first\n")
    latest = Background(space, flood).wait()
    assert (latest["truncated"], len(latest["stdout"])) == (True, 4 * MIB)
    assert latest["stdout"].endswith("xlast\n")


@in_each_meter
def test_a_command_that_passes_the_memory_limit_is_killed_and_the_workspace_is_not(host):
    space = host.open(memory_mb=100)
    space.value(f"held = b'x' * {55 * MIB}")
    bystander = Background(space, until_file("go"))
    reply = run(space, HOG)
    assert (reply["status"], reply["error"]["type"]) == ("memory", "MemoryLimit")
    assert space.value("len(held)") == 55 * MIB
    space.put("go", b"")
    assert bystander.wait()["status"] == "ok"
    assert space.value(f"import os; del held; os.system({HOG!r}) != 0")


@in_each_meter
def test_a_command_does_not_cost_the_variables_of_a_call_that_was_given_more_memory(host):
    space = host.open(memory_mb=32)
    space.value(f"held = b'x' * {60 * MIB}", memory_mb=200)
    output(space, "sleep 0.05")
    assert space.value("len(held)", memory_mb=200) == 60 * MIB


@in_modes(MODES[:2], quick=[])
def test_the_deadline_ends_processes_that_keep_forking(space):
    relay = """import os, time
os.fork(); os.fork()
for _ in range(100):
    if os.fork(): os._exit(0)
    time.sleep(0.01)
time.sleep(50)"""
    reply = run(space, f"python3 -c {shlex.quote(relay)}; sleep 50", timeout_s=0.5)
    assert reply["status"] == "timeout"
    wait_for(lambda: not taken(space.host.http.get(f"{space.path}/commands")), "its last process")
    assert space.value("x") == 1


@in_modes(LIMITED, quick=[])
def test_a_command_is_held_to_the_limit_on_processes(space):
    # On a busy machine the first must still be there when the last begins.
    script = "import subprocess\nfor _ in range(300): subprocess.Popen(['sleep', '55'])\ninput()"
    command = Background(space, ["python3", "-c", script], open_stdin=True)
    assert command.wait()["status"] in ("error", "killed")
    space.host.http.delete(command.path)
    assert space.value("x") == 1


def test_a_terminal_has_a_size_job_control_and_keys(space):
    assert output(space, "cat > typed; stty size", pty=True, stdin="a").endswith("24 80\r\n")
    assert space.get("typed").content == b"a"
    shell = Background(space, ["bash", "--norc", "--noediting"], pty={"rows": 30, "columns": 100})

    def typed(keys, expected):
        shell.post("stdin", content=keys.encode())
        wait_for(lambda: expected in shell.look()["stdout"], expected)

    typed("stty size\n", "30 100")
    shell.post("resize", json={"rows": 40, "columns": 120})
    typed("stty size\n", "40 120")
    sleep = unique_sleep()
    typed(f"{shlex.join(sleep)}\n", "")
    wait_for(lambda: running(sleep), "the job")
    typed("\x03", "^C")
    wait_until_gone(sleep)
    typed("exit 4\n", "")
    assert shell.wait()["exit_code"] == 4


@in_modes([mode for mode in MODES if mode.jail == "landlock"], quick=[])
def test_a_terminal_is_refused_where_there_is_none(space):
    assert "Terminals" in refused(post_command(space, "true", pty=True), 422, "no_rung")["detail"]


def test_calls_and_commands_reach_each_others_servers(space):
    serve = """import socket
for server in [socket.create_server(a, family=f) for a, f in ((("127.0.0.1", 8000), 2), ("s", 1))]:
    server.accept()[0].send(b"hello")"""
    Background(space, ["python3", "-c", serve])
    output(space, until_file("s"))
    ask = """import socket
def ask(family, address):
    with socket.socket(family) as client:
        while client.connect_ex(address): pass
        return client.recv(5)
ask(2, ("127.0.0.1", 8000)), ask(1, "s")"""
    assert space.value(ask) == (b"hello", b"hello")


def test_a_workspace_branches_by_fork_after_commands_and_each_branch_has_its_own(space):
    output(space, "echo one > a")
    _, branch = space.branch()
    assert output(branch, "echo $OPENED >> a; cat a") == "one\no\n"
    assert output(space, "cat a") == "one\n"


@in_each_jail
def test_commands_outlive_the_interpreter(space):
    command = Background(space, f"{until_file('go')}; echo $OPENED")
    assert space.run("import os; os.abort()", packages=["leaf"])["state_lost"]
    assert output(space, "python3 -c 'import leaf'") == ""
    assert output(space, "touch go; echo $OPENED") == command.wait()["stdout"] == "o\n"


def test_a_command_wakes_a_workspace_and_has_its_variables_and_packages(host, space):
    space.value("import os; os.environ['SET'] = 's'", packages=["leaf==1.0"])
    ended, cut_short = Background(space, "echo kept"), Background(space, "sleep 50")
    ended.wait()
    taken(host.http.post(f"{space.path}/pause"))
    assert (ended.look()["stdout"], cut_short.wait()["status"]) == ("kept\n", "killed")
    script = "echo $OPENED$SET; python3 -c 'import leaf; print(leaf.VERSION)'"
    assert output(space, script) == "os\n1.0\n"


def test_a_command_is_on_record_with_what_it_could_import(host):
    space = host.open(packages=["leaf==1.0"])
    reply = run(space, "python3 -c 'import leaf; print(leaf.VERSION)'")
    assert reply["stdout"] == "1.0\n"
    started = Background(space, "sleep 50").id

    def exposed():
        rows = host.service.client.query("exposure", package="leaf")["results"]["bindings"]
        return {row["execution"]["value"] for row in rows}

    wait_for(lambda: {reply["id"], started} <= exposed(), "both on record")
