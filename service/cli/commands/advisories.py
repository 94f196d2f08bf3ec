"""`warmgraph advisory …`."""

import sys
from collections import Counter
from typing import Annotated, Any

from typer import Argument, Option, Typer

from ....client import Client
from ..connect import any_service
from ..flags import AsJson, StateDir
from ..printing import print_json, print_table, printable

app = Typer(help="Ban the versions that OSV records say are affected.", no_args_is_help=True)

Json = dict[str, Any]
_MOST_NAMED = 20


@app.command()
def apply(
    paths: Annotated[list[str], Argument(metavar="PATH...", help="A file, folder, zip or -.")],
    dry_run: Annotated[bool, Option("--dry-run", help="Only say what would change.")] = False,
    as_json: AsJson = False,
    state_dir: StateDir = None,
) -> None:
    """Apply OSV records, all or none, and say what they hit."""
    from ..osv_files import read_records

    records = [record for path in paths for record in read_records(path)]
    with Client(state_dir=state_dir) as client:
        report = client.apply_advisories(records, dry_run)
    if as_json:
        return print_json(report)
    _print_outcomes(report["advisories"])
    _print_effects(report)
    if report["exposed_runs"] is not None:
        print(f"exposed runs: {report['exposed_runs']}")
    names = [each["principal"] for each in report["exposed"]]
    for each in report["exposed"]:
        which = f" <{each['iri']}>" if names.count(each["principal"]) > 1 else ""
        print(printable(f"principal {each['principal']}{which}: {each['runs']} exposed"))
    warnings = [f"{each['id']}: {w}" for each in report["advisories"] for w in each["warnings"]]
    for warning in (*warnings, *report["warnings"]):
        print(printable(f"warning: {warning}"), file=sys.stderr)
    print("Nothing was changed: this is a dry run." if dry_run else "Applied.")


@app.command("list")
def list_advisories(as_json: AsJson = False, state_dir: StateDir = None) -> None:
    """List the advisories that have been applied."""
    with any_service(state_dir) as client:
        advisories = client.advisories()
    if as_json:
        return print_json(advisories)
    rows = ([each["id"], each["modified"], _bans(each), each["summary"]] for each in advisories)
    print_table(["id", "modified", "bans", "summary"], rows)


@app.command()
def delete(
    id: Annotated[str, Argument(help="The record's id.")], state_dir: StateDir = None
) -> None:
    """Forget an advisory, which lifts its bans."""
    with Client(state_dir=state_dir) as client:
        _print_effects(client.delete_advisory(id))


def _print_outcomes(advisories: list[Json]) -> None:
    """Print a line for each record, or for a whole database only the counts."""
    if len(advisories) > _MOST_NAMED:
        counts = Counter(each["outcome"] for each in advisories)
        print("advisories:", ", ".join(f"{count} {outcome}" for outcome, count in counts.items()))
        return
    for each in advisories:
        more = ", as it names no PyPI package" if each["outcome"] == "ignored" else ""
        if each["bans"]:
            more = f". It bans {_bans(each)}"
        print(printable(f"advisory {each['id']}: {each['outcome']}{more}"))


def _print_effects(report: Json) -> None:
    for change in ("revoked", "reinstated", "ended"):
        for each in report[change]:
            name = f"{each['name']} ({each['id']})" if each["name"] else each["id"]
            owner = f" of {each['owner']}" if each["owner"] else ""
            reason = f". {each['reason']}" if change != "reinstated" else ""
            print(printable(f"snapshot {name}{owner}: {change}{reason}"))
    for each in report["workspaces"]:
        print(printable(f"workspace {each['id']} of {each['owner']}: stopped, with its files kept"))


def _bans(advisory: Json) -> str:
    return " and ".join(advisory["bans"]) or ("withdrawn" if advisory["withdrawn"] else "nothing")
