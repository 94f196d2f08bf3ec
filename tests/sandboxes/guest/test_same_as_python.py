"""The same stdout, stderr and exit code as `python main.py`."""

from functools import cache

import pytest
from support.differential import cases, in_python, in_service, interpreters, request_fields
from support.jails import CONTAINER, JAILS, UNJAILED, Mode, in_modes
from support.wheels import Interpreter, build_wheel, only_from

PROGRAMS = {
    case["name"]: case for kind in ("interpreter", "shutdown", "processes") for case in cases(kind)
}
# The parts of the agent that lean hardest on the interpreter's version.
VERSION_SENSITIVE = (
    *("globals", "stack depth", "recursion depth", "StopIteration at top level", "excepthook"),
    *("a chain of exceptions", "finalisers of globals", "an executor left open", "PYTHONOPTIMIZE"),
    *("a pool by spawn", "both sides of a fork run to the end", "a process that is not joined"),
)
# From 3.14 annotations are evaluated only when they are read, and so may name what is undefined.
ANNOTATED = """import sys
class Point:
    x: int
exec(f"def move(to: {'Later' if sys.version_info >= (3, 14) else 'int'}, *, by=2): return to + by")
"""
known_answers = pytest.mark.parametrize("case", cases("known_answers"), ids=lambda c: c["name"])


@cache
def expected(name):
    return in_python(PROGRAMS[name])


def assert_known_answer(result, case):
    last_line = "".join(result.stderr.splitlines()[-1:])
    wanted = (case["stdout"], case["stderr_last_line"], case["exit_code"])
    assert (result.stdout, last_line, result.exit_code) == wanted


@pytest.mark.slow
@known_answers
@in_modes([*JAILS, CONTAINER])
def test_a_known_answer_holds_from_first_use_to_third(jailed, case):
    for _ in range(3):
        assert_known_answer(jailed.execute(case["code"], **request_fields(case)), case)


@known_answers
@pytest.mark.slow
def test_a_known_answer_holds_on_the_local_rung(jails, case):
    result = jails[UNJAILED].execute(case["code"], rung="local", **request_fields(case))
    assert result.rung == "local"
    assert_known_answer(result, case)


@pytest.mark.parametrize("name", PROGRAMS)
@in_modes([*JAILS, CONTAINER])
def test_a_program_agrees_with_python(jailed, name):
    assert in_service(jailed, PROGRAMS[name]) == expected(name)


@pytest.mark.parametrize(
    "name",
    ["a pool by fork", "a manager", "shared memory", "a signal to an own group", "a home"],
)
@in_modes(
    [Mode("landlock", abi=1), Mode("landlock", abi=5), Mode("landlock", "ordinary")], quick=[]
)
def test_brokered_calls_agree_with_python(jailed, name):
    assert in_service(jailed, PROGRAMS[name]) == expected(name)


@pytest.mark.parametrize("python", interpreters())
@pytest.mark.slow
def test_guests_can_run_on_another_interpreter(new_service, python):
    service = new_service("--python", python)
    got = {name: in_service(service, PROGRAMS[name]) for name in VERSION_SENSITIVE}
    assert got == {name: in_python(PROGRAMS[name], python) for name in VERSION_SENSITIVE}
    with service.client.workspace() as workspace:
        assert workspace.execute("%pip --version").stdout.startswith("pip ")
        assert workspace.execute(ANNOTATED).ok
        workspace.pause()
        woken = workspace.execute("Point.__annotations__, list(move.__annotations__), move(1)")
    assert (woken.result, woken.dropped) == ("({'x': <class 'int'>}, ['to'], 3)", [])


@pytest.mark.slow
def test_the_service_and_its_guests_run_on_a_python_built_for_older_systems(new_service, tmp_path):
    old = Interpreter(tmp_path / "old")
    lacks = "import os; [vars(os).pop(name, 0) for name in ('pidfd_open', 'memfd_create')]\n"
    old.install("lacks", "1", {"lacks.pth": lacks})
    (tmp_path / "sitecustomize.py").write_text(lacks)
    build_wheel(tmp_path / "wheels", "leftpad", "1.0")
    env = only_from(tmp_path / "wheels") | {"PYTHONPATH": str(tmp_path)}
    service = new_service("--python", old.python, env=env)
    assert service.execute("import leftpad", packages=["leftpad"]).ok
    code = "import os; print(hasattr(os, 'pidfd_open')); os.write(0, b'more')"
    result = service.execute(code)
    assert (result.stdout, result.error["type"]) == ("False\n", "PermissionError")
    for name in ("exec", "all descriptors closed", "PYTHONOPTIMIZE"):
        assert in_service(service, PROGRAMS[name]) == expected(name)
