"""`warmgraph batch`."""

import json
import os
import sys
import time
from collections import Counter
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

from ....client import Client, RefusedItem, Result, WarmgraphError
from .. import flags
from ..batch_file import Line, read_lines
from ..connect import any_service
from ..exits import INTERRUPTED, reader_has_gone
from ..flags import StateDir
from ..printing import printable

_SOME_FAILED = 1
_MOST_NAMED = 10


def batch(
    file: Annotated[
        str, Argument(metavar="FILE", help="A body of /execute on each line, or - for our input.")
    ],
    output: Annotated[
        Path | None, Option("--output", "-o", help="Write the results here, not to stdout.")
    ] = None,
    language: flags.LanguageName = None,
    inputs: flags.Inputs = None,
    env: flags.Env = None,
    files: flags.Files = None,
    fetch: Annotated[list[str] | None, Option(help="Put matching files in the result.")] = None,
    imports: flags.Imports = None,
    packages: flags.Packages = None,
    callbacks: flags.Callbacks = None,
    snapshot: flags.SnapshotRef = None,
    policy: flags.Policy = None,
    requires: flags.Requires = None,
    rung: flags.Rung = None,
    timeout_s: flags.Timeout = None,
    cpu_limit_s: flags.CpuLimit = None,
    compile_timeout_s: flags.CompileTimeout = None,
    memory_mb: flags.MemoryMb = None,
    labels: flags.Labels = None,
    state_dir: StateDir = None,
    helpers: flags.Helpers = None,
    allow_unconfined: flags.Unconfined = False,
) -> None:
    """Run many snippets, and write a result for each as JSON Lines. Flags are shared defaults."""
    defaults = flags.request_fields(locals())
    if output and output.is_file() and _is_input(output, file):
        raise WarmgraphError(f"--output {output} is the input.", "Name another file.")
    lines = read_lines(file)
    tally = _Tally(len(lines))
    try:
        with ExitStack() as stack:
            settings = {"helpers": helpers, "allow_unconfined": allow_unconfined}
            client = stack.enter_context(any_service(state_dir, **settings))
            results = stack.enter_context(output.open("w")) if output else sys.stdout
            advance = stack.enter_context(_bar(len(lines), is_shared=results.isatty()))
            for line, outcome in stack.enter_context(closing(_outcomes(client, lines, defaults))):
                record = {"index": line.index, "line": line.number, **outcome.raw}
                # With no `file`, a bar that shares the terminal moves out of the way.
                print(json.dumps(record), file=results if output else None, flush=True)
                tally.add(line, outcome)
                advance()
    except KeyboardInterrupt:  # closing the connection has ended the runs
        tally.report()
        raise Exit(INTERRUPTED) from None
    except BrokenPipeError:
        raise Exit(reader_has_gone()) from None
    except WarmgraphError:
        if tally.statuses:
            tally.report()
        raise
    tally.report()
    raise Exit(_SOME_FAILED if tally.failures else 0)


def _is_input(output: Path, file: str) -> bool:
    """Return whether the output file is also the input, which opening it would empty."""
    if file != "-" and not os.path.exists(file):
        return False
    return os.path.samestat(output.stat(), os.stat(0 if file == "-" else file))


def _outcomes(
    client: Client, lines: list[Line], defaults: Mapping[str, Any]
) -> Generator[tuple[Line, Result | RefusedItem], None, None]:
    """Yield each line with its outcome: unreadable lines first, then runs as they end."""
    yield from ((line, line.item) for line in lines if isinstance(line.item, RefusedItem))
    readable = [(line, line.item) for line in lines if not isinstance(line.item, RefusedItem)]
    with closing(client.map_as_completed((item for _, item in readable), **defaults)) as outcomes:
        for index, outcome in outcomes:
            yield readable[index][0], outcome


@contextmanager
def _bar(total: int, is_shared: bool) -> Iterator[Callable[[], None]]:
    """Show a progress bar on a terminal, and yield the function that advances it.

    `is_shared` says that the results go to the same terminal.
    """
    if not sys.stderr.isatty():
        yield lambda: None
        return
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

    columns = BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
    console = Console(stderr=True, soft_wrap=True)
    with Progress(*columns, console=console, transient=True, redirect_stdout=is_shared) as bar:
        task = bar.add_task("", total=total)
        yield lambda: bar.advance(task)


class _Tally:
    """Counts a batch's outcomes, for the summary on stderr."""

    def __init__(self, total: int) -> None:
        self._total = total
        self._began = time.monotonic()
        self.statuses: Counter[str] = Counter()
        self.failures: list[tuple[int, str]] = []

    def add(self, line: Line, outcome: Result | RefusedItem) -> None:
        """Count one line's outcome."""
        self.statuses[outcome.status] += 1
        if not outcome.ok:
            self.failures.append((line.number, f"{outcome.status}: {_cause(outcome)[:300]}"))

    def report(self) -> None:
        """Print the first failures, and the count of each status."""
        notes = [f"line {number}: {why}" for number, why in sorted(self.failures)[:_MOST_NAMED]]
        if (unnamed := len(self.failures) - _MOST_NAMED) > 0:
            notes.append(f"and {unnamed} more that are not ok")
        counts = [f"{self.statuses['ok']} ok"]
        counts += [f"{n} {status}" for status, n in sorted(self.statuses.items()) if status != "ok"]
        if unfinished := self._total - self.statuses.total():
            counts.append(f"{unfinished} unfinished")
        items = "1 item" if self._total == 1 else f"{self._total} items"
        notes.append(f"{items} in {time.monotonic() - self._began:.1f} s: {', '.join(counts)}")
        for note in notes:
            print(f"warmgraph: {printable(note)}", file=sys.stderr)


def _cause(outcome: Result | RefusedItem) -> str:
    """Return why an item is not ok, in one line."""
    if isinstance(outcome, RefusedItem):
        return f"{outcome.detail} {outcome.fix}"
    if error := outcome.error:
        return f"{error['type']}: {error['message']}".removesuffix(": ")
    return f"exit code {outcome.exit_code}"
