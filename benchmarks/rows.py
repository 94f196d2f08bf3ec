"""The rows of the comparison: for each way of running a snippet, how to open one client of it."""

import marshal
import subprocess
import sys
import sysconfig
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from . import BenchmarkError
from .launch import Service, fair_environment
from .peers import Samples, jupyter, repeat
from .snippets import Snippet
from .table import cores

CLIENTS = 8

Loop = Callable[[float], Samples]
"""One client: calls at least once, and goes on without a pause for this many seconds."""


@dataclass(frozen=True)
class Row:
    title: str
    open: Callable[[Snippet], AbstractContextManager[Loop]]
    clients: int = CLIENTS
    stays_warm: bool = True  # so each client is worth calling before it is timed


def warmgraph_row(service: Service) -> Row:
    return Row("warmgraph (HTTP, jailed)", partial(_warmgraph, service))


@contextmanager
def _warmgraph(service: Service, snippet: Snippet) -> Iterator[Loop]:
    request = {"code": snippet.code, "policy": "default"}

    def call() -> str:
        status, _, reply = client.post("/execute", request)
        if status != 200:
            raise BenchmarkError(f"warmgraph answered HTTP {status}: {reply}")
        if (reply["status"], reply["rung"], reply["warm"]) != ("ok", "forkserver", True):
            raise BenchmarkError(f"Not a successful, warm run on the forkserver rung: {reply}")
        return reply["stdout"]

    with service.connect() as client:
        client.post("/execute", request)  # the one call that may wait for a warm-up
        yield partial(repeat, call)


@contextmanager
def _own_process(peer: str, snippet: Snippet) -> Iterator[Loop]:
    # With -c there is no main module for multiprocessing to run again in each child.
    program = f"import sys; from {__package__}.peers.{peer} import main; main(*sys.argv[1:])"
    with subprocess.Popen(
        [sys.executable, "-c", program, snippet.code, *snippet.preload],
        cwd=Path(__file__).parents[1],
        env=fair_environment(),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    ) as process:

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
def _reused_kernel(snippet: Snippet) -> Iterator[Loop]:
    with jupyter.kernel(fair_environment()) as run:
        yield partial(repeat, partial(run, snippet.code))


@contextmanager
def _fresh_kernel(snippet: Snippet) -> Iterator[Loop]:
    env = fair_environment()

    def loop(seconds: float) -> Samples:
        samples: Samples = []
        end = time.perf_counter() + seconds
        while not samples or time.perf_counter() < end:
            start = time.perf_counter()
            with jupyter.kernel(env) as run:
                output = run(snippet.code)
                # A caller has its answer here, so the shutdown counts only against throughput.
                samples.append((time.perf_counter() - start, output))
        return samples

    yield loop


@contextmanager
def _cold_python(snippet: Snippet) -> Iterator[Loop]:
    # Without -S, each start would also pay for the import hook of our own editable install.
    command = [sys.executable, "-P", "-S", "-c", snippet.code]
    env = fair_environment() | {"PYTHONPATH": sysconfig.get_path("platlib")}
    yield partial(repeat, lambda: subprocess.check_output(command, env=env, text=True))


PEERS = {
    "fork": Row("bare fork", partial(_own_process, "bare_fork"), clients=cores()),
    "forkserver": Row("multiprocessing forkserver", partial(_own_process, "forkserver")),
    "jupyter-reused": Row("Jupyter kernel, reused", _reused_kernel),
    "jupyter-fresh": Row("Jupyter kernel, fresh", _fresh_kernel, stays_warm=False),
    "cold": Row("cold python -S", _cold_python, stays_warm=False),
}
