"""The manual's tables list the fields, refusals, settings and flags that the code has."""

import re

import typer.main
from support.manual import page
from warmgraph.sandboxes.jail.plan import MAX_BRANCH_DEPTH
from warmgraph.service.cli.app import app
from warmgraph.service.schema.codes import CODES
from warmgraph.service.schema.replies import ExecuteReply, PlanReply, WorkspaceReply
from warmgraph.service.schema.requests import ExecuteRequest, StreamOptions, WorkspaceRequest
from warmgraph.service.settings import Settings

API = page("api")
CALLBACKS = page("callbacks")
WORKSPACES = page("workspaces")
CLI = page("cli")
SETTINGS = page("settings")


def first_cells(text, heading):
    """The names in the first column of each table under a heading."""
    tables = re.findall(r"^\| (?:field|setting) \|.*?\n\n", text.split(heading)[1], re.M | re.S)
    return [
        {
            name
            for row in table.splitlines()[:-1]
            for name in re.findall(r"`(\w+)`", row.split("|")[1])
        }
        for table in tables
    ]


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
