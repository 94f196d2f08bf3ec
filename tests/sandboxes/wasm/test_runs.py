"""The wasm rung's workers, and what it leaves to other rungs."""

import asyncio
import signal
import socket
import subprocess
import sys
from contextlib import suppress

import pytest
from support.needs import NEEDS_WASM
from support.services import is_alive, send_to_all, until, wait_for
from support.wasm import (
    DEEP,
    Recorder,
    eventually,
    opened,
    run,
    workers_of,
)
from warmgraph.sandboxes.protocol import (
    MIB,
    Limits,
    NotStarted,
    ParentLost,
    SandboxFatalError,
    Unfit,
)
from warmgraph.sandboxes.wasm.modules import WORKING

pytestmark = NEEDS_WASM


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
        ("while True: pass", {"cpu_s": 0.3}, "timeout", "CpuLimit"),
        ("bytearray(200 << 20)", {"memory_bytes": 32 * MIB}, "memory", "MemoryLimit"),
        (
            "x = []\nfor _ in range(5_000_000): x.append([0])",
            {"memory_bytes": 32 * MIB},
            "memory",
            "MemoryLimit",
        ),
        ("raise MemoryError", {}, "error", "MemoryError"),
        (
            "import time\nfor n in range(20): open(str(n), 'wb').write(bytes(1 << 20))\n"
            "time.sleep(20)",
            {},
            "killed",
            "DiskLimit",
        ),
        # Sparse, so that the limit on all files together is not reached first.
        ("f = open('large', 'wb', 0); f.seek(20 << 20); f.write(b'x')", {}, "error", "OSError"),
    ],
    ids=["cpu", "one allocation", "growth", "raised", "many files", "one file"],
)
async def test_a_limit_is_a_result_and_the_workers_go_on(rung, code, limits, status, kind):
    result = await run(rung, f"print('before')\n{code}", limits=Limits(**limits))
    assert (result.status, result.error["type"], result.stdout) == (status, kind, b"before\n")
    for _ in range(3):
        after = await run(rung, "1")
        assert (after.result, after.warm_ms) == ("1", 0)


async def test_a_timeout_ends_a_sleep_and_the_workers_go_on(rung):
    code = "print('before')\nimport time; time.sleep(50)"
    for seconds in (0.5, 2, 8):  # a busy machine may not get to the first line
        if b"\n" in (result := await run(rung, code, limits=Limits(timeout_s=seconds))).stdout:
            break
    assert (result.status, result.error["type"]) == ("timeout", "Timeout")
    assert result.stdout == b"before\n"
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
    (entry,) = rung.registry.entries()
    await until(lambda: not entry.value.workers._pool._filling)  # a later one would not be stopped
    send_to_all(stopped := workers_of(rung), signal.SIGSTOP)
    with pytest.raises(ParentLost):  # on which the service tries again
        await run(rung, "2")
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
    with suppress(ParentLost):  # on an idle worker that was signalled too, all are replaced
        for _ in range(4):
            await run(rung, "1")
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
