"""A run leaves nothing on the host, and nothing for the next run to find."""

import json
import os
from pathlib import Path

import pytest
from support.jails import CONFINED, in_modes, running, unique_sleep, wait_until_gone
from support.services import timed_out, wait_for

pytestmark = in_modes(CONFINED)

DETACHING = {
    "child": "subprocess.Popen(command)",
    "new session": "subprocess.Popen(command, start_new_session=True)",
    "orphan": (
        "if not os.fork():\n"
        "    os.setsid(); subprocess.Popen(command, process_group=0); os._exit(0)\n"
        "os.wait()"
    ),
}
CHANGES = """
import builtins, ctypes, json, os, resource, signal, sys, tempfile
from multiprocessing import shared_memory, resource_tracker
json.mark = builtins.mark = os.environ["MARK"] = "changed"
sys.path.append("/marked")
sys.setrecursionlimit(555)
for folder in (".", os.environ["HOME"], tempfile.gettempdir()):
    open(f"{folder}/{name}", "w").close()
try:
    open(f"/tmp/{name}", "w").close()
except PermissionError:
    pass
os.close(os.open(f"/dev/shm/{name}", os.O_CREAT | os.O_EXCL | os.O_RDWR))
os.umask(0o777)
os.nice(3)
resource.setrlimit(resource.RLIMIT_NOFILE, (100, 100))
signal.signal(signal.SIGUSR1, signal.SIG_IGN)
os.chdir(os.environ["HOME"])
"""
LOOK = """
import builtins, json, os, resource, signal, sys, tempfile
def opens(path):
    try:
        os.close(os.open(path, os.O_RDONLY | os.O_NOFOLLOW))
    except OSError:
        return False
    return True
print(hasattr(json, "mark"), hasattr(builtins, "mark"), "MARK" in os.environ, "/marked" in sys.path)
print([os.listdir(folder) for folder in (".", os.environ["HOME"])])
print([opens(f"{folder}/{name}") for folder in (tempfile.gettempdir(), "/tmp", "/dev/shm")])
print(os.umask(0), os.nice(0), resource.getrlimit(resource.RLIMIT_NOFILE), sys.getrecursionlimit())
print(signal.getsignal(signal.SIGUSR1))
"""


def detaching(how, command):
    return f"import os, subprocess\ncommand = {command}\n{DETACHING[how]}\nprint('bye')"


@pytest.mark.parametrize("how", DETACHING)
def test_no_process_outlives_its_run(jailed, how):
    command = unique_sleep()
    assert jailed.output(detaching(how, command), timeout_s=20) == "bye\n"
    assert not running(command)


@pytest.mark.parametrize("how", DETACHING)
def test_a_process_that_setup_leaves_is_a_childs_own_and_ends_with_it(jailed, how):
    command, client = unique_sleep(), jailed.service.client
    snapshot = jailed.snapshot(detaching(how, command))
    assert client.snapshot(snapshot)["setup_in_each_child"]
    client.delete_snapshot(snapshot)
    wait_until_gone(command)


def test_a_timeout_ends_the_whole_tree(jailed):
    command = unique_sleep()
    code = detaching("orphan", command) + "\nimport time; time.sleep(30)"
    result = timed_out(lambda s: jailed.execute(code, timeout_s=s), lambda r: "\n" in r.stdout)
    assert (result.status, result.stdout) == ("timeout", "bye\n")
    assert not running(command)


@pytest.mark.parametrize("setup", ["", "KEPT = 1"], ids=["base", "snapshot"])
def test_the_next_run_sees_no_change(jailed, setup):
    fields = {"inputs": {"name": f"wg-{os.urandom(8).hex()}"}}
    fields["snapshot"] = jailed.snapshot(setup) if setup else "base"
    before = jailed.output(LOOK, **fields)
    # Enough of each to come back to every cell that waits for a run.
    for _ in range(6):
        jailed.output(CHANGES, **fields)
    assert {jailed.output(LOOK, **fields) for _ in range(6)} == {before}


def test_no_file_is_left_on_the_host(jailed):
    name = f"wg-{os.urandom(8).hex()}"
    jailed.output(CHANGES, inputs={"name": name})
    assert not any(Path(folder, name).exists() for folder in ("/tmp", "/dev/shm"))

    def is_gone():
        return not any(name in files for _, _, files in os.walk(jailed.service.home))

    wait_for(is_gone, "the run's files to be removed", within_s=10)


def test_each_child_has_its_own_copy_of_a_snapshots_files(jailed):
    setup = "rows = [1]; log = open('log', 'w+'); log.write('setup;')"
    code = "rows.append(2); log.write('run;'); log.flush(); print(rows, open('log').read())"
    snapshot = jailed.snapshot(setup)
    assert {jailed.output(code, snapshot=snapshot) for _ in range(4)} == {"[1, 2] setup;run;\n"}


def test_a_snippet_holds_only_its_streams_and_its_channel(jailed):
    code = """
import os
def is_open(fd):
    try:
        return bool(os.fstat(fd))
    except OSError:
        return False
print(list(filter(is_open, range(1024))))
"""
    assert json.loads(jailed.output(code)) == [0, 1, 2, 63]


def test_a_snippet_has_no_capability_and_cannot_gain_one(jailed):
    lines = jailed.output("print(open('/proc/self/status').read().strip())").splitlines()
    status = {name: value.strip() for name, _, value in (line.partition(":") for line in lines)}
    assert int(status["CapEff"], 16) == int(status["CapPrm"], 16) == 0
    assert (status["NoNewPrivs"], status["Seccomp"]) == ("1", "2")
    assert status["Pid"] != "1"
