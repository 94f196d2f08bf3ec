"""Workspaces, their files and their branches, as objects."""

import io
import os

import pytest
from support.answers import refusal

DATA = os.urandom(3_000_000)


def refusal_of(call, *arguments):
    return refusal(call, *arguments).code


def test_state_lasts_until_the_block_is_left(wg):
    with wg.workspace(env={"A": "b"}, idle_timeout_s=77) as ws:
        assert ws.execute("import os; x = os.environ['A']; 1 / 0").status == "error"
        result = wg.attach(ws.id).execute("x + more()", callbacks={"more": lambda: "c"})
        assert (result.result, result.state_lost) == ("'bc'", False)
        assert ws.info()["idle_timeout_s"] == 77
        assert ws.id in [each["id"] for each in wg.workspaces()]
    assert refusal_of(wg.attach, ws.id) == "workspace_ended"
    assert refusal_of(list, ws.stream("x")) == "workspace_ended"
    assert refusal_of(wg.attach, "nonesuch") == "unknown_workspace"


def test_lost_state_is_said_and_closing_is_still_quiet(ws):
    assert ws.execute("import os; os._exit(1)").state_lost
    ws.close()


def test_leaving_a_stream_keeps_the_state(ws):
    for _ in ws.stream("x = 1\nprint(x)\nwhile True: pass", timeout_s=600):
        break
    assert ws.execute("x").result == "1"


@pytest.mark.parametrize("path", ["plain", "deep/er/a b.txt", "100%25?#é.bin"])
def test_file_goes_in_and_out_under_its_own_name(ws, path):
    ws.upload(path, "é")
    assert ws.execute("open(path).read()", inputs={"path": path}).result == "'é'"
    assert ws.download(path) == "é".encode()


def test_files_are_streamed_from_and_to_paths_and_open_files(ws, tmp_path):
    (tmp_path / "in").write_bytes(DATA)
    ws.upload_from("a", str(tmp_path / "in"))
    ws.download_to("a", copy := io.BytesIO())
    copy.seek(1)
    ws.upload_from("b", copy)
    ws.download_to("b", tmp_path / "in")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [DATA[1:]]


def test_download_that_fails_leaves_the_local_file_alone(ws, tmp_path):
    (tmp_path / "mine").write_text("kept")
    assert refusal_of(ws.download_to, "absent", tmp_path / "mine") == "no_such_file"
    assert [path.read_text() for path in tmp_path.iterdir()] == ["kept"]


def test_path_that_the_workspace_cannot_write_is_refused(ws):
    assert refusal_of(ws.upload, "/usr/out", DATA) == "permission_denied"


def test_branches_go_their_own_ways(wg, ws):
    ws.execute("x = []")
    with ws.branch(3) as branches:
        for n, each in enumerate(branches):
            each.execute(f"x.append({n})")
        assert [each.execute("x").result for each in (ws, *branches)] == ["[]", "[0]", "[1]", "[2]"]
        assert wg.execute("x", snapshot=branches.snapshot).result == "[]"
        kept = branches.pop()
    assert [refusal_of(each.info) for each in branches] == ["workspace_ended"] * 2
    with kept:
        assert kept.execute("x").result == "[2]"


async def test_async_workspace_does_the_same(awg, tmp_path):
    (tmp_path / "in").write_bytes(DATA)
    async with awg.workspace() as ws:
        await ws.upload("small", b"\xff")
        await ws.upload_from("large", tmp_path / "in")
        await ws.execute("x = 1")
        async with ws.branch(2) as branches:
            await branches[0].download_to("large", tmp_path / "out")
            assert await branches[1].download("small") == b"\xff"
            assert (await anext(branches[1].stream("x"))).result == "1"
            assert (await branches[0].info())["snapshot"] == branches.snapshot
        assert (await (await awg.attach(ws.id)).execute("x")).result == "1"
    assert (tmp_path / "out").read_bytes() == DATA
    assert {ws.id, branches[0].id}.isdisjoint(each["id"] for each in await awg.workspaces())


def test_skills_are_listed(tuned, through):
    assert [each["name"] for each in through(tuned, "skills")["skills"]] == ["greet"]
