"""Waking a paused workspace beside starting a Jupyter kernel, and what paused workspaces hold."""

import argparse
import time
from concurrent.futures import ThreadPoolExecutor

from .. import BenchmarkError
from ..harness.census import memory_bytes
from ..harness.launch import Service, execute, fair_environment, running_service
from ..harness.light_client import LightClient
from ..harness.measure import PAUSE_S
from ..harness.report import machine, ratio_rows, render
from ..harness.turns import in_turns
from ..peers import jupyter
from .agents import COUNT, workspace_calls

_FRAME = "import pandas; frame = pandas.DataFrame({'n': range(1000)}); frame.to_csv('frame.csv')"
_TOTAL = "print(frame.n.sum())"
_SETTLE_S = 5.5  # the service gives freed memory back every 5 s
_AT_ONCE = 3

LEGEND = f"""\
Times are medians. The rows of a group take turns, {PAUSE_S * 1000:.0f} ms apart.
x is a multiple of the group's first row.
The workspace holds a DataFrame of 1,000 rows and its CSV file, and is timed until its first call
has answered. The kernel is timed until it has run `pass`, and imports no pandas.
Calls run `{COUNT}`, while the workspace's files are being saved.
Memory is the resident size of the service's process. Each paused workspace has had one call."""


def main(parser: argparse.ArgumentParser) -> None:
    """Measure the groups that are asked for, and print the table."""
    parser.add_argument("--only", choices=("times", "memory"), help="default: both")
    parser.add_argument("--paused", type=int, default=1000, help="how many workspaces to pause")
    parser.add_argument("--rounds", type=int, default=10, help="how many kernels to start")
    options = parser.parse_args()
    rows = []
    if options.only != "memory":
        with running_service() as service:
            rows += ratio_rows(_waking(service, options.rounds), "ms")
            rows += ratio_rows(workspace_calls(service, options.rounds * 20), "ms")
    if options.only != "times":
        with running_service() as service:
            rows += ratio_rows(_memory(service, options.paused), "MB")
    print(render(("", "figure", "x"), rows), LEGEND, machine(), sep="\n\n")


def _waking(service: Service, rounds: int) -> dict[str, float]:
    """Return the median ms until a woken workspace, and a new kernel, has answered."""

    def wake() -> list[float]:
        _pause(client, at)
        time.sleep(PAUSE_S)
        began = time.perf_counter()
        reply = execute(client, _TOTAL, at)
        took = time.perf_counter() - began
        if reply["stdout"] != "499500\n" or reply["dropped"]:
            raise BenchmarkError(f"The workspace woke with other state: {reply}")
        return [took]

    def start_kernel() -> list[float]:
        began = time.perf_counter()
        with jupyter.kernel(fair_environment()) as kernel:
            kernel("pass")
            return [time.perf_counter() - began]

    with service.connect() as client:
        at = _open(client, _FRAME, imports=["pandas"])
        timers = {"wake a pandas workspace": wake, "start a Jupyter kernel": start_kernel}
        return in_turns(rounds, timers)


def _memory(service: Service, count: int) -> dict[str, float]:
    """Return the service's MB with no workspace, and with `count` paused ones."""

    def add_paused(_: int) -> str:
        with service.connect() as client:
            _pause(client, at := _open(client, "n = 0"))
            return at

    with ThreadPoolExecutor(_AT_ONCE) as pool, service.connect() as client:
        for at in pool.map(add_paused, range(10)):  # so that first uses count on both sides
            client.delete(at)
        time.sleep(_SETTLE_S)
        before = memory_bytes(service)
        paused = list(pool.map(add_paused, range(count)))
    time.sleep(_SETTLE_S)
    after = memory_bytes(service)
    with service.connect() as client:
        if execute(client, COUNT, paused[0])["stdout"] != "1\n":
            raise BenchmarkError("A paused workspace lost its state.")
    return {"service, no workspace": before / 1e6, f"service, {count:,} paused": after / 1e6}


def _open(client: LightClient, code: str, **fields: object) -> str:
    """Open a workspace, run `code` in it, and return its path."""
    execute(client, code, at := f"/workspaces/{client.post('/workspaces', fields).body['id']}")
    return at


def _pause(client: LightClient, at: str) -> None:
    if (reply := client.post(f"{at}/pause", {})).status != 200:
        raise BenchmarkError(f"The workspace did not pause: {reply.body}")
