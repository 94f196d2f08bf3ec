"""`warmgraph status`, `warm`, `reap` and `doctor`."""

import sys
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from threading import Event, Thread
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit, Option

from ....client import Client, WarmgraphError, discovery
from ..connect import any_service
from ..flags import AsJson, StateDir
from ..printing import print_json, print_table, printable, progress

if TYPE_CHECKING:
    from ....sandboxes.protocol import SetupError

Json = dict[str, Any]
_MIB = 1 << 20
_POLL_S = 2


def status(as_json: AsJson = False, state_dir: StateDir = None) -> None:
    """Show each rung, and what the service holds."""
    with any_service(state_dir, "this is how one would start") as client:
        reply = client.status()
    if as_json:
        return print_json(reply)
    rows = [
        [
            name,
            "yes" if rung["available"] else "no" if rung["enabled"] else "disabled",
            f"{rung['reward']:.2f}",
            str(reply["pooled_parents"].get(name, 0)),
            " ".join(rung["capabilities"]) if rung["available"] else rung["fix"],
        ]
        for name, rung in reply["rungs"].items()
    ]
    print_table(["rung", "available", "reward", "parents", "capabilities, or the fix"], rows)
    if "nodes" in reply:
        counts = ("cpus", "running", "workspaces", "parents")
        rows = [
            [name, *(str(node[key]) for key in counts), " ".join(node["rungs"])]
            for name, node in reply["nodes"].items()
        ]
        print()
        print_table(["node", *counts, "rungs"], rows)
    held, budget = (reply["memory"][key] // _MIB for key in ("held_bytes", "budget_bytes"))
    print(
        f"\n{reply['running']} running, {reply['waiting']} waiting, {reply['workspaces']} "
        f"workspaces. {held} of {budget} MiB held."
    )


def warm(
    rung: Annotated[str, Argument(metavar="RUNG")],
    as_json: AsJson = False,
    state_dir: StateDir = None,
) -> None:
    """Start a rung now, so that its first run does not wait."""
    caveat = "only what the rung keeps on disk will last"
    with any_service(state_dir, caveat) as client, progress(f"Warming {printable(rung)}"):
        done = Event()
        Thread(target=_report_build, args=(client, rung, done), daemon=True).start()
        try:
            reply = client.warm(rung)
        finally:
            done.set()
    if as_json:
        return print_json(reply)
    print(f"{printable(rung)} is ready, after {reply['warmed']['warm_ms'] / 1000:.1f} s.")


def _report_build(client: Client, rung: str, done: Event) -> None:
    """Print each stage of a rung's long build to stderr, until `done`."""
    shown = ""
    with suppress(WarmgraphError, KeyError):  # which the warm-up itself reports
        while not done.wait(_POLL_S):
            build = client.status()["rungs"][rung]["build"] or ""
            stage = build.partition(";")[0]  # the rest is the time so far
            if stage not in ("", shown):
                print(f"warmgraph: {printable(build)}", file=sys.stderr)
                shown = stage


def reap(
    idle_s: Annotated[
        float, Option("--idle-s", min=0, max=1e9, help="Only what has been idle this long.")
    ] = 0,
    as_json: AsJson = False,
    state_dir: StateDir = None,
) -> None:
    """Close idle parents and pause idle workspaces now, and sweep up orphans."""
    with any_service(state_dir, "there is only the sweep to do") as client:
        reply = client.reap(idle_s)
    reaped = reply["reaped"]
    if as_json:
        print_json(reply)
    else:
        print(f"Closed {reaped['parents']} parents, and paused {reaped['workspaces']} workspaces.")
        for each in reaped["removed"]:
            print(printable(f"Swept up {each}."))
        for part, why in reaped["failures"].items():
            print(printable(f"The sweep of {part} failed: {why}."))
    raise Exit(1 if reaped["failures"] else 0)


def doctor(
    as_json: AsJson = False,
    state_dir: StateDir = None,
    ontology: Annotated[Path | None, Option(help="As for `serve`, if none is running.")] = None,
) -> None:
    """Check this host, with or without a running service. Exits with 1 if a check fails."""
    from ....sandboxes.protocol import SetupError

    try:
        with progress("Probing"), any_service(state_dir, ontology=ontology) as client:
            checks = client.doctor()["checks"]
    except (SetupError, WarmgraphError) as problem:
        checks = _without_a_service(problem, state_dir)
    if as_json:
        print_json({"checks": checks})
    else:
        _print_checks(checks)
    raise Exit(1 if any(check["status"] == "fail" for check in checks) else 0)


def _without_a_service(
    problem: "SetupError | WarmgraphError", state_dir: Path | None
) -> list[Json]:
    """Return the checks for when no service could be reached or started, because of `problem`."""
    from ....sandboxes.protocol import Check
    from ...doctor import state_directory
    from ...operations.ontology_file import InvalidOntologyFile

    name = "ontology" if isinstance(problem, InvalidOntologyFile) else "service"
    cause = Check(name, "fail", problem.detail, problem.fix or "See the service's log.")
    unknown = Check("warm_fork", "warn", "No rung could be probed.", f"Mend {cause.name} first.")
    return [*map(asdict, (cause, unknown, state_directory(discovery.state_dir(state_dir))))]


def _print_checks(checks: list[Json]) -> None:
    width = max(len(check["name"]) for check in checks)
    for check in checks:
        print(printable(f"{check['status']:4}  {check['name']:{width}}  {check['detail']}"))
        for number, line in enumerate(check["fix"].splitlines()):
            print(printable(line if number else f"{'':{width + 8}}Fix: {line}"))
