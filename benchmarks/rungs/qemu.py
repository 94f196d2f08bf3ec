"""Children of a QEMU template beside guests that are booted, under the same emulation."""

import argparse
import asyncio
import statistics
import sys
import tempfile
from collections.abc import Awaitable, Callable
from pathlib import Path
from time import perf_counter

import psutil

# pyright cannot follow the mapping of folders to packages.
from warmgraph.sandboxes.machines.guest import Guest  # pyright: ignore
from warmgraph.sandboxes.protocol import Blueprint, Channel, Job, RungSettings  # pyright: ignore
from warmgraph.sandboxes.qemu import QemuSandbox  # pyright: ignore
from warmgraph.sandboxes.registry import WarmParentRegistry  # pyright: ignore
from warmgraph.service.state import cache_directory  # pyright: ignore

from .. import BenchmarkError
from ..harness.report import figure, machine, render

_NUMPY = Blueprint("numpy", Blueprint("base"), imports=("numpy",))
_JOB = Job(b"import numpy; print(numpy.arange(1000).reshape(10, -1).sum(axis=1).max())", _NUMPY)
_OUTPUT = b"94950\n"
_CHILDREN, _BOOTED = 20, 5
_SETTLE_S = 10

LEGEND = f"""\
A time is the median from nothing running to the answer of a numpy snippet. A booted guest starts
its kernel and the agent, and imports numpy. A child is restored on demand from the numpy template,
with none kept ahead. The two take turns, and both are emulated.
Memory is the PSS of the QEMU processes, all alive, {_SETTLE_S} s after the last answer."""


def main(parser: argparse.ArgumentParser) -> None:
    """Start booted and restored guests in turns, and print the table."""
    parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="wg-bench-") as scratch:
        asyncio.run(_compare(Path(scratch)))


async def _compare(scratch: Path) -> None:
    registry = WarmParentRegistry(8, psutil.virtual_memory().total)
    settings = RungSettings(sys.executable, scratch, cache=cache_directory(), vm_ahead=0)
    rung = QemuSandbox(settings, registry)
    booted, children = _Row(), _Row()
    try:
        if not (probe := await rung.probe()).available:
            raise BenchmarkError(f"The qemu rung is unavailable: {probe.detail}. {probe.fix}")
        with await rung.borrow(spec := rung.warm_spec(_NUMPY)) as parent:
            for _ in range(_BOOTED):
                await booted.add(lambda: rung.boot_and_warm(spec))
                for _ in range(_CHILDREN // _BOOTED):
                    await children.add(parent.take)
            await asyncio.sleep(_SETTLE_S)
            (slow_s, heavy), (quick_s, light) = booted.figures(), children.figures()
    finally:
        await registry.drain()
        await rung.close()
    rows = [
        [f"{_BOOTED} booted guests", *map(figure, (slow_s, 1, heavy, 1))],
        [f"{_CHILDREN} children", *map(figure, (quick_s, slow_s / quick_s, light, light / heavy))],
    ]
    header = ("", "answer s", "times sooner", "PSS MiB", "x")
    print(render(header, rows), LEGEND, machine(), sep="\n\n")


class _Row:
    """The times and the processes of guests that were started in one way."""

    def __init__(self) -> None:
        self._seconds: list[float] = []
        self._processes: set[psutil.Process] = set()

    async def add(self, start: Callable[[], Awaitable[Guest]]) -> None:
        """Start one more guest, time it until its first answer, and leave it running."""
        before, began = set(psutil.Process().children(recursive=True)), perf_counter()
        result = await (await start()).parent.run(_JOB, Channel())
        self._seconds.append(perf_counter() - began)
        if result.stdout != _OUTPUT:
            raise BenchmarkError(f"The snippet gave {result}.")
        self._processes |= set(psutil.Process().children(recursive=True)) - before

    def figures(self) -> tuple[float, float]:
        """Return the median seconds to an answer, and the PSS of all the guests in MiB."""
        held = sum(process.memory_full_info().pss for process in self._processes)
        return statistics.median(self._seconds), held / 2**20
