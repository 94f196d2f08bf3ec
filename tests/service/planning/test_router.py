"""/plan and /execute ask the graph one question, from the ontology's rules and the rungs' word."""

import pytest
from support.answers import refusal
from support.needs import CHECKOUT
from support.rungs import install
from support.services import RunningService

LISTED = """
import ast
from warmgraph.sandboxes.protocol import NATIVE, Probe, Sandbox, SandboxResult

class Listed(Sandbox):
    name = "listed"

    @staticmethod
    def misfit(tree, inputs, callbacks):
        return "it asserts" if isinstance(tree.body[0], ast.Assert) else None

    async def probe(self):
        return Probe(True, NATIVE | {"Confined"}, modules=frozenset({"json"}))

    async def execute(self, job, channel):
        return SandboxResult("ok", 0)
"""
RUNG = ':listed a :Rung ; :name "listed" ; :rank 1 ; :hasCapability :Confined, :NativeRuntime .'
FIRST = (CHECKOUT / "tests/promises/ontology-1.ttl").read_text()


@pytest.fixture(scope="module")
def with_plugin(tmp_path_factory):
    """A service with a native rung that lists its modules."""
    env = install(tmp_path_factory.mktemp("rung"), "listed", LISTED, "listed = listed:Listed")
    with RunningService(env=env) as service:
        yield service


@pytest.fixture
def listed(with_plugin):
    """That service, with the first release's ontology and the rung's statement."""
    with_plugin.client.apply_ontology(FIRST + RUNG)
    return with_plugin


def reason(plan, rung):
    return next(each["reason"] for each in plan["rejected"] if each["rung"] == rung)


def test_a_plan_names_the_rung_that_runs_the_code(listed):
    code = "try:\n    import tkinter\nexcept ImportError:\n    pass"
    assert listed.client.plan(code, rung="listed")["rung"] == "listed"
    assert listed.client.plan(code)["rung"] == listed.execute(code).rung == "listed"
    for ask in (listed.client.plan, listed.execute):
        assert "no module tkinter" in refusal(ask, code, policy="light", rung="listed").detail


def test_a_rung_says_for_itself_what_is_outside_its_subset(listed):
    listed.client.apply_ontology(FIRST + RUNG.replace(", :NativeRuntime", ""))
    assert listed.client.plan("1", policy="light", rung="listed")["rung"] == "listed"
    plan = listed.client.plan("assert 1", policy="light")
    assert reason(plan, "listed").endswith("which the request requires: it asserts.")


def test_doctor_lists_what_an_older_ontology_gets_from_the_release(listed):
    checks = {each["name"]: each for each in listed.client.doctor()["checks"]}
    assert ":threadModules" in checks["ontology_additions"]["detail"]


def test_an_operators_rule_routes_code_under_any_policy(listed):
    rule = """
    :Gpu a :Capability .
    :forkserver :hasCapability :Gpu .
    :gpuCode a :CodeRule ; :onImport "csv" ; :needsCapability :Gpu .
    """
    listed.client.apply_ontology(FIRST + RUNG + rule)
    plan = listed.client.plan("import csv")
    assert plan["rung"] == listed.execute("import csv").rung == "forkserver"
    assert "lacks Gpu, which the request requires: it imports csv" in reason(plan, "listed")
    assert listed.execute("import json").rung == "listed"
