"""Real programs, with tests of their own, get the right verdict through `POST /execute`."""

import gzip
import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.needs import shared_file


@pytest.fixture(scope="module")
def problems():
    with gzip.open(shared_file("data/HumanEval.jsonl.gz"), "rt") as lines:
        found = [json.loads(line) for line in lines]
    assert len(found) == 164
    return found


def verdicts(service, problems, solution_of):
    def run(problem):
        ending = f"\n{problem['test']}\ncheck({problem['entry_point']})"
        result = service.execute(problem["prompt"] + solution_of(problem) + ending)
        return result.status, result.exit_code, result.completed, (result.error or {}).get("type")

    with ThreadPoolExecutor(8) as pool:
        return dict(zip((p["task_id"] for p in problems), pool.map(run, problems), strict=True))


def test_every_canonical_solution_passes(service, problems):
    found = verdicts(service, problems, lambda problem: problem["canonical_solution"])
    assert found == dict.fromkeys(found, ("ok", 0, True, None))


def test_every_control_fails(service, problems):
    found = verdicts(service, problems, lambda _: "    raise NotImplementedError")
    assert found == dict.fromkeys(found, ("error", 1, False, "NotImplementedError"))
