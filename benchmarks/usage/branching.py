"""Branching a workspace that holds much memory or many files, beside a fork and few files."""

import argparse
import time

from .. import BenchmarkError
from ..harness.launch import Service, execute, running_service
from ..harness.light_client import LightClient
from ..harness.measure import PAUSE_S
from ..harness.report import machine, ratio_rows, render
from ..harness.turns import Timer, in_turns
from .agents import branch, branching_200_mb, open_workspace

_FEW = 100
_MAKE_FILES = """
import os
for number in range({count}):
    if number % 100 == 0:
        os.mkdir(folder := f'd{{number}}')
    with open(f'{{folder}}/{{number}}', 'w') as file:
        file.write(str(number))
"""
# A workspace can be forked only so many times in a chain.
_ROUNDS = 15

LEGEND = """\
Times are medians, but for a first or a copied branch. x is a multiple of the group's first row.
Each branch follows a change to a variable, and is timed until the new workspace can take a call.
The files lie in directories, so by default they are copied. The later rows have share_directories
on. A first branch comes after the files have been written, and reads their directories once."""


def main(parser: argparse.ArgumentParser) -> None:
    """Measure each group, and print the table."""
    parser.add_argument("--files", type=int, default=100_000, help="how many files are many")
    parser.add_argument("--rounds", type=int, default=_ROUNDS, choices=range(1, 21), metavar="N")
    options = parser.parse_args()
    with running_service() as service, service.connect() as client:
        rows = ratio_rows(branching_200_mb(service, options.rounds), "ms")
        counts = (_FEW, options.files)
        copied = {f"copied, {n:,} files": _timer(client, n)()[0] * 1000 for n in counts}
        rows += ratio_rows(copied, "ms")
    with running_service(share_directories="true") as service:
        first, later = _with_files(service, options.files, options.rounds)
    rows += ratio_rows(first, "ms") + ratio_rows(later, "ms")
    print(render(("", "figure", "x"), rows), LEGEND, machine(), sep="\n\n")


def _with_files(
    service: Service, many: int, rounds: int
) -> tuple[dict[str, float], dict[str, float]]:
    """Return the ms of the first branch with few and with many files, and of the later ones."""
    with service.connect() as client:
        timers = {count: _timer(client, count) for count in (_FEW, many)}
        first = {f"first branch, {n:,} files": timer()[0] * 1000 for n, timer in timers.items()}
        later = {f"branch, {n:,} untouched files": timer for n, timer in timers.items()}
        return first, in_turns(rounds, later)


def _timer(client: LightClient, count: int) -> Timer:
    """Open a workspace with `count` files, and return a timer of branching it."""
    at = open_workspace(client, "")
    execute(client, _MAKE_FILES.format(count=count), at, timeout_s=120)
    last = count - 1

    def timer() -> list[float]:
        execute(client, "changed = True", at)
        time.sleep(PAUSE_S)
        began = time.perf_counter()
        (new,) = branch(client, at, 1)
        took = time.perf_counter() - began
        read = f"print(open('d{last - last % 100}/{last}').read())"
        if execute(client, read, new)["stdout"] != f"{last}\n":
            raise BenchmarkError("A branch lacks a file.")
        client.delete(new)
        return [took]

    return timer
