"""Each way in which a workspace can lose its process. The files are whole afterwards."""

import json
import os
import signal
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from support.agents import DISK_BYTES, MODES, Host, Space, refused, taken, value_of
from support.jails import MIB, in_modes, running, unique_sleep
from support.services import RunningService, wait_for

in_each_jail = in_modes(MODES)
WRITE = "x = 1; open('notes', 'w').write('kept')"
LOOK = "'x' in dir(), open('notes').read()"
# `warmgraph`, which waits for an hour before it saves a branch point's variables.
WITH_LATE_POINT_SAVES = """
from warmgraph.service.cli import main
from warmgraph.service.workspaces.saves import points
points._SAVE_AFTER_S = 3600
main()
"""


@pytest.fixture
def space(host):
    opened = host.open(memory_mb=128, env={"GIVEN": "at opening"})
    opened.value(WRITE)
    return opened


def wait_until_saved(service, space, text):
    """Waits until the workspace's record names a save that has these bytes."""

    def is_saved():
        try:
            record = json.loads((service.state_dir / f"workspaces/{space.id}.json").read_text())
            parts = (service.state_dir / "saves" / part["name"] for part in record["files"])
            return text in b"".join(part.read_bytes() for part in parts)
        except FileNotFoundError:
            return False

    wait_for(is_saved, "the files to be saved")


@in_each_jail
@pytest.mark.parametrize(
    ("code", "fields", "status"),
    [
        ("import ctypes; ctypes.string_at(0)", {}, "killed"),
        ("import os; os._exit(3)", {}, "error"),
        ("data = b'x' * (400 << 20)", {}, "memory"),
        pytest.param("sum(range(10**12))", {"timeout_s": 0.1}, "timeout", marks=pytest.mark.slow),
    ],
)
def test_call_that_ends_the_interpreter_loses_only_the_variables(space, code, fields, status):
    reply = space.run(f"open('notes', 'a').write(' and more')\n{code}", **fields)
    assert (reply["status"], reply["state_lost"]) == (status, True)
    after = space.run(f"import os; {LOOK}, os.environ['GIVEN']")
    assert (after["result"], after["state_lost"]) == (
        "(False, 'kept and more', 'at opening')",
        False,
    )


def test_death_between_calls_is_told_by_the_next_reply(space):
    sleep = unique_sleep()
    space.value(
        "import os, subprocess, threading\n"
        f"waited = subprocess.Popen({sleep})\n"
        "threading.Thread(target=lambda: (waited.wait(), os._exit(1))).start()"
    )
    process = psutil.Process(*wait_for(lambda: running(sleep), "the sleep"))
    interpreter = process.parent()
    process.kill()
    wait_for(lambda: not interpreter.is_running(), "the interpreter's end")
    reply = space.run(LOOK)
    assert (reply["result"], reply["state_lost"]) == ("(False, 'kept')", True)
    assert "between calls" in reply["notices"][0]


@in_each_jail
def test_commands_outlive_the_interpreter_and_its_own_processes_do_not(host, space):
    command, own = unique_sleep(), unique_sleep()
    taken(host.http.post(f"{space.path}/commands", json={"command": command, "background": True}))
    space.value(f"import subprocess; own = subprocess.Popen({own})")
    assert space.run("import os; os._exit(1)")["state_lost"]
    assert space.value(LOOK) == (False, "kept")
    assert (len(running(command)), running(own)) == (1, [])
    space.delete()
    wait_for(lambda: not running(command), "the command's end")


def test_crash_after_its_parent_has_gone_moves_it_to_a_new_cell(host):
    snapshot = taken(host.http.post("/snapshots", json={"setup": "from_setup = 'moves'"}))
    space = host.open(snapshot=snapshot["id"])
    space.value(WRITE)
    (parent,) = taken(host.http.get(f"/snapshots/{snapshot['id']}"))["parents"]
    psutil.Process(parent["pid"]).kill()
    assert space.run("import os; os._exit(1)")["state_lost"]
    reply = space.run(f"{LOOK}, from_setup")
    assert (reply["result"], reply["state_lost"]) == ("(False, 'kept', 'moves')", False)


def test_crash_of_a_branch_does_not_bring_back_older_variables(space):
    _, branch = space.branch()
    assert branch.run("x = 2; import os; os._exit(1)")["state_lost"]
    assert branch.value(LOOK) == (False, "kept")


@in_each_jail
def test_workspace_whose_files_pass_their_limit_keeps_the_older_ones(space):
    count = DISK_BYTES // MIB + 8
    flood = f"for n in range({count}): open(f'big{{n}}', 'wb').write(bytes({MIB}))"
    assert space.run(f"{flood}\nimport time; time.sleep(30)")["status"] in ("error", "killed")
    space.value("import glob, os\nfor path in glob.glob('big*'): os.remove(path)")
    assert space.get("notes").content == b"kept"


def test_loss_of_the_whole_cell_goes_back_to_the_saved_files(host, space):
    wait_until_saved(host.service, space, b"kept")
    sleep = unique_sleep()
    space.value(f"import subprocess; held = subprocess.Popen({sleep})")
    process = psutil.Process(*wait_for(lambda: running(sleep), "the sleep"))
    namespace = os.readlink(f"/proc/{process.pid}/ns/pid")
    for each in host.service.descendants():
        with suppress(OSError):  # the warden is the first process of the cell's namespace
            is_first = "\t1\nNSpgid" in Path(f"/proc/{each.pid}/status").read_text()
            if is_first and os.readlink(f"/proc/{each.pid}/ns/pid") == namespace:
                each.kill()
    wait_for(lambda: space.look().json()["state"] == "paused", "the loss to be noticed")
    reply = space.run(LOOK)
    assert (reply["result"], reply["state_lost"]) == ("(False, 'kept')", True)


def assert_kept_or_named_as_lost(space, has_late_file=False):
    """It has the file that was saved, and says so if it lacks the variable or the late file."""
    reply = space.run(f"import os; {LOOK}, os.path.exists('late')")
    has_variable, notes, has_late = value_of(reply)
    assert notes == "kept"
    assert has_variable != reply["state_lost"]
    assert has_late or (not has_late_file and "may be missing" in reply["notices"][-1])


@pytest.mark.slow
def test_workspaces_branches_and_points_outlast_kill_9_straight_after_their_reply():
    with RunningService() as service:
        space = Host(service).open()
        space.value(WRITE)
        wait_until_saved(service, space, b"kept")
        space.value("open('late', 'w').close()")
        first, *branches = space.branch(2)
        branches[0].value("y = 2")
        second, nested = branches[0].branch()
        opened = Host(service).open(snapshot=second)
        host = Host(service.restart(signal.SIGKILL))
        on_points = [host.open(snapshot=point) for point in (first, second)]
        for each in (space, *branches, nested, opened, *on_points):
            assert_kept_or_named_as_lost(Space(host, each.id))
        service.client.attach(space.id).rollback(first)
        assert_kept_or_named_as_lost(Space(host, space.id))


@pytest.mark.slow
def test_point_has_its_own_files_on_disk_while_its_variables_are_not():
    with RunningService(command=(sys.executable, "-P", "-c", WITH_LATE_POINT_SAVES)) as service:
        space = Host(service).open()
        space.value(f"{WRITE}; open('late', 'w').write('just before')")
        point, branch = space.branch()
        for each in (space, branch):  # so that nothing has the variables saved
            each.delete()
        wait_until_saved(service, Space(space.host, point), b"just before")
        host = Host(service.restart(signal.SIGKILL))
        assert [each["id"] for each in service.client.workspaces()] == []
        assert_kept_or_named_as_lost(host.open(snapshot=point), has_late_file=True)
        assert "lacks" in refused(host.post("x", snapshot=point), 410, "snapshot_gone")["detail"]


@pytest.mark.slow
def test_files_of_the_last_finished_call_outlast_kill_9_of_the_service():
    with RunningService() as service:
        space = Host(service).open()
        space.value(WRITE)
        assert space.put("deep/uploaded", b"by upload").is_success
        # The next call is under way, and must not keep the files from being saved.
        with service.client.attach(space.id).stream(
            "print(1); import time; time.sleep(50)"
        ) as call:
            next(iter(call))
            wait_until_saved(service, space, b"uploaded")  # its draft has the content sooner
            service.process.kill()
        space = Space(Host(service.restart(signal.SIGKILL)), space.id)
        reply = space.run(f"{LOOK}, open('deep/uploaded').read()")
        assert (reply["result"], reply["state_lost"]) == ("(False, 'kept', 'by upload')", True)
