"""What the history costs: asking it and starting on it as it grows, and recording a run."""

import asyncio
import random
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path
from statistics import median
from typing import TypeVar
from urllib.parse import urlencode

import psutil
from warmgraph import kg  # pyright: ignore  # it cannot follow the mapping of folders to packages

from .. import BenchmarkError
from ..harness.launch import Service, execute, serving
from ..harness.light_client import LightClient
from ..harness.measure import PAUSE_S
from ..harness.report import figure, render
from .state import state_directory

T = TypeVar("T")

_SPAN_S = 80 * 86_400
_EXPOSED = 100
_MOST_MB = 1 << 20  # so that no run is dropped
_TURNS = 9
_STARTS = 3
_QUERIES = {
    "exposure, rare": ("exposure", {"package": "rare", "version": "<2"}),
    "exposure, common": ("exposure", {"package": "common0", "limit": _EXPOSED}),
    "executions": ("executions", {"snapshot": "base", "limit": _EXPOSED}),
}

LEGEND = f"""\
The runs are made up, and written by the service's own journal and indexer. They span 80 days, in
20 environments of 100 distributions, for 5 principals, with a label each. All could import the
common package, and {_EXPOSED} the rare one. Each query returns {_EXPOSED} rows, over HTTP, after a
new run: the median of {_TURNS}. Start-up is the median of {_STARTS}, and planning that of 100 real
runs. The columns take turns. `x` is the last column over the first."""


def history(sizes: tuple[int, int]) -> str:
    """Measure services with a short history and a long one, and return the table."""
    with ExitStack() as stack:
        states = [stack.enter_context(state_directory()) for _ in sizes]
        indexing = [asyncio.run(_fill(*each)) for each in zip(states, sizes, strict=True)]
        disk = [_disk_bytes(state / "history") for state in states]
        figures = {"start-up ms": _in_turns(states, _time_start, _STARTS)}
        services = [stack.enter_context(_serving(state)) for state in states]
        clients = [stack.enter_context(service.connect()) for service in services]
        figures["planning ms"] = _in_turns(clients, _time_planning, 100)
        for title, query in _QUERIES.items():
            figures[f"{title}, ms"] = _in_turns(clients, lambda c, q=query: _ask(c, *q), _TURNS)
    figures["indexer's CPU, ms a run"] = [
        1000 * s / n for s, n in zip(indexing, sizes, strict=True)
    ]
    figures["disk, bytes a run"] = [size / n for size, n in zip(disk, sizes, strict=True)]
    rows = [[name, *map(figure, (*each, each[1] / each[0]))] for name, each in figures.items()]
    return f"{render(('', *(f'{size:,} runs' for size in sizes), 'x'), rows)}\n\n{LEGEND}"


def _serving(state: Path) -> AbstractContextManager[Service]:
    return serving(state, history_mb=str(_MOST_MB))


def _in_turns(subjects: Sequence[T], measure: Callable[[T], float], times: int) -> list[float]:
    """Return the median of a measurement for each subject, after one that is not counted."""
    samples = [[measure(each) for each in subjects] for _ in range(times + 1)]
    return [median(column) for column in zip(*samples[1:], strict=True)]


def _time_start(state: Path) -> float:
    began = time.perf_counter()
    with _serving(state):
        return 1000 * (time.perf_counter() - began)


def _time_planning(client: LightClient) -> float:
    time.sleep(PAUSE_S)
    return execute(client, "import json, csv\nprint(1)")["timings"]["plan_ms"]


def _ask(client: LightClient, name: str, values: dict[str, object]) -> float:
    execute(client, "")
    began = time.perf_counter()
    status, _, body = client.get(f"/queries/{name}?{urlencode(values)}")
    taken = time.perf_counter() - began
    if status != 200 or len(body["results"]["bindings"]) != _EXPOSED:
        raise BenchmarkError(f"{name} gave a wrong answer: {str(body)[:500]}")
    return 1000 * taken


def _disk_bytes(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


async def _fill(state: Path, count: int) -> float:
    """Record and index `count` runs. Return the indexer's seconds of CPU."""
    print(f"history: {count:,} runs", file=sys.stderr)
    graph = kg.KnowledgeGraph(kg.Ontology.parse(kg.shipped_text()))
    base = graph.snapshot("base").id
    ancestry = kg.Ancestry(base, "base", (base, "/base"))
    common = [(f"common{number}", "1.0", "interpreter") for number in range(99)]
    environments = [kg.Environment((*common, (f"own{n}", "1.0", "layer"))) for n in range(19)]
    rare = kg.Environment((*common, ("rare", "1.0", "layer")))
    rungs = graph.ontology.rungs
    decisions = [
        kg.Decision(
            principal=f"team{number}",
            principal_iri=f"urn:example:team{number}",
            policy="default",
            policy_iri=graph.ontology.policies["default"],
            rung="forkserver",
            rung_iri=rungs["forkserver"],
            passed_over=(rungs["monty"], rungs["wasm"]),
        )
        for number in range(5)
    ]
    chance = random.Random(0)
    exposed = set(chance.sample(range(count), _EXPOSED))
    journal = kg.Journal(state / "history", most_bytes=_MOST_MB << 20)
    first = time.time() - _SPAN_S
    for number in range(count):
        at = first + _SPAN_S * number / count
        kind = chance.randrange(len(environments))
        execution = kg.Execution(
            id=chance.randbytes(12).hex(),
            started_at=at,
            environment=rare if number in exposed else environments[kind],
            ancestry=ancestry,
            decision=decisions[kind % len(decisions)],
            labels={"customer": f"c{chance.randrange(1000)}"},
            status="ok",
            ended_at=at + chance.random(),
            cpu_ms=round(chance.uniform(1, 50), 3),
            peak_memory_bytes=chance.randrange(1 << 26),
        )
        journal.ended(execution)
        if number % 500 == 0:
            journal.flush()
    journal.close()
    queries = kg.QueryService(graph, journal)
    before = sum(psutil.Process().cpu_times()[2:4])
    await queries.history.maintain()
    await queries.close()
    return sum(psutil.Process().cpu_times()[2:4]) - before
