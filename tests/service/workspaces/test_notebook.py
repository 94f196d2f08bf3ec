"""A workspace as a notebook: source files, spawned pools, one event loop, magics, rich output."""

import json
from importlib.util import find_spec
from pathlib import Path

import pytest
from support.agents import LANDLOCK, NAMESPACES, taken
from support.answers import asking_if_preloaded
from support.jails import in_modes
from support.needs import lacking

CASES = json.loads(Path(__file__).with_name("notebook.json").read_text())
SPAWN = "import multiprocessing as mp\nspawn = mp.get_context('spawn')\n"
PLT = "import matplotlib.pyplot as plt\n"
RECORDS = """
from dataclasses import dataclass
from collections import namedtuple
import functools, os.path, threading
Pair = namedtuple('Pair', 'a b')
TABLE, lock, double = {}, threading.Lock(), lambda n: 2 * n
@dataclass
class Box:
    size: int
    scale = 1
@functools.cache
def grow(box_size):
    with lock:
        return Box(double(box_size) * Box.scale + TABLE['add']), Pair(os.path.sep, offset)
def start(value):
    global offset
    offset = value
def note():
    log.write('never')
log = open('log', 'w'); log.write('kept'); log.flush()
print('ran')
"""


@pytest.fixture
def space(host):
    return host.open()


def last_of(space, *calls):
    """The reply to the last call, after the others have gone well."""
    for code in calls[:-1]:
        assert (reply := space.run(code))["status"] == "ok", reply
    return space.run(calls[-1])


def is_slow(case):
    return "packages" in case or "multiprocessing" in json.dumps(case)


@pytest.mark.parametrize(
    "case",
    [pytest.param(c, id=c["name"], marks=[pytest.mark.slow] * is_slow(c)) for c in CASES],
)
def test_the_answer_is_that_of_a_notebook(host, case):
    for package in case.get("packages", ()):
        if not find_spec({"ipython": "IPython"}.get(package, package)):
            lacking(f"{package} is not installed")
    if case["mode"] == "workspace":
        reply = last_of(host.open(), *case["calls"])
    elif case["mode"] == "snapshot":
        made = taken(host.http.post("/snapshots", json={"setup": case["setup"]}))
        reply = host.run(*case["calls"], snapshot=made["id"])
    else:
        assert host.run(*case["calls"])["stdout"] == case["expect_stdout"]
        reply = host.run(*case["calls"], imports=["plotly.express", "plotly.io"])
    assert (reply["status"], reply["stdout"]) == ("ok", case["expect_stdout"]), reply
    if kinds := case.get("expect_outputs"):
        assert len(reply["outputs"]) == len(kinds)
        assert all(kind in output for kind, output in zip(kinds, reply["outputs"], strict=True))


PRINTED = {
    "a redefined class": (
        ["class A:\n    def f(self): pass\nold = A", "class A: pass", "import inspect"],
        "print(inspect.getsource(old), inspect.getsource(A), end='')",
        "class A:\n    def f(self): pass\n class A: pass\n",
    ),
    "a function's file": (
        ["def f(): pass"],
        "print(open(f.__code__.co_filename).read())",
        "def f(): pass\n",
    ),
    "the file's neighbours": (
        ["open('a', 'w').close()", "import os; assert os.path.dirname(__file__) == os.getcwd()"],
        "print(os.listdir())",
        "['a']\n",
    ),
    "a task from a helper": (
        [
            "import asyncio\ndef later(): return asyncio.create_task(asyncio.sleep(0, 7))",
            "t = later()",
        ],
        "print(await t)",
        "7\n",
    ),
    "a loop after asyncio.run": (
        [
            "import asyncio; t = asyncio.ensure_future(asyncio.sleep(0, 1))",
            "asyncio.run(asyncio.sleep(0))",
        ],
        "print(asyncio.get_event_loop().run_until_complete(t))",
        "1\n",
    ),
    "a task that nothing awaits": (
        [
            "import asyncio, time; t = asyncio.create_task(asyncio.sleep(0.01, 3))",
            "time.sleep(0.02)",
        ],
        "print(t.result())",
        "3\n",
    ),
    "the running loop": (
        ["import asyncio; f = asyncio.get_running_loop().create_future()", "f.set_result(2)"],
        "print(await f)",
        "2\n",
    ),
    "a loop of the caller's": (
        ["import asyncio; mine = asyncio.new_event_loop(); asyncio.set_event_loop(mine)"],
        "await asyncio.sleep(0); print(asyncio.get_running_loop() is mine)",
        "True\n",
    ),
    "earlier values": (["1", "2", "None", "3;  # hidden"], "print(_, __)", "2 1\n"),
    "a variable named _": (["_ = 'mine'", "1"], "print(_)", "mine\n"),
    "what only looks like a magic": (
        [],
        "text = '''\n!a\n%b\n'''\nprint(text.split(), (7\n% 4\n!= 0))  # why?",
        "['!a', '%b'] True\n",
    ),
    "variables in a command": (
        ["name = 'a b'"],
        "for n in (1, 2):\n    !echo \"{name}\" $n {n + 1} '$n' | awk '{print $2, $3, $4, $5}'",
        "b 1 2 $n\nb 2 3 $n\n",
    ),
    "a failed command": ([], "!echo no >&2; exit 3\nprint(_exit_code)", "no\n3\n"),
    "a command's lines": ([], "x = !echo a; \\\n  echo b\nprint(x, x.s)", "['a', 'b'] a b\n"),
    "an exported notebook": ([], "get_ipython().system('echo a')", "a\n"),
    "%cd and %env": (
        ["%mkdir d\n%cd d\n%env WORD=hi", "here = %pwd"],
        "!echo $WORD $(basename {here})",
        "hi d\n",
    ),
    "%%bash": ([], "%%bash\nfor n in 1 2; do\n  echo $n\ndone", "1\n2\n"),
    "%%writefile and %run": (
        ["%%writefile s.py\nimport sys\ngiven = __name__, sys.argv[1:]", "%run s.py a 'b c'"],
        "print(given)",
        "('__main__', ['a', 'b c'])\n",
    ),
    "%%writefile over a module of the same size and second": (
        [
            "%%writefile m.py\nn = 1",
            "!touch -d @9 m.py; python -m py_compile m.py",
            "%%writefile m.py\nn = 2",
        ],
        "!touch -d @9 m.py; python -c 'import m; print(m.n)'",
        "2\n",
    ),
    "%time": (["x = %time 6 * 7", "%time y = 1"], "print(x, y)", "42 1\n"),
    "%%time awaits": (["%%time\nimport asyncio\nawait asyncio.sleep(0, 4)"], "print(_)", "4\n"),
    "%timeit": (["seen = []", "%timeit -n 3 -r2 seen.append(1)"], "print(len(seen))", "6\n"),
    "%%capture": (["%%capture c\nprint(1)\n!echo 2"], "print(c.stdout.split())", "['1', '2']\n"),
    "%who and %reset": (["a = 1", "%reset -f\nb = 2"], "%who", "b\n"),
    "%autoreload": (
        [
            "%load_ext autoreload\n%autoreload 2",
            "%%writefile m.py\ndef f(): return 1\nclass C:\n    def g(self): return 1",
            "from m import f, C; c = C()",
            "!sed -i s/1/2/ m.py",
        ],
        "print(f(), c.g())",
        "2 2\n",
    ),
}


@pytest.mark.parametrize(("earlier", "code", "printed"), PRINTED.values(), ids=PRINTED)
def test_a_call_prints_what_it_would_in_a_notebook(space, earlier, code, printed):
    reply = last_of(space, *earlier, code)
    assert (reply["stdout"], reply["stderr"], reply["status"]) == (printed, "", "ok")


@pytest.mark.parametrize(
    ("code", "kind", "said"),
    [
        ("%nosuch", "UsageError", "timeit"),
        ("%%nosuch\n1", "UsageError", "writefile"),
        ("%%bash\nexit 4", "CalledProcessError", "status 4"),
        ("def f(): 1 / 0\n%time f()", "ZeroDivisionError", "line 1, in f"),
        ("!echo \\\n a\n1 +", "SyntaxError", "line 3"),
    ],
)
def test_a_failure_in_a_magic_is_explained(space, code, kind, said):
    error = space.run(code)["error"]
    assert error["type"] == kind and said in error["traceback"]
    assert "_warmgraph" not in error["traceback"]


def test_a_timeout_ends_a_command_with_all_that_it_started(space):
    space.output("import psutil")
    reply = space.run("!sleep 50 & sleep 50", timeout_s=0.3)
    assert (reply["status"], reply["state_lost"]) == ("timeout", False)
    running = "[p for p in psutil.process_iter() if p.name() == 'sleep' and p.status() != 'zombie']"
    space.output(f"while {running}: pass")


def test_a_task_that_never_yields_is_interrupted_and_the_state_is_kept(space):
    space.value("import asyncio\nasync def spin():\n    while True: pass")
    reply = space.run("t = asyncio.create_task(spin());", timeout_s=1)
    assert (reply["status"], reply["state_lost"]) == ("timeout", False)
    assert space.value("t.done()")


def test_the_builtin_display_takes_ipythons_options(space):
    assert space.run("display({'text/plain': 'a'}, raw=True)")["outputs"] == [{"text/plain": "a"}]


def test_a_one_shot_run_is_a_script(host):
    for code in ("!ls", "%time 1", "len?"):
        assert host.run(code)["error"]["type"] == "SyntaxError"
    assert host.value("import builtins; {'_', '__magics__'} & set(dir(builtins)) or 0") == 0
    assert host.value("6 * 7;") == 42


def test_after_a_pause_a_function_has_its_source_and_the_workspaces_builtins(space):
    source = "def show():\n    display(getsource(show)); FINAL_VAR('a', 1)\n"
    space.value(f"from inspect import getfile, getsource\nshow_too = display\n{source}")
    taken(space.host.http.post(f"{space.path}/pause"))
    reply = space.run("show(); show_too is display")
    assert (reply["result"], reply["vars"], reply.get("dropped", [])) == ("True", {"a": 1}, [])
    assert reply["outputs"] == [{"text/plain": repr(source)}]


def test_a_branch_has_the_notebooks_state(space):
    last_of(space, "from __future__ import annotations\nclass A: x: Later", "42")
    code = "import inspect\ndef f(x: Missing): pass\n_, inspect.getsource(A)"
    assert space.branch()[1].value(code) == (42, "class A: x: Later\n")


@pytest.mark.slow
def test_a_final_value_does_not_cost_a_workspace_its_preloaded_modules(host):
    space = host.open(imports=["asyncio", "pandas"])
    space.value("import inspect, multiprocessing.spawn; 42")
    assert space.output(asking_if_preloaded("pandas")) == "True\n"


@pytest.mark.slow
@in_modes([NAMESPACES, LANDLOCK])
def test_spawned_workers_have_earlier_definitions_and_no_call_runs_again(space):
    pool = "with spawn.Pool(1, start, [5]) as p: print(p.apply_async(grow, [2]).get(50))"
    reply = last_of(space, RECORDS, "TABLE['add'] = 1; Box.scale = 10", SPAWN + pool)
    assert (reply["stdout"], reply["stderr"]) == ("(Box(size=41), Pair(a='/', b=5))\n", "")
    assert space.value("open('log').read()") == "kept"


@pytest.mark.slow
def test_a_spawned_process_can_spawn_another(space):
    chain = """
def down(n):
    print(n, flush=True)
    if n:
        child = mp.get_context('spawn').Process(target=down, args=[n - 1])
        child.start(); child.join()
down(2)"""
    assert space.output(SPAWN + chain) == "2\n1\n0\n"


@pytest.mark.slow
def test_pytest_runs_the_tests_of_each_call(space):
    run = "\nimport pytest; int(pytest.main([__file__, '-q'])) if __name__ == '__main__' else 0"
    off = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    assert space.value(f"def test_it(): assert 1 == 2{run}", env=off) == 1
    assert space.value(f"def test_it(): assert 1 == 1{run}") == 0


@pytest.mark.slow
def test_savefig_after_show_saves_the_figure_that_was_shown(host):
    space = host.open(imports=["matplotlib.pyplot"])
    shown = "plt.plot([1, 2]); plt.savefig('0.png'); plt.show(); plt.savefig('1.png'); plt.clf()"
    assert len(space.run(PLT + shown)["outputs"]) == 1
    assert space.run("plt.gcf().savefig('2.png')")["outputs"] == []
    assert len(space.run("plt.plot([2, 1]); plt.savefig('3.png')")["outputs"]) == 1
    first, *others = (space.get(f"{n}.png").content for n in range(4))
    assert [each == first for each in others] == [True, True, False]


@pytest.mark.slow
@pytest.mark.parametrize("imports", [[], ["IPython.display"]], ids=["cold", "preloaded"])
def test_ipythons_display_gives_outputs(host, imports):
    code = """
from IPython.display import JSON, Math, clear_output, display
class Own:
    def _ipython_display_(self): display('own')
clear_output()
display(JSON({'a': 1}), Math('x'))
display({'text/csv': 'a'}, raw=True, display_id=True).update(2)
Own()"""
    reply = host.open(imports=imports).run(code)
    forms = [list(each.values())[-1] for each in reply["outputs"]]
    assert (reply["stdout"], forms) == ("", [{"a": 1}, "$\\displaystyle x$", "a", "2", "'own'"])


def test_a_form_that_is_not_json_is_left_out(space):
    code = """
class Odd:
    def __repr__(self): return 'odd'
    def _repr_json_(self): return {'a': float('nan')}
    def _repr_mimebundle_(self, **_): return {'image/gif': b'gif', 1: 'a', 'text/html': 5}, {}
Odd()"""
    assert space.run(code)["outputs"] == [{"text/plain": "odd", "image/gif": "Z2lm"}]
