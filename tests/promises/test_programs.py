"""The Python programs in the manual of an earlier release still run, unchanged."""

import runpy
import tomllib
from pathlib import Path

import pytest
from support.answers import add_turtle
from support.models import Scripted
from support.rungs import install
from support.services import RunningService

PROGRAMS = tomllib.loads(Path(__file__).with_name("programs-1.toml").read_text())
RUNG = PROGRAMS.pop("rungs-1")
AGENT = PROGRAMS.pop("smolagents-1")
SKILL = "---\nname: word-count\ndescription: Counts the words in a text.\n---\n"


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    """A service with the skill and the rung that the manual has its reader install."""
    skill = tmp_path_factory.mktemp("skill")
    (skill / "SKILL.md").write_text(SKILL)
    (skill / "count.py").write_text("import sys; print(len(sys.stdin.read().split()))")
    site = tmp_path_factory.mktemp("site")
    env = install(site, "plain_rung", RUNG["code"], "plain = plain_rung:PlainSandbox")
    with RunningService("--skills", skill, "--allow-unconfined", env=env) as running:
        yield running


@pytest.fixture
def run(service, monkeypatch, capsys, tmp_path):
    """Run a program as the main module, and return what it printed."""
    monkeypatch.setenv("WARMGRAPH_STATE_DIR", str(service.state_dir))

    def run(program):
        (tmp_path / "program.py").write_text(program["code"])
        runpy.run_path(str(tmp_path / "program.py"), run_name="__main__")
        return capsys.readouterr().out

    return run


@pytest.mark.slow
@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_runs(run, name):
    """All but the README's check their own results."""
    assert run(PROGRAMS[name]) == PROGRAMS[name].get("prints", "")


def test_the_rung_runs_code(service):
    add_turtle(service, RUNG["turtle"])
    result = service.execute("import csv; print(1)", policy="anywhere", rung="plain")
    assert (result.status, result.stdout) == ("ok", "1\n")


def test_the_agent_gets_its_answer(run, monkeypatch):
    model = Scripted("total = sum(price(k) * n for k, n in order.items())", "final_answer(total)")
    monkeypatch.setattr("smolagents.InferenceClientModel", lambda: model)
    assert run(AGENT).splitlines()[-1] == "150"
