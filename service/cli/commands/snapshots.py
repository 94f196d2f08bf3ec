"""`warmgraph snapshot …`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option, Typer

from ....client import Client, WarmgraphError
from ..connect import any_service
from ..flags import AsJson, Files, Imports, Packages, Policy, StateDir, files_from
from ..inputs import read_bytes
from ..printing import print_json, print_table, printable, progress, warn_unless_saved

app = Typer(help="List, make, trace, revoke and delete snapshots.", no_args_is_help=True)

Ref = Annotated[str, Argument(help="A snapshot's name or id.")]
Snapshot = dict[str, Any]


@app.command("list")
def list_snapshots(as_json: AsJson = False, state_dir: StateDir = None) -> None:
    """List every snapshot."""
    with any_service(state_dir) as client:
        snapshots = client.snapshots()
    if as_json:
        return print_json(snapshots)
    _print_list(snapshots)


@app.command()
def tree(state_dir: StateDir = None) -> None:
    """Draw the snapshots under their parents."""
    with any_service(state_dir) as client:
        snapshots = client.snapshots()
    children: dict[str | None, list[Snapshot]] = {}
    for snapshot in snapshots:
        children.setdefault(snapshot["parent"], []).append(snapshot)

    def draw(snapshot: Snapshot, branch: str, indent: str) -> None:
        parts = (_names(snapshot), snapshot["id"], f"[{_state(snapshot)}]", _adds(snapshot))
        print(branch + printable("  ".join(filter(None, parts))))
        below = children.get(snapshot["id"], [])
        for child in below:
            twig, bar = ("└─ ", "   ") if child is below[-1] else ("├─ ", "│  ")
            draw(child, indent + twig, indent + bar)

    for root in children.get(None, []):
        draw(root, "", "")


@app.command()
def create(
    name: Annotated[str | None, Argument(help="What to call it.")] = None,
    named: Annotated[str | None, Option("--name", hidden=True)] = None,
    parent: Annotated[str | None, Option(help="Default: base.")] = None,
    imports: Imports = None,
    packages: Packages = None,
    setup: Annotated[str | None, Option(help="Code to run once in each parent.")] = None,
    setup_file: Annotated[Path | None, Option(help="The same, from a file.")] = None,
    files: Files = None,
    policy: Policy = None,
    as_json: AsJson = False,
    state_dir: StateDir = None,
) -> None:
    """Make a snapshot, warm it, and print its id."""
    if setup_file:
        setup = _script_text(setup_file)
    doing = f"Installing {', '.join(packages)}, then warming" if packages else "Warming"
    with Client(state_dir=state_dir) as client, progress(doing):
        snapshot = client.create_snapshot(
            name or named,
            parent=parent,
            imports=imports,
            packages=packages,
            setup=setup,
            files=files_from(files),
            policy=policy,
        )
    if as_json:
        return print_json(snapshot)
    print(snapshot["id"])


@app.command()
def lineage(ref: Ref, as_json: AsJson = False, state_dir: StateDir = None) -> None:
    """List a snapshot's ancestors and descendants, nearest first."""
    with any_service(state_dir) as client:
        related = client.lineage(ref)
    if as_json:
        return print_json(related)
    rows = [[kind.removesuffix("s"), *_row(each)] for kind in related for each in related[kind]]
    print_table(["is its", *_HEADERS], rows)


@app.command()
def sbom(ref: Ref, state_dir: StateDir = None) -> None:
    """Print a snapshot's bill of materials, as CycloneDX JSON."""
    with any_service(state_dir) as client:
        print_json(client.sbom(ref))


@app.command()
def revoke(ref: Ref, state_dir: StateDir = None) -> None:
    """Revoke a snapshot and all derived from it."""
    with Client(state_dir=state_dir) as client:
        reply = client.revoke(ref)
        warn_unless_saved(reply)
        revoked = reply["revoked"]
        _print_list([each for each in client.snapshots() if each["id"] in revoked])


@app.command()
def reinstate(ref: Ref, state_dir: StateDir = None) -> None:
    """Undo the revocation of a snapshot and its descendants."""
    with Client(state_dir=state_dir) as client:
        _print_list([client.reinstate(ref)])


@app.command()
def delete(ref: Ref, state_dir: StateDir = None) -> None:
    """Delete a snapshot from which nothing is derived."""
    with Client(state_dir=state_dir) as client:
        client.delete_snapshot(ref)


def _script_text(path: Path) -> str:
    """Read a script in the encoding that its coding line names."""
    from importlib.util import decode_source

    try:
        return decode_source(read_bytes(path))
    except (SyntaxError, UnicodeDecodeError) as cause:
        raise WarmgraphError(f"Cannot read {path}: {cause}.", "Save it as UTF-8.") from None


_HEADERS = ("name", "id", "state", "adds")


def _print_list(snapshots: list[Snapshot]) -> None:
    print_table(_HEADERS, map(_row, snapshots))


def _row(snapshot: Snapshot) -> list[str]:
    return [_names(snapshot), snapshot["id"], _state(snapshot), _adds(snapshot)]


def _names(snapshot: Snapshot) -> str:
    names, owner = ", ".join(snapshot["names"]), snapshot["owner"]
    return names if owner in (None, "admin") else f"{names} ({owner}'s)".strip()


def _state(snapshot: Snapshot) -> str:
    if not snapshot["live"]:
        return snapshot["state"]
    return f"live, {sum(parent['memory_bytes'] for parent in snapshot['parents']) >> 20} MiB"


def _adds(snapshot: Snapshot) -> str:
    """Return what a snapshot adds to its parent, in a few words."""
    added = [*snapshot["packages"], *snapshot["imports"]]
    if snapshot["has_setup"]:
        added.append(
            "setup code in each child" if snapshot["setup_in_each_child"] else "setup code"
        )
    return ", ".join(added[:5]) + (f" and {len(added) - 5} more" if len(added) > 5 else "")
