"""100 test cases of one C++ program, against compiling it once and running them with no jail."""

import argparse
import os
import subprocess
import tempfile
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from statistics import median
from time import perf_counter

from warmgraph.client import Client, Result

from .. import BenchmarkError
from ..harness.launch import fair_environment, running_service
from ..harness.report import print_ratios

_PROGRAM = """
#include <algorithm>
#include <iostream>
#include <vector>
int main() {
    std::vector<long> numbers;
    for (long n; std::cin >> n;) numbers.push_back(n);
    std::sort(numbers.begin(), numbers.end());
    std::cout << numbers[numbers.size() / 2] << "\\n";
}
"""
_COMPILE = ["g++", "-std=gnu++17", "-O2", "-pipe", "-pthread", "main.cpp", "-o", "main"]

LEGEND = """\
Medians of wall time, in turns, from the source to the last answer. Each round has a program that
the service has not seen, and the same compiler and flags. warmgraph's cases are one batch."""


def main(parser: argparse.ArgumentParser) -> None:
    """Judge the program each way in turns, and print the table."""
    parser.add_argument("--quick", action="store_true", help="a few cases, to see that it works")
    rounds, count = (1, 5) if parser.parse_args().quick else (7, 100)
    cases = [[(case * 7919 + n * 104729) % 1009 for n in range(101)] for case in range(count)]
    inputs = [" ".join(map(str, numbers)) for numbers in cases]
    answers = [f"{median(numbers)}\n" for numbers in cases]
    samples: dict[str, list[float]] = defaultdict(list)
    with running_service() as service, Client(service.url, service.token) as client:
        ways = {
            "no jail, one case at a time": partial(_with_no_jail, 1),
            "no jail, a case on each core": partial(_with_no_jail, len(os.sched_getaffinity(0))),
            "warmgraph": partial(_in_a_batch, client),
        }
        _in_a_batch(client, _PROGRAM, inputs[:1])  # which probes for the language
        for number in range(rounds):
            for name, judge in ways.items():
                began = perf_counter()
                outputs = judge(f"{_PROGRAM}// {number}", inputs)
                samples[name].append((perf_counter() - began) * 1000)
                if outputs != answers:
                    raise BenchmarkError(f"The answers of {name} are wrong: {outputs[:3]}")
    print_ratios({name: median(each) for name, each in samples.items()}, "ms", LEGEND)


def _with_no_jail(at_once: int, code: str, inputs: list[str]) -> list[str]:
    """Compile the program, and return its output for each input."""
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(at_once) as pool:
        Path(folder, "main.cpp").write_text(code)
        run = partial(subprocess.check_output, cwd=folder, env=fair_environment(), text=True)
        run(_COMPILE)
        return list(pool.map(lambda text: run(["./main"], input=text), inputs))


def _in_a_batch(client: Client, code: str, inputs: list[str]) -> list[str]:
    """Return the program's output for each input, or why there is none."""
    outcomes = client.map([{"code": code, "stdin": text} for text in inputs], language="cpp")
    return [each.stdout if isinstance(each, Result) else each.detail for each in outcomes]
