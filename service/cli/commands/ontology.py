"""`warmgraph ontology …`."""

import hashlib
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option, Typer

from ....client import Client, WarmgraphError
from ..connect import any_service
from ..flags import AsJson, DryRun, StateDir
from ..inputs import read_bytes, read_text
from ..printing import print_json, print_table, printable

app = Typer(help="Show, check, apply and restore the ontology.", no_args_is_help=True)

RdfFile = Annotated[
    str, Argument(metavar="FILE", help="Turtle, RDF/XML or JSON-LD, or - for standard input.")
]
Tag = Annotated[str, Argument(metavar="TAG", help="As `warmgraph ontology versions` lists it.")]
IfMatch = Annotated[str | None, Option(help="Refuse unless this is still the ETag.")]

_MOST_MATCHES = 10


@app.command()
def show(
    snapshots: Annotated[
        bool, Option("--snapshots", help="Add those that were made at run time.")
    ] = False,
    etag: Annotated[bool, Option("--etag", help="Print only its tag, for --if-match.")] = False,
    version: Annotated[str | None, Option(metavar="TAG", help="Print an earlier version.")] = None,
    state_dir: StateDir = None,
) -> None:
    """Print the ontology that is serving."""
    with any_service(state_dir) as client:
        found = client.ontology_version(version) if version else client.ontology(snapshots)
    sys.stdout.buffer.write(f"{found.etag}\n".encode() if etag else found.text.encode())


@app.command()
def check(file: RdfFile) -> None:
    """Validate a file, with those that it imports. It needs no service."""
    from ....kg import GraphError, Ontology
    from ...operations.ontology_imports import ImportReader
    from ...settings import Settings

    try:
        ontology = Ontology.parse(
            read_bytes(file),
            read_import=ImportReader(Path(file)),
            checks_setup=Settings.load().python == sys.executable,
        )
    except GraphError as fault:
        raise WarmgraphError(f"{file}: {fault}") from None
    for warning in ontology.warnings:
        print(printable(f"Warning: {warning}"))
    counts = f"{len(ontology.rungs)} rungs, {len(ontology.policies)} policies"
    print(f"{file} is valid: {counts}, {len(ontology.snapshots)} snapshots.")


@app.command()
def apply(
    file: RdfFile,
    dry_run: DryRun = False,
    if_match: IfMatch = None,
    as_json: AsJson = False,
    state_dir: StateDir = None,
) -> None:
    """Replace the running service's ontology, whole or not at all."""
    with Client(state_dir=state_dir) as client:
        report = client.apply_ontology(read_text(file), if_match, dry_run)
    report["warnings"] += _imports_not_sent(Path(file), report["imports"])
    _print_report(report, as_json)


@app.command()
def versions(as_json: AsJson = False, state_dir: StateDir = None) -> None:
    """List who applied which version and when, newest first."""
    with any_service(state_dir) as client:
        found = client.ontology_versions()
    if as_json:
        return print_json({"versions": found})
    rows = [
        [each["tag"], each["time"], each["author"] or "", each["source"], str(len(each["changes"]))]
        for each in found
    ]
    print_table(["tag", "time", "author", "source", "changes"], rows)


@app.command()
def diff(
    since: Tag,
    tag: Annotated[
        str | None, Argument(metavar="[TAG]", help="Unless given, the one that is serving.")
    ] = None,
    as_json: AsJson = False,
    state_dir: StateDir = None,
) -> None:
    """Print what changes from one version to another."""
    with any_service(state_dir) as client:
        changes = client.ontology_changes(tag or client.ontology().etag or "", since)
    if as_json:
        return print_json({"changes": changes})
    for line in list(_change_lines(changes)) or ["They mean the same."]:
        print(printable(line))


@app.command()
def restore(
    tag: Tag,
    dry_run: DryRun = False,
    if_match: IfMatch = None,
    as_json: AsJson = False,
    state_dir: StateDir = None,
) -> None:
    """Apply an earlier version to the running service again."""
    with Client(state_dir=state_dir) as client:
        _print_report(client.restore_ontology(tag, if_match, dry_run), as_json)


def _imports_not_sent(file: Path, digests: dict[str, str]) -> Iterator[str]:
    """Yield a warning for each import whose copy beside `file` is not the service's."""
    for name, digest in digests.items():
        local = file.resolve().parent / name
        if local.is_file() and hashlib.sha256(read_bytes(local)).hexdigest() != digest:
            yield f"{local} was not sent, and differs from the service's own {name}, which counts."


def _print_report(report: dict[str, Any], as_json: bool) -> None:
    if as_json:
        return print_json(report)
    for line in (*_change_lines(report["changes"]), *_effect_lines(report)):
        print(printable(line))
    print("Applied." if report["applied"] else "Nothing was changed: this is a dry run.")


def _change_lines(changes: list[dict[str, Any]]) -> Iterator[str]:
    """Yield a line for each statement that is taken away or added."""
    for change in changes:
        for sign, side, other in (("-", "before", "after"), ("+", "after", "before")):
            if values := [value for value in change[side] if value not in change[other]]:
                line = f"{sign} {change['subject']} {change['property']} {', '.join(values)}"
                yield line.replace("\n", "\\n")


def _effect_lines(report: dict[str, Any]) -> Iterator[str]:
    """Yield a line for each thing in the service that the changes affect."""
    for policy, route in report["routes"].items():
        if route["before"] != route["after"]:
            yield f"policy {policy}: {_rungs(route['before'])} -> {_rungs(route['after'])}"
    for ban in report["bans"]:
        if ban["change"] != "kept":
            yield f"ban {ban['requirement']}: {ban['change']}. It matches {_some(ban['matches'])}."
    for change, names in report["snapshots"].items():
        for name in names:
            reason = report["reasons"][name] if change == "revoked" else ""
            yield f"snapshot {name}: {change}" + (reason and f". {reason}")
    for change, names in report["principals"].items():
        yield from (f"principal {name}: {change}" for name in names)
    for change, counts in report["tokens"].items():
        yield from (f"tokens of {name}: {count} {change}" for name, count in counts.items())
    for change, workspaces in report["workspaces"].items():
        for each in workspaces:
            yield f"workspace {each['id']} of {each['owner']}: {change}. {each['reason']}"
    yield from (f"Warning: {warning}" for warning in report["warnings"])


def _some(matches: list[str]) -> str:
    more = len(matches) - _MOST_MATCHES
    listed = ", ".join(matches[:_MOST_MATCHES]) or "nothing that the service holds"
    return f"{listed} and {more} more" if more > 0 else listed


def _rungs(route: list[str] | None) -> str:
    return "absent" if route is None else ", ".join(route) or "no rung"
