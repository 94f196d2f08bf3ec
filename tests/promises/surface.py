"""The public surface, a line for each name. Run as a script, it adds new ones to surface.txt.

Every route, field, setting, command and flag is public, since the OpenAPI document or `--help`
shows it. A Python name, a term or a query is public only once the manual shows it.
"""

import ast
import dataclasses
import inspect
import re
import tomllib
from importlib import import_module
from pathlib import Path

import typer.main
from rdflib import RDF, Graph
from warmgraph import client
from warmgraph.client import bodies
from warmgraph.client.smolagents import WarmgraphExecutor
from warmgraph.kg import shipped_text
from warmgraph.kg.core.library import library
from warmgraph.service.cli.app import app
from warmgraph.service.mcp.server import RunPython, Sparql
from warmgraph.service.rest.app import create_app
from warmgraph.service.rest.route_permissions import NEEDS
from warmgraph.service.schema.requests import StreamOptions
from warmgraph.service.settings import Settings, variable

PROMISED = Path(__file__).with_name("surface.txt")
_CHECKOUT = Path(__file__).parents[2]

# What the manual has a rung's author, a benchmark or an embedding program import: the module,
# then each name in it, with the members that are promised.
_IMPORTS = {
    "sandboxes.protocol": {
        "Sandbox": "name probe execute glance sweep checks",
        "Probe": "available shown detail modules",
        "Job": "code limits",
        "Limits": "timeout_s",
        "SandboxResult": "status exit_code stdout stderr",
        "Channel": "started output call",
        "Blueprint": "",
        "NotStarted": "",
        "SandboxFatalError": "",
        "Unfit": "",
    },
    "sandboxes.forkable": {
        "ForkableSandbox": "warm_spec warm run_forked",
        "ParentHandle": "",
        "WarmSpec": "",
    },
    "sandboxes.workspaces": {"WorkspaceSandbox": "open_workspace freeze", "Resident": ""},
    "sandboxes.wasm.direct": {"Direct": "run"},
    "service.embedded": {"embedded_client": ""},
}
# The same for the plug-ins in client/. Their frameworks cannot be imported beside our own pins.
_PLUG_INS = {
    "deepagents": {"WarmgraphSandbox": "workspace close __enter__ __exit__"},
    "inspect_ai": {"WarmgraphConfig": ""},
}
# The manual's table of named queries for users. The service's own may change with its planner.
_USERS_QUERIES = {
    *("ancestors", "descendants", "lineage", "common_ancestor", "supersets", "holders"),
    *("executions", "live_parents", "policy_rungs", "rungs", "policies", "nodes", "principals"),
    *("unpreloadable", "exposure", "exposure_summary", "recent", "why", "workspaces", "memory"),
}


def present():
    """Every line that the code could promise, whether or not the manual shows it."""
    return {*_interfaces(), *(line for line, _ in _named())}


def documented():
    """The lines that must be promised."""
    pages = [_CHECKOUT / "README.md", *_CHECKOUT.glob("docs/**/*.md")]
    manual = "".join(page.read_text() for page in pages if page.stem != "architecture")
    code = " ".join(re.findall(r"```.*?```|`[^`]*`", manual, re.DOTALL))
    words = {*re.findall(r"\w+", code), *re.findall(r"(?<!\w):\w+", code)}
    return {*_interfaces(), *(line for line, shown_as in _named() if words >= shown_as)}


def _interfaces():
    yield from _http()
    yield from _commands("warmgraph", typer.main.get_command(app))
    yield from _imports()
    yield from _plug_ins()
    yield from _packaging()
    yield from _queries()


def _named():
    """Lines, each with the words by which the manual would show it."""
    yield from _client()
    yield from _terms()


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


def _imports():
    for module, names in _IMPORTS.items():
        for name, members in names.items():
            value = getattr(import_module(f"warmgraph.{module}"), name)
            yield f"import warmgraph.{module}.{name}"
            has = {*dir(value), *inspect.get_annotations(value)}
            yield from (f"attribute {name}.{each}" for each in members.split() if each in has)


def _plug_ins():
    """Read from their source."""
    for module, names in _PLUG_INS.items():
        tree = ast.parse((_CHECKOUT / "client" / f"{module}.py").read_text())
        for kind in (each for each in tree.body if isinstance(each, ast.ClassDef)):
            for decorator in map(ast.unparse, kind.decorator_list):
                for name in re.findall(r"sandboxenv\(name='(\w+)'", decorator):
                    yield f"inspect sandbox {name}"
            if kind.name in names:
                yield f"import warmgraph.client.{module}.{kind.name}"
                yield from _class_in_source(kind, names[kind.name].split())


def _class_in_source(kind, members):
    methods = {each.name: each for each in kind.body if isinstance(each, ast.FunctionDef)}
    has = {*methods, *re.findall(r"\bself\.(\w+) = ", ast.unparse(kind))}
    yield from (f"attribute {kind.name}.{each}" for each in members if each in has)
    if constructor := methods.get("__init__"):
        places = {each.arg: place for place, each in enumerate(constructor.args.args) if place}
        places |= {each.arg: "=" for each in constructor.args.kwonlyargs}
        for name, place in places.items():
            yield f"argument {kind.name}.__init__ {name} {place}"


def _packaging():
    project = tomllib.loads((_CHECKOUT / "pyproject.toml").read_text())["project"]
    yield from (f"extra {name}" for name in project["optional-dependencies"])
    yield from (f"entry point inspect_ai {name}" for name in project["entry-points"]["inspect_ai"])


def _queries():
    for query in library().values():
        if query.name in ("route", "superset"):
            yield f"query {query.name}"
        if query.name in _USERS_QUERIES:
            yield f"query {query.name}"
            yield from (f"query {query.name} {each.name}" for each in query.variables)


def _client():
    made_by_users = (client.Client, client.AsyncClient, WarmgraphExecutor)
    for kind in (*(getattr(client, name) for name in client.__all__), WarmgraphExecutor):
        yield f"class {kind.__name__}", {kind.__name__}
        for field in dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ():
            yield f"attribute {kind.__name__}.{field.name}", {field.name}
        for name, member in _members(kind).items():
            if name == "__init__" and kind in made_by_users:
                shown_as = kind.__name__
            elif not name.startswith("_"):
                shown_as = name
            else:
                continue
            yield f"attribute {kind.__name__}.{name}", {shown_as}
            for argument, place in _arguments(member):
                yield f"argument {kind.__name__}.{name} {argument} {place}", {shown_as, argument}
    for kind in (bodies.RunFields, bodies.WorkspaceFields, bodies.SnapshotFields):
        for name in kind.__annotations__:
            yield f"keyword {kind.__name__}.{name}", {name}


def _members(kind):
    """Its own, and those that it has from our other classes."""
    ours = [each for each in reversed(kind.__mro__) if each.__module__.startswith("warmgraph.")]
    return {name: member for each in ours for name, member in vars(each).items()}


def _arguments(method):
    """Each argument's name, with its position, or `=` if it is only a keyword."""
    taken = inspect.signature(method).parameters.values() if inspect.isfunction(method) else ()
    for place, each in enumerate(taken):
        if place and each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL):
            yield each.name, place if each.kind < each.KEYWORD_ONLY else "="


def _terms():
    """A rung, policy, snapshot or capability is also shown by its bare name."""
    graph = Graph().parse(data=shipped_text())
    for term, kind in graph.subject_objects(RDF.type):
        name = term.removeprefix("urn:warmgraph:")
        yield f"term {term}", {f":{name}"}
        if kind.startswith("urn:warmgraph:"):
            yield f"term {term}", {name}


if __name__ == "__main__":
    PROMISED.touch()
    lines = {*documented(), *PROMISED.read_text().splitlines()}
    PROMISED.write_text("\n".join(sorted(lines)) + "\n")
