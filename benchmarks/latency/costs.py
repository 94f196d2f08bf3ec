"""Where a call's CPU time and page faults go under load, beside those of a bare fork."""

import argparse
from collections import defaultdict
from collections.abc import Callable, Collection
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil

from ..harness.launch import Service, running_service
from ..harness.measure import Measurement
from ..harness.parents import Parents
from ..harness.report import figure, machine, render
from ..harness.rows import BATCH_ITEMS, CLIENTS, PEERS, batch_row, warmgraph_row
from ..harness.snippets import WORKLOADS

LEGEND = f"""\
Each figure is for one call, with {CLIENTS} clients and no pause (the bare fork has a loop a core).
warden: the cell, and the watch over the run. parent: the fork. child: its jail, snippet and end.
all: the busy time of every core, and so the clients' and the kernel's own threads' too.
One client sends batches of {BATCH_ITEMS}. x: as a multiple of the bare fork's `all`."""
_PARTS = ("service", "warden", "parent", "child", "all")
_ROUND_S = 1.0

Tally = dict[tuple[int, str, str], float]
"""So far, by process and part: "ms" of CPU, and page "faults"."""
Costs = dict[tuple[str, str], float]
"""For one call, by part and unit."""


def main(parser: argparse.ArgumentParser) -> None:
    """Load warmgraph and a bare fork in turns, and print what a call costs each process."""
    options = _options(parser)
    lines: list[list[str]] = []
    for snippet in options.snippets:
        with running_service(options.user) as service:
            rows = costs_of(service, snippet, options.rounds)
        *_, bare = rows.values()
        for title, costs in rows.items():
            amounts = [costs[part, "ms"] for part in _PARTS] + [costs["child", "faults"]]
            amounts += [costs[part, "ms"] / bare["all", "ms"] for part in ("service", "all")]
            lines.append([snippet, title, *(figure(each) if each else "" for each in amounts)])
    times = [f"{part} ms" for part in _PARTS]
    header = ("snippet", "row", *times, "child's faults", "service x", "all x")
    print(render(header, lines, text_columns=2), LEGEND, machine(), sep="\n\n")


def costs_of(service: Service, snippet: str, rounds: int) -> dict[str, Costs]:
    """Return the costs of a call, a batch's item and a bare fork, in that order, by title."""
    with ExitStack() as stack:
        tallies = {
            Measurement(row, WORKLOADS[snippet], stack): _of_service(service)
            for row in (warmgraph_row(service), batch_row(service))
        }
        others = set(psutil.Process().children())
        bare = Measurement(PEERS["fork"], WORKLOADS[snippet], stack)
        tallies[bare] = _of_bare_forks(set(psutil.Process().children()) - others)
        return {each.row.title: costs for each, costs in _measure(tallies, rounds).items()}


def _measure(
    tallies: dict[Measurement, Callable[[], Tally]], rounds: int
) -> dict[Measurement, Costs]:
    """Return each row's cost for one call, by part and unit."""
    spent = {measurement: defaultdict[tuple[str, str], float](float) for measurement in tallies}
    for done in range(1, rounds + 1):
        for measurement, tally in tallies.items():
            before = tally()
            measurement.load(done * _ROUND_S)
            for key, amount in tally().items():
                spent[measurement][key[1:]] += amount - before.get(key, 0)
    for measurement, costs in spent.items():
        costs.update({key: amount / measurement.loaded_calls for key, amount in costs.items()})
    return dict(spent)


def _of_service(service: Service) -> Callable[[], Tally]:
    """Return a function that tallies the service's processes, each as the part that it is."""

    def tally() -> Tally:
        parents = {pid for pids in Parents(service).live().values() for pid in pids}
        front = psutil.Process(service.pid)
        parts = {front: "service"}
        for process in front.children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                if process.pid in parents:
                    parts[process] = "parent"
                elif process.ppid() not in parents:  # a child counts once it has been reaped
                    parts[process] = "warden"
        return _tally(parts)

    return tally


def _of_bare_forks(loops: Collection[psutil.Process]) -> Callable[[], Tally]:
    return lambda: _tally(dict.fromkeys(loops, "parent"))


def _tally(parts: dict[psutil.Process, str]) -> Tally:
    """Return the CPU time and page faults so far of each process, and of the whole machine."""
    cores = psutil.cpu_times()
    busy_s = cores.user + cores.nice + cores.system + cores.irq + cores.softirq
    tally: Tally = {(0, "all", "ms"): 1000 * busy_s}
    for process, part in parts.items():
        with suppress(psutil.NoSuchProcess, OSError):
            pid, times = process.pid, process.cpu_times()
            tally[pid, part, "ms"] = 1000 * (times.user + times.system)
            if part == "parent":
                tally[pid, "child", "ms"] = 1000 * (times.children_user + times.children_system)
                stat = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
                tally[pid, "child", "faults"] = int(stat[8])
    return tally


def _options(parser: argparse.ArgumentParser) -> argparse.Namespace:
    parser.add_argument("--snippets", nargs="+", choices=WORKLOADS, default=["print", "pandas"])
    parser.add_argument("--rounds", type=int, default=6, help="each takes 3 s a snippet")
    parser.add_argument("--user", help="as root: the user to run the service as, such as nobody")
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    return options
