"""The programs in examples/ reach the right answers, and leave no workspace behind."""

import json
import shutil
import subprocess
import sys

import pytest
from support.needs import CHECKOUT, lacking, shared_file
from support.services import clean_environment


def lines_from(service, example, *arguments):
    before = {each["id"] for each in service.client.workspaces()}
    done = subprocess.run(
        [sys.executable, CHECKOUT / "examples" / example, *arguments],
        env=clean_environment(WARMGRAPH_STATE_DIR=service.state_dir),
        capture_output=True,
        text=True,
    )
    assert (done.returncode, done.stderr) == (0, "")
    assert {each["id"] for each in service.client.workspaces()} <= before
    return done.stdout.splitlines()


def test_agent_recovers_from_its_tools_error_and_answers(service):
    lines = lines_from(service, "agent_loop.py")
    assert any(line.startswith("-> LookupError: no 'bolts'") for line in lines)
    assert lines[-1] == "answer: 150"


def test_search_keeps_the_best_branch_of_each_round(service):
    *rounds, total = lines_from(service, "best_of_n.py")
    scores = [json.loads(line.removeprefix("scores ").partition(", keeping")[0]) for line in rounds]
    assert scores == [[-1, 2, 3, 4], [-1, 5, 6, 4], [-1, 7, 6, 6]]
    assert total == "total: 4240.75"


def test_repository_is_fixed_and_its_diff_has_only_the_edit(service):
    if not shutil.which("git", path="/usr/local/bin:/usr/bin"):
        lacking("git is not installed")
    if not service.http.post("/plan", json={"code": "", "requires": ["Loopback"]}).is_success:
        lacking("the jail has no namespaces")
    lines = lines_from(service, "fix_a_repository.py")
    assert lines[:4] == [
        *("tests: FAILED (failures=1)", "tests: OK", "server: 12"),
        "diff --git a/shop.py b/shop.py",
    ]
    assert lines[4].endswith(" 100755")
    assert [line for line in lines[7:] if line.startswith(("+", "-", "diff"))] == [
        "-    return sum(prices[1:])",
        "+    return sum(prices)",
    ]


@pytest.mark.slow
def test_canonical_solutions_all_pass(service):
    data = shared_file("data/HumanEval.jsonl.gz")
    assert lines_from(service, "grade_humaneval.py", data) == ["164 of 164 passed"]


def test_wrong_solution_and_one_that_exits_early_fail(service, tmp_path):
    bodies = ["return number % 1", "return 0", "raise SystemExit(0)"]
    samples = [{"task_id": "HumanEval/2", "completion": f"    {body}"} for body in bodies]
    (tmp_path / "samples").write_text("\n".join(map(json.dumps, samples)))
    data = shared_file("data/HumanEval.jsonl.gz")
    assert lines_from(service, "grade_humaneval.py", data, tmp_path / "samples") == [
        "HumanEval/2: error",
        "HumanEval/2: left early",
        "1 of 3 passed",
    ]
