"""Commands, terminals and files, through E2B's own SDK."""

import asyncio
import io
import sys

import e2b
import pytest
from support.services import wait_for

pytestmark = pytest.mark.xdist_group("e2b")


def test_a_command_starts_at_home_and_reports_how_it_ended(sandbox):
    ran = sandbox.commands.run("echo $PWD $HOME $A; echo oops >&2", envs={"A": "é"}, user="root")
    assert (ran.stdout, ran.stderr, ran.exit_code) == ("/home/user /home/user é\n", "oops\n", 0)
    prefix = sandbox.commands.run("python -c 'import sys; print(sys.prefix)'", cwd="/tmp")
    assert prefix.stdout == f"{sys.prefix}\n"
    with pytest.raises(e2b.CommandExitException) as failed:
        sandbox.commands.run("echo before; exit 3")
    assert (failed.value.exit_code, failed.value.stdout) == (3, "before\n")
    with pytest.raises(e2b.InvalidArgumentException, match="does not exist"):
        sandbox.commands.run("true", cwd="missing")
    assert len(sandbox.commands.run("head -c 3000000 /dev/zero").stdout) == 3_000_000


def test_a_command_is_killed_at_its_timeout(sandbox):
    with pytest.raises(e2b.TimeoutException):
        sandbox.commands.run("sleep 50", timeout=0.3)
    wait_for(lambda: not sandbox.commands.list(), "its end")


def test_a_background_command_outlasts_its_caller_and_takes_input(sandbox):
    started = sandbox.commands.run("tr a-z A-Z", background=True, stdin=True)
    started.disconnect()
    [listed] = sandbox.commands.list()
    assert (listed.pid, listed.args[-1]) == (started.pid, "tr a-z A-Z")
    again = sandbox.commands.connect(started.pid)
    again.send_stdin("one ")
    sandbox.commands.stream_input(started.pid, ["two ", b"three"])
    again.close_stdin()
    assert again.wait().stdout == "ONE TWO THREE"


def test_a_killed_command_and_one_in_a_killed_sandbox_say_so(sandbox):
    first, second = (sandbox.commands.run("sleep 50", background=True) for _ in range(2))
    assert (first.kill(), first.kill()) == (True, False)
    with pytest.raises(e2b.CommandExitException, match="code -1"):
        first.wait()
    sandbox.kill()
    with pytest.raises(e2b.TimeoutException, match="was not found"):
        second.wait()


def test_a_terminal_takes_keys_and_a_new_size(sandbox):
    terminal, shown = sandbox.pty.create(e2b.PtySize(rows=10, cols=50)), bytearray()
    sandbox.pty.resize(terminal.pid, e2b.PtySize(rows=33, cols=99))
    sandbox.pty.send_stdin(terminal.pid, b"stty size; exit\n")
    assert terminal.wait(on_pty=shown.extend).exit_code == 0
    assert b"33 99\r\n" in shown


def test_files_are_written_in_every_encoding(sandbox):
    data = bytes(range(256)) * 4000 + b"\r\n--"
    assert sandbox.files.write("deep/a", data).path == "/home/user/deep/a"
    sandbox.files.write("~/b", io.BytesIO(data))
    sandbox.files.write("/tmp/c", data, gzip=True)
    for path in ("deep/a", "/home/user/b", "/tmp/c"):
        assert sandbox.files.read(path, format="bytes") == data
    several = {"x/é 1.txt": "one", 'x/"2";.txt': "two", "x/empty": ""}
    sandbox.files.write_files([{"path": path, "data": text} for path, text in several.items()])
    assert {path: sandbox.files.read(path) for path in several} == several


def test_files_are_listed_moved_and_removed(sandbox):
    files = sandbox.files
    assert (files.make_dir("d/e"), files.make_dir("d/e")) == (True, False)
    sandbox.commands.run("printf abc > d/e/f; chmod 640 d/e/f; ln -s e d/link; touch d/$'\\xff'")
    assert [each.name for each in files.list("d", depth=2)] == ["e", "f", "link", "\ufffd"]
    info = files.get_info("d/e/f")
    assert (info.type, info.size, info.permissions) == (e2b.FileType.FILE, 3, "-rw-r-----")
    assert files.get_info("d/link").symlink_target == "e"
    assert files.rename("d/e/f", "new/g").path == "/home/user/new/g"
    files.remove("d")
    files.remove("d")
    assert (files.exists("d"), files.exists("new/g")) == (False, True)
    with pytest.raises(e2b.FileNotFoundException):
        files.read("d")
    with pytest.raises(e2b.InvalidArgumentException):
        files.read("new")


def test_a_refused_removal_or_move_changes_nothing(sandbox):
    files = sandbox.files
    files.write("d/a", "kept")
    with pytest.raises(e2b.InvalidArgumentException, match="is empty"):
        files.remove("")
    for source, destination in (("", "/tmp/all"), ("d", "d/new/inside")):
        with pytest.raises(e2b.SandboxException):
            files.rename(source, destination)
    assert [each.name for each in files.list("d")] == ["a"]


def test_a_watcher_sees_what_has_changed(sandbox):
    sandbox.commands.run("mkdir -p d/e; touch d/old d/e/kept d/mode")
    watcher = sandbox.files.watch_dir("d", recursive=True)
    sandbox.commands.run("cd d; rm old; echo 1 > e/kept; touch new; chmod 700 mode")
    events = {each.name: each.type.value for each in watcher.get_new_events()}
    assert events == {"old": "remove", "e/kept": "write", "new": "create", "mode": "chmod"}
    assert watcher.get_new_events() == []
    watcher.stop()


async def test_the_async_sdk():
    async with await e2b.AsyncSandbox.create() as sandbox:
        events = asyncio.Queue()
        watcher = await sandbox.files.watch_dir("/tmp", events.put)
        await sandbox.files.make_dir("/tmp/new")
        assert (await events.get()).name == "new"
        await watcher.stop()
        await sandbox.files.write("a", "b\na\n")
        seen = []
        await sandbox.commands.run("sort a | tee b", on_stdout=seen.append)
        assert "".join(seen) == await sandbox.files.read("b") == "a\nb\n"
        assert await sandbox.pause()
        await sandbox.connect()
        assert {each.name for each in await sandbox.files.list(".")} >= {"a", "b"}
    assert not await sandbox.is_running()
