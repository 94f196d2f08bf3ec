"""The rows of the comparison: for each way of running a snippet, how to open one client of it."""

import json
import marshal
import subprocess
import sys
import sysconfig
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import cycle, islice
from pathlib import Path

from .. import BenchmarkError
from ..peers import Samples, in_rotation, jails, jupyter, repeat
from .launch import Service, fair_environment
from .report import cores
from .snippets import Snippet

CLIENTS = 8
BATCH_ITEMS = 200
_COLD_ENV = fair_environment() | {"PYTHONPATH": sysconfig.get_path("platlib")}

Loop = Callable[[float], Samples]
"""One client: calls at least once, and goes on without a pause for this many seconds."""


@dataclass(frozen=True)
class Row:
    """One way of running a snippet, as a row of the table."""

    title: str
    open: Callable[..., AbstractContextManager[Loop]]  # takes the snippets to run in rotation
    clients: int = CLIENTS
    stays_warm: bool = True  # so each client is worth calling before it is timed
    obstacle: Callable[[], str | None] = lambda: None  # why it cannot be measured on this machine
    usage: str = ""  # for the legend


def warmgraph_row(service: Service) -> Row:
    """Return the row that calls `service` over HTTP."""
    return Row("warmgraph (HTTP, jailed)", partial(_warmgraph, service))


@contextmanager
def _warmgraph(service: Service, *snippets: Snippet) -> Iterator[Loop]:
    def run(code: str) -> str:
        status, _, reply = client.post("/execute", {"code": code, "policy": "default"})
        if status != 200:
            raise BenchmarkError(f"warmgraph answered HTTP {status}: {reply}")
        if (reply["status"], reply["rung"], reply["warm"]) != ("ok", "forkserver", True):
            raise BenchmarkError(f"Not a successful, warm run on the forkserver rung: {reply}")
        return reply["stdout"]

    with service.connect() as client:
        for code in _codes(snippets):
            client.post("/execute", {"code": code})  # the one call that may wait for a warm-up
        yield partial(repeat, in_rotation(run, _codes(snippets)))


def batch_row(service: Service) -> Row:
    """Return the row that sends `service` one batch after another. Each item counts as a call."""
    return Row("warmgraph, in batches", partial(_batches, service), clients=1)


@contextmanager
def _batches(service: Service, *snippets: Snippet) -> Iterator[Loop]:
    upcoming = cycle(_codes(snippets))

    def loop(seconds: float) -> Samples:
        samples: Samples = []
        end = time.perf_counter() + seconds
        while not samples or time.perf_counter() < end:
            items = [{"code": code} for code in islice(upcoming, BATCH_ITEMS)]
            status, _, body = client.post("/execute/batch", {"items": items})
            if status != 200:
                raise BenchmarkError(f"warmgraph answered HTTP {status}: {body}")
            for reply in sorted(map(json.loads, body.splitlines()), key=lambda each: each["index"]):
                if (reply["status"], reply.get("rung")) != ("ok", "forkserver"):
                    raise BenchmarkError(f"Not a successful run on the forkserver rung: {reply}")
                samples.append((reply["timings"]["total_ms"] / 1000, reply["stdout"]))
        return samples

    with service.connect() as client:
        yield loop


def start_peer(peer: str, *arguments: object) -> subprocess.Popen[bytes]:
    """Start a process that calls `main` of a module in `peers`. The arguments must be literals."""
    # With -c there is no main module for multiprocessing to run again in each child.
    program = f"from benchmarks.peers.{peer} import main; main(*{arguments!r})"
    return subprocess.Popen(
        [sys.executable, "-c", program],
        cwd=Path(__file__).parents[2],
        env=fair_environment(),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    )


def cold_python(code: str, jail: Sequence[str] = ()) -> str:
    """Return what a new interpreter prints. `jail` is a command to start it under."""
    # Without -S, each start would also pay for the import hook of our own editable install.
    command = [*jail, sys.executable, "-P", "-S", "-c", code]
    return subprocess.run(command, env=_COLD_ENV, text=True, stdout=subprocess.PIPE).stdout


def _codes(snippets: Sequence[Snippet]) -> list[str]:
    return [snippet.code for snippet in snippets]


@contextmanager
def _own_process(peer: str, *snippets: Snippet) -> Iterator[Loop]:
    """Open a client that is a peer's process, which times its own calls."""
    preload = list(dict.fromkeys(each for snippet in snippets for each in snippet.preload))
    with start_peer(peer, _codes(snippets), preload) as process:

        def loop(seconds: float) -> Samples:
            assert process.stdin and process.stdout
            process.stdin.write(b"%f\n" % seconds)
            process.stdin.flush()
            try:
                return marshal.load(process.stdout)
            except EOFError:
                raise BenchmarkError(f"The {peer} process ended early.") from None

        yield loop


@contextmanager
def _reused_kernel(*snippets: Snippet) -> Iterator[Loop]:
    with jupyter.kernel(fair_environment()) as run:
        yield partial(repeat, in_rotation(run, _codes(snippets)))


@contextmanager
def _fresh_kernel(*snippets: Snippet) -> Iterator[Loop]:
    env, upcoming = fair_environment(), cycle(_codes(snippets))

    def loop(seconds: float) -> Samples:
        samples: Samples = []
        end = time.perf_counter() + seconds
        while not samples or time.perf_counter() < end:
            start = time.perf_counter()
            with jupyter.kernel(env) as run:
                output = run(next(upcoming))
                # A caller has its answer here, so the shutdown counts only against throughput.
                samples.append((time.perf_counter() - start, output))
        return samples

    yield loop


@contextmanager
def _cold(*snippets: Snippet, jail: Callable[[], Sequence[str]] = tuple) -> Iterator[Loop]:
    yield partial(repeat, in_rotation(partial(cold_python, jail=jail()), _codes(snippets)))


PEERS = {
    "fork": Row("bare fork", partial(_own_process, "bare_fork"), clients=cores()),
    "forkserver": Row("multiprocessing forkserver", partial(_own_process, "forkserver")),
    "jupyter-reused": Row("Jupyter kernel, reused", _reused_kernel),
    "jupyter-fresh": Row("Jupyter kernel, fresh", _fresh_kernel, stays_warm=False),
    "cold": Row("cold python -S", _cold, stays_warm=False),
    "bubblewrap": Row(
        "bubblewrap (jailed, cold)",
        partial(_cold, jail=jails.bubblewrap),
        stays_warm=False,
        obstacle=jails.bubblewrap_obstacle,
        usage=jails.BUBBLEWRAP_USAGE,
    ),
    "sandlock": Row(
        "sandlock (jailed, fork mode)",
        partial(_own_process, "sandlock_fork"),
        clients=cores(),
        obstacle=jails.sandlock_obstacle,
        usage=jails.SANDLOCK_USAGE,
    ),
}
