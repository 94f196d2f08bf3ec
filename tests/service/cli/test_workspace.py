"""`warmgraph workspace`."""

import json
import os
import select
import subprocess
import termios

import pytest
from support.services import WARMGRAPH, clean_environment, wait_for


@pytest.fixture
def ws(service):
    with service.client.workspace() as workspace:
        yield workspace


def test_run_has_our_streams_and_the_commands_exit_code(service, ws):
    data = os.urandom(5 << 20)
    done = service.cli("workspace", "run", ws.id, "cat; echo e >&2; exit 7", input=data)
    assert (done.returncode, done.stdout == data, done.stderr) == (7, True, b"e\n")


@pytest.mark.slow
def test_a_workspace_from_opening_to_deleting(service, tmp_path):
    def cli(*arguments, **options):
        done = service.cli("workspace", *arguments, cwd=tmp_path, **options)
        assert done.returncode == 0, done.stderr
        return done.stdout.decode().strip()

    (tmp_path / "repo").mkdir()
    (tmp_path / "repo/a").write_text("A")
    id = cli("open", "--env", "B=b")
    cli("put", id, "repo")
    assert cli("call", id, "-c", "open('repo/b', 'w').write('B')") == "1"
    assert cli("shell", id, "--cwd", "repo", input=b"cat a b\necho $B") == "ABb"
    assert [each["path"] for each in json.loads(cli("ls", id, "repo", "--json"))] == [
        "repo/a",
        "repo/b",
    ]
    cli("get", id, "repo", "copy")
    assert (tmp_path / "copy/b").read_text() == "B"
    command = cli("run", id, "--background", "--", "sh", "-c", "echo up; sleep 50")
    wait_for(lambda: cli("logs", id, command) == "up", "its output")
    cli("kill", id, command)
    assert "killed" in cli("ps", id) and id in cli("list")
    cli("delete", id)
    assert b"deleted" in service.cli("workspace", "ls", id).stderr


@pytest.mark.slow
def test_shell_is_a_terminal_and_gives_ours_back(service, ws):
    ours, its = os.openpty()
    termios.tcsetwinsize(its, (31, 99))
    before = termios.tcgetattr(its)
    env = clean_environment(WARMGRAPH_STATE_DIR=service.state_dir)
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), its)
    seen = bytearray()

    def shows(text):
        if select.select([ours], [], [], 0)[0]:
            seen.extend(os.read(ours, 4096))
        return text in seen

    with subprocess.Popen([WARMGRAPH, "workspace", "shell", ws.id], env=env, **streams) as shell:
        try:
            wait_for(lambda: shows(b"$ "), "a prompt")
            os.write(ours, b"stty size\r")
            wait_for(lambda: shows(b"31 99"), "the size")
            os.write(ours, b"exit 3\r")
            assert shell.wait(60) == 3
        finally:
            shell.kill()
    assert termios.tcgetattr(its) == before
    os.close(ours)
    os.close(its)
