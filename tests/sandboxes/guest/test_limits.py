"""Every limit has a named outcome. Each program would end by itself if its limit did not hold."""

from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from support.jails import (
    CONTAINER,
    DISK_BYTES,
    LIMITED,
    MIB,
    PROCESSES,
    in_modes,
    running,
    unique_sleep,
)

pytestmark = in_modes([*LIMITED, CONTAINER])

SPIN = "import time\nend = time.monotonic() + 20\nwhile time.monotonic() < end: pass"


def verdict(result):
    return result.status, result.error and result.error["type"]


def test_a_loop_in_c_times_out_and_keeps_its_output(jailed):
    result = jailed.execute('print("step 1", end=""); sum(range(2 * 10**9))', timeout_s=1)
    assert verdict(result) == ("timeout", "Timeout")
    assert (result.stdout, result.completed) == ("step 1", False)
    assert 900 < result.timings["run_ms"] < 8000
    assert result.usage["cpu_ms"] > 0


def test_a_timeout_cannot_be_swallowed(jailed):
    command = unique_sleep()
    code = f"""
import signal, subprocess, time
for number in (signal.SIGTERM, signal.SIGALRM, signal.SIGXCPU):
    signal.signal(number, signal.SIG_IGN)
subprocess.Popen({command})
for _ in range(20):
    try:
        time.sleep(1)
    except BaseException:
        pass
"""
    assert jailed.execute(code, timeout_s=0.5).status == "timeout"
    assert not running(command)


def test_a_stopped_snippet_times_out(jailed):
    result = jailed.execute("import signal; signal.raise_signal(signal.SIGSTOP)", timeout_s=0.3)
    assert result.status == "timeout"


def test_a_detached_process_does_not_hold_up_the_reply(jailed):
    command = unique_sleep()
    code = f"from subprocess import Popen; Popen({command}, start_new_session=True); print('bye')"
    assert jailed.output(code, timeout_s=15) == "bye\n"
    assert not running(command)


def test_the_cpu_limit_covers_the_whole_tree(jailed):
    code = f"import os\nif os.fork():\n    os.wait()\nelse:\n    exec({SPIN!r})"
    result = jailed.execute(code, cpu_limit_s=0.3)
    assert verdict(result) == ("timeout", "CpuLimit")
    assert result.usage["cpu_ms"] >= 300


def test_sleeping_is_not_cpu_time(jailed):
    assert jailed.execute("import time; time.sleep(0.7)", cpu_limit_s=0.5).ok


@pytest.mark.parametrize(
    "code",
    [
        'b"x" * (512 * 2**20)',
        "import os, time\nfor _ in range(3): os.fork()\nheld = b'x' * 50 * 2**20; time.sleep(10)",
        "import mmap, time\nm = mmap.mmap(-1, 2**28)\n"
        "for _ in range(256): m.write(b'x' * 2**20)\ntime.sleep(10)",
        "import ctypes, os, time\n"
        "for _ in range(16): os.write(ctypes.CDLL(None).memfd_create(b'm', 0), b'x' * 2**24)\n"
        "time.sleep(10)",
    ],
    ids=["at once", "spread over processes", "shared mapping", "memory files"],
)
def test_passing_the_memory_budget_ends_in_memory(jailed, code):
    result = jailed.execute(f"print('before')\n{code}", memory_mb=128)
    assert verdict(result) == ("memory", "MemoryLimit")
    assert result.stdout == "before\n"
    assert result.usage["peak_memory_bytes"] > 100 * MIB
    assert jailed.execute("held = b'x' * 200 * 2**20").ok


def test_the_memory_budget_is_on_top_of_preloaded_imports(jailed):
    assert jailed.execute("import pandas; bytearray(40 * 2**20)", memory_mb=128).ok


def test_the_memory_budget_is_on_top_of_what_setup_holds(jailed):
    snapshot = jailed.snapshot("held = b'x' * 150 * 2**20")
    code = "more = b'y' * 20 * 2**20; import time; time.sleep(0.1); print(held.count(b'y'))"
    result = jailed.execute(code, snapshot=snapshot, memory_mb=64)
    assert (result.status, result.stdout) == ("ok", "0\n")
    assert 15 * MIB < result.usage["peak_memory_bytes"] < 64 * MIB


def test_an_output_flood_is_truncated_and_does_not_grow_the_service(jailed):
    service = psutil.Process(jailed.service.process.pid)
    before = service.memory_info().rss
    code = "import time\nend = time.monotonic() + 20\nwhile time.monotonic() < end:\n"
    result = jailed.execute(code + "    print('y' * 99_999)", timeout_s=1)
    assert (result.status, result.truncated, len(result.stdout)) == ("timeout", True, 4 * MIB)
    assert service.memory_info().rss - before < 64 * MIB


def test_each_stream_has_its_own_cap(jailed):
    result = jailed.execute("import sys; sys.stderr.write('e' * 5 * 2**20); print('kept')")
    assert (result.status, result.truncated) == ("ok", True)
    assert (result.stdout, len(result.stderr)) == ("kept\n", 4 * MIB)


@pytest.mark.parametrize(
    "start",
    ["os.fork() or (time.sleep(10), os._exit(0))", "_thread.start_new_thread(time.sleep, (10,))"],
    ids=["processes", "threads"],
)
def test_too_many_processes_are_refused_or_end_the_run(jailed, mode, start):
    code = f"""
import _thread, os, time
try:
    for started in range({3 * PROCESSES}):
        {start}
except (BlockingIOError, RuntimeError):
    print(started)
else:
    time.sleep(10)
"""
    result = jailed.execute(code)
    if mode.limits == "cgroups":
        assert (result.status, result.stdout) == ("ok", f"{PROCESSES - 1}\n")
    else:
        assert verdict(result) == ("killed", "ProcessLimit")


def test_the_process_limit_is_not_shared_among_runs(jailed):
    code = """
import threading, time
for _ in range(16):
    threading.Thread(target=time.sleep, args=(0.3,)).start()
"""
    with ThreadPoolExecutor(32) as pool:
        results = list(pool.map(jailed.execute, [code] * 32))
    assert [result.status for result in results] == ["ok"] * 32


@pytest.mark.parametrize(
    "write",
    [
        "open('one', 'ab', 0).write(block)",
        "open(f'{os.environ[\"TMPDIR\"]}/{n}', 'wb', 0).write(block)",
        "held.append(tempfile.TemporaryFile(buffering=0)); held[-1].write(block)",
    ],
    ids=["one file", "many files", "deleted files"],
)
def test_a_full_disk_is_an_error_or_ends_the_run(jailed, mode, write):
    code = f"""
import errno, os, tempfile, time
block, held = b"x" * 2**20, []
try:
    for n in range({3 * DISK_BYTES // MIB}):
        {write}
except OSError as error:
    print(errno.errorcode[error.errno])
else:
    time.sleep(10)
"""
    result = jailed.execute(code)
    if mode.jail == "namespaces":
        assert result.stdout == "ENOSPC\n"
    else:
        assert result.stdout == "EFBIG\n" or verdict(result) == ("killed", "DiskLimit")
    assert jailed.execute(f"open('fits', 'wb').write(b'x' * {DISK_BYTES // 2})").ok


def test_a_mebibyte_of_brackets_is_pythons_own_error(jailed):
    result = jailed.execute("(" * (MIB // 2) + ")" * (MIB // 2))
    assert verdict(result) == ("error", "SyntaxError")
    assert result.stderr.endswith("SyntaxError: too many nested parentheses\n")
    assert jailed.output("print(1)") == "1\n"


def test_usage_counts_children_and_not_earlier_runs(jailed):
    work = "import time\nheld = b'x' * 60 * 2**20\nwhile time.process_time() < 0.3: pass"
    code = f"import os\nif os.fork():\n    os.wait()\nelse:\n    exec({work!r})"
    usage = jailed.execute(code).usage
    assert usage["cpu_ms"] > 250
    assert usage["peak_memory_bytes"] > 50 * MIB
    for _ in range(6):
        usage = jailed.execute("pass").usage
        assert usage["cpu_ms"] < 250
        assert usage["peak_memory_bytes"] < 30 * MIB
