"""A preloaded module behaves as if the program had imported it."""

import json
import random
import subprocess
import time
import tomllib
import venv
from pathlib import Path

import pytest
from support.answers import asking_if_preloaded
from support.differential import in_python, in_service, interpreters
from support.jails import CONTAINER, JAILS, in_modes

PROGRAMS = Path(__file__).parents[1] / "programs"
CASES = json.loads((PROGRAMS / "warm_state.json").read_text())
PARTS = tomllib.loads((PROGRAMS / "before_imports.toml").read_text())
INSTALLED = {"matplotlib", "python-dotenv", "tqdm", "numpy", "pandas", "sympy"}
SHARED_STATE = """
print(sorted(name for name in sys.modules if not name.startswith(('encodings.', '_cython_'))))
print(getattr(sys.modules.get('warnings'), 'filters', None))
print(sorted(map(repr, getattr(sys.modules.get('copyreg'), 'dispatch_table', ()))))
print('logging' in sys.modules and sorted(sys.modules['logging'].root.manager.loggerDict))
print([type(finder).__name__ for finder in sys.meta_path], sys.getrecursionlimit())
"""
slow = pytest.mark.slow


def case_parameter(case):
    return pytest.param(case, id=case["name"], marks=[slow] if case.get("packages") else [])


@pytest.mark.parametrize("case", [case_parameter(case) for case in CASES])
@in_modes(JAILS[:1])
def test_a_program_on_warm_state_gets_pythons_answer(jailed, case):
    fields = case.get("fields", {})
    if missing := sorted(set(case.get("packages", ())) - INSTALLED):
        fields = fields | {"packages": missing}
    if case["mode"] == "workspace":
        with jailed.service.client.workspace() as workspace:
            workspace.execute("", **fields)
            results = [workspace.execute(code) for code in case["calls"]][-1:]
    else:
        (code,) = case["calls"]
        results = [jailed.execute(code, **fields)]
        if "logging" in code:
            time.sleep(0.25)  # for the parent to be older than the program allows
        results += [
            jailed.execute(code, **fields)
            for _ in range(case.get("expect_distinct_over_runs", 2) - 1)
        ]
    assert all(result.ok for result in results), results[-1].stderr
    if "expect_distinct_over_runs" in case:
        assert len({result.stdout for result in results}) == len(results)
    else:
        assert {result.stdout for result in results} == {case["expect_stdout"]}
    for name, value in case.get("expect_fields", {}).items():
        assert getattr(results[-1], name) == value


def program(set_up, imports):
    """Set-up, then imports with what each shows, and then the state that imports share."""
    shows = PARTS["standard"] | PARTS["compiled"]
    lines = ["import sys", *set_up]
    for module in imports:
        lines.append(f"try:\n    import {module}\n    print({shows[module]})")
        lines.append("except Exception as error:\n    print(repr(error))")
    return {"code": "\n".join([*lines, SHARED_STATE])}


def random_program(seed, kind):
    choose = random.Random(seed)
    imports = [choose.choice(list(PARTS[kind])), *choose.sample(list(PARTS["standard"]), 2)]
    choose.shuffle(imports)
    # Each set-up has its turn, and a second comes by chance.
    first = PARTS["set_up"][seed % len(PARTS["set_up"])]
    return program([first, choose.choice(PARTS["set_up"] + [""] * 30)], imports)


@pytest.mark.parametrize(
    ("kind", "seed"),
    [
        *(("standard", seed) for seed in range(0, 31, 4)),
        *(pytest.param("standard", seed, marks=slow) for seed in range(31, 93)),
        *(pytest.param("compiled", seed, marks=slow) for seed in range(0, 31, 3)),
    ],
)
@in_modes(JAILS[:1])
def test_set_up_before_imports_agrees_with_python(jailed, kind, seed):
    case = random_program(seed, kind)
    preloaded = [*PARTS["standard"], *(PARTS[kind] if kind == "compiled" else ())]
    assert in_service(jailed, case, imports=preloaded) == in_python(case), case["code"]


@pytest.mark.parametrize(
    ("before", "module"),
    [
        ("", "json"),
        ("import warnings; warnings.filterwarnings('ignore')", "pandas"),
        ("import random; random.seed(1)", "pandas"),
        ("import numpy; numpy.random.seed(1); numpy.set_printoptions(2)", "pandas"),
        ("import os; os.environ['API_KEY'] = 'x'; open('data.csv', 'w').close()", "pandas"),
        ("import io, sys; sys.stdin = io.StringIO(); sys.setrecursionlimit(9999)", "pandas"),
        ("import logging, tempfile; logging.basicConfig(); tempfile.mkdtemp()", "pandas"),
        (
            "import sys; sys.path.insert(0, '.'); sys.path.append('lib'); import csv, sched",
            "pandas",
        ),
        ("def f():\n    import numpy\nf()", "pandas"),
        ("from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor", "pandas"),
        ("import warnings; warnings.catch_warnings().__enter__()", "pandas"),
        pytest.param("import matplotlib; matplotlib.use('Agg')", "matplotlib.pyplot", marks=slow),
        pytest.param("import pandas, os; os.environ['A'] = ''", "matplotlib.pyplot", marks=slow),
    ],
)
@in_modes([*JAILS, CONTAINER])
def test_an_ordinary_program_stays_warm(jailed, before, module):
    assert jailed.output(asking_if_preloaded(module, before)) == "True\n"


@in_modes(JAILS[:1])
def test_a_run_with_arguments_stays_warm(jailed):
    assert jailed.output(asking_if_preloaded("pandas"), args=["--rows", "3"]) == "True\n"


@slow
@pytest.mark.parametrize("python", interpreters()[-1:])
def test_an_import_that_uses_the_arguments_gets_the_runs_own(new_service, tmp_path, python):
    uses = {
        "index": "sys.argv[-1]",
        "count": "len(sys.argv)",
        "member": "'-v' in sys.argv",
        "joined": "' '.join(sys.argv)",
        "added": "['first'] + sys.argv",
        "compared": "['main.py'] == sys.argv",
        "unpacked": "(lambda *words: words)(*sys.argv)",
        "formatted": "f'{sys.argv}'",
        "copied": "__import__('copy').copy(sys.argv)",
        "parsed": "__import__('argparse').ArgumentParser().parse_known_args()[1]",
        "original": "sys.orig_argv[-1]",
        "kept": "sys.argv",
    }
    subprocess.run([python, "-m", "venv", "--without-pip", tmp_path / "guest"], check=True)
    packages = next((tmp_path / "guest").glob("lib/python*/site-packages"))
    for name, use in uses.items():
        (packages / f"{name}.py").write_text(f"import sys\nVALUE = {use}")
    python = tmp_path / "guest/bin/python"
    service = new_service("--python", python)
    code = "\n".join(f"import {name}; print({name}.VALUE)" for name in uses)
    code += "\nprint(type(copied.VALUE) is type(kept.VALUE) is list)"
    for args in ([], ["-v"]):
        case = {"code": code, "args": args}
        assert in_service(service, case, imports=list(uses)) == in_python(case, python)
    assert service.execute(asking_if_preloaded("index"), imports=list(uses)).stdout == "True\n"


@slow
def test_a_library_that_asks_for_the_temporary_folder_stays_warm(new_service, tmp_path):
    venv.create(tmp_path / "guest", symlinks=True)
    (packages,) = (tmp_path / "guest").glob("lib/python*/site-packages")
    (packages / "asks.py").write_text("import tempfile\nFOLDER = tempfile.gettempdir()")
    (packages / "after.py").write_text("import asks")
    service = new_service("--python", tmp_path / "guest/bin/python")
    code = asking_if_preloaded("after", "import tempfile")
    assert service.execute(code, imports=["after"]).stdout == "True\n"
    code = "import tempfile; tempfile.tempdir = 'mine'; import asks; print(asks.FOLDER)"
    assert service.execute(code, imports=["after"]).stdout == "mine\n"


@slow
@pytest.mark.parametrize("python", interpreters())
def test_the_standard_library_is_preloaded_on_each_interpreter(new_service, python):
    service = new_service("--python", python)
    for module in ("typing", "email.parser"):
        code = asking_if_preloaded(module, "import collections")
        assert service.execute(code, imports=[module]).stdout == "True\n"
    case = {"code": "import sys, json" + SHARED_STATE}
    assert in_service(service, case) == in_python(case, python)


@slow
def test_a_stream_that_a_package_replaced_at_start_up_stays_replaced(new_service, tmp_path):
    venv.create(tmp_path / "guest", symlinks=True)
    (packages,) = (tmp_path / "guest").glob("lib/python*/site-packages")
    (packages / "own_input.pth").write_text("import io, sys; sys.stdin = io.StringIO('own')")
    service = new_service("--python", tmp_path / "guest/bin/python")
    assert service.execute("import sys; print(sys.stdin.read())").stdout == "own\n"


CONFIGURES_NUMPY = """
import os
print('before')
os.environ['NUMPY_MADVISE_HUGEPAGE'] = '0'
import numpy, pandas
print(numpy._core.multiarray._get_madvise_hugepage(), pandas.Series([1, 2]).sum())
"""


@in_modes([*JAILS, CONTAINER])
def test_a_run_that_starts_again_has_its_output_and_files_once(jailed):
    code = f"print(input(), file=open('log', 'a'))\n{CONFIGURES_NUMPY}"
    result = jailed.execute(code, stdin="line", fetch=["log"])
    assert (result.stdout, result.files["log"]) == ("before\nFalse 3\n", b"line\n")


# These two copy more of numpy and pandas than the small disks of `jailed` hold.
@slow
def test_a_run_that_has_called_back_or_streamed_is_not_repeated(service):
    calls, heard = [], []
    result = service.execute(f"note(1)\n{CONFIGURES_NUMPY}", callbacks={"note": calls.append})
    assert (result.stdout, calls) == ("before\nFalse 3\n", [1]), result.stderr
    service.execute(CONFIGURES_NUMPY, on_stdout=heard.append)
    assert "".join(heard) == "before\nFalse 3\n"


@in_modes([*JAILS, CONTAINER])
def test_an_extension_is_copied_whatever_the_program_has_patched(jailed):
    code = """
import builtins, os, sys
home = os.environ['HOME']
os.environ['HOME'] = '/nowhere'
builtins.open = os.mkdir = os.unlink = os.rmdir = None
sys.argv = ['other']
import _decimal
print(_decimal.Decimal(1) / 4, os.listdir(home))
"""
    result = jailed.execute(code, imports=["_decimal"], on_stdout=[].append)
    assert result.stdout == "0.25 []\n", result.stderr


@slow
def test_a_workspace_imports_afresh_and_keeps_its_variables(service):
    with service.client.workspace(imports=["matplotlib.pyplot"]) as workspace:
        workspace.execute("x = 1; open('matplotlibrc', 'w').write('lines.linewidth: 7')")
        assert workspace.execute(CONFIGURES_NUMPY).stdout == "before\nFalse 3\n"
        drawn = workspace.execute(
            "import matplotlib.pyplot as plt\nprint(x, plt.plot([1])[0].get_linewidth())"
        )
    assert (drawn.stdout, ["image/png" in each for each in drawn.outputs]) == ("1 7.0\n", [True]), (
        drawn.stderr
    )


@in_modes(JAILS)
def test_only_the_imports_of_a_named_snapshot_are_in_sight(jailed):
    code = (
        "import sys; print('xml.dom' in sys.modules, 'wave' in sys.modules, 'json' in sys.modules)"
    )
    assert jailed.output(code, imports=["xml.dom"]) == "False False False\n"
    for setup in ("", "x = 1"):
        named = jailed.snapshot(setup, imports=["xml.dom"])
        assert jailed.output(code, snapshot=named, imports=["wave"]) == "True False False\n"


@in_modes(JAILS)
def test_setup_code_comes_before_the_imports_that_follow_it(jailed):
    named = jailed.snapshot("import math; math.tau = 6")
    code = "import statistics, wave; print(statistics.tau)"
    assert jailed.output(code, snapshot=named) == "6\n"
    assert jailed.output(code, snapshot=named, imports=["wave"]) == "6\n"


@in_modes(JAILS[:1])
def test_a_large_import_does_not_keep_the_programs_globals_alive(jailed):
    code = """
import numpy
import os, weakref
class Kept: pass
kept = Kept()
os.watching = weakref.ref(kept, print)
"""
    assert jailed.output(code, snapshot="numpy").startswith("<weakref")


@in_modes(JAILS[:1])
def test_a_fork_renews_the_threads_and_locks_of_preloaded_modules(jailed):
    code = """
import pandas, logging, os, threading
handler, is_held, may_end = logging.Handler(), threading.Event(), threading.Event()
def hold():
    with handler.lock:
        is_held.set()
        may_end.wait()
threading.Thread(target=hold).start()
is_held.wait()
if not os.fork():
    print(threading.active_count(), handler.lock.acquire(timeout=5), flush=True)
    os._exit(0)
os.wait()
may_end.set()
"""
    assert jailed.output(code) == "1 True\n"


FIRST_IMPORTS = {
    "several": {"code": '"""Text."""\nimport sys, json, random\nfrom typing import List'},
    "nested": {"code": "import sys, numpy.random, json"},
    "a submodule by name": {"code": "import sys\nfrom json import tool\nimport decimal"},
    "a missing name": {"code": "from json import absent\nimport decimal"},
    "an own file": {"code": "import sys, json, heapq", "files": {"heapq.py": "print('own')"}},
    "a variable": {
        "code": "import sys, numpy\nprint(numpy._core.multiarray._get_madvise_hugepage())",
        "env": {"NUMPY_MADVISE_HUGEPAGE": "0"},
    },
}


@pytest.mark.parametrize("name", FIRST_IMPORTS)
@in_modes(JAILS[:1])
def test_a_programs_first_imports_give_pythons_answer(jailed, name):
    case = FIRST_IMPORTS[name] | {"code": FIRST_IMPORTS[name]["code"] + SHARED_STATE}
    assert in_service(jailed, case) == in_python(case)
