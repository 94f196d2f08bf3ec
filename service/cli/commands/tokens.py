"""`warmgraph token …`."""

import warnings
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Context, Option, Typer

from ....client import Client, WarmgraphError, discovery
from ..connect import running_service
from ..flags import AsJson, StateDir, finite
from ..printing import print_json, print_table, printable, warn_unless_saved

if TYPE_CHECKING:
    from ...access.tokens import Tokens

app = Typer()

Name = Annotated[str, Argument(metavar="NAME", help="A principal that the ontology declares.")]
Lifetime = Annotated[
    float | None,
    Option("--expires-in-s", min=0.001, max=1e10, callback=finite, help="Default: it never does."),
]
OntologyPath = Annotated[Path | None, Option(help="As for `serve`, while that is stopped.")]
AuditLog = Annotated[Path | None, Option(help="As for `serve`, while that is stopped.")]


@app.callback(invoke_without_command=True)
def token(context: Context, state_dir: StateDir = None) -> None:
    """Print the admin token, or make, list or revoke a principal's."""
    context.obj = state_dir
    if context.invoked_subcommand:
        return
    found = discovery.find_token(state_dir=state_dir)
    if found is None:
        from ...state import admin_token

        found = admin_token(discovery.state_dir(state_dir))
    print(found)


@app.command()
def create(
    context: Context,
    name: Name,
    expires_in_s: Lifetime = None,
    state_dir: StateDir = None,
    ontology: OntologyPath = None,
    audit_log: AuditLog = None,
) -> None:
    """Print a new token for a principal. It cannot be shown again."""
    state_dir = state_dir or context.obj
    with running_service(state_dir) as client:
        if client:
            return print(client.create_token(name, expires_in_s))
    with _tokens_on_disk(state_dir, ontology, audit_log) as tokens:
        secret, _ = tokens.create(name, expires_in_s)
    print(secret)


@app.command("list")
def list_tokens(
    context: Context,
    as_json: AsJson = False,
    state_dir: StateDir = None,
    ontology: OntologyPath = None,
) -> None:
    """List the principals' tokens, without their secrets."""
    state_dir = state_dir or context.obj
    with running_service(state_dir) as client:
        if client:
            listing = client.tokens()
        else:
            with _tokens_on_disk(state_dir, ontology, None) as tokens:
                listing = tokens.listing()
    if as_json:
        return print_json(listing)
    columns = ("principal", "id", "state", "made", "expires")
    print_table(columns, ([each[key] or "never" for key in columns] for each in listing))


@app.command()
def revoke(
    context: Context,
    name: Name,
    id: Annotated[str | None, Argument(metavar="[ID]", help="Only this one, of `list`.")] = None,
    state_dir: StateDir = None,
    ontology: OntologyPath = None,
    audit_log: AuditLog = None,
) -> None:
    """End one of a principal's tokens, or all of them."""
    state_dir = state_dir or context.obj
    with running_service(state_dir) as client:
        if client:
            count = _revoke_through(client, name, id)
        else:
            with _tokens_on_disk(state_dir, ontology, audit_log) as tokens:
                count, is_saved = tokens.revoke(name, id)
            if not is_saved:
                detail = "The state directory cannot be written, so nothing was revoked."
                raise WarmgraphError(detail, "Correct that before you start the service.")
    print(f"Revoked {count} {'token' if count == 1 else 'tokens'} of {printable(name)}.")


def _revoke_through(client: Client, name: str, id: str | None) -> int:
    """Have the service revoke tokens, warn if it could not save that, and return how many."""
    if id is not None:
        reply = client.revoke_token(name, id)
    else:
        with warnings.catch_warnings(record=True, action="always", category=RuntimeWarning) as seen:
            reply = {"revoked": client.revoke_tokens(name), "saved": not seen}
    warn_unless_saved(reply)
    return reply["revoked"]


@contextmanager
def _tokens_on_disk(
    state_dir: Path | None, ontology: Path | None, audit_log: Path | None
) -> "Iterator[Tokens]":
    """Yield a stopped service's tokens, under its state directory's lock."""
    from ....kg import ADMIN, GraphError
    from ... import audit, logs
    from ...access.in_flight import InFlightRequests
    from ...access.tokens import Tokens
    from ...operations.ontology_file import OntologyFile
    from ...schema.refusals import Refusal
    from ...settings import Settings
    from ...state import State

    settings = Settings.load(state_dir=state_dir, ontology=ontology, audit_log=audit_log)
    logs.configure(settings.log_format, settings.log_level)
    with closing(State(settings.state_dir)) as state, audit.writing_to(settings.audit_log):
        try:
            with audit.acting_as(ADMIN.name):
                declared = OntologyFile(settings, state).read_at_start()
                yield Tokens(state, declared, InFlightRequests())
        except (GraphError, Refusal) as refusal:
            raise WarmgraphError(refusal.detail, refusal.fix) from None
