"""The light rungs over HTTP, each beside its engine called directly and a `GET /healthz`."""

import argparse
from collections.abc import Callable
from contextlib import ExitStack

from pydantic_monty import Monty

# pyright cannot follow the mapping of folders to packages.
from warmgraph.sandboxes.wasm.direct import Direct  # pyright: ignore
from warmgraph.service.state import cache_directory  # pyright: ignore

from ..harness.launch import execute, running_service
from ..harness.light_client import LightClient
from ..harness.measure import PAUSE_S
from ..harness.report import figure, machine, render
from ..harness.turns import checked, in_turns, timed

_CODE = "total = 0\nfor n in range(100):\n    total += n * n\nprint(total)"
_OUTPUT = "328350\n"
_HEALTH = "GET /healthz"

LEGEND = f"""\
Medians of a four-line loop. The rows take turns, {PAUSE_S * 1000:.0f} ms apart.
engine: a fresh Monty session from a warm pool, or a fresh instance of the wasm component.
x: the rung over HTTP under policy "light", as a multiple of its engine and {_HEALTH} together."""


def main(parser: argparse.ArgumentParser) -> None:
    """Time each light rung and its engine in turns, and print the table."""
    parser.add_argument("--rounds", type=int, default=300)
    rounds = parser.parse_args().rounds
    with ExitStack() as stack:
        client = stack.enter_context(stack.enter_context(running_service()).connect())
        calls = {rung: _over_http(client, rung) for rung in ("monty", "wasm", "forkserver")}
        calls["wasm"]()  # which waits for the build, if there is one
        wasm = stack.enter_context(Direct(cache_directory()))
        pool = stack.enter_context(Monty(max_processes=1))
        calls["monty engine"] = lambda: _on_monty(pool)
        calls["wasm engine"] = lambda: wasm.run(_CODE)
        timers = {name: timed(checked(name, call, _OUTPUT)) for name, call in calls.items()}
        ms = in_turns(rounds, timers | {_HEALTH: timed(lambda: client.get("/healthz"))})
    rows = []
    for rung in ("monty", "wasm"):
        parts = ms[f"{rung} engine"], ms[_HEALTH]
        rows.append([rung, *map(figure, (ms[rung], *parts, ms[rung] / sum(parts)))])
    rows.append(["forkserver", figure(ms["forkserver"]), "", "", ""])
    header = ("rung", "over HTTP ms", "engine ms", "/healthz ms", "x")
    print(render(header, rows), LEGEND, machine(), sep="\n\n")


def _over_http(client: LightClient, rung: str) -> Callable[[], str]:
    return lambda: execute(client, _CODE, policy="light", rung=rung)["stdout"]


def _on_monty(pool: Monty) -> str:
    said: list[str] = []
    with pool.checkout() as session:
        session.feed_run(_CODE, print_callback=lambda _, text: said.append(text))
    return "".join(said)
