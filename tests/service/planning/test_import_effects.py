"""Libraries of the test's own, whose imports consult or change one thing each."""

import pytest
from support.answers import add_turtle, asking_if_preloaded, output
from support.differential import in_python, in_service
from support.services import RunningService
from support.wheels import Interpreter

pytestmark = pytest.mark.slow

# name: the library, what comes before its import, and an expression that shows the outcome
CHANGES = {
    "sets_variable": ("import os; os.environ['V'] = '1'", "", "os.environ.get('V')"),
    "patches": ("import json; json.dumps = repr", "import json", "json.dumps(None)"),
    "patches_class": (
        "import json; json.JSONEncoder.item_separator = ';'",
        "import json",
        "json.dumps([1, 2], sort_keys=True)",
    ),
    "adds_builtin": (
        "import builtins; builtins.X = 1",
        "import builtins",
        "vars(builtins).get('X')",
    ),
    "says_goodbye": ("import atexit; atexit.register(print, 'bye')", "", "0"),
    "filters": (
        "import warnings; warnings.simplefilter('error')",
        "import warnings; warnings.simplefilter('ignore')",
        "warnings.filters",
    ),
    "logs": (
        "import logging; logging.basicConfig(level=10); logging.addLevelName(5, 'TRACE')",
        "import logging",
        "logging.root, logging.root.handlers, logging.getLevelName(5)",
    ),
    "deepens": ("import sys; sys.setrecursionlimit(5000)", "", "sys.getrecursionlimit()"),
    "handles": (
        "import signal; signal.signal(signal.SIGUSR1, print)",
        "import signal",
        "signal.getsignal(signal.SIGUSR1)",
    ),
    "extends_path": ("import sys; sys.path.append('/vendored')", "", "'/vendored' in sys.path"),
    "adds_codec": (
        "import codecs; codecs.register({'mine': codecs.lookup('ascii')}.get)",
        "import codecs\ndef has(name):\n try: return bool(codecs.lookup(name))\n except: pass",
        "has('mine')",
    ),
}
# name: the library, which sets X, and what comes before its import
CONSULTS = {
    "reads_variable": ("import os; X = os.getenv('W')", "os.environ['W'] = '1'"),
    "reads_all": ("import os; X = [n for n in os.environ if n == 'W']", "os.environ['W'] = '1'"),
    "reads_file": ("import os; X = os.path.exists('rc')", "open('rc', 'w').close()"),
    "reads_home": (
        "import pathlib; X = (pathlib.Path.home() / '.rc').exists()",
        "open(os.path.expanduser('~/.rc'), 'w').close()",
    ),
    "lists": ("import glob; X = glob.glob('*.txt')", "open('a.txt', 'w').close()"),
    "reads_cwd": ("import os; X = os.getcwd()[-4:]", "os.mkdir('sub'); os.chdir('sub')"),
    "reads_argv": ("import sys; X = sys.argv[1:]", "sys.argv.append('-v')"),
    "tries": (
        "try: from extra import X\nexcept ImportError: X = 0",
        "print('X = 1', file=open('extra.py', 'w'))",
    ),
    "keeps_stream": ("import sys; X = sys.stdin", "sys.stdin = None"),
    "deprecated": (
        "import warnings; X = warnings.warn('old', DeprecationWarning)",
        "import warnings; warnings.simplefilter('always')",
    ),
}
RANDOM = {
    "has_generator": "import random; draw = random.Random().random",
    "draws": "import random; X = random.random(); draw = lambda: X",
    "draws_own": "import random; X = random.Random().random(); draw = lambda: X",
    "has_uuid": "import uuid; X = uuid.uuid4(); draw = lambda: X",
    "has_time": "import time; X = time.time(); draw = lambda: X",
    "has_deadline": "import time; X = time.time() + 5; draw = lambda: X",
    "has_datetime": "import datetime; X = datetime.datetime.now(); draw = lambda: X",
}
OTHERS = {
    "seeded": "import random; draw = random.Random(7).random",
    "has_key": "import os; KEY = os.urandom(8)",
}
LIBRARIES = {name: row[0] for name, row in (CHANGES | CONSULTS).items()} | RANDOM | OTHERS


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    guests = Interpreter(tmp_path_factory.mktemp("guests"))
    guests.install("libraries", "1.0", {f"{name}.py": code for name, code in LIBRARIES.items()})
    return guests.python


@pytest.fixture(scope="module")
def service(python):
    with RunningService("--python", python) as started:
        yield started


def assert_agrees(service, python, code):
    case = {"code": f"import os, sys\n{code}"}
    expected = in_python(case, python)
    assert expected.exit_code == 0, expected.stderr
    assert in_service(service, case, imports=list(CHANGES | CONSULTS)) == expected


def is_preloaded(service, name, imports):
    return output(service, asking_if_preloaded(name), imports=list(imports)).startswith("True")


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_happens_at_the_import_or_not_at_all(service, python, name):
    _, before, shows = CHANGES[name]
    assert is_preloaded(service, name, CHANGES | CONSULTS)
    assert_agrees(service, python, f"{before}\nprint({shows})")
    assert_agrees(service, python, f"{before}\nprint({shows})\nimport {name}\nprint({shows})")


@pytest.mark.parametrize("name", CONSULTS)
def test_an_import_sees_what_came_before_it(service, python, name):
    assert name == "deprecated" or is_preloaded(service, name, CHANGES | CONSULTS)
    for before in ("", CONSULTS[name][1]):
        assert_agrees(service, python, f"{before}\nimport {name}\nprint({name}.X)")


def test_a_first_import_sees_the_requests_arguments(service):
    code, imports = "import reads_argv; print(reads_argv.X)", list(CHANGES | CONSULTS)
    assert is_preloaded(service, "reads_argv", imports)
    assert output(service, code, imports=imports, args=["-v"]) == "['-v']"


@pytest.mark.parametrize("name", RANDOM)
def test_what_an_import_takes_from_entropy_or_the_clock_is_new_in_each_run(service, name):
    code = f"import {name}; print({name}.draw())"
    assert len({output(service, code, imports=list(RANDOM)) for _ in range(4)}) == 4
    can_be_renewed = name in ("has_generator", "has_time", "has_datetime")
    assert is_preloaded(service, name, RANDOM) == can_be_renewed


def test_a_generator_that_a_library_seeds_on_purpose_is_kept(service):
    code = "import seeded; print(seeded.draw())"
    assert output(service, code, imports=["seeded"]) == "0.32383276483316237"
    assert is_preloaded(service, "seeded", ["seeded"])


def test_the_ontology_can_say_how_a_library_is_reseeded(service):
    add_turtle(
        service, ':key a :RandomSource ; :inModule "has_key" ; :reseed "module.KEY = urandom(8)" .'
    )
    code = "import has_key; print(has_key.KEY)"
    assert len({output(service, code, imports=["has_key"]) for _ in range(4)}) == 4
    assert is_preloaded(service, "has_key", ["has_key"])
