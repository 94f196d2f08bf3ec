"""`warmgraph query` and `warmgraph ontology …`."""

import os
import re
import sys
from enum import StrEnum
from typing import Annotated, Any

from typer import Argument, Option, Typer

from ....client import Client, WarmgraphError
from ..connect import any_service
from ..flags import AsJson, StateDir, pairs
from ..inputs import read_bytes, read_text
from ..printing import print_json, print_table, printable

ontology_app = Typer(help="Show, check and apply the ontology.", no_args_is_help=True)

TurtleFile = Annotated[str, Argument(metavar="FILE", help="Turtle, or - for standard input.")]


class Format(StrEnum):
    """How the results of a query are printed."""

    table = "table"
    json = "json"
    csv = "csv"


def query(
    what: Annotated[
        str | None, Argument(metavar="NAME|FILE|TEXT", help="Leave it out to list the library.")
    ] = None,
    values: Annotated[
        list[str] | None, Argument(metavar="VARIABLE=VALUE...", help="For a named query.")
    ] = None,
    more_values: Annotated[list[str] | None, Option("--var", hidden=True)] = None,
    format: Annotated[Format, Option(help="A graph is always printed as Turtle.")] = Format.table,
    state_dir: StateDir = None,
) -> None:
    """Ask the graph in SPARQL."""
    results = "text/csv" if format is Format.csv else "application/sparql-results+json"
    accept = f"{results}, text/turtle;q=0.9, */*;q=0.1"
    bound = pairs([*(values or ()), *(more_values or ())], "The variable")
    is_name = what is not None and re.fullmatch(r"\w[\w-]*", what) is not None
    is_file = (
        what == "-" or os.path.isfile(what or "") or re.fullmatch(r"\S+\.(rq|sparql)", what or "")
    )
    text = read_text(what) if what and is_file and not is_name else what
    if bound and not is_name:
        raise WarmgraphError("Only a named query takes values.", "Write them into the query.")
    asks_about_activity = re.search(r"(?i)execution|prov:used|live.parents|WarmParent", text or "")
    caveat = "the graph has no executions or live parents" if asks_about_activity else ""
    with any_service(state_dir, caveat) as client:
        if text is None:
            return _print_library(client.queries())
        if is_name and os.path.isfile(text) and all(q["name"] != text for q in client.queries()):
            text, is_name = read_text(text), False
        answer = client.query(text, accept, **bound) if is_name else client.sparql(text, accept)
    if isinstance(answer, str):
        sys.stdout.write(answer)
    elif format is Format.json:
        print_json(answer)
    elif "boolean" in answer:
        print("true" if answer["boolean"] else "false")
    else:
        names = answer["head"]["vars"]
        print_table(
            names, ([_cell(row.get(n)) for n in names] for row in answer["results"]["bindings"])
        )


@ontology_app.command()
def show(
    snapshots: Annotated[
        bool, Option("--snapshots", help="Add those that were made at run time.")
    ] = False,
    etag: Annotated[bool, Option("--etag", help="Print only its tag, for --if-match.")] = False,
    state_dir: StateDir = None,
) -> None:
    """Print the ontology that is serving."""
    with any_service(state_dir) as client:
        serving = client.ontology(snapshots)
    sys.stdout.buffer.write(f"{serving.etag}\n".encode() if etag else serving.text.encode())


@ontology_app.command()
def check(file: TurtleFile) -> None:
    """Validate a file. It needs no service."""
    from ....kg import Ontology, OntologyError

    try:
        ontology = Ontology.parse(read_bytes(file))
    except OntologyError as fault:
        raise WarmgraphError(f"{file}: {fault}") from None
    counts = f"{len(ontology.rungs)} rungs, {len(ontology.policies)} policies"
    print(f"{file} is valid: {counts}, {len(ontology.snapshots)} snapshots.")


@ontology_app.command()
def apply(
    file: TurtleFile,
    dry_run: Annotated[bool, Option("--dry-run", help="Only say what would change.")] = False,
    if_match: Annotated[str | None, Option(help="Refuse unless this is still the ETag.")] = None,
    as_json: AsJson = False,
    state_dir: StateDir = None,
) -> None:
    """Replace the running service's ontology, whole or not at all."""
    with Client(state_dir=state_dir) as client:
        report = client.apply_ontology(read_text(file), if_match, dry_run)
    if as_json:
        return print_json(report)
    for policy, route in report["routes"].items():
        before, after = route["before"], route["after"]
        if before != after:
            print(printable(f"policy {policy}: {_rungs(before)} -> {_rungs(after)}"))
    for change, names in report["snapshots"].items():
        for name in names:
            reason = report["reasons"][name] if change == "revoked" else ""
            print(printable(f"snapshot {name}: {change}" + (reason and f". {reason}")))
    for change, names in report["principals"].items():
        for name in names:
            print(printable(f"principal {name}: {change}"))
    print("Nothing was changed: this is a dry run." if dry_run else "Applied.")


def _rungs(route: list[str] | None) -> str:
    return "absent" if route is None else ", ".join(route) or "no rung"


def _cell(term: dict[str, Any] | None) -> str:
    """Return an RDF term as the text of a table cell."""
    if term is None:
        return ""
    value = str(term["value"])
    return value.replace("urn:warmgraph:", ":", 1) if term["type"] == "uri" else value


def _print_library(library: list[dict[str, Any]]) -> None:
    rows = [
        [
            each["name"],
            " ".join(variable["name"] for variable in each["variables"]),
            each["question"],
        ]
        for each in library
    ]
    print_table(["name", "variables", "question"], rows)
