"""The container rung beside the forkserver, `docker exec` and `docker run --rm`."""

import argparse
import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import docker

# pyright cannot follow the mapping of folders to packages.
from warmgraph.sandboxes.container.engine import socket_path  # pyright: ignore

from ..harness.docker_cli import run_docker
from ..harness.launch import Service, execute, running_service
from ..harness.light_client import LightClient
from ..harness.measure import PAUSE_S
from ..harness.report import figure, machine, render
from ..harness.snippets import SNIPPETS
from ..harness.turns import checked, in_turns, timed

_SNIPPET = SNIPPETS["pandas"]
_RUNG = "container_fork"
_WARM_CALLS = 10

LEGEND = f"""\
Medians of the pandas snippet. The rows take turns, with {PAUSE_S * 1000:.0f} ms between calls.
The docker rows start a new interpreter with the docker command, from the rung's own image, mounts
and variables, with bytecode compiled. `docker exec` goes into a container that is already running.
x: a multiple of {_RUNG}."""


def main(parser: argparse.ArgumentParser) -> None:
    """Time the rungs and the docker commands in turns, and print the table."""
    parser.add_argument("--rounds", type=int, default=20)
    rounds = parser.parse_args().rounds
    with ExitStack() as stack:
        service = stack.enter_context(running_service())
        client = stack.enter_context(service.connect())
        calls = {
            f"{rung} {turn}": _over_http(client, rung)
            for turn in range(_WARM_CALLS)
            for rung in ("forkserver", _RUNG)
        }
        execute(client, _SNIPPET.code, rung=_RUNG)
        like_ours, program = _like_the_rungs(service), [sys.executable, "-c", _SNIPPET.code]
        held = run_docker("run", "--detach", "--rm", *like_ours, "sleep", "900").strip()
        stack.callback(run_docker, "rm", "--force", held)
        calls["docker exec"] = lambda: run_docker("exec", held, *program)
        calls["docker run --rm"] = lambda: run_docker("run", "--rm", *like_ours, *program)
        timers = {name: timed(checked(name, call, _SNIPPET.output)) for name, call in calls.items()}
        ms = in_turns(rounds, timers, row_of=lambda name: name.rstrip("0123456789 "))
    rows = [[name, figure(each), figure(each / ms[_RUNG])] for name, each in ms.items()]
    print(render(("", "p50 ms", "x"), rows), LEGEND, machine(), sep="\n\n")


def _over_http(client: LightClient, rung: str) -> Callable[[], str]:
    return lambda: execute(client, _SNIPPET.code, rung=rung)["stdout"]


def _like_the_rungs(service: Service) -> list[str]:
    """Return the `docker run` arguments for a container like the rung's newest."""
    engine: Any = docker.APIClient(f"unix://{socket_path()}", "auto")
    (owner,) = service.tmp_dir.iterdir()
    newest = engine.containers(filters={"label": f"warmgraph.owner={owner.name}"})[0]
    found = engine.inspect_container(newest)
    config = found["Config"]
    flags = ["--network=none", "--read-only", "--cap-drop=ALL", f"--user={config['User']}"]
    flags += [f"--env={variable}" for variable in config["Env"]]
    flags += [
        f"--volume={mount['Source']}:{mount['Target']}:ro"
        for mount in found["HostConfig"]["Mounts"]
        if mount["Source"] == mount["Target"]
    ]
    return [*flags, config["Image"]]
