"""The pages on the API, the command line and the settings say what the code does."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import typer.main
from support.services import clean_environment
from warmgraph.service.cli.app import app
from warmgraph.service.messages import ExecuteRequest
from warmgraph.service.replies import ExecuteReply, PlanReply
from warmgraph.service.settings import Settings

ROOT = Path(__file__).parents[2]
API, CLI, SETTINGS = ((ROOT / f"docs/{n}.md").read_text() for n in ("api", "cli", "settings"))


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


@pytest.mark.parametrize("example", blocks(API, "python"), ids=lambda text: text.split("\n")[0])
def test_python_example_runs(service, example):
    env = clean_environment(WARMGRAPH_STATE_DIR=service.state_dir)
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


def test_api_page_has_every_refusal_of_the_request_path():
    files = ("executor", "planner", "problems", "queue", "rest/exchange", "rest/gate")
    source = "".join((ROOT / f"service/{name}.py").read_text() for name in files)
    raised = set(re.findall(r'Refusal\(\s*(\d+),\s*"(\w+)"', source))
    assert ("429", "queue_full") in raised
    unlisted = {code for status, code in raised if not re.search(rf"{status} .*`{code}`", API)}
    assert unlisted == {"hung_up"}  # which no one is left to read


def test_settings_page_has_every_setting_and_no_other():
    assert set().union(*first_cells(SETTINGS, "# Settings")) == set(Settings.model_fields)


def test_settings_page_has_the_numeric_defaults():
    for name, field in Settings.model_fields.items():
        if type(field.default) is int:
            assert re.search(rf"^\| `{name}` .*\| {field.default}\b", SETTINGS, re.M), name


def test_cli_page_has_every_command_and_flag():
    commands = typer.main.get_command(app).commands
    assert [name for name in commands if f"`warmgraph {name}`" not in CLI] == []
    for name in ("serve", "run", "plan", "token"):
        flags = [each.opts[0] for each in commands[name].params if each.opts[0].startswith("-")]
        assert [flag for flag in flags if f"`{flag}" not in CLI] == []
