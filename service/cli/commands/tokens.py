"""`warmgraph token …`."""

from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TypeVar

from typer import Argument, Context, Option, Typer

from ....client import WarmgraphError, discovery
from ..common import StateDir, printable, running_service

if TYPE_CHECKING:
    from ....kg import Ontology
    from ...access.tokens import Tokens

T = TypeVar("T")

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
    with running_service(state_dir := state_dir or context.obj) as client:
        if client:
            return print(client.create_token(name))
    flags = {"state_dir": state_dir, "ontology": ontology, "audit_log": audit_log}
    print(_on_disk(flags, lambda tokens, declared: tokens.create(name, declared)))


@app.command()
def revoke(
    context: Context,
    name: Name,
    state_dir: StateDir = None,
    ontology: OntologyPath = None,
    audit_log: AuditLog = None,
) -> None:
    """End all of a principal's tokens."""
    with running_service(state_dir := state_dir or context.obj) as client:
        if client:
            count = client.revoke_tokens(name)
        else:
            flags = {"state_dir": state_dir, "ontology": ontology, "audit_log": audit_log}
            count = _on_disk(flags, lambda tokens, declared: tokens.revoke(name, declared))
    print(f"Revoked {count} token{'s' * (count != 1)} of {printable(name)}.")


def _on_disk(flags: dict[str, Path | None], change: "Callable[[Tokens, Ontology], T]") -> T:
    """This takes the state directory's lock, so it cannot go behind a running service's back."""
    from ....kg import ADMIN, GraphError
    from ... import audit
    from ...access.tokens import Tokens
    from ...operations.ontology_file import OntologyFile
    from ...schema.refusals import Refusal
    from ...settings import Settings
    from ...state import State

    settings = Settings.load(**flags)
    with closing(State(settings.state_dir)) as state, audit.writing_to(settings.audit_log):
        try:
            with audit.acting_as(ADMIN.name):
                return change(Tokens(state), OntologyFile(settings, state).read_at_start())
        except (GraphError, Refusal) as refusal:
            raise WarmgraphError(refusal.detail, refusal.fix) from None
