"""Latency and throughput of warmgraph beside a bare fork and other ways of running a snippet.

The rows take turns in short rounds, so that a drift in the machine's speed falls on all alike.
Every row has one BLAS thread and compiled bytecode, and every answer is checked.
"""

import argparse
import sys
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path

from ..harness.launch import running_service
from ..harness.measure import PAUSE_S, Measurement, measure_in_turns
from ..harness.report import figure, machine, percentile, render
from ..harness.rows import CLIENTS, PEERS, Row, warmgraph_row
from ..harness.snippets import WORKLOADS

YARDSTICK = "fork"
CHARTED = "pandas"
WITH_EVERY_ROW = ("stdlib", "pandas")  # The others get two rows, to keep a default run short.
HEADER = ("snippet", "row", "p50 ms", "p99 ms", "n", "calls/s", "p50 x", "p99 x", "calls/s x")
LEGEND = f"""\
p50, p99: n calls from one client, {PAUSE_S * 1000:.0f} ms apart. Below n = 100, p99 is the slowest.
calls/s: {CLIENTS} clients with no pause. The bare fork and sandlock have one loop a core;
  each other peer has a server, kernel or process for each client.
x: as a multiple of the bare fork's.
warmgraph: default policy, every reply warm and from the forkserver rung. It is called through a
  minimal keep-alive HTTP client, since the load generator shares the service's cores.
A reused kernel keeps its state between calls. Every other row starts each call clean.
filtered is pandas after warnings.filterwarnings("ignore").
linalg and merge are held out from tuning.
In mixed, each client runs {len(WORKLOADS["mixed"])} pandas snippets in rotation."""


def main(parser: argparse.ArgumentParser) -> None:
    """Measure each snippet on each row, and print the table."""
    options = _options(parser)
    rounds, paced_s, loaded_s = (1, 0.5, 0.3) if options.quick else (options.rounds, 1.2, 0.8)
    wanted = {snippet: _row_names(snippet, options.rows) for snippet in options.snippets}
    rows, notes = _peers({name for names in wanted.values() for name in names})
    lines: list[list[str]] = []
    charted: dict[str, float] = {}
    with ExitStack() as stack:
        if any("warmgraph" in names for names in wanted.values()):
            rows = {"warmgraph": warmgraph_row(stack.enter_context(running_service())), **rows}
        for snippet, names in wanted.items():
            chosen = {name: row for name, row in rows.items() if name in names}
            measured = _measure(chosen, snippet, rounds, paced_s, loaded_s)
            lines += [_line(snippet, each, measured[YARDSTICK]) for each in measured.values()]
            if snippet == CHARTED:
                charted = {each.row.title: _figures(each)[0] for each in measured.values()}
    legend = "\n".join([LEGEND, *notes])
    print(render(HEADER, lines, text_columns=2), legend, machine(), sep="\n\n")
    if options.chart:
        # Not sooner: numpy and its threads have no place in the process that does the timing.
        from .chart import draw

        draw(charted, f"One {CHARTED} snippet: median ms, log scale", options.chart)


def _row_names(snippet: str, asked: Sequence[str] | None) -> set[str]:
    """Return the rows to measure for a snippet. The bare fork is always among them."""
    default = ["warmgraph", *PEERS] if snippet in WITH_EVERY_ROW else ["warmgraph"]
    return {YARDSTICK, *(asked or default)}


def _peers(names: set[str]) -> tuple[dict[str, Row], list[str]]:
    """Return the peers that work here, and legend lines on how each is used or why it is not."""
    rows: dict[str, Row] = {}
    notes: list[str] = []
    for name, row in PEERS.items():
        if name not in names:
            continue
        if obstacle := row.obstacle():
            notes.append(f"{name} is left out: {obstacle}")
            continue
        rows[name] = row
        if row.usage:
            notes.append(row.usage)
    return rows, notes


def _measure(
    rows: Mapping[str, Row], snippet: str, rounds: int, paced_s: float, loaded_s: float
) -> dict[str, Measurement]:
    with ExitStack() as stack:
        print(f"{snippet}: starting {len(rows)} rows", file=sys.stderr)
        measured = {name: Measurement(row, WORKLOADS[snippet], stack) for name, row in rows.items()}
        order = list(measured.values())
        measure_in_turns(snippet, order, order, rounds, paced_s, loaded_s)
    return measured


def _line(snippet: str, measurement: Measurement, yardstick: Measurement) -> list[str]:
    """Return a measurement's line of the table, with its ratios to the yardstick."""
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
    """Return p50 and p99 in milliseconds, and calls a second."""
    p50, p99 = (1000 * percentile(measurement.latencies, percent) for percent in (50, 99))
    return p50, p99, measurement.calls_per_s


def _options(parser: argparse.ArgumentParser) -> argparse.Namespace:
    rows = ["warmgraph", *PEERS]
    parser.add_argument(
        "--rows",
        nargs="+",
        choices=rows,
        help=f"by default, all for {' and '.join(WITH_EVERY_ROW)}, and warmgraph for the other "
        "snippets; the bare fork is always measured",
    )
    parser.add_argument(
        "--snippets",
        nargs="+",
        choices=WORKLOADS,
        default=[*WITH_EVERY_ROW, "filtered", "linalg", "merge"],
    )
    parser.add_argument("--chart", type=Path, metavar="FILE.svg", help=f"draw p50 for {CHARTED}")
    parser.add_argument("--rounds", type=int, default=4, help="each takes 2 s a row and snippet")
    parser.add_argument(
        "--quick", action="store_true", help="one short round, to see that it works"
    )
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    if options.chart and CHARTED not in options.snippets:
        parser.error(f"--chart needs {CHARTED} among --snippets")
    if options.chart and (options.chart.suffix != ".svg" or not options.chart.parent.is_dir()):
        parser.error("--chart takes a name that ends in .svg, in a folder that exists")
    return options
