"""What a run pays for the data that its snapshot holds."""

import mmap
import subprocess
import sys

import pytest
from warmgraph.sandboxes.guest.forking import huge_pages

MIB = 1 << 20
SETUP = "import pandas\ntable = {'set': set()}\nblock = bytearray(b'x') * (80 << 20)"


@pytest.fixture(scope="module")
def large(service):
    made = service.client.create_snapshot("large", setup=SETUP)
    yield made["id"]
    service.client.delete_snapshot(made["id"])


@pytest.mark.parametrize(("watched", "is_freed"), [("table['set']", False), ("own", True)])
def test_a_run_ends_by_freeing_its_own_data_and_not_its_snapshots(
    service, large, watched, is_freed
):
    code = f"import sys, weakref\nown = set()\nsys.watch = weakref.ref({watched}, print)"
    result = service.execute(code, snapshot=large)
    assert (result.status, "dead" in result.stdout) == ("ok", is_freed)


def test_a_runs_own_objects_are_finalised_even_inside_its_snapshots(service, large):
    code = "class Noisy:\n    def __del__(self): print('gone')\ntable[0], own = Noisy(), Noisy()"
    assert service.execute(code, snapshot=large).stdout == "gone\ngone\n"


ZIP = "import zipfile\nout = {'z': zipfile.ZipFile('a.zip', 'w')}"
WAL = "executescript('pragma journal_mode=wal; create table t(a); insert into t values (1), (2)')"
DATABASE = f"import sqlite3\nc = sqlite3.connect('a.db')\nc.{WAL}\n"
ENDINGS = {
    "a database beside a function": ("X = 1", f"{DATABASE}def f(): pass"),
    "a database with unread rows": (
        "def f(): pass",
        f"{DATABASE}rows = c.execute('select * from t')",
    ),
    "a database behind the final value": ("X = 1", f"{DATABASE}c.execute('select * from t')"),
    "a database that a library holds": ("X = 1", f"{DATABASE}import os; os.kept = c"),
    "a change that is not committed": (
        "def f(): pass",
        "import sqlite3\nc = sqlite3.connect('a.db')\nc.execute('create table t(a)')\n"
        "c.execute('insert into t values (1)')\npass",
    ),
    "a database from a thread": (
        "import sqlite3, threading\ndef f():\n    global c\n"
        f"    c = sqlite3.connect('a.db'); c.{WAL}",
        "threading.Thread(target=f).start()",
    ),
    "a database that a finaliser uses": (
        "class Last:\n    def __del__(self): print(c.execute('select count(*) from t').fetchall())",
        f"last = Last()\n{DATABASE}pass",
    ),
    "an archive in a dict": (ZIP, "out['z'].writestr('x', 'hi')"),
    "the same, beside a function": (f"{ZIP}\ndef f(): pass", "out['z'].writestr('x', 'hi')"),
    "a temporary file": ("import tempfile\nt = [tempfile.NamedTemporaryFile(dir='.')]", ""),
    "a finaliser": ("class Noisy:\n    def __del__(self): print('gone')\nn = [Noisy()]", ""),
    "a generator": (
        "def g():\n    try: yield\n    finally: print('gone')\ngs = [g()]",
        "next(gs[0])",
    ),
    "the run's database in a dict": (
        "import sqlite3\ncache = {}",
        "cache['c'] = sqlite3.connect('a.db')\n"
        "cache['c'].executescript('pragma journal_mode=wal; create table t(a)')\npass",
    ),
}


@pytest.mark.parametrize(("setup", "code"), ENDINGS.values(), ids=ENDINGS)
def test_setup_and_a_run_end_as_one_script_would(service, tmp_path, setup, code):
    command = [sys.executable, "-c", f"{setup}\n{code}"]
    printed = subprocess.check_output(command, cwd=tmp_path, text=True)
    service.client.create_snapshot("ending", setup=setup)
    try:
        result = service.execute(code, snapshot="ending", fetch=["*"])
    finally:
        service.client.delete_snapshot("ending")
    sizes = {name: len(data) for name, data in result.files.items() if name != "main.py"}
    assert (result.status, result.stdout) == ("ok", printed)
    assert sizes == {file.name: file.stat().st_size for file in tmp_path.iterdir()}


def test_a_run_on_a_branch_point_does_not_finalise_the_workspaces_loop(service):
    with service.client.workspace() as workspace:
        workspace.execute(
            "import asyncio\ntask = asyncio.create_task(asyncio.sleep(50))\nawait asyncio.sleep(0)"
        )
        with workspace.branch()[0] as branch:
            result = service.execute("print(task.done())", snapshot=branch.info()["snapshot"])
    assert (result.stdout, result.stderr) == ("False\n", "")


def test_an_import_finds_nothing_of_the_agents_in_main(service):
    code = "import rlcompleter\nprint(rlcompleter.Completer().complete('Ki', 0))"
    assert service.execute(code, imports=["rlcompleter"]).stdout == "None\n"


def test_a_write_to_each_huge_page_copies_a_small_one_and_no_other_run_sees_it(service, large):
    code = "print(block.count(b'x') == len(block))\nblock[:: 1 << 20] = b'y' * 80"
    results = [service.execute(code, snapshot=large, memory_mb=32) for _ in range(2)]
    assert [(each.status, each.stdout) for each in results] == [("ok", "True\n")] * 2


def test_only_memory_that_is_in_use_is_gathered_into_huge_pages():
    before = len(huge_pages._full_blocks())
    with mmap.mmap(-1, 64 * MIB, flags=mmap.MAP_PRIVATE) as memory:
        memory.madvise(mmap.MADV_NOHUGEPAGE)
        for at in range(0, len(memory), 2 * mmap.PAGESIZE):
            memory[at] = 1
        assert len(huge_pages._full_blocks()) < before + 8
        for at in range(0, len(memory), mmap.PAGESIZE):
            memory[at] = 1
        assert len(huge_pages._full_blocks()) > before + 24


def test_reserved_arenas_are_given_back_unless_objects_have_moved_in():
    program = """
import psutil
from warmgraph.sandboxes.guest.system import arenas
sizes = [psutil.Process().memory_info().rss >> 20]
arenas.reserve(64 << 20)
sizes.append(psutil.Process().memory_info().rss >> 20)
objects = [str(number).zfill(400) for number in range(10_000)]
arenas.release()
print(*sizes, psutil.Process().memory_info().rss >> 20)
"""
    printed = subprocess.check_output([sys.executable, "-c", program])
    before, reserved, after = map(int, printed.split())
    assert reserved - before >= 56
    assert after - before <= 16
