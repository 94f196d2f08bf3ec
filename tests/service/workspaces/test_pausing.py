"""Pausing and waking: what is kept, what is named as lost, and what is checked again."""

import itertools
import json
import os
import resource
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from support import reapers
from support.agents import MODES, Host, Space, refused, taken
from support.answers import add_turtle, column
from support.jails import MIB, in_modes, running, unique_sleep
from support.services import RunningService, wait_for

in_each_jail = in_modes(MODES)

DEFINE = """
import dataclasses, enum, functools, os, random, sys, xml.dom.minidom
from random import randint
factor = 2
def scale(n): return n * factor
@functools.lru_cache(maxsize=7)
def fib(n): return n if n < 2 else fib(n - 1) + fib(n - 2)
class Colour(enum.Enum): RED = 1
@dataclasses.dataclass
class Point:
    x: int
point, colour = Point(1), Colour.RED
shared = []; holder = {"inner": shared}; alias = shared
with open("written", "w") as closed: closed.write("whole")
os.mkdir("inner"); os.chdir("inner"); os.environ["SET"] = "by a call"; sys.path.append("/added")
random.seed(4)
"""
CHECK = """
factor = 10; shared.append(1)
(scale(2), fib(10), fib.cache_info().maxsize, isinstance(point, Point), colour is Colour.RED,
 holder, alias, closed.closed, open("../written").read(), os.environ["SET"], sys.path[-1],
 xml.dom.minidom.__name__, randint(0, 10**9) == random.Random(4).randint(0, 10**9))
"""
CHECKED = (20, 55, 7, True, True, {"inner": [1]}, [1], True, "whole", "by a call", "/added")
CHECKED += ("xml.dom.minidom", True)
TREE = """
import os, stat
def tree(top="."):
    found = {}
    for above, folders, files in os.walk(top):
        for path in (os.path.join(above, name) for name in folders + files):
            s = os.lstat(path)
            if stat.S_ISLNK(s.st_mode): found[path] = os.readlink(path)
            elif not stat.S_ISREG(s.st_mode): found[path] = s.st_mode
            else:
                data = s.st_mode & 0o400 and hash(int.from_bytes(open(path, "rb").read(), "big"))
                found[path] = s.st_mode, s.st_size, s.st_nlink, s.st_mtime_ns, data
    return found
"""
NEST = """
import os
def nest(depth):
    os.makedirs(path := "/".join("d" * depth))
    open(f"{path}/leaf", "w").write("kept")
"""


def pause(space):
    described = taken(space.host.http.post(f"{space.path}/pause"))
    assert (described["state"], described["memory_bytes"]) == ("paused", 0)


def record_of(service, space):
    return json.loads((service.state_dir / f"workspaces/{space.id}.json").read_text())


def saved_bytes(service, space):
    record = record_of(service, space)
    return sum(blob["size"] for blob in [*record["files"], record["variables"]])


@in_each_jail
def test_variables_directory_and_environment_are_whole_after_a_pause(host):
    space = host.open()
    space.value(DEFINE)
    pause(space)
    reply = space.run(CHECK)
    assert (reply["result"], reply["dropped"], reply["state_lost"]) == (repr(CHECKED), [], False)
    assert space.look().json()["state"] == "running"


@in_each_jail
def test_files_of_every_kind_are_whole_after_pauses(host):
    space = host.open()
    space.value(
        TREE + "os.makedirs('a/deep'); os.makedirs('b'); os.mkfifo('fifo')\n"
        "for path in ('a/x', 'b/x', 'a/deep/y', 'gone', 'locked', 'caf\\udce9'):\n"
        "    open(path, 'w').write(ascii(path))\n"
        "os.link('a/x', 'hard'); os.symlink('/etc/passwd', 'soft'); os.chmod('locked', 0)\n"
        "with open('sparse', 'wb') as file: file.seek(3 << 20); file.write(b'end')\n"
        "os.chmod('a/deep', 0o555); open(os.path.expanduser('~/own'), 'w').write('home')"
    )
    for change in (
        "pass",
        "os.rename('a', 'c'); os.rename('b', 'a'); os.rename('c', 'b')",
        "os.remove('gone'); os.mkdir('gone'); os.remove('soft'); open('soft', 'w').close()",
        "s = os.stat('a/x'); open('a/x', 'w').write('other')\n"
        "os.utime('a/x', ns=(0, s.st_mtime_ns))",
        # On a tmpfs this moves no time of the file's.
        "import mmap\nwith open('a/x', 'r+b') as file, mmap.mmap(file.fileno(), 0) as mapped:\n"
        "    mapped[0] += 1",
    ):
        before = space.value(f"{change}\ntree()")
        pause(space)
        assert space.value("tree()") == before
    assert space.value("open(os.path.expanduser('~/own')).read()") == "home"


def test_first_reply_names_what_was_dropped_and_the_commands_that_were_ended(host):
    space, sleep = host.open(), unique_sleep()
    space.value(
        "import threading\nkept = 1; numbers = (n for n in [1]); lock = threading.Lock()\n"
        "log = open('log', 'w'); log.write('buffered')\n"
        "class Unloadable:\n    def __reduce__(self): return int, ('no number',)\n"
        "unloadable = Unloadable()"
    )
    started = host.http.post(f"{space.path}/commands", json={"command": sleep, "background": True})
    pause(space)
    assert not running(sleep)
    assert space.get("log").content == b"buffered"  # which wakes it, and is told nothing
    reply = space.run("kept")
    assert (reply["result"], reply["state_lost"]) == ("1", False)
    assert sorted(reply["dropped"]) == ["lock", "log", "numbers", "unloadable"]
    assert reply["commands_ended"] == [started.json()["id"]]
    assert any("generator" in notice for notice in reply["notices"])
    assert space.run("kept")["dropped"] == []


@pytest.mark.slow
def test_arrays_that_shared_memory_still_do_and_frames_that_did_not_still_do_not(host):
    space = host.open(imports=["pandas"])
    space.value(
        "import numpy, pandas\nwhole = numpy.arange(6.).reshape(2, 3); column = whole[:, 1]\n"
        "frame = pandas.DataFrame({'a': [1, 2]}); copy = frame.reset_index(drop=True)"
    )
    for _ in range(2):
        pause(space)
        space.value("column += 1; copy.loc[0, 'a'] = 9")
    assert space.value("whole.tolist(), frame.a.tolist()") == ([[0, 3, 2], [3, 6, 5]], [1, 2])


def test_snapshots_own_data_is_saved_only_if_a_call_changed_it(host):
    setup = (
        "class Row:\n    made = 0\n"
        f"rows = [Row(), b'r' * {2 * MIB}]; small = []; gone = 1; import os\n"
        "os.mkdir('in'); open('in/data', 'wb').write(rows[1])"
    )
    space = host.open(snapshot=taken(host.http.post("/snapshots", json={"setup": setup}))["id"])
    space.value(
        "first = rows[0]; small.append(1); Row.made = 5; del gone; len(open('in/data').read())\n"
        "open('in/new', 'w').close()"
    )
    pause(space)
    assert saved_bytes(host.service, space) < MIB
    check = "first is rows[0], isinstance(first, Row), small, Row.made, 'gone' in dir()"
    assert space.value(check) == (True, True, [1], 5, False)
    space.value("rows.append('added')")
    pause(space)
    assert space.value("rows[2:], first is rows[0]") == (["added"], True)


@pytest.mark.slow
def test_value_whose_pickling_hangs_or_is_huge_is_named(host):
    space = host.open(memory_mb=64)
    space.value(
        "import time\nkept = 1; open('a', 'w').write('kept')\n"
        "class Hangs:\n    def __reduce__(self): time.sleep(50)\n"
        "class Huge:\n    def __reduce__(self): return bytes, (bytes(400 << 20),)\n"
        "hangs, huge = Hangs(), Huge()"
    )
    pause(space)
    reply = space.run("kept, open('a').read()")
    assert (reply["result"], reply["dropped"]) == ("(1, 'kept')", ["hangs", "huge"])


def test_value_whose_pickling_crashes_is_named_and_no_file_is_lost(host):
    space = host.open()
    space.value(
        "import os\nopen('a', 'w').write('kept')\n"
        "class Fatal:\n    def __reduce__(self): os._exit(1)\nfatal = Fatal()"
    )
    pause(space)
    reply = space.run("open('a').read()")
    assert (reply["result"], reply["state_lost"]) == ("'kept'", True)
    assert "'fatal'" in reply["notices"][0]


def test_directories_too_deep_to_save_are_named_and_stop_a_pause_or_a_branch(host):
    space = host.open()
    space.value(NEST + "nest(201)")
    detail = refused(host.http.post(f"{space.path}/pause"), 409, "cannot_pause")["detail"]
    assert "over 200 deep, in 'work/d'" in detail
    assert "over 200 deep" in refused(space.try_branch(), 409, "cannot_branch")["detail"]
    space.value("os.rename('d/d', 'e')")
    pause(space)
    assert space.value("open('e/' + 'd/' * 199 + 'leaf').read()") == "kept"


def test_pause_that_fails_names_the_commands_that_it_had_ended(host):
    space, sleep = host.open(), unique_sleep()
    space.value(
        NEST + "class Nests:\n    def __reduce__(self): nest(201); return int, ()\nnests = Nests()"
    )
    started = host.http.post(f"{space.path}/commands", json={"command": sleep, "background": True})
    detail = refused(host.http.post(f"{space.path}/pause"), 409, "cannot_pause")["detail"]
    assert started.json()["id"] in detail and "nothing lost" not in detail
    assert not running(sleep)


def test_damaged_save_is_named_and_left_as_it_is(host):
    space = host.open()
    space.value("x = 1; open('a', 'w').write('kept')")
    pause(space)
    record, saves = record_of(host.service, space), host.service.state_dir / "saves"
    files, variables = saves / record["files"][-1]["name"], saves / record["variables"]["name"]
    whole = files.read_bytes()
    files.write_bytes(whole.replace(b"kept", b"kelp"))
    variables.write_bytes(b"")
    assert files.name in refused(space.post("1"), 409, "save_damaged")["detail"]
    files.write_bytes(whole)
    reply = space.run("open('a').read(), 'x' in dir()")
    assert (reply["result"], reply["state_lost"]) == ("('kept', False)", True)
    assert variables.name in reply["notices"][0]


def test_idle_workspace_is_paused_and_ends_after_its_retention(host):
    space = host.open(idle_timeout_s=0.05, retention_s=1.5)
    wait_for(lambda: space.look().status_code == 410, "its end")
    assert "paused for 1.5 s" in space.look().json()["reason"]
    assert not (host.service.state_dir / f"workspaces/{space.id}.json").exists()


def test_reap_pauses_and_deleting_frees_the_disk(host):
    space = host.open()
    space.value("x = 1; open('a', 'w').write('a')")
    status = host.service.client.reap()
    assert (status["workspaces"], status["paused_workspaces"]) == (0, 1)
    assert column(host.service.client.query("workspaces"), "state") == ["paused"]
    assert space.value("x") == 1
    pause(space)
    names = [blob["name"] for blob in record_of(host.service, space)["files"]]
    space.delete()
    saves = host.service.state_dir / "saves"
    wait_for(lambda: not any((saves / name).exists() for name in names), "the saves to go")


def test_revocation_is_checked_on_waking_and_costs_no_file(host):
    snapshot = taken(host.http.post("/snapshots", json={"setup": "checked = 'on waking'"}))["id"]
    space = host.open(snapshot=snapshot)
    space.value("x = 1; open('a', 'w').write('kept')")
    pause(space)
    host.service.client.revoke(snapshot)
    assert "files are kept" in refused(space.post("x"), 410, "snapshot_revoked")["fix"]
    assert space.get("a").content == b"kept"
    host.service.client.reinstate(snapshot)
    assert space.value("x, open('a').read()") == (1, "kept")


@pytest.mark.slow
def test_ban_is_checked_on_waking_and_costs_no_file(host):
    space = host.open()
    space.value("import leaf; open('a', 'w').write('kept')", packages=["leaf==1.0"])
    pause(space)
    before = host.http.get("/ontology").text
    add_turtle(host.service, ':no a :PackageBan ; :requirement "leaf<2" .')
    try:
        assert "leaf" in refused(space.post("1"), 403, "package_banned")["detail"]
        assert space.get("a").content == b"kept"
    finally:
        taken(host.http.put("/ontology", content=before, headers={"Content-Type": "text/turtle"}))
    assert space.value("leaf.__name__, open('a').read()") == ("leaf", "kept")


def test_rollback_restores_variables_and_files_under_the_same_id(host):
    def roll_back(snapshot):
        return host.http.post(f"{space.path}/rollback", json={"snapshot": snapshot})

    space = host.open()
    space.value("numbers = (n for n in range(3)); open('a', 'w').write('then')")
    point, _ = space.branch()
    space.value("next(numbers); open('a', 'w').write('later'); open('b', 'w').close()")
    refused(roll_back("base"), 409, "cannot_roll_back")
    assert taken(roll_back(point))["id"] == space.id
    look = "import os; open('a').read(), os.listdir()"
    assert (space.value("next(numbers)"), space.value(look)) == (0, ("then", ["a"]))
    pause(space)
    assert space.value(look) == ("then", ["a"])


@pytest.mark.slow
def test_workspaces_and_branch_points_outlast_a_restart():
    with RunningService() as service:
        space = Host(service).open()
        space.value(DEFINE)
        point, branch = space.branch()
        branch.value("factor = 3; open('own', 'w').write('branch')")
        space.value("del shared; os.remove('../written')")
        host = Host(service.restart())
        space, branch = Space(host, space.id), Space(host, branch.id)
        assert [each["state"] for each in service.client.workspaces()] == ["paused"] * 2
        assert branch.value("scale(1), open('own').read()") == (3, "branch")
        assert space.value("'shared' in dir(), os.listdir('..')") == (False, ["inner"])
        assert host.open(snapshot=point).value(CHECK) == CHECKED
        assert service.execute(CHECK, snapshot=point).result == repr(CHECKED)
        service.client.attach(space.id).rollback(point)
        assert space.value(CHECK) == CHECKED
        branch.delete()
        service.restart(signal.SIGKILL)
        assert branch.id not in [each["id"] for each in service.client.workspaces()]


@pytest.mark.slow
def test_directories_too_deep_to_save_are_named_as_lost_after_a_stop():
    with RunningService() as service:
        space = Host(service).open()
        space.value(NEST + "nest(201); open('a', 'w').write('kept')")
        reply = Space(Host(service.restart()), space.id).run("open('a').read()")
        assert reply["result"] == "'kept'"
        assert "'work/d', could not be saved and are lost" in reply["notices"][-1]


@pytest.mark.slow
def test_no_call_or_lone_command_is_cut_by_the_maximum_age_and_no_process_passes_it():
    def command(space):
        reply = taken(host.http.post(f"{space.path}/commands", json={"command": "sleep 0.5"}))
        assert reply["status"] == "ok", reply

    def background_command(space):
        order = {"command": "sleep 0.5", "background": True}
        id = taken(host.http.post(f"{space.path}/commands", json=order))["id"]
        reply = taken(host.http.get(f"{space.path}/commands/{id}", params={"wait_s": 20}))
        assert reply["status"] == "ok", reply

    def call(space):
        space.value("import time; time.sleep(0.1)")

    def count(space):
        assert space.value("time.sleep(0.5); count += 1; count") == next(counts)

    def repeat(action, space):
        while time.monotonic() < until:
            action(space)

    # A process is renewed for work after 13 s, and paused by force after 21 s. A shorter age
    # would leave a busy machine too little time between the two.
    cap_s = 32
    with RunningService(**reapers.under(cap_s, f"wg-pausing-{os.getpid()}")) as service:
        host, sleep, counts = Host(service), unique_sleep(), itertools.count(1)
        counting, alone, beside_calls = host.open(), host.open(), host.open()
        counting.value(f"import subprocess, time; count = 0; _ = subprocess.Popen({sleep}); del _")
        first = psutil.Process(*wait_for(lambda: running(sleep), "the sleep"))
        until = time.monotonic() + cap_s
        actions = [count, command, background_command, command, call]
        spaces = [counting, alone, host.open(), beside_calls, beside_calls]
        with ThreadPoolExecutor(len(actions)) as pool:
            list(pool.map(repeat, actions, spaces))
        assert not first.is_running()


@pytest.mark.slow
def test_files_can_be_read_and_deleted_while_other_saves_fill_the_quota():
    with RunningService(max_saved_bytes=8 * MIB) as service:
        host = Host(service)
        space, other = host.open(), host.open()
        space.value(f"import os; x = os.urandom({2 * MIB}); open('b', 'w').close()")
        space.value("open('a', 'w').write('kept')")
        pause(space)
        other.value(f"open('large', 'wb').write(b'b' * {12 * MIB})")
        pause(other)
        for _ in ("paused", "woken by the download"):
            refused(space.post("1"), 429, "saves_full")
            refused(space.put("c", b"new"), 429, "saves_full")
            command = host.http.post(f"{space.path}/commands", json={"command": "true"})
            refused(command, 429, "saves_full")
            assert space.get("a").content == b"kept"
        assert host.http.delete(f"{space.path}/files/b").is_success
        pause(space)
        assert space.get("a").content == b"kept"
        other.delete()
        wait_for(lambda: space.post("1").is_success, "the room to be free")
        assert space.value("len(x), os.listdir()") == (2 * MIB, ["a"])


@pytest.mark.slow
def test_full_disk_quota_and_short_memory():
    with RunningService(max_saved_bytes=8 * MIB, parents_memory_mb=150) as service:
        host = Host(service)
        space = host.open()
        process = psutil.Process(service.process.pid)
        limits = process.rlimit(resource.RLIMIT_FSIZE)
        process.rlimit(
            resource.RLIMIT_FSIZE, (MIB, limits[1])
        )  # its writes fail, as on a full disk
        space.value(f"x = 1; open('a', 'wb').write(b'a' * {2 * MIB})")
        assert (
            "goes on running"
            in refused(host.http.post(f"{space.path}/pause"), 503, "disk_full")["detail"]
        )
        process.rlimit(resource.RLIMIT_FSIZE, limits)
        pause(space)

        space.value(f"large = b'x' * {200 * MIB}")
        wait_for(lambda: space.look().json()["state"] == "paused", "its memory to be needed", 60)
        reply = space.run("x, len(open('a').read())")
        assert (reply["result"], reply["dropped"]) == (repr((1, 2 * MIB)), ["large"])

        space.value(f"open('b', 'wb').write(b'b' * {8 * MIB})")
        pause(space)
        refused(host.http.post("/workspaces"), 429, "saves_full")
        assert space.value("len(open('b').read())") == 8 * MIB
