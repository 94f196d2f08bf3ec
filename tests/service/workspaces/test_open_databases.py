"""A branch goes on with its own copy of each open database, mapped file and lock."""

import pytest

OTHER_PROCESS = """
import subprocess, sys
def elsewhere(code):
    return subprocess.run([sys.executable, '-c', code], capture_output=True, text=True)
"""


@pytest.mark.parametrize("journal", ["delete", "wal"])
def test_each_branch_goes_on_with_an_sqlite_connection_in_its_own_file(host, journal):
    space = host.open()
    space.value(f"""{OTHER_PROCESS}
import os, sqlite3
for number in range(5): open(f'gone{{number}}', 'w').close()  # so that the copy's inode differs
db = sqlite3.connect('a.db'); db.create_function('twice', 1, lambda text: text * 2)
for number in range(5): os.remove(f'gone{{number}}')
db.executescript('''PRAGMA journal_mode = {journal}; CREATE TABLE t(x); ATTACH 'b.db' AS b;
    CREATE TABLE b.u(x); CREATE TEMP TABLE scratch AS SELECT 'temp' AS x''')
_ = db.execute("INSERT INTO t VALUES ('pending')")""")
    first = space.branch()[1]
    first.value("pass")
    everyone = {"a": space, "b": first, "c": first.branch()[1]}
    for mark, each in everyone.items():
        each.value(f"""
db.commit()
db.execute("INSERT INTO t VALUES (twice('{mark}'))")
db.execute("INSERT INTO u SELECT x FROM scratch"); db.commit()""")
    read = "import sqlite3; print(*sqlite3.connect('a.db').execute('SELECT x FROM t'))"
    for mark, each in everyone.items():
        assert each.value(f"elsewhere({read!r}).stdout") == f"('pending',) ('{mark * 2}',)\n"
        assert each.value("db.execute('SELECT * FROM u').fetchall()") == [("temp",)]


def test_each_run_writes_to_its_own_copy_of_setups_database(host):
    snapshot = host.snapshot("""
import os, sqlite3
open('gone', 'w').close(); db = sqlite3.connect('a.db'); os.remove('gone')
db.execute('CREATE TABLE t(x)')""")
    code = "db.execute('INSERT INTO t VALUES (1)'); db.commit(); [*db.execute('SELECT * FROM t')]"
    assert [host.value(code, snapshot=snapshot) for _ in range(2)] == [[(1,)], [(1,)]]


def test_each_branch_maps_its_own_copy_of_a_file(host):
    space = host.open()
    space.value("""
import mmap
with open('m', 'w+b') as file:
    file.truncate(8192); m = mmap.mmap(file.fileno(), 4096, offset=4096); m[:1] = b'0'""")
    everyone = dict(zip("abc", [space, *space.branch(2)[1:]], strict=True))
    for mark, each in everyone.items():
        each.value(f"m[1:2] = b'{mark}'")
    for mark, each in everyone.items():
        expected = f"0{mark}".encode()
        assert each.value("m[:2], open('m', 'rb').read()[4096:4098]") == (expected, expected)


@pytest.mark.parametrize("call", ["flock", "lockf"])
def test_a_branch_holds_the_locks_that_its_origin_held(host, call):
    space = host.open()
    lock = f"import fcntl; f = open('l', 'a'); fcntl.{call}(f, fcntl.LOCK_EX | fcntl.LOCK_NB)"
    space.value(OTHER_PROCESS + lock)
    branch = space.branch()[1]
    assert "BlockingIOError" in branch.value(f"elsewhere({lock!r}).stderr")
    assert branch.value(f"f.close(); elsewhere({lock!r}).returncode") == 0
