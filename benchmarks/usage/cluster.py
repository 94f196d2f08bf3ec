"""What the hop through Ray costs, and how many runs a second one front process can dispatch."""

import argparse
import asyncio
import os
import tempfile
from contextlib import ExitStack
from pathlib import Path
from statistics import median
from time import perf_counter
from typing import Any

import psutil
import ray

# pyright cannot follow the mapping of folders to packages.
from warmgraph.client import Client  # pyright: ignore
from warmgraph.kg import shipped_text  # pyright: ignore

from tests.support.cluster import Cluster

from .. import BenchmarkError
from ..harness.launch import Service, execute, running_service
from ..harness.measure import PAUSE_S
from ..harness.report import figure, machine, render
from ..harness.turns import in_turns, timed

_ROUNDS, _BATCH, _AT_ONCE = 200, 3000, 64
_INSTANT = {"policy": "anywhere", "rung": "instant"}
_RUNG = """
from warmgraph.sandboxes.protocol import Probe, Sandbox, SandboxResult
class Instant(Sandbox):
    name = "instant"
    async def probe(self): return Probe(True, frozenset({"Confined", "NativeRuntime"}))
    async def execute(self, job, channel): return SandboxResult("ok", 0)
"""
_TURTLE = """
:instant a :Rung ; :name "instant" ; :rank 99 ; :hasCapability :Confined, :NativeRuntime .
:anywhere a :Policy ; :name "anywhere" ; :requires :NativeRuntime .
"""

LEGEND = f"""\
The cluster has two nodes, on this machine. `at once` is a rung that answers and runs nothing.
Times are medians over HTTP, {PAUSE_S * 1000:.0f} ms apart. x is what the cluster adds,
as a multiple of an empty call to an asyncio actor.
Rates are of a batch of {_BATCH}, and of {_AT_ONCE} empty calls at a time."""


class _Empty:
    async def call(self) -> None:
        pass


def main(parser: argparse.ArgumentParser) -> None:
    """Start a two-node cluster beside a lone service, time both, and print the tables."""
    parser.parse_args()
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="wg-bench-")))
        settings = {"ontology": _install(folder)}
        cluster = stack.enter_context(Cluster())
        os.environ.update({name: str(value) for name, value in cluster.env.items()})
        cluster.add()
        cluster.add()
        alone = stack.enter_context(running_service(**settings))
        front = stack.enter_context(running_service(ray=cluster.address, **settings))
        ray.init(cluster.address, logging_level="error")
        stack.callback(ray.shutdown)
        remote: Any = ray.remote(num_cpus=0, enable_task_events=False)(_Empty)
        actor, loop = remote.remote(), stack.enter_context(asyncio.Runner())
        timers = {"empty": timed(lambda: loop.run(_call(actor, 1)))}
        for name, service in (("alone", alone), ("front", front)):
            client = stack.enter_context(service.connect())
            timers[f"{name} at once"] = timed(lambda c=client: execute(c, "", **_INSTANT))
            timers[f"{name} print(1)"] = timed(lambda c=client: execute(c, "print(1)"))
        ms = in_turns(_ROUNDS, timers)
        rates = [(_calls_a_second(loop, actor), *_runs_a_second(front)) for _ in range(3)]
    hops = [["empty actor call", "", figure(ms["empty"]), figure(1)]]
    for row in ("at once", "print(1)"):
        one, many = ms[f"alone {row}"], ms[f"front {row}"]
        hops.append([row, *map(figure, (one, many, (many - one) / ms["empty"]))])
    calls, runs, cpu_ms = map(median, zip(*rates, strict=True))
    ceiling = [
        ["empty actor calls", figure(calls), figure(1), ""],
        ["runs, at once", *map(figure, (runs, runs / calls, cpu_ms))],
    ]
    print(render(("", "one machine ms", "cluster ms", "x"), hops), end="\n\n")
    print(render(("", "a second", "x", "front's CPU ms each"), ceiling), end="\n\n")
    print(LEGEND, machine(), sep="\n\n")


def _install(folder: Path) -> str:
    """Install the `instant` rung for every later process, and return an ontology that names it."""
    (folder / "instant.py").write_text(_RUNG)
    (metadata := folder / "instant-1.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: instant\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text("[warmgraph.rungs]\ninstant = instant:Instant\n")
    os.environ["PYTHONPATH"] = str(folder)
    (ontology := folder / "ontology.ttl").write_text(shipped_text() + _TURTLE)
    return str(ontology)


async def _call(actor: Any, times: int) -> None:
    for _ in range(times):
        await actor.call.remote()


def _calls_a_second(loop: asyncio.Runner, actor: Any) -> float:
    async def many() -> None:
        await asyncio.gather(*(_call(actor, _BATCH // _AT_ONCE) for _ in range(_AT_ONCE)))

    began = perf_counter()
    loop.run(many())
    return _BATCH // _AT_ONCE * _AT_ONCE / (perf_counter() - began)


def _runs_a_second(front: Service) -> tuple[float, float]:
    """Return the rate of a batch through the front, and the front's CPU ms for each run."""
    process = psutil.Process(front.pid)
    with Client(f"http://127.0.0.1:{front.port}", front.token) as client:
        began, cpu_s = perf_counter(), sum(process.cpu_times()[:2])
        results = client.map([""] * _BATCH, **_INSTANT)
        seconds, cpu_s = perf_counter() - began, sum(process.cpu_times()[:2]) - cpu_s
    if not all(each.ok for each in results):
        raise BenchmarkError("A run of the batch failed.")
    return _BATCH / seconds, 1000 * cpu_s / _BATCH
