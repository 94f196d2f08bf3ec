"""Best-of-n search: try each candidate step in a branch of its own, and go on from the best.

The steps clean a column of prices. They are listed here, where a model would propose them. Each
changes the data in place, and one destroys it, which costs nothing but its branch.
It needs a running service: `warmgraph serve`.
"""

import sys
from concurrent.futures import ThreadPoolExecutor

from warmgraph.client import Client, WarmgraphError, Workspace

START = """
rows = ["$4.50", "$12", "$7.25", "1,200", "3,000", "9 USD", "8"]

def score():
    return sum(row.replace(".", "", 1).isdigit() for row in rows)
"""
CANDIDATES = [
    "rows.clear(); rows[0]",
    "rows[:] = [row.removesuffix(' USD') for row in rows]",
    "rows[:] = [row.replace(',', '') for row in rows]",
    "rows[:] = [row.lstrip('$') for row in rows]",
]
ROUNDS = 3


def attempt(branch: Workspace, step: str) -> int:
    """Run a step in a branch, and return its score, or -1 if it failed."""
    result = branch.execute(f"{step}\nFINAL_VAR('score', score())", timeout_s=10)
    return result.vars.get("score", -1)


def main() -> None:
    """Branch the best workspace so far for each candidate, round after round."""
    with Client() as wg, ThreadPoolExecutor() as pool:
        best = wg.workspace()
        try:
            best.execute(START)
            for _ in range(ROUNDS):
                with best as parent, parent.branch(len(CANDIDATES)) as branches:
                    scores = list(pool.map(attempt, branches, CANDIDATES))
                    winner = scores.index(max(scores))
                    best = branches.pop(winner)  # the others end with this block
                print(f"scores {scores}, keeping: {CANDIDATES[winner]}")
            print("total:", best.execute("sum(map(float, rows))").result)
        finally:
            best.close()


if __name__ == "__main__":
    try:
        main()
    except WarmgraphError as refusal:
        sys.exit(str(refusal))
