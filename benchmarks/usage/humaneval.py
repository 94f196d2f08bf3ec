"""HumanEval's canonical programs: as one batch, on cold interpreters, and as bare forks."""

import argparse
import ast
import marshal
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from queue import SimpleQueue
from subprocess import Popen

from warmgraph.client import Client, Result

from examples.grade_humaneval import program, read

from .. import BenchmarkError
from ..harness.launch import Service, running_service
from ..harness.report import cores, print_ratios
from ..harness.rows import cold_python, start_peer
from ..harness.turns import Timer, in_turns, timed

_DATA = Path(__file__).parents[3] / "shared" / "data" / "HumanEval.jsonl.gz"
COLD, BATCH = "cold python -S", "warmgraph batch"

LEGEND = """\
The median time for all the programs, in turns, after an untimed pass. Each must get through its
tests and then print its own id. warmgraph gets one Client.map. The other two rows have a worker a
core and no jail, and the bare forks' parents hold what the programs import."""


def main(parser: argparse.ArgumentParser) -> None:
    """Time the programs in each way, and print the table."""
    parser.add_argument("--quick", action="store_true", help="12 programs, to see that it works")
    options = parse_with_data(parser)
    rounds, limit = (1, 12) if options.quick else (5, None)
    with running_service() as service:
        count, seconds = time_programs(service, options.data, rounds, limit)
    print_ratios({f"{count} of HumanEval, {row}": s for row, s in seconds.items()}, "s", LEGEND)


def parse_with_data(parser: argparse.ArgumentParser) -> argparse.Namespace:
    """Add `--data` to the options, and return them once that file is known to exist."""
    parser.add_argument("--data", type=Path, default=_DATA, help="by default in ../shared/data")
    options = parser.parse_args()
    if not options.data.is_file():
        fix = "Give --data the HumanEval.jsonl.gz of github.com/openai/human-eval."
        parser.error(f"There is no file {options.data}. {fix}")
    return options


def time_programs(
    service: Service, data: Path, rounds: int, limit: int | None
) -> tuple[int, dict[str, float]]:
    """Time the first `limit` programs. Return their number, and each row's median in seconds."""
    problems = read(str(data))[:limit]
    ids = [each["task_id"] for each in problems]
    programs = [
        f"{program(each, each['canonical_solution'])}\nprint({each['task_id']!r})"
        for each in problems
    ]

    def timer(run_all: Callable[[], Sequence[str]]) -> Timer:
        def run_and_check() -> None:
            for id, output in zip(ids, run_all(), strict=True):
                if not output.endswith(f"{id}\n"):
                    raise BenchmarkError(f"{id} did not pass. It printed {output!r}.")

        return timed(run_and_check)

    with (
        Client(service.url, service.token) as client,
        _bare_forks(_imports(programs)) as fork,
        ThreadPoolExecutor(cores()) as pool,
    ):
        timers = {
            COLD: timer(lambda: list(pool.map(cold_python, programs))),
            BATCH: timer(lambda: _batch(client, programs)),
            "bare forks": timer(lambda: list(pool.map(fork, programs))),
        }
        medians = in_turns(rounds, timers)
    return len(ids), {name: ms / 1000 for name, ms in medians.items()}


def _batch(client: Client, programs: Sequence[str]) -> list[str]:
    outputs = []
    for each in client.map(programs):
        if not (isinstance(each, Result) and each.ok and each.rung == "forkserver"):
            raise BenchmarkError(f"Not a successful run on the forkserver rung: {each}")
        outputs.append(each.stdout)
    return outputs


@contextmanager
def _bare_forks(preload: Sequence[str]) -> Iterator[Callable[[str], str]]:
    """Yield a function that runs a program on a pool of bare-fork workers, one a core."""
    free: SimpleQueue[Popen[bytes]] = SimpleQueue()

    def run(code: str) -> str:
        worker = free.get()
        assert worker.stdin and worker.stdout
        try:
            marshal.dump(code, worker.stdin)
            worker.stdin.flush()
            return marshal.load(worker.stdout)
        finally:
            free.put(worker)

    with ExitStack() as stack:
        for _ in range(cores()):
            free.put(stack.enter_context(start_peer("fork_worker", preload)))
        yield run


def _imports(programs: Sequence[str]) -> list[str]:
    """Return the modules that the programs import."""
    found: set[str] = set()
    for code in programs:
        for node in ast.walk(ast.parse(code)):
            if isinstance(node, ast.Import):
                found.update(alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and node.module:
                found.add(node.module)
    return sorted(found)
