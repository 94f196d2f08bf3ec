"""Sends many runs at once while snippets misbehave and parents are killed, then looks for leaks.

Among the runs are workspaces, branches, streams, batches, new snapshots, failing warm-ups and edits
of the ontology. Each echoes its own number. No answer may be crossed, missing or a 500, and only
work whose parent was killed may end in a fault.

Afterwards the service's descriptors, processes and directories must be back at their baseline, and
its memory within 20% of what it was after the first tenth of the runs. Any failure makes the exit
status 1.
"""

import argparse
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from websockets import WebSocketException

from .. import BenchmarkError
from ..harness import census
from ..harness.launch import Service, execute, running_service
from ..harness.light_client import LightClient
from ..harness.parents import Parents
from ..harness.report import figure, machine, render
from .runs import WELL_BEHAVED, kind_of
from .tasks import FREQUENT, Flaw, Interrupted, Task, edit, task_of

MEMORY_GROWTH = 0.20
_PROGRESS_EVERY = 1000
_QUEUE_TIMEOUT_S = 120.0
_KILL_SLACK_S = 1.0  # A kill and its record are not one instant, nor is its discovery.


class Answer(NamedTuple):
    """How one run or task was answered. `flaw` says what was wrong with that, if anything."""

    number: int
    sent: float
    received: float
    retries: int
    status: str
    snapshot: str | None = None
    flaw: str | None = None
    task: str | None = None


def main(parser: argparse.ArgumentParser) -> None:
    """Send the runs, print the counts, and fail on any wrong answer or leak."""
    options = _options(parser)
    runs, width = options.runs, options.concurrency
    early, calm = runs // 10, runs - runs // 20
    census.adopt_orphans()
    with running_service(options.user) as service:
        parents = Parents(service)
        with service.connect() as client:  # so that what they load counts in the baseline
            answers = [_perform(task, service, client, runs) for task in (*FREQUENT, edit)]
            _start_indexer(client)
        parents.keep_only([])
        _warm(service)
        snapshots = list(parents.live())
        baseline = census.when_idle(service)

        began = time.monotonic()
        with parents.dying():
            answers += _send_all(service, range(early), width)
        census.when_idle(service)
        early_memory = census.memory_bytes(service)
        with parents.dying():
            answers += _send_all(service, range(early, calm), width)

        # Kills reshape the tree, so it is rebuilt as it was for the baseline. The last runs come
        # after that, or a leak that only a parent's death clears up would go unseen.
        parents.keep_only([])
        _warm(service)
        answers += _send_all(service, range(calm, runs), width)
        print(f"{runs:,} runs in {time.monotonic() - began:.0f} s, with pauses", file=sys.stderr)
        parents.keep_only(snapshots)
        final = census.when_idle(service)
        final_memory = census.memory_bytes(service)

        _report(answers, len(parents.kills), baseline, final, (early_memory, final_memory))
        failures = _wrong_answers(answers, parents.kills) + _leaks(baseline, final)
        if final_memory > early_memory * (1 + MEMORY_GROWTH):
            failures.append(f"Memory grew by {final_memory / early_memory - 1:.0%}.")
        if sorted(live := parents.live()) != sorted(snapshots):
            failures.append(f"The baseline had {snapshots} live, and the end {list(live)}.")
        if not parents.kills:
            failures.append("No parent was killed, so faults went untested. Send more runs.")
        if failures:
            raise BenchmarkError("\n".join([f"Failed ({len(failures)}):", *failures[-30:]]))
    print("\nPassed.")


def _start_indexer(client: LightClient) -> None:
    """Write enough history that its indexer starts, which is a process that then stays."""
    labels = {f"label{number}": "x" * 1000 for number in range(32)}
    for _ in range(32):
        execute(client, "pass", labels=labels)


def _warm(service: Service) -> None:
    with service.connect() as client:
        for kind in WELL_BEHAVED:
            status, _, reply = client.post("/execute", kind.request(0))
            if status != 200 or reply["status"] != "ok":
                raise BenchmarkError(f"A {kind.name} run failed with no load at all: {reply}")


def _send_all(service: Service, numbers: range, width: int) -> list[Answer]:
    """Send the numbered runs from `width` clients at once, and return their answers."""
    print(f"runs {numbers.start:,} to {numbers.stop - 1:,}", file=sys.stderr)
    waiting = iter(numbers)  # shared: each number goes to whichever client is free
    stop = threading.Event()

    def one_client() -> list[Answer]:
        answers = []
        with service.connect() as client:
            while not stop.is_set() and (number := next(waiting, None)) is not None:
                answers.append(_send(client, number))
                _show_progress(answers[-1])
                if answers[-1].status != "missing" and (task := task_of(number)):
                    answers.append(_perform(task, service, client, number))
                    _show_progress(answers[-1])
                if answers[-1].status == "missing":
                    break  # A service that hangs would otherwise cost a timeout for every run.
        return answers

    with ThreadPoolExecutor(width) as pool:
        try:
            clients = [pool.submit(one_client) for _ in range(width)]
            answers = [answer for client in clients for answer in client.result()]
        finally:
            stop.set()
    if missing := [answer for answer in answers if answer.status == "missing"]:
        raise BenchmarkError(f"The service stopped answering: {missing[0]}")
    return answers


def _show_progress(answer: Answer) -> None:
    """Print a flawed answer at once, and a line for every thousand runs."""
    if answer.flaw:
        print(f"{answer.task or 'run'} {answer.number:,}: {answer.flaw}", file=sys.stderr)
    elif answer.number % _PROGRESS_EVERY == 0 and not answer.task:
        print(f"run {answer.number:,} answered at {time.strftime('%X')}", file=sys.stderr)


def _send(client: LightClient, number: int) -> Answer:
    """Send one run, again after each 429, and return its answer."""
    kind = kind_of(number)
    deadline = time.monotonic() + _QUEUE_TIMEOUT_S
    retries = 0
    while True:
        sent = time.monotonic()
        try:
            status, headers, reply = client.post("/execute", kind.request(number))
        except OSError as error:
            return Answer(number, sent, time.monotonic(), retries, "missing", flaw=repr(error))
        if status != 429 or "retry-after" not in headers or sent > deadline:
            break
        retries += 1
        time.sleep(float(headers["retry-after"]))
    if status != 200:
        flaw = f"HTTP {status}: {reply}"
        return Answer(number, sent, time.monotonic(), retries, "refused", flaw=flaw)
    outcome = (reply["status"], reply["snapshot"], kind.flaw_in(number, reply))
    return Answer(number, sent, time.monotonic(), retries, *outcome)


def _perform(task: Task, service: Service, client: LightClient, number: int) -> Answer:
    """Perform one task, and return how it went."""
    sent = time.monotonic()
    status, flaw = "ok", None
    try:
        task(service, client, number)
    except Interrupted as cause:
        status = "fault"
        print(f"{task.__name__} {number} was interrupted: {cause}", file=sys.stderr)
    except Flaw as cause:
        status, flaw = "wrong", str(cause)
    except (OSError, WebSocketException) as cause:
        status, flaw = "missing", repr(cause)
    return Answer(number, sent, time.monotonic(), 0, status, flaw=flaw, task=task.__name__)


def _wrong_answers(answers: list[Answer], kills: list[tuple[float, str]]) -> list[str]:
    """Describe each flawed answer, and each fault that no kill accounts for."""
    wrong = []
    for answer in answers:
        flaw = answer.flaw
        if answer.status == "fault" and not any(
            (answer.task or snapshot == answer.snapshot)
            and answer.sent - _KILL_SLACK_S <= when <= answer.received + _KILL_SLACK_S
            for when, snapshot in kills
        ):
            flaw = "a fault, though its parent was not killed"
        if flaw:
            wrong.append(
                f"Run {answer.number} ({answer.task or kind_of(answer.number).name}): {flaw}"
            )
    return wrong


def _leaks(baseline: census.Census, final: census.Census) -> list[str]:
    return [
        f"The {name} went from {before} to {after}."
        for name, before, after in zip(baseline._fields, baseline, final, strict=True)
        if after > before
    ]


def _report(
    answers: list[Answer],
    kills: int,
    baseline: census.Census,
    final: census.Census,
    memory: tuple[int, int],
) -> None:
    statuses = Counter({"fault": 0})
    statuses.update(answer.status for answer in answers if not answer.task)
    tasks = Counter(f"{answer.task}, {answer.status}" for answer in answers if answer.task)
    counts = [
        ("runs", statuses.total()),
        *((f"  {status}", count) for status, count in statuses.most_common()),
        ("other tasks", tasks.total()),
        *((f"  {outcome}", count) for outcome, count in sorted(tasks.items())),
        ("retries after 429", sum(answer.retries for answer in answers)),
        ("parents killed", kills),
    ]
    held = [
        [name, str(before), str(after)]
        for name, before, after in zip(baseline._fields, baseline, final, strict=True)
    ]
    held.append(["memory (RSS, MiB)", *(figure(size / 2**20) for size in memory)])
    print(
        render(("", "count"), [(name, f"{count:,}") for name, count in counts]),
        render(("the idle service", "baseline", "at the end"), held),
        machine(),
        sep="\n\n",
    )


def _options(parser: argparse.ArgumentParser) -> argparse.Namespace:
    parser.add_argument("--runs", type=int, default=10_000)
    parser.add_argument("--concurrency", type=int, default=128, help="runs in flight at a time")
    parser.add_argument("--user", help="run the service as this user, such as nobody (as root)")
    options = parser.parse_args()
    if min(options.runs, options.concurrency) < 1:
        parser.error("--runs and --concurrency must be at least 1")
    return options
