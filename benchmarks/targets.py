"""HumanEval, memory, the command line and idle CPU, each against a peer and a target."""

import argparse
import sys
from collections.abc import Mapping
from pathlib import Path

from . import run_main, targets_cli, targets_humaneval, targets_idle, targets_memory
from .stats import figure
from .table import machine, render

_DATA = Path(__file__).parents[2] / "shared" / "data" / "HumanEval.jsonl.gz"
_PARTS = ("humaneval", "memory", "cli", "idle")


def main() -> None:
    options = _options()
    rows: list[list[str]] = []
    notes = ["x is a multiple of the group's first row. Each group has a service of its own."]
    for part in options.only:
        print(f"{part}: measuring", file=sys.stderr)
        lines, legend = _measure(part, options.humaneval, options.quick)
        rows += lines
        notes.append(legend)
    table = render(("", "figure", "x", "target", "met"), rows)
    print(table, "\n".join(notes), machine(), sep="\n\n")


def _measure(part: str, data: Path, quick: bool) -> tuple[list[list[str]], str]:
    if part == "humaneval":
        if not data.exists():
            return [], "HumanEval is left out: name its HumanEval.jsonl.gz with --humaneval."
        seconds = targets_humaneval.seconds(data, *((1, 12) if quick else (5, None)))
        return _rows(seconds, "s", "at most 0.4", 1 / 2.5), targets_humaneval.LEGEND
    if part == "memory":
        mib = targets_memory.mib(*((10, 1) if quick else (100, 10)))
        return _rows(mib, "MiB", "at most 1", 1), targets_memory.LEGEND
    if part == "cli":
        milliseconds = targets_cli.milliseconds(3 if quick else 50)
        return _rows(milliseconds, "ms", "at most 5", 5), targets_cli.LEGEND
    cpu = targets_idle.cpu_seconds(2 if quick else 20)
    return _rows(cpu, "s", "under 0.01", 0.01), targets_idle.LEGEND


def _rows(figures: Mapping[str, float], unit: str, target: str, limit: float) -> list[list[str]]:
    """The first figure is the peer's, and the second is warmgraph's, which the target is for."""
    peer, ours, *_ = figures.values()
    rows = [
        [name, f"{figure(value)} {unit}", figure(value / peer), "", ""]
        for name, value in figures.items()
    ]
    rows[1][3:] = target, "yes" if ours / peer <= limit else "no"
    return rows


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.targets", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=_PARTS, default=_PARTS)
    parser.add_argument(
        "--humaneval",
        type=Path,
        default=_DATA,
        metavar="FILE",
        help="HumanEval.jsonl.gz, from github.com/openai/human-eval; by default in ../shared/data",
    )
    parser.add_argument("--quick", action="store_true", help="small sizes, to see that it works")
    options = parser.parse_args()
    if options.humaneval != _DATA and not options.humaneval.is_file():
        parser.error(f"--humaneval: there is no file {options.humaneval}")
    return options


if __name__ == "__main__":
    run_main(main)
