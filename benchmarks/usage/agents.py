"""What agents use: workspace calls, callbacks and branches, each beside a peer in the same run."""

import argparse
import time

from .. import BenchmarkError
from ..harness.census import guests_pss
from ..harness.launch import Service, execute, fair_environment, running_service
from ..harness.light_client import LightClient
from ..harness.measure import PAUSE_S
from ..harness.report import machine, ratio_rows, render
from ..harness.rows import PEERS
from ..harness.snippets import Snippet
from ..harness.turns import Timer, in_turns, timed
from ..peers import jupyter

_ARRAY = "import numpy; data = numpy.ones(25_000_000)"
COUNT = "n += 1; print(n)"
_BURST = 50
_CALLBACKS = """
import time
took = []
for number in range({burst}):
    began = time.perf_counter()
    answer = {call}(number)
    took.append(time.perf_counter() - began)
    assert answer == number
FINAL_VAR("took", took)
"""
_BRANCHES = 50

LEGEND = f"""\
Times are medians. The rows of a group take turns, {PAUSE_S * 1000:.0f} ms apart.
x is a multiple of the group's first row.
Calls run `{COUNT}`. Callbacks are timed in the guest, and they and /healthz come in bursts
of {_BURST}. Each branch follows a change, so the workspace is frozen anew, and it is timed
until it is ready for a call. Memory is the PSS of all the service's guests, beyond what it was with
numpy warm and no workspace, after each branch has read the whole array."""


def main(parser: argparse.ArgumentParser) -> None:
    """Measure each group, and print the table."""
    parser.add_argument("--quick", action="store_true", help="a few rounds, to see that it works")
    rounds = 3 if parser.parse_args().quick else 200
    with running_service(helpers=f"{__package__}.agents_helpers") as service:
        rows = [
            *ratio_rows(workspace_calls(service, rounds), "ms"),
            *ratio_rows(_callbacks(service, max(rounds // 5, 1)), "ms"),
            *ratio_rows(branching_200_mb(service, max(rounds // 10, 1)), "ms"),
        ]
    with running_service() as service:
        rows += ratio_rows(_memory(service), "MB")
    print(render(("", "figure", "x"), rows), LEGEND, machine(), sep="\n\n")


def workspace_calls(service: Service, rounds: int) -> dict[str, float]:
    """Return the median ms of a call to a workspace, and to a Jupyter kernel."""
    with service.connect() as client, jupyter.kernel(fair_environment()) as kernel:
        at = open_workspace(client, "n = 0")
        kernel("n = 0")
        medians = in_turns(
            rounds,
            {
                "call, reused Jupyter kernel": timed(lambda: kernel(COUNT)),
                "call, workspace": timed(lambda: execute(client, COUNT, at)),
            },
        )
        if {kernel(COUNT), execute(client, COUNT, at)["stdout"]} != {f"{rounds + 2}\n"}:
            raise BenchmarkError("A call was lost, or its state was.")
        return medians


def _callbacks(service: Service, rounds: int) -> dict[str, float]:
    """Return the median ms of a callback's round trip, and of `GET /healthz`."""

    def helper(call: str) -> Timer:
        code, name = _CALLBACKS.format(burst=_BURST, call=call), call.split()[-1]
        return lambda: execute(client, code, at, callbacks=[name])["vars"]["took"]

    with service.connect() as client:
        at = open_workspace(client, "")
        return in_turns(
            rounds,
            {
                "GET /healthz": timed(lambda: client.get("/healthz"), _BURST),
                "callback, plain helper": helper("echo"),
                "callback, async helper": helper("await echo_later"),
            },
        )


def branching_200_mb(service: Service, rounds: int) -> dict[str, float]:
    """Return the median ms to branch a workspace that holds 200 MB, and to fork as much."""

    def timer() -> list[float]:
        at = open_workspace(client, _ARRAY)
        time.sleep(PAUSE_S)
        began = time.perf_counter()
        (new,) = branch(client, at, 1)
        took = time.perf_counter() - began
        _check_array(client, new)
        point = client.get(new).body["snapshot"]
        for path in (new, at, f"/snapshots/{point}"):
            client.delete(path)
        time.sleep(10 * PAUSE_S)  # while their memory is freed
        return [took]

    holder = Snippet(code="", preload=(_ARRAY,), output="")
    with service.connect() as client, PEERS["fork"].open(holder) as fork:
        return in_turns(
            rounds,
            {
                "bare fork, 200 MB array": lambda: [seconds for seconds, _ in fork(0)],
                "branch, 200 MB array": timer,
            },
        )


def _memory(service: Service) -> dict[str, float]:
    """Return the MB that one such workspace takes, alone and with its branches."""
    with service.connect() as client:
        execute(client, "import numpy")
        idle = guests_pss(service)
        at = open_workspace(client, _ARRAY)
        alone = guests_pss(service) - idle
        for each in branch(client, at, _BRANCHES):
            _check_array(client, each)
        return {
            "memory, one such workspace": alone / 1e6,
            f"memory, with {_BRANCHES} branches": (guests_pss(service) - idle) / 1e6,
        }


def open_workspace(client: LightClient, code: str) -> str:
    """Open a workspace, run `code` in it, and return its path."""
    reply = client.post("/workspaces", {"imports": ["numpy"] if "numpy" in code else []}).body
    execute(client, code, at := f"/workspaces/{reply['id']}")
    return at


def branch(client: LightClient, at: str, count: int) -> list[str]:
    """Branch a workspace, and return the paths of the branches."""
    status, _, reply = client.post(f"{at}/branch", {"count": count})
    if status != 200:
        raise BenchmarkError(f"The workspace did not branch: {reply}")
    return [f"/workspaces/{each['id']}" for each in reply["workspaces"]]


def _check_array(client: LightClient, at: str) -> None:
    execute(client, "assert data.sum() == 25_000_000", at)
