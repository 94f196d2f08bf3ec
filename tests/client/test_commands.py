"""A workspace's commands and directories, through both clients."""

import os
import signal

import pytest
from support.services import wait_for
from warmgraph.client import Output, Refused, WarmgraphError


@pytest.fixture
def tree(tmp_path):
    (tmp_path / "in/sub").mkdir(parents=True)
    (tmp_path / "in/sub/run.sh").write_text("#!/bin/sh\necho ran")
    (tmp_path / "in/sub/run.sh").chmod(0o755)
    (tmp_path / "in/link").symlink_to("sub/run.sh")
    return tmp_path / "in"


def test_a_command_gives_a_result_or_calls_listeners(ws):
    assert ws.run(["cat"], stdin=b"\xff").stdout_bytes == b"\xff"
    out, err = [], []
    result = ws.run("echo é; echo e >&2; exit 3", on_stdout=out.append, on_stderr=err.append)
    assert (result.exit_code, result.stdout, "".join(out), "".join(err)) == (3, "é\n", "é\n", "e\n")
    with pytest.raises(Refused, match="cwd"):
        ws.run("true", cwd="absent", on_stdout=print)


def test_a_stream_has_all_the_output_though_the_result_is_cut(ws):
    *outputs, result = ws.stream_command(f"head -c {5 << 20} /dev/zero")
    assert (sum(len(each.data) for each in outputs), result.truncated) == (5 << 20, True)


def test_leaving_a_stream_kills_only_a_foreground_command(ws):
    for background in (False, True):
        for _ in ws.stream_command("echo up; sleep 50", background=background):
            break
    wait_for(lambda: [each["background"] for each in ws.commands()] == [True], "the one to end")
    assert ws.commands()[0]["state"] == "running"


def test_another_client_can_take_up_a_background_command(wg, ws):
    started = ws.run("echo before; cat; exec sleep 50", background=True, open_stdin=True)
    with pytest.raises(TimeoutError):
        started.wait(0.01)
    command = wg.attach(ws.id).command(started.id)
    with command.stream() as events:
        assert next(events).text == "before\n"
        command.send(b"\xfe")
        command.close_stdin()
        assert next(events).data == b"\xfe"
        command.signal(signal.SIGTERM)
        assert next(events).exit_code == -15
    assert started.wait().stdout_bytes == b"before\n\xfe"


def test_a_directory_goes_in_and_out_with_its_modes_and_links(ws, tree, tmp_path):
    ws.upload_directory("repo", tree)
    assert ws.run("./link", cwd="repo").stdout == "ran\n"
    assert (ws.mkdir("repo/new"), ws.mkdir("repo/new")) == (True, False)
    ws.rename("repo/new", "repo/newer")
    ws.upload("repo/\udcff", "odd")
    assert ws.entries("repo")[-1].path == "repo/\udcff"
    ws.remove("repo/\udcff")
    assert (ws.stat("repo/link").mode, ws.stat("repo/link", False).target) == (0o755, "sub/run.sh")
    ws.download_directory("repo", out := tmp_path / "out")
    assert sorted(os.listdir(out)) == ["link", "newer", "sub"]
    assert (out / "link").is_symlink() and os.access(out / "link", os.X_OK)


def test_a_downloaded_directory_cannot_point_outside_its_place(ws, tmp_path):
    ws.run(f"touch a; ln -s {tmp_path} escape")
    with pytest.raises(WarmgraphError, match="escape"):
        ws.download_directory("", tmp_path / "out")
    assert os.listdir(tmp_path) == []


async def test_the_async_client_does_the_same(awg, tree, tmp_path):
    async with awg.workspace() as ws:
        await ws.upload_directory("repo", tree)
        heard = []
        assert (await ws.run("repo/link", on_stdout=heard.append)).ok and heard == ["ran\n"]
        assert await ws.mkdir("d")
        await ws.rename("d", "e")
        await ws.remove("e")
        assert [each.path for each in await ws.entries()] == [(await ws.stat("repo")).path]
        await ws.download_directory("repo", tmp_path / "out")
        command = await ws.run("read; stty size; sleep 50", background=True, pty=True)
        await command.resize(11, 22)
        await command.send("\n")
        seen = ""
        async for event in (await ws.command(command.id)).stream():
            if isinstance(event, Output) and "11 22" in (seen := seen + event.text):
                break
        await command.kill()
        assert ((await command.wait()).status, len(await ws.commands())) == ("killed", 1)
    assert (tmp_path / "out/link").read_text().endswith("ran")
