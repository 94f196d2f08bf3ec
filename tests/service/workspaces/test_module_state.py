"""What a pause keeps of the state inside modules, and how it names what it cannot keep."""

import json

import pytest
from support.agents import MODES, pause, taken, woken
from support.answers import add_turtle
from support.differential import interpreters
from support.jails import MIB, in_modes

STORE = """
import dataclasses, enum, functools, os
HERE = os.path.dirname(__file__)
MISSING, A, B = object(), object(), object()
env, current = os.environ, A
counter, cache, gone = 0, {}, 1
first = second = []
remember = cache.setdefault
handlers = {"read": lambda: counter}
def bump():
    global counter
    counter += 1
    return counter
def get(key, default=MISSING, table=cache):
    return table[key] if default is MISSING else table.get(key, default)
def counted(function):
    calls = 0
    @functools.wraps(function)
    def wrapper():
        nonlocal calls
        calls += 1
        return calls
    return wrapper
@counted
def tick(): pass
def greet(): return "hello"
class Mode(enum.Enum): ON = 1
@dataclasses.dataclass
class Row:
    made = 0
    table = cache
    value: object = MISSING
    def size(self): return 1
"""
CHANGE = """
import functools, os, store
from store import MISSING, cache as alias
store.counter = 5; store.cache["a"] = store.Mode.ON; store.added = [1]; del store.gone
store.current = store.B; store.second = []; store.Row.made = 2; store.tick(); row = store.Row()
store.handlers["more"] = None; store.Row.size = lambda self: 9
def loud(function): return functools.wraps(function)(lambda: function().upper())
store.greet = loud(store.greet)
"""
HOLDS = [
    "store.bump() == 6 == store.handlers['read']()",
    "alias is store.cache is store.Row.table and store.get('a') is store.Mode.ON",
    "store.remember('b', 2) == store.get('b', MISSING) == 2",
    "row.value is store.MISSING is store.Row().value and type(row) is store.Row",
    "store.added == [1] and not hasattr(store, 'gone')",
    "store.current is store.B and store.first is not store.second",
    "(store.Row.made, row.size(), store.tick(), store.greet()) == (2, 9, 2, 'HELLO')",
    "store.env is os.environ and store.HERE == os.getcwd()",
]
LAZY_LIBRARY = """
initialized, client, retries, _table = False, None, 2, []
def first():
    global initialized, client
    if not initialized:
        _table.append("ready")
        initialized, client = True, object()
    return _table[0]
def set_retries(value):
    global retries
    retries = value
"""
TOKENS = """
import argparse
END, WORD, seen = "<end>", "attribute", []
parser = argparse.ArgumentParser()
"""
CACHED = """
import functools
def remembered(function):
    cache = functools.lru_cache(function)
    @functools.wraps(function)
    def wrapper(n): return cache(n)
    wrapper.cache_clear = cache.cache_clear
    return wrapper
@remembered
def double(n): return 2 * n
"""
STANDARD_SETTINGS = """
import csv, decimal, logging, sys, warnings
sys.setrecursionlimit(4321); csv.field_size_limit(77); decimal.getcontext().prec = 3
warnings.simplefilter("error", FutureWarning)
logging.basicConfig(level=logging.INFO, stream=sys.stdout, format="%(name)s: %(message)s")
handler = logging.FileHandler("log", "w"); logging.getLogger("app").addHandler(handler)
logging.getLogger("quiet").setLevel(logging.ERROR); logging.getLogger("app").info("before")
"""
GENERICS = """
from typing import NewType, ParamSpec, TypeAliasType, TypeVar
type Vector = list[float]
type Json = int | list[Json]
type Tree[T: int, *Rest, **P] = tuple[T, Tree[T, *Rest, P]]
def first[T: (int, str), **P](items: list[T], *more: P.args, **named: P.kwargs) -> T:
    return items[0] if T.__constraints__ == (int, str) else None
class Node[T: Node]:
    def pair[U](self, other: U) -> tuple[T, U]: return T, U
node, held = Node(), [Json]
K, Q, Id = TypeVar("K"), ParamSpec("Q"), NewType("Id", int)
Called = TypeAliasType("Called", list[K], type_params=(K,))
"""
GENERICS_HOLD = [
    "Vector.__value__ == list[float] and Vector.__module__ == '__main__'",
    "Json.__value__ == int | list[Json] and held[0] is Json",
    "repr(Tree.__type_params__) == '(T, Rest, P)' and Tree.__type_params__[0].__bound__ is int",
    "Tree.__value__.__args__[0] is Tree.__type_params__[0]",
    "first([3]) == 3 and first.__annotations__['return'] is first.__type_params__[0]",
    "Node.__type_params__[0].__bound__ is Node is type(node) is Node[Node].__origin__",
    "Node.__type_params__[0].__infer_variance__",
    "node.pair(1) == (*Node.__type_params__, *Node.pair.__type_params__)",
    "Called.__type_params__ == (K,) and Q.__name__ == 'Q' and Id.__supertype__ is int",
]


def write(space, **sources):
    for name, source in sources.items():
        space.value(f"open('{name}.py', 'w').write({source!r})")


def install(space, source):
    """Write the module `vendored`, with the record that pip would leave."""
    write(space, vendored=source)
    space.value(
        "import os; os.mkdir('v-1.dist-info')\n"
        "with open('v-1.dist-info/RECORD', 'w') as record: record.write('vendored.py,,')"
    )


def failing(space, claims):
    return space.value(f"[claim for claim in {claims!r} if not eval(claim)]")


@in_modes(MODES)
def test_an_own_modules_data_is_kept_and_still_shared(host):
    space = host.open()
    write(space, store=STORE)
    space.value(CHANGE)
    assert woken(space, times=2) == []
    assert failing(space, HOLDS) == []


def test_own_modules_that_no_variable_holds_are_kept_and_leave_the_surroundings_alone(host):
    space = host.open()
    outer = "import os, sys\nfrom inner import seen\nos.environ['A'] = 'import'; sys.path += ['/a']"
    write(space, outer=outer, inner="import outer\nseen = []")
    space.value("import os, sys; __import__('outer').seen.append(1); os.environ['A'] = 'call'")
    assert woken(space) == []
    check = "sys.modules['inner'].seen, os.environ['A'], sys.path.count('/a')"
    assert space.value(check) == ([1], "call", 1)


def test_what_cannot_be_kept_of_a_module_is_named_and_costs_no_variable(host):
    space = host.open()
    locked = "import threading\nlock, count = threading.Lock(), 0\n"
    locked += "class Bad:\n    def __reduce__(self): return int, ('no number', *self.rows)"
    write(space, locked=locked, edited="n = 0\ndef f(): return 1", removed="rows = [1]")
    space.value(
        "import json, os, locked, edited; from removed import rows\n"
        "locked.count = edited.n = 3; json.loads = lambda text: 0\n"
        "locked.bad = locked.Bad(); locked.bad.rows = [rows]; os.remove('removed.py')"
    )
    write(space, edited="n = 0\ndef f(): return 'another'")
    lost = ["edited.*", "json.loads", "locked.bad", "locked.lock", "removed.*", "removed.rows"]
    assert woken(space) == lost
    check = "locked.count, locked.lock.locked(), edited.n, edited.f(), rows"
    assert space.value(check) == (3, False, 0, "another", [1])


def test_an_installed_module_keeps_its_constants_and_names_what_was_added(host):
    space = host.open()
    install(space, "import threading\nkey, proxy, _lock = None, None, threading.Lock()")
    space.value("import vendored; vendored.key = 'set'; vendored.rows = vendored.proxy = []")
    assert woken(space) == ["vendored.proxy", "vendored.rows"]
    assert space.value("vendored.key") == "set"


def test_large_data_of_a_module_from_setup_is_saved_only_if_a_call_changed_it(host):
    setup = (
        f"with open('big.py', 'w') as f: f.write('rows = [bytes({2 * MIB})]; n = 0')\nimport big"
    )
    space = host.open(snapshot=taken(host.http.post("/snapshots", json={"setup": setup}))["id"])
    space.value("big.n = 1")
    pause(space)
    record = json.loads((host.service.state_dir / f"workspaces/{space.id}.json").read_text())
    assert record["variables"]["size"] < MIB
    space.value("big.rows.append(2)")
    assert woken(space) == []
    assert space.value("big.n, len(big.rows[0]), big.rows[1]") == (1, 2 * MIB, 2)


def test_the_standard_librarys_settings_are_kept(host):
    space = host.open()
    space.value(STANDARD_SETTINGS)
    assert woken(space, times=2) == []
    log = "logging.getLogger('app').info('after'); logging.getLogger('quiet').warning('no')"
    assert space.output(log) == "app: after\n"
    assert space.run("warnings.warn('old', FutureWarning)")["status"] == "error"
    claims = [
        "open('log').read() == 'before\\nafter\\n'",
        "logging.getLogger('app').handlers == [handler]",
        "(sys.getrecursionlimit(), csv.field_size_limit()) == (4321, 77)",
        "str(decimal.Decimal(1) / 3) == '0.333'",
    ]
    assert failing(space, claims) == []


@pytest.mark.slow
def test_the_settings_of_numpy_pandas_and_matplotlib_are_kept(host):
    space = host.open()
    space.value(
        "import numpy, pandas, matplotlib.pyplot as plt\n"
        "numpy.set_printoptions(precision=2); numpy.seterr(divide='raise')\n"
        "plt.style.use('ggplot')\n"
        "pandas.options.display.float_format = lambda n: f'<{n}>'; plt.plot([1]); plt.close()",
        timeout_s=60,
    )
    assert woken(space, times=2) == []
    claims = [
        "str(numpy.array([1 / 3])) == '[0.33]' and numpy.geterr()['divide'] == 'raise'",
        "'<0.5>' in repr(pandas.Series([0.5]))",
        "plt.plot([1])[0].get_color() == '#E24A33'",
    ]
    assert failing(space, claims) == []


@pytest.mark.slow
def test_a_setting_that_the_ontology_describes_is_kept_or_named(new_service):
    service = new_service()
    setting = ':{0} a :ProcessSetting ; :name "{0}" ; :settingOf "gc" ; :readWith "module.{1}()" ;'
    setting += ' :writeWith "module.set_threshold(*value)" .'
    add_turtle(service, setting.format("kept", "get_threshold") + setting.format("wrong", "none"))
    with service.client.workspace() as workspace:
        workspace.execute("import gc; gc.set_threshold(12345)")
        workspace.pause()
        reply = workspace.execute("gc.get_threshold()[0]")
    assert (reply.result, reply.dropped) == ("12345", ["wrong"])


@pytest.mark.slow
@pytest.mark.parametrize("python", interpreters())
def test_type_aliases_and_type_parameters_are_kept(new_service, python):
    with new_service("--python", python).client.workspace() as workspace:
        source, claims = GENERICS, GENERICS_HOLD
        if workspace.execute("import sys; sys.version_info < (3, 12)").result == "True":
            source = "from typing import *\nQ, Id = ParamSpec('Q'), NewType('Id', int)"
            claims = ["Q.__name__ == 'Q' and Id.__supertype__ is int"]
        assert workspace.execute(source).ok
        for _ in range(2):
            workspace.pause()
            reply = workspace.execute(f"[claim for claim in {claims!r} if not eval(claim)]")
            assert (reply.result, reply.dropped) == ("[]", []), reply


def test_a_library_sets_itself_up_again_and_keeps_what_its_setters_were_given(host):
    space = host.open()
    install(space, LAZY_LIBRARY)
    space.value("import vendored; vendored.first(); vendored.set_retries(5)")
    assert woken(space, times=2) == []
    assert space.value("vendored.first(), vendored.retries") == ("ready", 5)


def test_a_librarys_process_id_and_installation_path_are_the_new_interpreters(host):
    space = host.open()
    install(space, "import os, sys\npid, data = os.getpid(), sys.prefix + '/data'")
    space.value("import sys; sys.prefix, os.getpid = '/elsewhere', lambda: 12345; import vendored")
    assert woken(space) == ["os.getpid"]
    claims = ["vendored.pid == os.getpid()", "vendored.data == sys.prefix + '/data'"]
    assert failing(space, claims) == []


def test_saved_data_still_holds_a_modules_own_string_constants(host):
    space = host.open()
    write(space, tokens=TOKENS)
    space.value(
        "import tokens; from tokens import parser; tokens.seen += [tokens.END, tokens.WORD]"
    )
    assert woken(space, times=2) == []
    claims = [
        "tokens.seen[0] is tokens.END and tokens.seen[1] is tokens.WORD",
        "vars(tokens.parser.parse_args([])) == {}",
    ]
    assert failing(space, claims) == []


def test_a_tuple_with_its_own_constructor_keeps_its_items(host):
    space = host.open()
    rules = "class Rule(tuple):\n    def __new__(cls, *items): return super().__new__(cls, items)"
    write(space, rules=rules)
    space.value("import rules; rules.last = rules.Rule(1, 2)")
    assert woken(space) == []
    assert space.value("list(rules.last), type(rules.last) is rules.Rule") == ([1, 2], True)


def test_a_lost_value_that_several_modules_import_is_named_once(host):
    space = host.open()
    write(space, shared="import threading; lock = threading.Lock()", user="from shared import lock")
    space.value("import user")
    assert woken(space) == ["shared.lock"]


def test_a_cache_inside_a_modules_decorator_is_not_named(host):
    space = host.open()
    write(space, cached=CACHED)
    space.value("import cached; cached.double(1)")
    assert woken(space) == []
    assert space.value("cached.double(2)") == 4


@pytest.mark.slow
def test_files_that_pytest_has_collected_are_not_run_again(host):
    space = host.open()
    write(space, test_it="with open('runs', 'a') as f: f.write('x')\ndef test(n=1): assert n == 1")
    space.value("import pytest; int(pytest.main(['test_it.py']))", timeout_s=60)
    assert woken(space) == []
    assert space.value("open('runs').read()") == "x"


@in_modes(MODES)
def test_files_that_an_own_module_writes_on_import_keep_their_later_contents(host):
    space = host.open()
    start = """
import os, shutil, sqlite3
open("results", "w").close()
shutil.rmtree("out", ignore_errors=True); os.mkdir("out")
os.system("echo imported >> log")
db = sqlite3.connect("db", isolation_level=None)
db.executescript("drop table if exists t; create table t(n)")
"""
    write(space, start=start)
    space.value("import start; start.db.execute('insert into t values (7)'); None")
    space.value("for path in 'results', 'out/a': print('later', file=open(path, 'w'))")
    assert woken(space, times=2) == ["start.db", "start.db"]
    texts = space.value("[open(path).read() for path in ('results', 'out/a', 'log')]")
    assert texts == ["later\n", "later\n", "imported\n"]
    assert space.value("start.db.execute('select n from t').fetchall()") == [(7,)]
