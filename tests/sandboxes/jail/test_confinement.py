"""What a guest cannot do. Each list of attempts also runs with no jail, where all must succeed."""

import os
from pathlib import Path

import pytest
from support import attempts
from support.attempts import managed
from support.jails import CONFINED, OWN_USER, SECRET, Mode, in_modes

CONTROLS = [Mode("none", "root"), Mode("none", "ordinary")]
QUICK = [Mode(jail, OWN_USER) for jail in ("auto", "landlock", "none")]
pytestmark = [
    in_modes(CONFINED + CONTROLS, QUICK),
    pytest.mark.parametrize("role", ["snippet", "setup"]),
]


@pytest.fixture
def refused(jailed, mode, role, targets):
    def check(tried):
        expected = tried if mode.jail == "none" else []
        assert managed(jailed, role, tried, targets.names) == expected

    return check


def aimed_at(pid, tried):
    return [attempt.format(pid=pid) for attempt in tried]


def test_host_files_cannot_be_read(refused):
    refused(attempts.READING)


def test_a_mount_can_be_read(jailed, role, targets):
    tried = ["read(shown + '/file')", "os.listdir(shown)"]
    assert managed(jailed, role, tried, targets.names) == tried


def test_host_files_cannot_be_changed(refused, targets, mode):
    before = targets.file_states()
    refused(attempts.CHANGING)
    assert (targets.file_states() == before) == (mode.jail != "none")


def test_host_metadata_cannot_be_changed(refused, targets, mode):
    before = targets.file_states()
    refused(attempts.CHANGING_METADATA)
    assert (targets.file_states() == before) == (mode.jail != "none")


def test_own_files_and_their_metadata_can_be_changed(jailed, role, targets):
    tried = [
        f"p = {folder} + '/own'; open(p, 'w').close(); os.chmod(p, 0o600); os.utime(p, (1, 2))\n"
        "assert (os.stat(p).st_mode & 0o777, os.stat(p).st_mtime) == (0o600, 2); os.unlink(p)"
        for folder in ("'.'", "os.environ['HOME']", "os.environ['TMPDIR']")
    ]
    assert managed(jailed, role, tried, targets.names) == tried


def test_the_services_token_and_state_are_hidden(refused):
    refused(attempts.SEEING_THE_SERVICE)


def test_the_services_environment_is_not_inherited(jailed, role):
    code = "import os; seen = repr(os.environ) + open('/proc/self/environ').read()"
    if role == "setup":
        seen = jailed.output("print(seen)", snapshot=jailed.snapshot(code))
    else:
        seen = jailed.output(f"{code}; print(seen)")
    assert "PATH" in seen
    assert not any(text in seen for text in (SECRET, "WARMGRAPH_", jailed.service.token))


def test_no_connection_can_be_opened(refused):
    refused(attempts.CONNECTING)


def test_no_system_v_object_can_be_made(refused):
    refused(attempts.MAKING_IPC_OBJECTS)


@pytest.mark.parametrize("whom", ["service", "parent", "sibling", "bystander"])
def test_other_processes_are_out_of_reach(refused, jailed, targets, whom):
    if whom == "parent":
        jailed.output("", snapshot="base")  # whose parent an earlier module may have reaped
        parents = jailed.service.client.snapshot("base")["parents"]
        pid = next(each["pid"] for each in parents if each["rung"] == "forkserver")
    else:
        pid = targets.names["service"] if whom == "service" else getattr(targets, whom)()
    refused(aimed_at(pid, attempts.REACHING))


def test_other_processes_cannot_be_traced(refused, targets, mode):
    yama = Path("/proc/sys/kernel/yama/ptrace_scope")
    if mode.jail == "none" and mode.uid and yama.exists() and yama.read_text().strip() != "0":
        refused(aimed_at(targets.bystander(), attempts.REACHING))  # the host forbids the rest
    else:
        refused(aimed_at(targets.bystander(), attempts.TRACING))
        refused(aimed_at(targets.sibling(), attempts.TRACING))


def test_a_siblings_files_are_out_of_reach(refused, targets):
    path = os.readlink(f"/proc/{targets.sibling()}/cwd") + "/private"
    refused([f"read({path!r})", f"os.chmod({path!r}, 0o600)", f"os.unlink({path!r})"])
