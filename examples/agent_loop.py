"""An agent loop: a policy writes code, a workspace runs it, and the policy reads what happened.

No model is asked. `scripted_policy` stands in for one; replace it with a call to yours.
It needs a running service: `warmgraph serve`.
"""

import sys

from warmgraph.client import Client, WarmgraphError

TASK = "What do 3 bolts and 2 nuts cost, in cents?"
MOST_STEPS = 5
CATALOGUE = {"bolt": 40, "nut": 15}  # stays in this process, as a key or a database would


def price(item: str) -> int:
    """Return an item's price in cents. The jailed code calls this tool by name; it runs here."""
    if item not in CATALOGUE:
        raise LookupError(f"no {item!r} in the catalogue, which has {sorted(CATALOGUE)}")
    return CATALOGUE[item]


def scripted_policy(history: list[str]) -> str:
    """Return the next step's code, given the task and all code and output so far."""
    if history[-1] == TASK:
        return "order = {'bolts': 3, 'nuts': 2}\nprint({item: price(item) for item in order})"
    if "LookupError" in history[-1]:
        return "prices = {item: price(item.removesuffix('s')) for item in order}\nprint(prices)"
    return "FINAL_VAR('answer', sum(prices[item] * count for item, count in order.items()))"


def main() -> None:
    """Run steps in one workspace until one gives an answer."""
    history = [TASK]
    print(TASK)
    with Client() as wg, wg.workspace() as workspace:
        for step in range(1, MOST_STEPS + 1):
            code = scripted_policy(history)
            print(f"\n# step {step}\n{code}")
            result = workspace.execute(code, callbacks={"price": price}, timeout_s=10)
            if "answer" in result.vars:
                return print(f"\nanswer: {result.vars['answer']}")
            seen = result.stdout
            if result.error:
                seen += f"{result.error['type']}: {result.error['message']}"
            print(f"-> {seen.strip()}")
            history += code, seen
    sys.exit(f"No answer in {MOST_STEPS} steps.")


if __name__ == "__main__":
    try:
        main()
    except WarmgraphError as refusal:
        sys.exit(str(refusal))
