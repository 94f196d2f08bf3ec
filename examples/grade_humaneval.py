"""Grades solutions to HumanEval in one batch. It needs a running service: `warmgraph serve`.

The data is HumanEval.jsonl.gz, from github.com/openai/human-eval.
"""

import argparse
import gzip
import json
import sys
from collections import Counter
from typing import Any

from warmgraph.client import Client, RefusedItem, Result, WarmgraphError


def read(path: str) -> list[dict[str, Any]]:
    """Return the records of a JSON Lines file, which may be gzipped."""
    with (gzip.open if path.endswith(".gz") else open)(path, "rt", encoding="utf-8-sig") as lines:
        return [json.loads(line) for line in lines if line.strip()]


def program(problem: dict[str, Any], completion: str) -> str:
    """Return a script that runs a problem's tests on a solution."""
    return f"{problem['prompt']}{completion}\n{problem['test']}\ncheck({problem['entry_point']})"


def verdict(outcome: Result | RefusedItem) -> str:
    """Return "passed", "left early", or the status of a run that failed."""
    if outcome.ok:  # a solution that calls sys.exit(0) is ok too, but has passed no test
        return "passed" if outcome.completed else "left early"
    return outcome.status


def main() -> None:
    """Grade the samples, and print those that did not pass."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("problems", help="the path of HumanEval.jsonl.gz")
    parser.add_argument(
        "samples",
        nargs="?",
        help="JSON Lines with task_id and completion; by default, the canonical solutions",
    )
    parser.add_argument("--policy", help='such as "light"')
    options = parser.parse_args()
    problems = {each["task_id"]: each for each in read(options.problems)}
    if options.samples:
        samples = [(each["task_id"], each["completion"]) for each in read(options.samples)]
    else:
        samples = [(id, each["canonical_solution"]) for id, each in problems.items()]

    with Client() as wg:
        programs = (program(problems[id], completion) for id, completion in samples)
        outcomes = wg.map(programs, timeout_s=10, policy=options.policy)
    verdicts = [verdict(each) for each in outcomes]
    if options.policy:
        print(dict(Counter(each.rung for each in outcomes if isinstance(each, Result))))
    for (id, _), found in zip(samples, verdicts, strict=True):
        if found != "passed":
            print(f"{id}: {found}")
    print(f"{verdicts.count('passed')} of {len(samples)} passed")


if __name__ == "__main__":
    try:
        main()
    except (WarmgraphError, OSError) as failure:
        sys.exit(str(failure))
