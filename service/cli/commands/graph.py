"""`warmgraph query`."""

import os
import re
import sys
from enum import StrEnum
from typing import Annotated, Any

from typer import Argument, Option

from ..connect import any_service
from ..flags import StateDir, pairs
from ..inputs import read_text
from ..printing import print_json, print_table, printable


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
        list[str] | None, Argument(metavar="VARIABLE=VALUE...", help="For its $variables.")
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
    asks_about_activity = re.search(r"(?i)live.parents|WarmParent|workspace|memory", text or "")
    caveat = "the graph has no workspaces or live parents" if asks_about_activity else ""
    with any_service(state_dir, caveat) as client:
        if text is None:
            return _print_library(client.queries())
        if is_name and os.path.isfile(text) and all(q["name"] != text for q in client.queries()):
            text, is_name = read_text(text), False
        answer = (client.query if is_name else client.sparql)(text, accept, **bound)
    for warning in answer.get("warnings", ()) if isinstance(answer, dict) else answer.warnings:
        print(printable(f"warmgraph: {warning}"), file=sys.stderr)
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
