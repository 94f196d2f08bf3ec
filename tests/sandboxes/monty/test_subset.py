"""Code is kept off Monty, moves on from it, or gets CPython's answer there."""

import ast
import gzip
import io
import json
import random
import subprocess
import sys
import tomllib
import warnings
from contextlib import redirect_stdout
from importlib.util import find_spec
from pathlib import Path

import pytest
from support.needs import lacking, shared_file
from warmgraph.sandboxes.monty import MontySandbox
from warmgraph.sandboxes.protocol import Blueprint, Channel, Job, RungSettings, Unfit
from warmgraph.sandboxes.registry import WarmParentRegistry

PROGRAMS = Path(__file__).parents[1] / "programs"
CASES = tomllib.loads((PROGRAMS / "monty.toml").read_text(encoding="utf-8"))
GRAMMAR = tomllib.loads((PROGRAMS / "monty_grammar.toml").read_text(encoding="utf-8"))


@pytest.fixture
async def rung(tmp_path, monkeypatch):
    if not find_spec("pydantic_monty"):
        lacking("the monty extra is not installed")
    # No service is here to try a slow start again.
    monkeypatch.setattr("warmgraph.sandboxes.monty.run._START_S", 30)
    sandbox = MontySandbox(RungSettings(sys.executable, tmp_path), WarmParentRegistry(1, 1 << 30))
    yield sandbox
    await sandbox.close()


class Tool(Channel):
    def __init__(self):
        self.calls = []

    def __call__(self, value):
        self.calls.append(value)
        if value == "bad":
            raise ConnectionError("it is down")
        return value

    async def call(self, name, args, kwargs):
        return self(*args)


def callbacks_of(code):
    return {"tool": False} if "tool" in code else {}


def why_not(code):
    with warnings.catch_warnings(action="ignore"):
        return MontySandbox.misfit(ast.parse(code), (), callbacks_of(code))


async def on_monty(rung, code):
    tool = Tool()
    result = await rung.execute(
        Job(code.encode(), Blueprint("b"), callbacks=callbacks_of(code)), tool
    )
    assert result.status != "ok" or not result.stderr
    return result.stdout.decode(), result.result, (result.error or {}).get("type"), tool.calls


def on_cpython(code):
    tree, tool, printed, value, error = ast.parse(code), Tool(), io.StringIO(), None, None
    last = tree.body.pop().value if isinstance(tree.body[-1], ast.Expr) else None
    namespace = {"__name__": "__main__", "tool": tool}
    try:
        with redirect_stdout(printed):
            exec(compile(tree, "main.py", "exec"), namespace)
            value = last and eval(compile(ast.Expression(last), "main.py", "eval"), namespace)
    except Exception as raised:
        error = type(raised).__name__
    return printed.getvalue(), None if value is None else repr(value), error, tool.calls


@pytest.mark.parametrize("name", CASES["kept_off"])
async def test_code_is_kept_off(rung, name):
    code = CASES["kept_off"][name]
    assert why_not(code).startswith("line ")
    with pytest.raises(Unfit) as refusal:
        await on_monty(rung, code)
    assert refusal.value.result is None


@pytest.mark.parametrize("name", CASES["moves_on"])
async def test_run_moves_on(rung, name):
    code = CASES["moves_on"][name]
    assert why_not(code) is None
    with pytest.raises(Unfit):
        await on_monty(rung, code)


@pytest.mark.parametrize("name", CASES["same"])
async def test_answer_is_cpythons(rung, name):
    code = CASES["same"][name]
    expected = on_cpython(code)
    assert expected[2] is None
    assert await on_monty(rung, code) == expected


@pytest.mark.parametrize(
    "code",
    [
        "x = " + "1 + " * 900 + "1",
        "x = " + "[" * 150 + "]" * 150,
        "if 0: pass\n" + "elif 0: pass\n" * 300,
        "any(1 " + "for a in 'a' " * 500 + ")",
        "x: " + "int | " * 500 + "int = 1",
        "x = {1}" + " | {1}" * 900,
    ],
    ids=["operators", "brackets", "branches", "clauses", "annotation", "sets"],
)
def test_deep_code_is_refused_without_recursing_far(code):
    assert "too deeply" in why_not(code)


def test_the_reason_names_the_line():
    assert why_not("x = 1\n\nclass A: pass") == "line 3 has a class"


def test_inputs_and_callbacks_are_known_names_unless_they_hide_what_monty_needs():
    tree = ast.parse("print(ask(n))")
    assert MontySandbox.misfit(tree, ["n"], ["ask"]) is None
    assert MontySandbox.misfit(tree, [], ["ask"]) == "line 1 has the unknown name n"
    assert MontySandbox.misfit(tree, ["n", "len"], ["ask"]) == "it has an input named 'len'"
    assert MontySandbox.misfit(tree, ["n"], ["ask", "sum"]) == "it has a callback named 'sum'"


def test_the_allow_list_answers_for_any_module():
    for path in sorted(Path(ast.__file__).parent.glob("[a-f]*.py")):
        for statement in ast.parse(path.read_bytes()).body:
            for node in statement.body if isinstance(statement, ast.ClassDef) else [statement]:
                assert isinstance(
                    MontySandbox.misfit(ast.Module([node], []), ["re", "os"], ["f"]), str | None
                )


def test_the_package_loads_and_says_what_to_install_without_the_extra():
    code = """if True:
        import asyncio, sys
        sys.modules["pydantic_monty"] = None
        from warmgraph.sandboxes.monty import MontySandbox
        probe = asyncio.run(MontySandbox(None, None).probe())
        print(probe.available, probe.fix)
    """
    printed = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert printed == "False pip install '.[monty]' in the checkout\n"


@pytest.mark.slow
async def test_humaneval_programs_that_fit_pass_and_their_controls_fail(rung):
    with gzip.open(shared_file("data/HumanEval.jsonl.gz"), "rt") as lines:
        problems = [json.loads(line) for line in lines]
    fitting = 0
    for problem in problems:
        ending = f"\n{problem['test']}\ncheck({problem['entry_point']})"
        code = problem["prompt"] + problem["canonical_solution"] + ending
        if MontySandbox.misfit(ast.parse(code), (), ()) is None:
            fitting += 1
            assert await on_monty(rung, code) == on_cpython(code), problem["task_id"]
        control = problem["prompt"] + "    raise NotImplementedError" + ending
        if MontySandbox.misfit(ast.parse(control), (), ()) is None:
            with pytest.raises(Unfit) as moved:
                await on_monty(rung, control)
            assert moved.value.result.error["type"] == "NotImplementedError", problem["task_id"]
    assert fitting >= 140


def grow(chance, symbol, depth):
    """Each `<symbol>` in a rule is grown in turn, and indented as far as its line is."""
    rules = GRAMMAR[symbol]
    is_leaf = "leaves" in rules and (depth <= 0 or chance.random() < 0.2)
    text = chance.choice(rules["leaves" if is_leaf else "rules"])
    while found := next((s for s in GRAMMAR if f"<{s}>" in text), None):
        before, _, after = text.partition(f"<{found}>")
        line = before.rpartition("\n")[2]
        indent = " " * (len(line) - len(line.lstrip()))
        text = before + grow(chance, found, depth - 1).replace("\n", f"\n{indent}") + after
    return text


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.slow
async def test_generated_programs_get_cpythons_answer(rung, seed):
    chance = random.Random(seed)
    admitted = sound = answered = 0
    for _ in range(200):
        code = grow(chance, "program", 4)
        if why_not(code):
            continue
        admitted += 1
        with warnings.catch_warnings(action="ignore"):
            expected = on_cpython(code)
        sound += expected[2] is None
        try:
            assert await on_monty(rung, code) == expected, code
        except Unfit:
            continue
        answered += 1
    assert admitted > 140
    assert sound > admitted / 2
    assert answered > 0.9 * sound
