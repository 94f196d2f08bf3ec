"""Real programs, with tests of their own, get the right verdict through `POST /execute`."""

import gzip
import json
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.needs import NEEDS_WASM, shared_file
from support.rungs import require


@pytest.fixture(scope="module")
def problems():
    with gzip.open(shared_file("data/HumanEval.jsonl.gz"), "rt") as lines:
        found = [json.loads(line) for line in lines]
    assert len(found) == 164
    return found


@pytest.fixture(params=["default", pytest.param("light", marks=NEEDS_WASM)])
def verdicts(request, service, problems):
    """Gives each problem's verdict, and which of the policy's own rungs had a share."""
    expected = {"default": {"forkserver"}, "light": {"monty", "wasm"}}[request.param]
    require(service, *expected)
    rungs = Counter()

    def run(problem, solution_of):
        ending = f"\n{problem['test']}\ncheck({problem['entry_point']})"
        code = problem["prompt"] + solution_of(problem) + ending
        result = service.execute(code, policy=request.param)
        rungs.update([result.rung])
        return result.status, result.exit_code, result.completed, (result.error or {}).get("type")

    def of(solution_of):
        with ThreadPoolExecutor(8) as pool:
            found = pool.map(run, problems, [solution_of] * len(problems))
            return dict(zip((p["task_id"] for p in problems), found, strict=True)), set(
                rungs
            ) & expected

    return of


def test_every_canonical_solution_passes(verdicts, request):
    found, rungs = verdicts(lambda problem: problem["canonical_solution"])
    assert len(rungs) == (2 if "light" in request.node.name else 1)
    assert found == dict.fromkeys(found, ("ok", 0, True, None))


def test_every_control_fails(verdicts):
    found, _ = verdicts(lambda _: "    raise NotImplementedError")
    assert found == dict.fromkeys(found, ("error", 1, False, "NotImplementedError"))
