"""The CPU time that a service and its guests use while nobody calls."""

import argparse
import time
from contextlib import suppress

import psutil

from ..harness.census import when_idle
from ..harness.launch import Service, execute, running_service
from ..harness.report import print_ratios
from ..harness.snippets import SNIPPETS
from ..harness.turns import checked

_SNIPPET = SNIPPETS["pandas"]

LEGEND = """\
User and system time of the service and every process under it, in the kernel's ticks, once
it has run the pandas snippet and wound down. It must answer again afterwards."""


def main(parser: argparse.ArgumentParser) -> None:
    """Leave a service idle, and print the CPU time that it uses."""
    parser.add_argument("--quick", action="store_true", help="2 s, to see that it works")
    duration_s = 2 if parser.parse_args().quick else 20
    with running_service() as service, service.connect() as client:
        call = checked(
            "warmgraph", lambda: execute(client, _SNIPPET.code)["stdout"], _SNIPPET.output
        )
        call()
        when_idle(service)
        began, before = time.monotonic(), _used(service)
        time.sleep(duration_s)
        elapsed, used = time.monotonic() - began, _used(service) - before
        call()
    seconds = {"one whole core": elapsed, "idle service and guests": round(used, 6)}
    print_ratios(seconds, "s", LEGEND)


def _used(service: Service) -> float:
    """Return the CPU seconds so far of the service's processes, ended and reaped ones included."""
    root, total = psutil.Process(service.pid), 0.0
    for process in (root, *root.children(recursive=True)):
        with suppress(psutil.NoSuchProcess):
            times = process.cpu_times()
            total += times.user + times.system + times.children_user + times.children_system
    return total
