"""The pages on the API, its features, the command line and the settings say what the code does."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import typer.main
from support.services import RunningService, clean_environment
from warmgraph.sandboxes.jail.plan import MAX_BRANCH_DEPTH
from warmgraph.service.cli.app import app
from warmgraph.service.schema.codes import CODES
from warmgraph.service.schema.replies import ExecuteReply, PlanReply, WorkspaceReply
from warmgraph.service.schema.requests import ExecuteRequest, StreamOptions, WorkspaceRequest
from warmgraph.service.settings import Settings

ROOT = Path(__file__).parents[2]
PAGES = {
    name: next(ROOT.glob(f"docs/*/{name}.md")).read_text()
    for name in ("api", "callbacks", "workspaces", "skills", "cli", "settings", "operations")
}
API, CALLBACKS, WORKSPACES, SKILLS, CLI, SETTINGS, *_ = PAGES.values()


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page, re.M | re.S)


def first_cells(page, heading):
    """The names in the first column of each table under a heading."""
    tables = re.findall(r"^\| (?:field|setting) \|.*?\n\n", page.split(heading)[1], re.M | re.S)
    return [
        {
            name
            for row in table.splitlines()[:-1]
            for name in re.findall(r"`(\w+)`", row.split("|")[1])
        }
        for table in tables
    ]


@pytest.fixture(scope="module")
def skilled(tmp_path_factory):
    """A service with the skill that the page on skills shows."""
    folder = tmp_path_factory.mktemp("skills")
    (folder / "SKILL.md").write_text(*blocks(SKILLS, "markdown"))
    (folder / "count.py").write_text("import sys; print(len(sys.stdin.read().split()))")
    with RunningService("--skills", folder) as running:
        yield running


@pytest.mark.parametrize(
    "example",
    [
        pytest.param(example, id=f"{name} {number}")
        for name, page in {**PAGES, "README": (ROOT / "README.md").read_text()}.items()
        for number, example in enumerate(blocks(page, "python"), 1)
    ],
)
def test_python_example_runs(skilled, example):
    env = clean_environment(WARMGRAPH_STATE_DIR=skilled.state_dir)
    done = subprocess.run([sys.executable, "-c", example], env=env, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


def test_example_refusal_is_the_real_one(service):
    response = service.http.post("/execute", json={"code": "", "policy": "strikt"})
    assert [response.json()] == list(map(json.loads, blocks(API, "json")))


def test_api_page_has_every_field_and_no_other():
    assert first_cells(API, "## `POST /execute`") == [
        set(ExecuteRequest.model_fields),
        set(ExecuteReply.__annotations__),
        set(PlanReply.__annotations__),
    ]


def test_api_page_has_every_refusal_and_no_other():
    listed = {
        (int(status), code)
        for status, codes in re.findall(r"^\| (\d{3}) \|(.*?)\|", API, re.M)
        for code in re.findall(r"`(\w+)`", codes)
    }
    assert "A 500 with `internal_error`" in API
    unread = ("hung_up", "file_changed")  # no one is left to read, or the reply has begun
    known = {
        (status, name)
        for name, code in CODES.items()
        for status in (code.status, code.temporary_status)
        if status and name not in unread
    }
    assert listed | {(500, "internal_error")} == known


def test_workspaces_page_has_every_field_and_the_cap():
    assert first_cells(WORKSPACES, "## Opening and ending") == [
        set(WorkspaceRequest.model_fields),
        set(WorkspaceReply.__annotations__),
    ]
    assert f"lies {MAX_BRANCH_DEPTH} snapshots" in WORKSPACES


def test_callbacks_page_has_what_a_first_frame_adds():
    assert first_cells(CALLBACKS, "### The frames") == [set(StreamOptions.model_fields) - {"type"}]


@pytest.mark.parametrize(
    "page", sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]), ids=lambda page: page.name
)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text()):
        text = (page.parent / file if file else page).read_text(errors="replace")
        headings = re.findall(r"^#+ (.*)", text, re.M)
        anchors = [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]
        assert not anchor or anchor in anchors, (file, anchor)


def test_settings_page_has_every_setting_and_no_other():
    assert set().union(*first_cells(SETTINGS, "# Settings")) == set(Settings.model_fields)


def test_settings_page_has_the_numeric_defaults():
    for name, field in Settings.model_fields.items():
        if type(field.default) is int:
            assert re.search(rf"^\| `{name}` .*\| {field.default}\b", SETTINGS, re.M), name


def test_cli_page_has_every_command_and_flag():
    commands = typer.main.get_command(app).commands
    assert [name for name in commands if f"`warmgraph {name}`" not in CLI] == []
    for name in ("serve", "run", "batch", "plan", "token"):
        flags = [each.opts[0] for each in commands[name].params if each.opts[0].startswith("-")]
        assert [flag for flag in flags if f"`{flag}" not in CLI] == []
