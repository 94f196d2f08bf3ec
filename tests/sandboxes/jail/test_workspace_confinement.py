"""A workspace that may branch keeps two capabilities and has no Landlock rules. It is confined all
the same, as are its branches. With no jail, each list of attempts must succeed."""

import os

import pytest
from support import attempts
from support.agents import taken
from support.attempts import managed
from support.jails import (
    CONFINED,
    DISK_BYTES,
    PROCESSES,
    SECRET,
    UNJAILED,
    running,
    unique_sleep,
    wait_until_gone,
)
from support.needs import slow_unless
from support.services import wait_for

BRANCHING = [mode for mode in CONFINED if mode.jail != "landlock"]
pytestmark = pytest.mark.parametrize(
    ("mode", "role"),
    [
        pytest.param(mode, role, marks=slow_unless(mode == CONFINED[0]))
        for role, modes in {"workspace": [*CONFINED, UNJAILED], "branch": BRANCHING}.items()
        for mode in modes
    ],
    ids=str,
)


@pytest.fixture
def origin(host):
    return host.open()


@pytest.fixture
def space(origin, role):
    return origin.branch()[1] if role == "branch" else origin


@pytest.fixture
def refused(space, mode, targets):
    def check(tried):
        expected = tried if mode.jail == "none" else []
        assert managed(space, "snippet", tried, targets.names) == expected

    return check


def host_pid(space):
    """Of its process, found as the parent of a command that no other has."""
    command = unique_sleep()
    space.value(f"import subprocess; sleep = subprocess.Popen({command})")
    (sleep,) = wait_for(lambda: running(command), "its subprocess")
    with open(f"/proc/{sleep}/stat") as file:
        return int(file.read().split()[3])


def test_a_workspace_cannot_reach_the_host(refused, space, targets, mode, jailed):
    before = targets.file_states()
    for tried in (
        attempts.READING,
        attempts.CHANGING,
        attempts.CHANGING_METADATA,
        attempts.SEEING_THE_SERVICE,
        attempts.CONNECTING,
        attempts.MAKING_IPC_OBJECTS,
    ):
        refused(tried)
        space.value("run('rm', '-f', 'hard')")
    assert (targets.file_states() == before) == (mode.jail != "none")
    seen = space.value("repr(os.environ) + open('/proc/self/environ').read()")
    assert not any(text in seen for text in (SECRET, "WARMGRAPH_", jailed.service.token))


def test_a_workspace_cannot_reach_its_parent_or_its_siblings(refused, host, space, origin, targets):
    snapshot = taken(host.http.get(f"/snapshots/{taken(space.look())['snapshot']}"))
    sibling = host.open() if origin is space else origin
    sibling.put("private", b"x")
    other = host_pid(sibling)
    for pid in (targets.names["service"], snapshot["parents"][0]["pid"], other):
        refused([attempt.format(pid=pid) for attempt in attempts.REACHING])
    refused([attempt.format(pid=other) for attempt in attempts.TRACING if not os.geteuid()])
    paths = (f"{os.readlink(f'/proc/{other}/cwd')}/private", f"/proc/{other}/cwd/private")
    refused([f"read({path!r})" for path in paths])


def test_a_workspace_leaves_no_process(space):
    command = unique_sleep()
    space.value(f"import subprocess; child = subprocess.Popen({command}, start_new_session=True)")
    wait_for(lambda: running(command), "its subprocess")
    space.delete()
    wait_until_gone(command)


@pytest.mark.parametrize(
    "code",
    [
        f"for n in range(3): open(str(n), 'wb').write(bytes({DISK_BYTES // 2}))",
        f"for _ in range({PROCESSES + 9}): Thread(target=time.sleep, args=[9]).start()",
        "held = b'x' * (200 << 20)",
    ],
    ids=["disk", "processes", "memory"],
)
def test_a_workspace_is_held_to_its_limits(space, code):
    code = f"import time; from threading import Thread\n{code}\ntime.sleep(20)"
    reply = space.run(code, memory_mb=100)
    stops = ("OSError", "DiskLimit", "RuntimeError", "ProcessLimit", "MemoryLimit")
    assert reply["error"]["type"] in stops
