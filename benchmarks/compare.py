"""Latency and throughput of warmgraph beside a bare fork and other ways of running a snippet.

The rows take turns in short rounds, so that a drift in the machine's speed falls on all alike.
Every row has one BLAS thread and compiled bytecode, and every answer is checked.
"""

import argparse
import sys
from collections.abc import Mapping
from contextlib import ExitStack

from . import BenchmarkError
from .launch import running_service
from .measure import PAUSE_S, Measurement
from .rows import CLIENTS, PEERS, Row, warmgraph_row
from .snippets import SNIPPETS
from .stats import figure, percentile
from .table import machine, render

YARDSTICK = "fork"
HEADER = ("snippet", "row", "p50 ms", "p99 ms", "n", "calls/s", "p50 x", "p99 x", "calls/s x")
LEGEND = f"""\
p50, p99: n calls from one client, {PAUSE_S * 1000:.0f} ms apart. Below n = 100, p99 is the slowest.
calls/s: {CLIENTS} clients with no pause. The bare fork has one loop a core; each other peer has a
  server or kernel for each client.
x: as a multiple of the bare fork's.
warmgraph: default policy, every reply warm and from the forkserver rung. It is called through a
  minimal keep-alive HTTP client, since the load generator shares the service's cores.
A reused kernel keeps its state between calls. Every other row starts each call clean."""


def main() -> None:
    options = _options()
    rounds, paced_s, loaded_s = (1, 0.5, 0.3) if options.quick else (options.rounds, 1.2, 0.8)
    lines: list[list[str]] = []
    with ExitStack() as stack:
        rows = {name: row for name, row in PEERS.items() if name in {YARDSTICK, *options.rows}}
        if "warmgraph" in options.rows:
            rows = {"warmgraph": warmgraph_row(stack.enter_context(running_service())), **rows}
        for snippet in options.snippets:
            measured = _measure(rows, snippet, rounds, paced_s, loaded_s)
            lines += [_line(snippet, each, measured[YARDSTICK]) for each in measured.values()]
    print(render(HEADER, lines, text_columns=2), LEGEND, machine(), sep="\n\n")


def _measure(
    rows: Mapping[str, Row], snippet: str, rounds: int, paced_s: float, loaded_s: float
) -> dict[str, Measurement]:
    with ExitStack() as stack:
        print(f"{snippet}: starting {len(rows)} rows", file=sys.stderr)
        measured = {name: Measurement(row, SNIPPETS[snippet], stack) for name, row in rows.items()}
        order = list(measured.values())
        for done in range(1, rounds + 1):
            print(f"{snippet}: round {done} of {rounds}", file=sys.stderr)
            for measurement in order:
                measurement.pace(done * paced_s)
            for measurement in order:
                measurement.load(done * loaded_s)
            order.reverse()  # so that no row always follows the same one
    return measured


def _line(snippet: str, measurement: Measurement, yardstick: Measurement) -> list[str]:
    own, bare = _figures(measurement), _figures(yardstick)
    p50, p99, rate = map(figure, own)
    ratios = [figure(mine / theirs) for mine, theirs in zip(own, bare, strict=True)]
    return [
        snippet,
        measurement.row.title,
        p50,
        p99,
        str(len(measurement.latencies)),
        rate,
        *ratios,
    ]


def _figures(measurement: Measurement) -> tuple[float, float, float]:
    p50, p99 = (1000 * percentile(measurement.latencies, percent) for percent in (50, 99))
    return p50, p99, measurement.calls_per_s


def _options() -> argparse.Namespace:
    rows = ["warmgraph", *PEERS]
    parser = argparse.ArgumentParser(prog="python -m benchmarks.compare", description=__doc__)
    parser.add_argument(
        "--rows", nargs="+", choices=rows, default=rows, help="the bare fork is always measured"
    )
    parser.add_argument("--snippets", nargs="+", choices=SNIPPETS, default=["stdlib", "pandas"])
    parser.add_argument("--rounds", type=int, default=5, help="each takes 2 s a row and snippet")
    parser.add_argument(
        "--quick", action="store_true", help="one short round, to see that it works"
    )
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    return options


if __name__ == "__main__":
    try:
        main()
    except BenchmarkError as error:
        sys.exit(str(error))
