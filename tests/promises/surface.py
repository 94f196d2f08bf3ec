"""The public surface, a line for each name. Run as a script, it adds new ones to surface.txt."""

import dataclasses
import inspect
from pathlib import Path

import typer.main
from rdflib import RDF, Graph
from warmgraph import client
from warmgraph.client import bodies
from warmgraph.client.smolagents import WarmgraphExecutor
from warmgraph.kg import shipped_text
from warmgraph.kg.library import library
from warmgraph.service.cli.app import app
from warmgraph.service.mcp.server import RunPython, Sparql
from warmgraph.service.rest.app import create_app
from warmgraph.service.rest.route_permissions import NEEDS
from warmgraph.service.schema.requests import StreamOptions
from warmgraph.service.settings import Settings, variable

PROMISED = Path(__file__).with_name("surface.txt")


def lines():
    return {*_http(), *_commands("warmgraph", typer.main.get_command(app)), *_python(), *_graph()}


def _http():
    yield from (f"route {route}" for routes in NEEDS.values() for route in routes)
    schemas = create_app(None, None).openapi()["components"]["schemas"]
    schemas |= {
        each.__name__: each.model_json_schema() for each in (StreamOptions, RunPython, Sparql)
    }
    for name, schema in schemas.items():
        yield from (f"field {name}.{field}" for field in schema.get("properties", ()))
    yield from (f"setting {variable(name)}" for name in Settings.model_fields)


def _commands(name, command):
    yield f"command {name}"
    flags = (flag for each in command.params for flag in each.opts if flag.startswith("-"))
    yield from (f"flag {name} {flag}" for flag in flags)
    for word, inner in getattr(command, "commands", {}).items():
        yield from _commands(f"{name} {word}", inner)


def _python():
    for kind in (*(getattr(client, name) for name in client.__all__), WarmgraphExecutor):
        yield f"class {kind.__name__}"
        fields = dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ()
        yield from (f"attribute {kind.__name__}.{field.name}" for field in fields)
        is_made_by_users = kind in (client.Client, client.AsyncClient, WarmgraphExecutor)
        for name, member in vars(kind).items():
            if not name.startswith("_") or (name == "__init__" and is_made_by_users):
                yield f"attribute {kind.__name__}.{name}"
                yield from _arguments(f"{kind.__name__}.{name}", member)
    for kind in (bodies.RunFields, bodies.WorkspaceFields, bodies.SnapshotFields):
        yield from (f"keyword {kind.__name__}.{name}" for name in kind.__annotations__)


def _arguments(name, member):
    """With its place, if it can be given by that."""
    taken = inspect.signature(member).parameters.values() if inspect.isfunction(member) else ()
    for place, each in enumerate(taken):
        if place and each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL):
            yield f"argument {name} {each.name} {place if each.kind < each.KEYWORD_ONLY else '='}"


def _graph():
    yield from (f"term {term}" for term in Graph().parse(data=shipped_text()).subjects(RDF.type))
    for query in library().values():
        yield f"query {query.name}"
        yield from (f"query {query.name} {each.name}" for each in query.variables)


if __name__ == "__main__":
    PROMISED.touch()
    PROMISED.write_text("\n".join(sorted({*lines(), *PROMISED.read_text().splitlines()})) + "\n")
