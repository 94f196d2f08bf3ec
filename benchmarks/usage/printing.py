"""The CPU time of 200,000 prints, against plain Python writing to a pipe."""

import argparse
import resource
import subprocess
import sys
import time
from collections import defaultdict
from contextlib import suppress
from statistics import median

import psutil

from .. import BenchmarkError
from ..harness.launch import execute, fair_environment, running_service
from ..harness.report import print_ratios

_LINES = 200_000
_CODE = f"for i in range({_LINES}): print(i, i)"
_OUTPUT = "".join(f"{i} {i}\n" for i in range(_LINES))
_SETTLE_S = 0.1  # for the warden to empty the cell, and the parent to fork the next child

LEGEND = """\
Medians of CPU time, in turns. Python's figure has its start-up, and not the reader of its pipe.
"The agent" is the wardens, spawners and parent, with the fork of the next child."""


def main(parser: argparse.ArgumentParser) -> None:
    """Run the program both ways in turns, and print the table."""
    parser.add_argument("--quick", action="store_true", help="a few rounds, to see that it works")
    rounds = 3 if parser.parse_args().quick else 21
    samples: dict[str, list[float]] = defaultdict(list)
    with running_service() as service:
        client = service.connect()
        process = psutil.Process(service.pid)
        execute(client, _CODE)
        for _ in range(rounds):
            samples["python main.py, to a pipe"].append(_plain_ms())
            before = _cpu_ms_by_pid(process)
            reply = execute(client, _CODE)
            time.sleep(_SETTLE_S)
            _check(reply["stdout"])
            spent = {pid: ms - before.get(pid, 0) for pid, ms in _cpu_ms_by_pid(process).items()}
            parts = {
                "of which the snippet": reply["usage"]["cpu_ms"],
                "of which the service": spent.pop(service.pid),
                "of which the agent": sum(spent.values()),
            }
            for name, ms in {"warmgraph": sum(parts.values()), **parts}.items():
                samples[name].append(ms)
    print_ratios({name: median(each) for name, each in samples.items()}, "ms", LEGEND)


def _plain_ms() -> float:
    """Run the program in a new interpreter, and return its CPU time."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    _check(subprocess.check_output([sys.executable, "-c", _CODE], env=fair_environment()).decode())
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return (after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime) * 1000


def _cpu_ms_by_pid(service: psutil.Process) -> dict[int, float]:
    """Return the CPU time so far of the service and of each process under it."""
    times = {}
    for process in (service, *service.children(recursive=True)):
        with suppress(OSError):
            times[process.pid] = time.clock_gettime((~process.pid << 3) | 2) * 1000
    return times


def _check(output: str) -> None:
    if output != _OUTPUT:
        raise BenchmarkError("The output is not the 200,000 lines.")
