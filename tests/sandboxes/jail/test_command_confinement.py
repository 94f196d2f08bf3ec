"""A command, and the file routes, are confined as their workspace is. With no jail, each list of
attempts must succeed."""

import os

import pytest
from support import attempts
from support.attempts import managed
from support.commands import Background, call, output, run, tar
from support.jails import CONFINED, SECRET, UNJAILED, in_modes, running, unique_sleep
from support.services import wait_for

pytestmark = in_modes([*CONFINED, UNJAILED])


@pytest.fixture
def space(host):
    return host.open()


@pytest.fixture
def refused(space, mode, targets):
    class AsCommand:
        python = space.value("import sys; sys.executable")

        def output(self, code):
            return output(space, [self.python, "-"], stdin=code)

    def check(tried):
        expected = tried if mode.jail == "none" else []
        assert managed(AsCommand(), "snippet", tried, targets.names) == expected

    return check


def test_a_command_cannot_reach_the_host(refused, space, targets, mode, jailed):
    before = targets.file_states()
    for tried in (
        attempts.READING + attempts.SEEING_THE_SERVICE + attempts.CONNECTING,
        attempts.CHANGING + attempts.CHANGING_METADATA + attempts.MAKING_IPC_OBJECTS,
    ):
        refused(tried)
        output(space, "rm -f hard")
    assert (targets.file_states() == before) == (mode.jail != "none")
    seen = output(space, "env")
    assert not any(text in seen for text in (SECRET, "WARMGRAPH_", jailed.service.token))


def test_a_command_cannot_reach_another_workspace_or_process(refused, host, targets):
    sibling, sleep = host.open(), unique_sleep()
    sibling.put("private", b"x")
    Background(sibling, sleep)
    (other,) = wait_for(lambda: running(sleep), "the other command")
    paths = (f"{os.readlink(f'/proc/{other}/cwd')}/private", f"/proc/{other}/cwd/private")
    refused(
        [each.format(pid=pid) for each in attempts.REACHING for pid in (other, targets.bystander())]
        + [f"read({path!r})" for path in paths]
    )


def test_a_command_has_no_capability_and_holds_only_its_streams(space, mode):
    sleep = unique_sleep()
    Background(space, sleep)
    (pid,) = wait_for(lambda: running(sleep), "the command")
    wait_for(lambda: sorted(os.listdir(f"/proc/{pid}/fd")) == ["0", "1", "2"], "only its streams")
    with open(f"/proc/{pid}/status") as file:
        status = dict(line.split(":", 1) for line in file)
    facts = int(status["CapEff"], 16), int(status["NoNewPrivs"]), int(status["Seccomp"])
    assert mode.jail == "none" or facts == (0, 1, 2)


def test_the_file_routes_cannot_reach_the_host_by_a_path_or_a_link(space, targets, mode):
    hidden, shown, state = (targets.names[name] for name in ("hidden", "shown", "state"))
    output(space, f"ln -s {hidden} hidden; ln -s {shown} shown; ln -s {state} state")
    before = targets.file_states()
    answers = [call(space, "GET", "files", path=path) for path in ("state/token", f"{state}/token")]
    for place in (hidden, "hidden", "../" * 20 + hidden):
        answers.append(call(space, "GET", "files", path=f"{place}/file"))
        answers += [call(space, "GET", route, path=place) for route in ("entries", "archive")]
    for place in ("hidden", "shown"):
        answers += [
            call(space, "PUT", "files", b"x", path=f"{place}/file"),
            call(space, "PUT", "archive", tar(("new", b"")), path=place),
            call(space, "POST", "directories", path=f"{place}/made"),
            call(space, "POST", "rename", path=f"{place}/to-rename", to="taken"),
            call(space, "DELETE", "files", path=f"{place}/to-remove"),
        ]
    assert {each.is_success for each in answers} == {mode.jail == "none"}
    assert (targets.file_states() == before) == (mode.jail != "none")
    assert call(space, "GET", "files", path="shown/file").is_success  # as for the guest


def test_no_module_of_the_guests_runs_in_a_file_worker(space):
    for name in ("tarfile", "gzip", "shutil", "termios"):
        space.put(f"{name}.py", b"open('ran', 'w')")
    assert call(space, "PUT", "archive", tar(("a", b""), mode="w:gz")).is_success
    assert run(space, "test -e ran")["exit_code"] == 1
