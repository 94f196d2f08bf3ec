"""The shape of the source tree: what may import what, and that every part is packaged."""

import ast
import sys
import tomllib
from collections import Counter, defaultdict
from functools import cache
from graphlib import TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PARTS = ("client", "kg", "ontology", "queries", "sandboxes", "service")
RDF = ("pyoxigraph", "rdflib", "owlrl", "pyshacl")
WEB = ("fastapi", "starlette", "uvicorn", "httptools")
RUNTIMES = ("docker", "wasmtime")
MOST_MODULES = 16
# Classes that stand for one thing, on the two sides of a boundary that no import may cross.
SAME_MEANING = {
    "CallbackError",  # what a snippet catches, in CPython and in Monty
    # The service's, as the client sees them.
    *("Ontology", "RefusedHost", "Timings", "Usage", "Workspace"),
}
# Each imports none that comes after it.
ORDERS = {
    "service": [
        f"service.{name}"
        for name in (
            *("schema", "access", "rungs", "callbacks", "network", "snapshots", "languages"),
            *("planning", "execution"),
            *("workspaces", "advisories", "operations", "cluster", "app"),
            *("console", "mcp", "rest", "cli"),
        )
    ],
    "kg": [
        "kg.core",
        "kg.history",
        "kg.checker",
        "kg.query_worker",
        "kg.routing",
        "kg.snapshots",
        "kg.graph",
        "kg.endpoint",
    ],
    "guest": [
        "sandboxes.guest.cpython",
        *("sandboxes.guest.system", "sandboxes.jail", "sandboxes.guest.snippet"),
        *(
            "sandboxes.guest.sessions",
            "sandboxes.guest.preloading",
            "sandboxes.guest.programs",
            "sandboxes.guest.notebook",
            "sandboxes.guest.saved_files",
            "sandboxes.guest.variables",
        ),
        *("sandboxes.guest.forking", "sandboxes.guest.warden", "sandboxes.guest.child"),
        *("sandboxes.guest.vm", "sandboxes.guest.launcher"),
    ],
}


def sources(folder):
    found = sorted((ROOT / folder).rglob("*.py"))
    assert found, f"{folder}/ holds no source"
    return found


def package_of(path):
    return ".".join(("warmgraph", *path.parent.relative_to(ROOT).parts))


def imported_names(source, package):
    """Every name imported anywhere in the source, also inside functions, made absolute."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


@cache
def imports_of_file(path):
    return list(imported_names(path.read_bytes(), package_of(path)))


def imports(folder):
    return [
        (str(path.relative_to(ROOT)), name)
        for path in sources(folder)
        for name in imports_of_file(path)
    ]


def within(name, packages):
    return any(name == package or name.startswith(f"{package}.") for package in packages)


def module_of(path):
    return package_of(path) if path.stem == "__init__" else f"{package_of(path)}.{path.stem}"


@cache
def import_graph():
    """Each of our modules, with those of ours that it imports."""
    paths = {module_of(path): path for part in PARTS for path in sources(part)}
    graph = {}
    for module, path in paths.items():
        names = imports_of_file(path)
        graph[module] = {name if name in paths else name.rpartition(".")[0] for name in names}
        graph[module] &= paths.keys()
    return graph


def reachable_from(package):
    """The modules of a package, and all of ours that they import, directly or not."""
    found = set()
    pending = [module for module in import_graph() if within(module, [package])]
    while pending:
        if (module := pending.pop()) not in found:
            found.add(module)
            pending += import_graph()[module]
    return found


def test_relative_and_nested_imports_are_seen():
    source = "from .. import kg\ndef late():\n    import rdflib.term\n    from .wire import Frame"
    assert set(imported_names(source, "warmgraph.sandboxes")) == {
        "warmgraph.kg",
        "rdflib.term",
        "warmgraph.sandboxes.wire.Frame",
    }


@pytest.mark.parametrize(
    ("part", "others"),
    [
        ("client", ()),
        ("kg", ("ontology", "queries")),
        ("ontology", ()),
        ("queries", ()),
        ("sandboxes", ()),
    ],
)
def test_part_imports_only_the_parts_below_it(part, others):
    allowed = [f"warmgraph.{name}" for name in (part, *others)]
    ours = [(file, name) for file, name in imports(part) if within(name, ["warmgraph"])]
    assert [(file, name) for file, name in ours if not within(name, allowed)] == []


@pytest.mark.parametrize(
    ("part", "libraries"),
    [("client", RDF + WEB + RUNTIMES), ("kg", WEB + RUNTIMES), ("sandboxes", RDF + WEB)],
    ids=["client", "kg", "sandboxes"],
)
def test_part_leaves_the_libraries_of_other_parts_alone(part, libraries):
    assert [(file, name) for file, name in imports(part) if within(name, libraries)] == []


@pytest.mark.parametrize("folder", ["sandboxes/guest", "sandboxes/jail"])
def test_code_that_runs_in_guests_needs_only_the_standard_library(folder):
    allowed = [*sys.stdlib_module_names, "warmgraph.sandboxes.guest", "warmgraph.sandboxes.jail"]
    assert [(file, name) for file, name in imports(folder) if not within(name, allowed)] == []


@pytest.mark.parametrize("order", ORDERS.values(), ids=ORDERS)
def test_a_folder_imports_only_those_before_it(order):
    packages = [f"warmgraph.{name}" for name in order]
    assert set(packages) <= import_graph().keys()
    upward = [
        (module, imported)
        for place, package in enumerate(packages)
        for module, its_imports in import_graph().items()
        for imported in its_imports
        if within(module, [package]) and within(imported, packages[place + 1 :])
    ]
    assert upward == []


@pytest.mark.parametrize("package", ["client", "kg", "service", "sandboxes", "sandboxes.guest"])
def test_the_folders_and_modules_of_a_package_form_no_cycle(package):
    prefix = f"warmgraph.{package}."

    def member_of(module):
        member = module.removeprefix(prefix).partition(".")[0]
        return "guest" if member == "jail" else member  # ORDERS puts the jail among guest/'s

    needs = defaultdict(set)
    for module, its_imports in import_graph().items():
        if module.startswith(prefix):
            members = {member_of(name) for name in its_imports if name.startswith(prefix)}
            needs[member_of(module)] |= members - {member_of(module)}
    assert any(needs.values())
    TopologicalSorter(needs).prepare()  # raises CycleError, which names the cycle


def test_a_warden_imports_nothing_that_runs_a_callers_code():
    guest = "warmgraph.sandboxes.guest"
    runners = [f"{guest}.snippet", f"{guest}.child", f"{guest}.forking.warmup"]
    assert set(runners) <= import_graph().keys()
    assert [name for name in reachable_from(f"{guest}.warden") if within(name, runners)] == []


def test_no_class_name_has_two_meanings():
    places = defaultdict(list)
    for path in (path for part in PARTS for path in sources(part)):
        for node in ast.parse(path.read_bytes()).body:
            if isinstance(node, ast.ClassDef) and node.name not in SAME_MEANING:
                places[node.name].append(module_of(path))
    assert {name: modules for name, modules in places.items() if len(modules) > 1} == {}


def test_no_folder_has_too_many_modules():
    modules = [path for part in PARTS for path in sources(part) if path.stem != "__init__"]
    counts = Counter(package_of(path) for path in modules)
    assert {folder: count for folder, count in counts.items() if count > MOST_MODULES} == {}


@pytest.mark.parametrize("part", PARTS)
def test_no_part_is_imported_by_its_folder_name(part):
    # `import kg` works from the root of a checkout, and nowhere else.
    assert [(file, name) for file, name in imports(part) if within(name, PARTS)] == []


def test_packages_list_matches_the_tree():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    in_tree = {package_of(path) for part in PARTS for path in sources(part)}
    assert sorted(project["tool"]["setuptools"]["packages"]) == sorted(in_tree)


def test_only_the_root_is_a_namespace_package():
    folders = {path.parent for part in PARTS for path in sources(part)}
    assert [folder for folder in folders if not (folder / "__init__.py").exists()] == []
    assert not (ROOT / "__init__.py").exists()
