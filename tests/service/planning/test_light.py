"""Under policy `light`, what the code needs decides where it runs."""

import pytest
from support.answers import column, refusal
from support.manual import example, shell
from support.needs import NEEDS_WASM
from support.rungs import require
from support.services import RunningService
from support.wasm import DEEP
from warmgraph.sandboxes.wasm import cache, recipe
from warmgraph.service.state import cache_directory

pytestmark = NEEDS_WASM

ARITHMETIC = "print(sum([n * n for n in range(10)]))"
GENERATOR = "def count():\n    yield 1\nprint(list(count()))"


@pytest.fixture(scope="module")
def light(service):
    require(service, "monty", "wasm")
    return service


@pytest.mark.parametrize(
    ("code", "rung", "output"),
    [
        (ARITHMETIC, "monty", "285\n"),
        ("import heapq; print(heapq.nsmallest(1, [2, 1]))", "wasm", "[1]\n"),
        (GENERATOR, "wasm", "[1]\n"),
        ("import pandas; print(pandas.Series([1, 2]).sum())", "forkserver", "3\n"),
    ],
)
def test_code_lands_on_the_lightest_rung_that_fits_and_default_on_neither(
    light, code, rung, output
):
    result = light.execute(code, policy="light")
    assert (result.rung, result.stdout) == (rung, output)
    assert light.client.plan(code, policy="light")["rung"] == rung
    assert light.execute(code).rung == "forkserver"


@pytest.mark.parametrize(
    ("code", "fields", "reason"),
    [
        ("import threading", {}, "Threads, which the request requires: it imports threading"),
        ("import asyncio; asyncio.to_thread", {}, "Threads"),
        ("from concurrent import futures", {}, "Threads"),
        ("import os; os.system('true')", {}, "Subprocesses, which the request requires: the code"),
        ("from os import fork", {}, "Subprocesses"),
        ("try:\n    import numpy\nexcept ImportError:\n    pass", {}, "it imports numpy"),
        ("__import__('num' + 'py')", {}, "ThirdPartyLibraries"),
        ("exec('import numpy')", {}, "ThirdPartyLibraries"),
        ("import helper", {"files": {"helper.py": "import numpy"}}, "it imports numpy"),
        ("1", {"imports": ["numpy"]}, "it imports numpy"),
        ("1", {"packages": ["six"]}, "it has packages"),
        ("1", {"snapshot": "numpy"}, "its snapshot imports numpy"),
        ("import ssl", {}, "It has no module ssl"),
        ("import sys; sys.maxsize", {}, "the code uses sys.maxsize"),
        ("open('/etc/os-release')", {}, "names the path"),
        ("assert 0", {"env": {"PYTHONOPTIMIZE": "1"}}, "it sets PYTHONOPTIMIZE"),
        ("def f(x: List[int]): pass", {}, "an annotation has List before"),
        ("class A:\n    def f(self) -> A: pass", {}, "an annotation has A before"),
        ("import asyncio; asyncio.get_event_loop()", {}, "uses get_event_loop"),
        ("import os; os.read(0, os.fstat(0).st_size)", {}, "uses os.fstat"),
        ("import time; time.strftime('%l%P')", {}, "may give '%l%P' to time"),
        ("import struct; struct.pack('2L', 1, 2)", {}, "may give '2L' to struct"),
        ("1", {"files": {f"m{n}.py": "" for n in range(99)}}, "too long"),
        ("def (", {}, "does not parse"),
        ("[" * 200 + "]" * 200, {}, "nests deeply"),
        ("1" + "+1" * 15_000, {}, "nests deeply|FullLanguage"),
        ("x = 1\n" * 100_000, {}, "too long"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_the_plan_says_why_the_light_rungs_were_passed_over(light, code, fields, reason):
    plan = light.client.plan(code, policy="light", **fields)
    why = {each["rung"]: each["reason"] for each in plan["rejected"]}
    assert any(each in why["monty"] for each in reason.split("|"))
    assert "|" in reason or (plan["rung"], reason in why["wasm"]) == ("forkserver", True)


def test_a_snapshot_with_setup_is_made_and_used_natively(light):
    made = light.client.create_snapshot(setup="RATE = 2", policy="light")
    result = light.execute("print(RATE)", snapshot=made["id"])
    assert (result.rung, result.stdout) == ("forkserver", "2\n")


def test_a_failure_on_monty_is_worded_by_cpython_and_streamed_once(light):
    said = []
    result = light.execute("print('once')\n{}[1]", policy="light", on_stdout=said.append)
    assert (result.rung, "".join(said), result.error["message"]) == ("wasm", "once\n", "1")


def test_what_wasm_cannot_do_moves_on_only_if_it_had_no_effect(light):
    def run(code, **fields):
        return light.execute(f"{GENERATOR}\n{code}", policy="light", **fields)

    too_wide = "len(range(2**40))"
    assert light.client.plan(f"{GENERATOR}\n{too_wide}", policy="light")["rung"] == "wasm"
    assert run(too_wide).rung == "forkserver"

    out, err = [], []
    streamed = run(too_wide, on_stdout=out.append, on_stderr=err.append)
    assert (streamed.rung, streamed.error["type"]) == ("wasm", "OverflowError")
    assert ("".join(out), "".join(err)) == ("[1]\n", streamed.error["traceback"])

    calls = []
    called = run(f"note(1)\n{DEEP}", callbacks={"note": calls.append})
    assert (called.rung, called.status, called.error["type"]) == ("wasm", "killed", "WasmTrap")
    assert calls == [1]


def test_what_monty_could_get_wrong_after_streaming_is_kept_off_it(light):
    code = "def f(n):\n    return n and max(f(n - 1) for _ in [1])\nprint(f(20))"
    assert light.client.plan(code, policy="light")["rung"] == "monty"
    with light.client.stream("print(1)", policy="light") as events:
        assert [*events][-1].rung == "monty"
    said = []
    slow = f"print('start')\nfor i in range(4000000):\n    pass\n{code}"
    result = light.execute(slow, policy="light", on_stdout=said.append)
    assert (result.rung, "".join(said)) == ("wasm", "start\n0\n")


@pytest.mark.parametrize("code", ["return 1", "x = 1\nglobal x", "def f(a, a): pass"])
def test_a_mistake_that_only_the_compiler_finds_is_still_one(light, code):
    assert light.execute(code, policy="light").error["type"] == "SyntaxError"


def test_the_manuals_examples_run(light, tmp_path):
    assert shell(example("wasm-run"), tmp_path, light) == "[1, 2]\n"
    modules = column(light.client.sparql(example("rung-modules")), "module")
    assert "urn:warmgraph:module:heapq" in modules


def test_each_rungs_modules_are_in_the_graph(light):
    query = "SELECT ?name WHERE { ?r :hasModule <urn:warmgraph:module:%s> ; :name ?name }"
    having = {
        m: set(column(light.client.sparql(query % m), "name")) for m in ("math", "csv", "ssl")
    }
    assert having == {"math": {"monty", "wasm"}, "csv": {"wasm"}, "ssl": set()}


def test_with_no_jail_default_is_refused_and_suggests_light(light):
    with RunningService(jail="none") as service:
        refused = refusal(service.execute, ARITHMETIC)
        assert refused.code == "no_rung"
        assert 'Policy "light" has monty, wasm' in refused.fix
        assert service.execute(ARITHMETIC, policy="light").rung == "monty"


@pytest.mark.parametrize("cached", ["nothing", "damaged"])
def test_no_request_waits_for_a_build_while_another_rung_is_up(
    light, new_service, tmp_path, cached
):
    if cached == "damaged":
        (folder := tmp_path / "warmgraph/wasm").mkdir(0o700, parents=True)
        whole = cache.find(cache_directory() / "wasm", recipe.root().key)
        (folder / whole.name).write_bytes(whole.read_bytes()[:5000])
    service = new_service(env={"XDG_CACHE_HOME": tmp_path})
    assert service.execute(GENERATOR, policy="light").rung == "forkserver"
    plan = service.client.plan(GENERATOR, policy="light")
    assert (plan["rung"], plan["rejected"][-1]["rung"]) == ("forkserver", "wasm")
