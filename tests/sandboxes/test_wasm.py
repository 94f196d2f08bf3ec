"""What is particular to the wasm rung: its builds, its workers, and what it leaves to others.

The root component comes from the user's cache. One test bakes a package, into a cache of its own.
"""

import asyncio
import fcntl
import os
import shutil
import signal
import socket
import subprocess
import sys
import zipfile
from contextlib import asynccontextmanager, suppress
from importlib.util import find_spec

import psutil
import pytest
from support.needs import lacking
from support.services import is_alive, wait_for
from support.wheels import build_wheel
from warmgraph.sandboxes.protocol import (
    MIB,
    Blueprint,
    Channel,
    Job,
    Limits,
    NotStarted,
    RungSettings,
    SandboxFatalError,
    Unfit,
)
from warmgraph.sandboxes.registry import WarmParentRegistry
from warmgraph.sandboxes.wasm import WasmSandbox, cache, recipe
from warmgraph.sandboxes.wasm.modules import WORKING
from warmgraph.service.state import cache_directory

pytestmark = pytest.mark.timeout(600)  # the first may have to build the root

BASE = Blueprint("base", imports=("json",))
DEEP = "x = []\nfor _ in range(1_000_000): x = [x]\ndel x"


class Recorder(Channel):
    def __init__(self):
        self.written = {"stdout": b"", "stderr": b""}
        self.has_written = asyncio.Event()
        self.is_asleep = asyncio.Event()
        self.together = asyncio.Barrier(3)

    def started(self, controls):
        self.controls = controls

    def sleeping(self, asleep):
        if asleep:
            self.is_asleep.set()

    def output(self, stream, data):
        self.written[stream] += data
        self.has_written.set()

    async def call(self, name, args, kwargs):
        if name == "meet":
            await self.together.wait()
        return args[0]


@asynccontextmanager
async def opened(scratch, cache_folder, **settings):
    scratch.mkdir()
    registry = WarmParentRegistry(8, 1 << 32)
    rung = WasmSandbox(
        RungSettings(sys.executable, scratch, cache=cache_folder, **settings), registry
    )
    try:
        assert (await rung.probe()).available
        yield rung
    finally:
        await registry.drain()
        await rung.close()


def run(rung, code, channel=None, snapshot=BASE, **fields):
    return rung.execute(Job(code.encode(), snapshot, **fields), channel or Channel())


async def eventually(condition, what):
    return await asyncio.to_thread(wait_for, condition, what)


def descendants(program):
    found = []
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            if f"warmgraph.sandboxes.wasm.{program}" in process.cmdline():
                found.append(process)
    return found


def workers_of(rung):
    (entry,) = rung.registry.entries()
    return psutil.Process(entry.value.pid).children(recursive=True)


def send_to_all(processes, number):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(number)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """The file of the root component."""
    if not (find_spec("wasmtime") and find_spec("componentize_py")):
        lacking("the wasm extra is not installed")

    async def build():
        async with opened(scratch, cache_directory()) as rung:
            await rung.prepare(Job(b"", BASE))

    scratch = tmp_path_factory.mktemp("wasm") / "scratch"
    asyncio.run(build())
    return cache.find(cache.directory(cache_directory(), scratch), recipe.root().key)


@pytest.fixture
async def rung(root, tmp_path):
    async with opened(tmp_path / "scratch", root.parents[1], disk_bytes=8 * MIB) as rung:
        yield rung


@pytest.fixture
def own_cache(root, tmp_path):
    """An empty one."""
    return cache.directory(tmp_path / "cache", tmp_path)


def test_the_service_never_imports_wasmtime(root, tmp_path):
    code = f"""
import asyncio, pathlib, sys
from warmgraph.sandboxes.protocol import *
from warmgraph.sandboxes.wasm import WasmSandbox
async def main():
    settings = RungSettings(sys.executable, pathlib.Path({str(tmp_path)!r}))
    assert (await WasmSandbox(settings, None).probe()).available
    assert "wasmtime" not in sys.modules
    sys.modules["wasmtime"] = None
    print((await WasmSandbox(settings, None).probe()).fix)
asyncio.run(main())
"""
    said = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert said.stdout == "pip install 'warmgraph[wasm]'\n", said.stderr


async def test_a_build_starts_only_when_asked_and_ends_on_close(own_cache, tmp_path):
    others = descendants("builder")
    async with opened(tmp_path / "scratch", own_cache.parent) as rung:
        assert "not built yet" in rung.delay(BASE, begin=False)
        assert (await rung.probe()).available
        assert descendants("builder") == others
        assert "is being built" in rung.delay(BASE)
        await eventually(lambda: "step 1 of 2" in rung.delay(BASE), "the first step")
        (builder,) = {*descendants("builder")} - {*others}
        assert builder.nice() > psutil.Process().nice()
        (tool,) = await eventually(builder.children, "componentize-py")
    wait_for(lambda: not is_alive(builder) and not is_alive(tool), "the build to end")
    assert [*own_cache.glob("*.cwasm"), *(tmp_path / "scratch").iterdir()] == []


@pytest.mark.parametrize("program", ["builder", "nursery"])
def test_its_processes_die_with_the_service(program, root, own_cache, tmp_path):
    folder = own_cache.parent if program == "builder" else root.parents[1]
    code = f"""
import asyncio, sys
from pathlib import Path
from warmgraph.sandboxes.protocol import *
from warmgraph.sandboxes.registry import WarmParentRegistry
from warmgraph.sandboxes.wasm import WasmSandbox
class Told(Channel):
    def sleeping(self, asleep): print(flush=True)
settings = RungSettings(sys.executable, Path({str(tmp_path)!r}), cache=Path({str(folder)!r}))
job = Job(b"import time; time.sleep(50)", Blueprint("base"), limits=Limits(timeout_s=50))
asyncio.run(WasmSandbox(settings, WarmParentRegistry(8, 1 << 32)).execute(job, Told()))
"""
    with psutil.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE) as service:
        try:
            if program == "nursery":
                service.stdout.readline()
            wait_for(lambda: len(service.children(recursive=True)) > 1, "its processes")
            family = service.children(recursive=True)
        finally:
            service.kill()
    wait_for(lambda: not any(map(is_alive, family)), "them to end")


async def test_a_build_that_another_service_holds_is_waited_for(root, own_cache, tmp_path):
    async with opened(tmp_path / "scratch", own_cache.parent) as rung:
        with open(own_cache / f"{recipe.root().key}.lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            running = asyncio.create_task(run(rung, "6 * 7"))
            await eventually(
                lambda: "another service" in rung.delay(BASE, begin=False), "it to wait"
            )
            copied = shutil.copy(root, own_cache)
            inode = os.stat(copied).st_ino
        assert (await running).result == "42"
        assert rung.delay(BASE) is None
        assert os.stat(copied).st_ino == inode


async def test_a_failed_build_makes_the_rung_unavailable(own_cache, tmp_path):
    (own_cache / f"{recipe.root().key}.lock").mkdir()
    async with opened(tmp_path / "scratch", own_cache.parent) as rung:
        with pytest.raises(NotStarted, match="IsADirectoryError"):
            await run(rung, "1")
        probe = await rung.probe()
        assert not probe.available
        assert "could not be built" in probe.detail


@pytest.mark.parametrize("harm", ["a changed byte", "cut short", "writable by others"])
async def test_a_damaged_component_is_never_run(harm, root, own_cache, tmp_path):
    copied = own_cache / root.name
    shutil.copy(root, copied)
    with copied.open("r+b") as file:
        if harm == "a changed byte":
            byte = os.pread(file.fileno(), 1, 5 * MIB)
            os.pwrite(file.fileno(), bytes([byte[0] ^ 1]), 5 * MIB)
        elif harm == "cut short":
            file.truncate(MIB)
        else:
            copied.chmod(0o666)
    async with opened(tmp_path / "scratch", own_cache.parent) as rung:
        running = asyncio.create_task(run(rung, "1"))
        await eventually(lambda: not copied.exists(), "its removal")
        assert "is being built" in rung.delay(BASE, begin=False)
        running.cancel()


async def test_a_cache_that_others_can_write_is_not_used(root, own_cache, tmp_path):
    shutil.copy(root, own_cache)
    own_cache.chmod(0o777)
    async with opened(tmp_path / "scratch", own_cache.parent) as rung:
        assert "not built yet" in rung.delay(BASE, begin=False)


def test_the_cache_drops_the_least_recently_loaded(own_cache):
    paths = [cache.store(own_cache, key, bytes(100)) for key in ("root", "old", "new", "used")]
    for age, path in enumerate([paths[0], paths[3], paths[1], paths[2]]):
        os.utime(path, (age, age))
    with cache.checked(paths[3]):
        pass
    cache.prune(own_cache, {"root"}, most_bytes=300)
    assert [path.exists() for path in paths] == [True, False, True, True]


async def test_standard_imports_share_the_root(rung):
    child = Blueprint("child", BASE, imports=("sqlite3", "email.message"), layer="/unused")
    await run(rung, "1")
    assert rung.delay(child) is None
    result = await run(rung, "import sqlite3, email.message", snapshot=child)
    assert (result.status, result.snapshot, result.warm_ms) == ("ok", "child", 0)


@pytest.mark.parametrize(
    "snapshot",
    [
        Blueprint("set-up", BASE, setup="x = 1"),
        Blueprint("heir", Blueprint("filed", BASE, files=(("a", "/unused"),))),
        Blueprint("point", BASE, captured=True),
        Blueprint("compiled", BASE, imports=("psutil",)),
        Blueprint("absent", BASE, imports=("no_such_package",)),
    ],
    ids=lambda snapshot: snapshot.id,
)
async def test_a_snapshot_that_cannot_be_baked_is_unfit(rung, snapshot):
    with pytest.raises(Unfit):
        await run(rung, "1", snapshot=snapshot)
    assert rung.delay(snapshot) is None
    assert (await rung.probe()).available


async def test_a_package_is_baked_inside_wasm(own_cache, tmp_path):
    (secret := tmp_path / "secret").write_text("the host's")
    source = f"""
import os, sys
PLATFORM, MADE, MODE = sys.platform, os.urandom(8).hex(), os.environ.get("BAKED_MODE")
SAW = [os.path.exists(p) for p in ({str(secret)!r}, __file__[:-11] + "link.txt", "/1/pip")]
"""
    files = {
        "baked/__init__.py": source,
        "baked/late.py": "import pathlib\nTEXT = pathlib.Path(__file__).with_name('a').read_text()",
        "baked/a": "data",
        "baked/componentize-py.toml": "not a configuration",
    }
    with zipfile.ZipFile(build_wheel(tmp_path, "baked", "1.0", files)) as wheel:
        wheel.extractall(layer := tmp_path / "layer")
    (layer / "baked/link.txt").symlink_to(secret)
    snapshot = Blueprint("baked", BASE, imports=("baked",), layer=str(layer))
    code = (
        "import baked.late as late, baked\nprint(baked.PLATFORM, baked.SAW, late.TEXT)\nbaked.MADE"
    )
    async with opened(tmp_path / "scratch", own_cache.parent) as rung:
        assert "with baked" in rung.delay(snapshot)
        first = await run(rung, code, snapshot=snapshot)
        assert first.stdout == b"wasi [False, False, False] data\n"
        changing = await run(rung, "import baked; open(baked.__file__, 'w')", snapshot=snapshot)
        assert changing.error["type"] == "PermissionError"
        with pytest.raises(Unfit, match="BAKED_MODE"):
            await run(rung, code, snapshot=snapshot, env={"BAKED_MODE": "1"})
    async with opened(tmp_path / "again", own_cache.parent) as rung:
        assert (await run(rung, code, snapshot=snapshot)).result == first.result


async def test_a_guest_reaches_nothing_of_the_host(rung, tmp_path, monkeypatch):
    monkeypatch.setenv("HOST_SECRET", "1")
    (secret := tmp_path / "secret").write_text("the host's")
    code = """
import os, socket
os.symlink("../" * 20 + secret, "link")
for act in (
    lambda: open(secret), lambda: open("link"), lambda: open("link", "w"),
    lambda: os.listdir("/.."), lambda: os.link("link", "hard") or open("hard"),
    lambda: socket.socket().connect(("127.0.0.1", port)),
):
    try: act()
    except OSError: print("refused")
sorted(os.environ), sorted(os.listdir("/"))
"""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        inputs = {"secret": str(secret), "port": listener.getsockname()[1]}
        result = await run(rung, code, inputs=inputs, fetch=("link",))
    assert result.stdout == b"refused\n" * 6
    assert result.result == "(['HOME', 'LANG', 'TMPDIR', 'USER'], ['home', 'tmp', 'work'])"
    assert (result.files, [*result.files_omitted]) == ({}, ["link"])
    assert secret.read_text() == "the host's"


async def test_a_mounted_directory_is_read_only(root, tmp_path):
    (data := tmp_path / "data").mkdir()
    (data / "a").write_text("mounted")
    async with opened(tmp_path / "scratch", root.parents[1], mounts=(data,)) as rung:
        result = await run(rung, f"print(open('{data}/a').read()); open('{data}/a', 'w')")
    assert (result.stdout, result.error["type"]) == (b"mounted\n", "PermissionError")


async def test_a_worker_keeps_nothing_between_runs(rung):
    code = """
import json, os, random, sys
print(hasattr(json, "mark"), os.listdir(), os.listdir("/tmp"), repr(sys.stdin.read(1)))
json.mark = open("/tmp/mark", "w"), open("mark", "w")
os.rename("/work", "/home/moved")
random.random()
"""
    results = [await run(rung, code, stdin=b"xyz" * (n < 3)) for n in range(8)]
    firsts = ["'x'"] * 3 + ["''"] * 5
    assert [r.stdout.decode() for r in results] == [f"False ['main.py'] [] {f}\n" for f in firsts]
    assert len({result.result for result in results}) == 8


@pytest.mark.parametrize(
    "write", ["print(data, end='')", "sys.stdout.buffer.write(raw)", "os.write(1, raw)"]
)
async def test_a_large_write_is_whole_up_to_the_cap(rung, write):
    code = f"import os, sys; data = input(); raw = data.encode(); {write}"
    given = "é".encode() * 200_000
    whole = await run(rung, code, stdin=given)
    assert (whole.stdout == given, whole.truncated) == (True, False)
    capped = await run(rung, code, stdin=given, limits=Limits(output_bytes=100_000))
    assert (capped.status, len(capped.stdout), capped.truncated) == ("ok", 100_000, True)


async def test_many_runs_wait_at_once(rung):
    channel = Recorder()
    channel.together = asyncio.Barrier(12)
    runs = (run(rung, f"meet({n})", channel, callbacks={"meet": False}) for n in range(12))
    assert [result.result for result in await asyncio.gather(*runs)] == [*map(str, range(12))]


async def test_awaited_callbacks_overlap_with_each_other_and_with_timers(rung):
    code = "import asyncio\nawait asyncio.gather(*map(meet, 'aéc'), asyncio.sleep(0.01, 'd'))"
    result = await run(rung, code, Recorder(), callbacks={"meet": True})
    assert result.result == "['a', 'é', 'c', 'd']"


@pytest.mark.parametrize(
    ("code", "limits", "status", "kind"),
    [
        ("import time; time.sleep(50)", {"timeout_s": 1}, "timeout", "Timeout"),
        ("while True: pass", {"cpu_s": 0.3}, "timeout", "CpuLimit"),
        ("bytearray(200 << 20)", {"memory_bytes": 32 * MIB}, "memory", "MemoryLimit"),
        ("x = []\nwhile True: x.append([0])", {"memory_bytes": 32 * MIB}, "memory", "MemoryLimit"),
        ("raise MemoryError", {}, "error", "MemoryError"),
        (
            "import time\nfor n in range(20): open(str(n), 'wb').write(bytes(1 << 20))\n"
            "time.sleep(20)",
            {},
            "killed",
            "DiskLimit",
        ),
        ("open('large', 'wb').write(bytes(20 << 20))", {}, "error", "OSError"),
    ],
    ids=["sleep", "cpu", "one allocation", "growth", "raised", "many files", "one file"],
)
async def test_a_limit_is_a_result_and_the_workers_go_on(rung, code, limits, status, kind):
    result = await run(rung, f"print('before')\n{code}", limits=Limits(**limits))
    assert (result.status, result.error["type"], result.stdout) == (status, kind, b"before\n")
    for _ in range(3):
        after = await run(rung, "1")
        assert (after.result, after.warm_ms) == ("1", 0)


@pytest.mark.parametrize(
    ("code", "exit_code"),
    [("import os; os._exit(7)", 7), ("import os; os.abort()", -6), ("raise SystemExit(258)", 2)],
)
async def test_exit_codes_are_whole(rung, code, exit_code):
    assert (await run(rung, code)).exit_code == exit_code


async def test_recursion_through_c_reaches_pythons_own_limit(rung):
    code = "import functools\n@functools.cache\ndef f(n): return n and f(n - 1) + 1\n"
    assert (await run(rung, f"{code}f(950)")).result == "950"
    assert (await run(rung, f"{code}f(5000)")).error["type"] == "RecursionError"
    with pytest.raises(Unfit, match="stack"):
        await run(rung, f"{code}import sys; sys.setrecursionlimit(10**6); f(20_000)")


@pytest.mark.parametrize(
    "code",
    [
        DEEP,
        "import ssl",
        "import psutil",
        "import threading; threading.Thread(target=int).start()",
        "import subprocess; subprocess.run(['true'])",
        "import socket; socket.socket()",
        "import os; os.fork",
        "from os import getuid",
        "open('/dev/null')",
        "len(range(2**40))",
        "import zoneinfo; zoneinfo.ZoneInfo('Europe/Paris')",
        "import asyncio; asyncio.run(asyncio.to_thread(int))",
        "try: import bz2\nexcept ImportError as cause: raise SystemError from cause",
    ],
)
async def test_what_only_wasm_cannot_do_is_left_to_the_next_rung(rung, code):
    channel = Recorder()
    with pytest.raises(Unfit) as unfit:
        await run(rung, code, channel, stream=True)
    assert unfit.value.result.status in ("error", "killed")
    assert unfit.value.result.stderr.decode() == unfit.value.result.error["traceback"]
    assert not channel.has_written.is_set()


@pytest.mark.parametrize("code", ["import no_such_module", "open('absent')", "import math; math.x"])
async def test_the_codes_own_error_is_a_result(rung, code):
    result = await run(rung, code)
    assert (result.status, result.stderr.decode()) == ("error", result.error["traceback"])


async def test_a_run_that_had_an_effect_is_not_handed_on(rung):
    called = await run(rung, f"echo(1)\n{DEEP}", Recorder(), callbacks={"echo": False})
    assert (called.status, called.error["type"]) == ("killed", "WasmTrap")
    streamed = await run(rung, "print(1); import ssl", channel := Recorder(), stream=True)
    assert b"ModuleNotFoundError" in streamed.stderr
    assert channel.written == {"stdout": b"1\n", "stderr": streamed.stderr}


@pytest.mark.parametrize("name", ["TZ", "PYTHONHASHSEED", "PYTHONOPTIMIZE"])
async def test_a_variable_that_comes_too_late_is_unfit(rung, name):
    with pytest.raises(Unfit, match=name):
        await run(rung, "1", env={name: "1"})


async def test_a_paused_stream_holds_the_guest_until_it_is_cancelled(rung):
    channel = Recorder()
    code = "while True: print('x' * 1000)"
    limits = Limits(output_bytes=1 << 30)
    running = asyncio.create_task(run(rung, code, channel, stream=True, limits=limits))
    await channel.has_written.wait()
    channel.controls.pause()
    await asyncio.sleep(0.3)
    channel.controls.cancel()
    result = await running
    assert result.error["type"] == "Cancelled"
    assert channel.written["stdout"] == result.stdout
    assert len(result.stdout) < 4 * MIB


async def test_stopped_workers_are_replaced_before_the_start(rung):
    await run(rung, "1")
    send_to_all(stopped := workers_of(rung), signal.SIGSTOP)
    assert (await run(rung, "2")).result == "2"
    await eventually(lambda: not any(map(is_alive, stopped)), "their end")


@pytest.mark.parametrize("half", ["warden", "runner"])
async def test_a_worker_that_fails_under_a_run_is_a_fault(rung, half):
    channel = Recorder()
    code = "import time; print('before'); time.sleep(50)"
    running = asyncio.create_task(run(rung, code, channel, stream=True))
    await channel.is_asleep.wait()
    await channel.has_written.wait()
    chosen = [each for each in workers_of(rung) if bool(each.children()) == (half == "warden")]
    send_to_all(chosen, signal.SIGKILL if half == "warden" else signal.SIGSTOP)
    with pytest.raises(SandboxFatalError) as fault:
        await running
    assert not isinstance(fault.value, NotStarted)
    assert fault.value.partial.stdout.startswith(b"before")
    assert (await run(rung, "1")).result == "1"


async def test_closing_leaves_no_process_and_no_file(root, tmp_path):
    async with opened(tmp_path / "scratch", root.parents[1]) as rung:
        await run(rung, "open('a', 'w')")
        workers = workers_of(rung)
    wait_for(lambda: not any(map(is_alive, workers)), "their end")
    assert [*(tmp_path / "scratch").iterdir()] == []


async def test_every_listed_module_imports(rung):
    result = await run(rung, "for name in names: __import__(name)", inputs={"names": [*WORKING]})
    assert (result.status, result.stderr) == ("ok", b"")
    assert not WORKING & {"socket", "ssl", "subprocess", "signal", "select", "zoneinfo", "ctypes"}


@pytest.mark.parametrize(
    "code",
    [
        "import shelve\nwith shelve.open('s') as s: s['a'] = [1]; print(s['a'])",
        "import sqlite3; c = sqlite3.connect('d'); c.execute('create table t(a)'); c.commit()",
        "import shutil; shutil.copy('main.py', 'a'); print(shutil.move('a', 'b'))",
        "import os, shutil; os.makedirs('a/b'); shutil.copytree('a', 'c'); shutil.rmtree('a')",
        "import shutil, os; os.mkdir('d'); shutil.make_archive('a', 'gztar', 'd')",
        "import tempfile\nwith tempfile.TemporaryDirectory(), tempfile.TemporaryFile(): pass",
        "import zipfile\nwith zipfile.ZipFile('z', 'w', 8) as z: z.write('main.py')",
        "import uuid, secrets; print(len(uuid.uuid4().hex), len(secrets.token_hex()))",
        "import hashlib, hmac; print(hmac.new(b'k', b'm', hashlib.sha256).hexdigest())",
        "import datetime as d; print(d.datetime.strptime('2020-02-03', '%Y-%m-%d'))",
        "print('é'.encode('cp1252'), '語'.encode('shift_jis'))",
        "import logging; logging.basicConfig(); logging.getLogger('a').info('quiet')",
        "import queue; q = queue.Queue(); q.put(1); print(q.get(timeout=1))",
        "import xml.etree.ElementTree as E; print(E.fromstring('<a b=\"c\"/>').get('b'))",
        "import inspect, heapq; print(inspect.getsource(heapq.merge)[:9], len(inspect.stack()))",
        "import timeit, time; print(timeit.timeit(int, number=9) > 0, time.process_time() > 0)",
        "import unittest.mock as m; print(m.Mock(return_value=3)())",
        "import cProfile, pstats; p = cProfile.Profile(); p.runcall(int); pstats.Stats(p)",
        "import mimetypes; print(mimetypes.guess_type('a.json'))",
    ],
)
async def test_listed_modules_do_their_job(rung, code, tmp_path):
    (tmp_path / "main.py").write_text(code)
    native = subprocess.run([sys.executable, "main.py"], cwd=tmp_path, capture_output=True)
    result = await run(rung, code)
    assert (result.exit_code, result.stdout, result.stderr) == (0, native.stdout, b"")


def test_the_engine_can_be_called_directly(root):
    code = f"""
from pathlib import Path
from warmgraph.sandboxes.wasm.direct import Direct
with Direct(Path({str(root.parents[1])!r})) as engine:
    print([engine.run("import os; print(hasattr(os, 'mark')); os.mark = 1") for _ in range(2)])
"""
    said = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert said.stdout == "['False\\n', 'False\\n']\n", said.stderr
