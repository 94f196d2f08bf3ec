"""The tree of commands."""

from typing import Annotated

import typer

from .commands import (
    advisories,
    batch,
    graph,
    mcp,
    ontology,
    operations,
    runs,
    serve,
    snapshots,
    tokens,
    workspaces,
)

app = typer.Typer(
    help="Run code in jailed children of warm snapshots, routed by a knowledge graph.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (serve.serve, runs.run, runs.plan, batch.batch, graph.query, mcp.mcp):
    app.command()(command)
for command in (operations.status, operations.warm, operations.reap, operations.doctor):
    app.command()(command)
app.add_typer(workspaces.app, name="workspace")
app.add_typer(snapshots.app, name="snapshot")
app.add_typer(tokens.app, name="token")
app.add_typer(advisories.app, name="advisory")
app.add_typer(ontology.app, name="ontology")


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(version("warmgraph"))
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Declare the options that come before any command."""
