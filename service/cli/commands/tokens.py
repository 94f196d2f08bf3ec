"""`warmgraph token …`."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Context, Option, Typer

from ....client import WarmgraphError, discovery
from ..connect import running_service
from ..flags import StateDir
from ..printing import printable

if TYPE_CHECKING:
    from ....kg import Ontology
    from ...access.tokens import Tokens

app = Typer()

Name = Annotated[str, Argument(metavar="NAME", help="A principal that the ontology declares.")]
OntologyPath = Annotated[Path | None, Option(help="As for `serve`, while that is stopped.")]
AuditLog = Annotated[Path | None, Option(help="As for `serve`, while that is stopped.")]


@app.callback(invoke_without_command=True)
def token(context: Context, state_dir: StateDir = None) -> None:
    """Print the admin token, or make or revoke a principal's."""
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
    state_dir: StateDir = None,
    ontology: OntologyPath = None,
    audit_log: AuditLog = None,
) -> None:
    """Print a new token for a principal. It cannot be shown again."""
    state_dir = state_dir or context.obj
    with running_service(state_dir) as client:
        if client:
            return print(client.create_token(name))
    with _tokens_on_disk(state_dir, ontology, audit_log) as (tokens, declared):
        print(tokens.create(name, declared))


@app.command()
def revoke(
    context: Context,
    name: Name,
    state_dir: StateDir = None,
    ontology: OntologyPath = None,
    audit_log: AuditLog = None,
) -> None:
    """End all of a principal's tokens."""
    state_dir = state_dir or context.obj
    with running_service(state_dir) as client:
        if client:
            count = client.revoke_tokens(name)
        else:
            with _tokens_on_disk(state_dir, ontology, audit_log) as (tokens, declared):
                count = tokens.revoke(name, declared)
    print(f"Revoked {count} {'token' if count == 1 else 'tokens'} of {printable(name)}.")


@contextmanager
def _tokens_on_disk(
    state_dir: Path | None, ontology: Path | None, audit_log: Path | None
) -> "Iterator[tuple[Tokens, Ontology]]":
    """Yield a stopped service's tokens and ontology, under its state directory's lock."""
    from ....kg import ADMIN, GraphError
    from ... import audit
    from ...access.tokens import Tokens
    from ...operations.ontology_file import OntologyFile
    from ...schema.refusals import Refusal
    from ...settings import Settings
    from ...state import State

    settings = Settings.load(state_dir=state_dir, ontology=ontology, audit_log=audit_log)
    with closing(State(settings.state_dir)) as state, audit.writing_to(settings.audit_log):
        try:
            with audit.acting_as(ADMIN.name):
                yield Tokens(state), OntologyFile(settings, state).read_at_start()
        except (GraphError, Refusal) as refusal:
            raise WarmgraphError(refusal.detail, refusal.fix) from None
