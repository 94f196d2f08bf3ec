"""The main ratios of `costs`, `compare`, `humaneval` and `memory`, from one short run."""

import argparse
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from .harness.launch import Service, running_service
from .harness.measure import Measurement, measure_in_turns
from .harness.report import figure, machine, percentile, render
from .harness.rows import PEERS, warmgraph_row
from .harness.snippets import WORKLOADS
from .latency.costs import costs_of
from .usage import humaneval, memory

LEGEND = """\
warmgraph is jailed, and called over HTTP. x is its figure divided by the peer's. Lower is better,
except for a rate. Each of the four benchmarks prints its method."""


class Ratio(NamedTuple):
    """One row of the table."""

    what: str
    peer: str
    ours: float
    theirs: float


def main(parser: argparse.ArgumentParser) -> None:
    """Measure each ratio, and print the table."""
    options = _options(parser)
    rounds = 1 if options.quick else options.rounds
    peers = ["fork"]
    notes = [LEGEND, f"The service ran as {options.user or f'uid {os.geteuid()}'}."]
    if obstacle := PEERS["sandlock"].obstacle():
        notes.append(f"sandlock is left out: {obstacle}")
    else:
        peers.append("sandlock")
    with running_service(options.user) as service:
        ratios = list(_cpu(service, rounds))
        for snippet in ("print", "stdlib", "pandas"):
            ratios += _speed(service, snippet, peers, rounds)
        ratios.append(_humaneval(service, options.data, rounds, 12 if options.quick else None))
    ratios.append(_memory(options.user, *((10, 1) if options.quick else (100, 10))))
    rows = [
        [what, peer, *map(figure, (ours, theirs, ours / theirs))]
        for what, peer, ours, theirs in ratios
    ]
    table = render(("", "peer", "warmgraph", "the peer", "x"), rows, text_columns=2)
    print(table, "\n".join(notes), machine(), sep="\n\n")


def _cpu(service: Service, rounds: int) -> Iterator[Ratio]:
    print("CPU time", file=sys.stderr)
    calls, batch, bare = costs_of(service, "print", rounds).values()
    for what, ms in (
        ("all CPU for print(1) under load, ms", calls["all", "ms"]),
        ("the service's CPU for that call, ms", calls["service", "ms"]),
        ("the service's CPU for a batch item, ms", batch["service", "ms"]),
    ):
        yield Ratio(what, "bare fork, all CPU", ms, bare["all", "ms"])


def _speed(service: Service, snippet: str, peers: list[str], rounds: int) -> Iterator[Ratio]:
    rows = {"warmgraph": warmgraph_row(service)} | {name: PEERS[name] for name in peers}
    with ExitStack() as stack:
        ours, bare, *others = (Measurement(row, WORKLOADS[snippet], stack) for row in rows.values())
        measure_in_turns(snippet, [ours, bare], [ours, bare, *others], rounds, 0.6, 0.7)
    ours_ms, bare_ms = (1000 * percentile(each.latencies, 50) for each in (ours, bare))
    yield Ratio(f"{snippet}, p50 ms", bare.row.title, ours_ms, bare_ms)
    for peer in (bare, *others):
        yield Ratio(f"{snippet}, calls/s", peer.row.title, ours.calls_per_s, peer.calls_per_s)


def _humaneval(service: Service, data: Path, rounds: int, limit: int | None) -> Ratio:
    print("HumanEval", file=sys.stderr)
    count, seconds = humaneval.time_programs(service, data, rounds, limit)
    ours, cold = count / seconds[humaneval.BATCH], count / seconds[humaneval.COLD]
    return Ratio("HumanEval in a batch, programs/s", humaneval.COLD, ours, cold)


def _memory(user: str | None, children: int, interpreters: int) -> Ratio:
    print("memory", file=sys.stderr)
    weights = memory.weigh(children, interpreters, user, after_the_snippet=False)
    (peer, theirs), (what, ours) = weights.items()
    return Ratio(f"{what}, MiB", peer, ours, theirs)


def _options(parser: argparse.ArgumentParser) -> argparse.Namespace:
    parser.add_argument("--user", help="as root: the user to run the service as, such as nobody")
    parser.add_argument("--rounds", type=int, default=3, help="each takes about 17 s")
    parser.add_argument("--quick", action="store_true", help="small sizes, to see that it works")
    options = humaneval.parse_with_data(parser)
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    return options
