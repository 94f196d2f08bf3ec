"""A whole agent with a scripted model, and what deepagents' own suite leaves out."""

import os
import re
import runpy

import pytest
from langchain_core.language_models.fake_chat_models import GenericFakeChatModel
from langchain_core.messages import AIMessage
from warmgraph.client import Refused
from warmgraph.client.deepagents import WarmgraphSandbox


class ScriptedModel(GenericFakeChatModel):
    def bind_tools(self, tools, **_):
        return self


@pytest.fixture(scope="module")
def sandbox():
    with WarmgraphSandbox() as opened:
        yield opened


def test_the_guides_agent_uses_its_tools_and_leaves_no_workspace(wg):
    before = wg.workspaces()
    calls = [
        ("write_file", {"file_path": "/workspace/a.py", "content": "print(6 * 7)"}),
        ("execute", {"command": "python /workspace/a.py"}),
        ("execute", {"command": "seq 50000"}),
        ("execute", {"command": "grep -rhx 25000 /tmp/large_tool_results"}),
    ]
    script = [
        AIMessage("", tool_calls=[{"name": name, "args": arguments, "id": f"call{number}"}])
        for number, (name, arguments) in enumerate(calls)
    ]
    guide = runpy.run_path("guide.py")
    messages = guide["ask"](ScriptedModel(messages=iter([*script, "Done."])), "Go.")
    _, answer, long, saved = (each.text for each in messages if each.type == "tool")
    assert (answer.split()[0], saved.split()[0], messages[-1].text) == ("42", "25000", "Done.")
    assert "/tmp/large_tool_results" in long
    assert wg.workspaces() == before


def test_the_streams_are_merged_in_order(sandbox):
    response = sandbox.execute("echo 1; echo 2 >&2; echo 3; exit 4")
    assert (response.output, response.exit_code) == ("1\n2\n3\n", 4)


@pytest.mark.parametrize(
    ("command", "exit_code", "said"),
    [("(", 2, "syntax error"), ("kill $$", 143, "^$"), ("echo \0", 126, "NUL"), ("", 0, "^$")],
)
def test_an_odd_command_is_a_response(sandbox, command, exit_code, said):
    response = sandbox.execute(command)
    assert response.exit_code == exit_code
    assert re.search(said, response.output)


def test_a_command_may_be_longer_than_an_argument(sandbox):
    response = sandbox.execute(f"wc -c <<'END'\n{'é' * 100_000}\nEND\ncat; exit 3")
    assert (response.output, response.exit_code) == ("200001\n", 3)


def test_a_timeout_keeps_the_output_so_far(sandbox):
    for timeout in (1, 8):  # a busy machine may not get to the first line
        response = sandbox.execute("echo begun; sleep 50", timeout=timeout)
        if "begun" in response.output:
            break
    assert response.exit_code == 124
    assert re.fullmatch(rf"begun\n\n.*\b{timeout} s.*\n", response.output)


def test_a_timeout_is_cut_to_the_longest_allowed(sandbox):
    assert [sandbox.execute("true", timeout=each).exit_code for each in (0, 100_000)] == [0, 0]


def test_the_default_timeout_is_cut_to_the_quota(monkeypatch):
    monkeypatch.setenv("WARMGRAPH_TOKEN", os.environ["LIMITED_TOKEN"])
    with WarmgraphSandbox() as sandbox:
        assert sandbox.execute("echo 1").output == "1\n"


def test_cut_output_says_so(sandbox):
    assert sandbox.execute("head -c 5M /dev/zero | tr '\\0' a").truncated


def test_each_file_has_its_own_outcome(sandbox):
    paths = ["/usr/new", "/tmp/kept", "/tmp/kept/below", "/tmp/\0"]
    errors = [each.error for each in sandbox.upload_files([(path, b"1") for path in paths])]
    assert errors == ["permission_denied", None, "invalid_path", "invalid_path"]
    fetched = sandbox.download_files(["/tmp", "/tmp/kept"])
    assert [each.error or each.content for each in fetched] == ["is_directory", b"1"]


def test_a_given_workspace_is_left_open_and_an_ended_one_raises(wg):
    with wg.workspace() as workspace:
        with WarmgraphSandbox(workspace) as sandbox:
            sandbox.execute("echo 1 > a")
        assert (sandbox.id, workspace.download("a")) == (workspace.id, b"1\n")
    with pytest.raises(Refused):
        sandbox.execute("true")
    with pytest.raises(Refused):
        sandbox.download_files(["/tmp/a"])


def test_wrong_arguments_are_named(sandbox, wg):
    with pytest.raises(TypeError, match="memory_mb"):
        WarmgraphSandbox(sandbox.workspace, memory_mb=64)
    with pytest.raises(TypeError, match="Give a workspace"):
        WarmgraphSandbox(wg)
