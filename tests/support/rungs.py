"""The rungs that an ontology declares, and rungs that a test installs by entry point."""

import os
from functools import cache
from pathlib import Path

import pytest
from warmgraph.client import Refused
from warmgraph.kg import KnowledgeGraph, Ontology, shipped_text
from warmgraph.service.state import cache_directory

from .answers import rows
from .needs import lacking, slow_unless

# Those that need no engine, hypervisor or build.
QUICK_RUNGS = ("forkserver", "local", "monty")
# The variables of a real controller, if there is one. Otherwise the tests use a stand-in.
REAL_FORKD = {
    name: value
    for name, value in os.environ.items()
    if name.startswith("FORKD_") and os.environ.get("FORKD_URL")
}


def ontology_text():
    chosen = os.environ.get("CONTRACT_ONTOLOGY")
    return Path(chosen).read_text() if chosen else shipped_text()


@cache
def declared():
    """Each rung's name, with the capabilities that it is meant to have."""
    graph = KnowledgeGraph(Ontology.parse(ontology_text(), cache_directory()))
    return {rung.name: set(rung.declared_capabilities) for rung in graph.routes.rungs()}


def with_capabilities(*needed):
    names = [name for name, has in declared().items() if has >= set(needed)]
    cases = [pytest.param(name, marks=slow_unless(name in QUICK_RUNGS)) for name in names]
    return pytest.mark.parametrize("rung", cases, indirect=True)


def state_of(service, rung):
    return next(row for row in rows(service.client.query("rungs")) if row["rung"] == rung)


def require(service, *rungs):
    """Waits for any build too."""
    for rung in rungs:
        try:
            service.client.warm(rung)
        except Refused as refusal:
            lacking(str(refusal))


def install(folder, module, source, entry_point):
    """The variables under which a service finds this module, and its `name = module:Class`."""
    (folder / f"{module}.py").write_text(source)
    metadata = folder / f"{module}-1.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text(f"Name: {module}\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text(f"[warmgraph.rungs]\n{entry_point}\n")
    return {"PYTHONPATH": folder}
