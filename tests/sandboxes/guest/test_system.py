"""A guest finds the system that programs expect: tables, headers, tools' configuration, devices."""

import json
import shutil
from pathlib import Path

import pytest
from support.jails import JAILS, Mode, in_modes
from support.needs import lacking, slow_unless
from warmgraph.sandboxes.guest.system.surroundings import public_parts

CASES = json.loads((Path(__file__).parents[1] / "programs/system.json").read_text())
TOOLS = {"java-hello": "javac", "gcc-hello": "gcc", "gxx": "g++"}


@in_modes([*JAILS[:2], Mode("auto", abi=5)])
@pytest.mark.parametrize(
    "case",
    [pytest.param(c, id=c["name"], marks=slow_unless(c["name"] not in TOOLS)) for c in CASES],
)
def test_the_system_is_as_programs_expect(jailed, case):
    if (tool := TOOLS.get(case["name"])) and not shutil.which(tool):
        lacking(f"{tool} is not installed")
    assert jailed.output(case["calls"][0], timeout_s=120) == case["expect_stdout"]


def test_only_what_any_user_may_read_of_a_tools_configuration_is_shown(tmp_path):
    for name in ("open/a", "mixed/b", "mixed/password", "closed/c"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    for path in (tmp_path, *tmp_path.rglob("*")):
        path.chmod(0o700 if path.name in ("password", "closed") else 0o755)
    assert sorted(public_parts(str(tmp_path))) == [f"{tmp_path}/mixed/b", f"{tmp_path}/open"]
