"""Every limit has a named outcome. Each program would end by itself if its limit did not hold."""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from support.jails import (
    CONTAINER,
    DISK_BYTES,
    LIMITED,
    MIB,
    PROCESSES,
    UNTIL_SAMPLED,
    in_modes,
    running,
    unique_sleep,
)
from support.services import timed_out, wait_for
from warmgraph.client import Refused
from warmgraph.sandboxes.guest.system import procfs

pytestmark = in_modes([*LIMITED, CONTAINER])

SPIN = "import time\nend = time.monotonic() + 20\nwhile time.monotonic() < end: pass"


# Each worker fills a slice of the buffer and exits, so no process ever has much of it resident.
FILLED_BY_WORKERS = """
import mmap, multiprocessing, time
SLICE = 8 * 2**20
buffer = mmap.mmap(-1, 40 * SLICE)
def fill(start):
    buffer[start : start + SLICE] = b"x" * SLICE
for start in range(0, len(buffer), SLICE):
    worker = multiprocessing.get_context("fork").Process(target=fill, args=(start,))
    worker.start()
    worker.join()
time.sleep(10)
"""
# The kernel adds the page faults of these workers to no one's.
FILLED_BY_UNAWAITED = """
import mmap, os, signal, time
signal.signal(signal.SIGCHLD, signal.SIG_IGN)
SLICE = 2 * 2**20
buffer, block = mmap.mmap(-1, 160 * SLICE), b"x" * SLICE
for start in range(0, len(buffer), SLICE):
    if not os.fork():
        buffer[start : start + SLICE] = block
        os._exit(0)
    time.sleep(0.01)
time.sleep(10)
"""
FILLED_AND_DROPPED = """
import mmap, time
buffer = mmap.mmap(-1, 320 * 2**20)
for _ in range(320):
    buffer.write(b"x" * 2**20)
    buffer.madvise(mmap.MADV_DONTNEED)
time.sleep(10)
"""
FILLED_AND_CLOSED = """
import ctypes, os, time
libc, block = ctypes.CDLL(None), b"x" * 2**23
for _ in range(40):
    os.write(fd := libc.memfd_create(b"m", 0), block)
    libc.mmap(None, ctypes.c_size_t(2**23), 1, 1, fd, ctypes.c_long(0))
    os.close(fd)
time.sleep(10)
"""
# Each is open for long enough to be seen, and then only one page of it stays mapped.
PARTLY_MAPPED_AND_CLOSED = f"""{UNTIL_SAMPLED}
import ctypes, os, time
libc, block = ctypes.CDLL(None), b"x" * 2**23
for _ in range(10):
    fd = libc.memfd_create(b"m", 0)
    until_sampled()
    for _ in range(4):
        os.write(fd, block)
    libc.mmap(None, ctypes.c_size_t(4096), 1, 1, fd, ctypes.c_long(0))
    os.close(fd)
time.sleep(10)
"""
# A program that maps far more than it uses, and takes page faults while `grow` is at work.
BESIDE_NEIGHBOURS = """
import ctypes, mmap, os, threading, time
{make}
time.sleep(0.1)
(neighbour := threading.Thread(target=grow)).start()
while neighbour.is_alive():
    {work}
time.sleep(0.1)
"""
MAPPED = "buffer = mmap.mmap(-1, 2**30); buffer[:5] = b'small'"
MAPPED_AND_CLOSED = """
libc = ctypes.CDLL(None)
os.ftruncate(fd := libc.memfd_create(b"m", 0), 2**30)
libc.mmap(None, ctypes.c_size_t(2**30), 3, 1, fd, ctypes.c_long(0))
os.close(fd)
"""
ALLOCATING = "mmap.mmap(-1, 2**22, mmap.MAP_PRIVATE).write(bytes(2**22))"
FORKING = "os.system('true')"
MEMFD = "import ctypes, mmap, os, time\nfd = ctypes.CDLL(None).memfd_create(b'm', 0)\n"


def verdict(result):
    return result.status, result.error and result.error["type"]


def test_a_loop_in_c_times_out_and_keeps_its_output(jailed):
    def run(timeout_s):
        code = 'print("step 1", end=""); sum(range(2 * 10**9))'
        result = jailed.execute(code, timeout_s=timeout_s)
        run_ms, total_ms = result.timings["run_ms"], result.timings["total_ms"]
        # `run_ms` begins only when the service reads that the run has started, which may be late.
        assert total_ms > 1000 * timeout_s
        assert 0 < run_ms < min(total_ms, 1000 * (timeout_s + 7))
        return result

    result = timed_out(run, lambda result: result.stdout)
    assert verdict(result) == ("timeout", "Timeout")
    assert (result.stdout, result.completed) == ("step 1", False)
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
        FILLED_BY_WORKERS,
        "import ctypes, os, time\n"
        "for _ in range(6): os.write(ctypes.CDLL(None).memfd_create(b'm', 0), b'x' * 2**24)\n"
        "held = b'x' * 90 * 2**20; time.sleep(10)",
    ],
    ids=[
        *("at once", "spread over processes", "shared mapping", "memory files"),
        *("filled by workers", "memory file and heap"),
    ],
)
def test_passing_the_memory_budget_ends_in_memory(jailed, code):
    result = jailed.execute(f"print('before')\n{code}", memory_mb=128)
    assert verdict(result) == ("memory", "MemoryLimit")
    assert result.stdout == "before\n"
    assert result.usage["peak_memory_bytes"] > 100 * MIB
    assert jailed.execute("held = b'x' * 200 * 2**20").ok


@pytest.mark.parametrize(
    "code",
    [
        "import mmap, time\nm = mmap.mmap(-1, 2**31); m[:5] = b'small'",
        f"{MEMFD}os.ftruncate(fd, 24 * 2**20); m = mmap.mmap(fd, 0)\n"
        "for _ in range(24): m.write(b'x' * 2**20)\nheld = b'x' * 22 * 2**20",
        "import mmap, os, time\nm = mmap.mmap(-1, 40 * 2**20)\n"
        "for _ in range(40): m.write(b'x' * 2**20)\nos.fork(); m.find(b'y', 0)",
    ],
    ids=["never touched", "mapped memory file", "mapped by two"],
)
@pytest.mark.slow
def test_shared_memory_counts_once_and_only_as_far_as_it_is_used(jailed, code):
    assert verdict(jailed.execute(f"{code}\ntime.sleep(0.15)", memory_mb=64)) == ("ok", None)


@pytest.mark.parametrize(
    "code",
    [FILLED_BY_UNAWAITED, FILLED_AND_DROPPED, FILLED_AND_CLOSED, PARTLY_MAPPED_AND_CLOSED],
    ids=[
        *("by workers that nobody waits for", "and dropped", "as memory files, and closed"),
        "as memory files, partly mapped and closed",
    ],
)
@pytest.mark.slow
def test_shared_memory_counts_though_no_process_shows_its_pages(jailed, code):
    assert verdict(jailed.execute(code, memory_mb=128)) == ("memory", "MemoryLimit")


@pytest.mark.slow
def test_memory_counts_though_it_replaces_the_snapshots_with_few_page_faults(jailed):
    setup = """
import mmap
def filled():
    block = mmap.mmap(-1, 2**22, mmap.MAP_PRIVATE)
    block.madvise(mmap.MADV_HUGEPAGE)
    block[::4096] = bytes([1]) * 1024
    return block
blocks = [filled() for _ in range(40)]
"""
    code = "import time\nfor n in range(40): blocks[n] = filled()\ntime.sleep(3)"
    result = jailed.execute(code, snapshot=jailed.snapshot(setup), memory_mb=64)
    assert verdict(result) == ("memory", "MemoryLimit")


@pytest.mark.slow
def test_an_unused_mapping_is_not_charged_with_others_shared_memory(jailed):
    code = """
import mmap, time
buffer = mmap.mmap(-1, 2**31)
time.sleep(0.1)
grow()
buffer[:5] = b"small"
time.sleep(0.1)
"""
    with open(os.memfd_create("others"), "wb", 0) as others:

        def grow():
            others.write(bytes(128 * MIB))
            time.sleep(0.3)  # for the watchdog to see that the run had no part in it

        result = jailed.execute(code, memory_mb=64, callbacks={"grow": grow})
    assert verdict(result) == ("ok", None)


def fill_others_shared_memory():
    """Take 192 MiB of shared memory and free it, three times, slowly enough to be sampled."""
    for _ in range(3):
        with open(os.memfd_create("others"), "wb", 0) as others:
            for _ in range(24):
                others.write(bytes(8 * MIB))
                time.sleep(0.01)


@pytest.mark.parametrize(
    ("make", "work"),
    [(MAPPED, ALLOCATING), (MAPPED, FORKING), (MAPPED_AND_CLOSED, "time.sleep(0.001)")],
    ids=["allocating", "forking", "a closed memory file"],
)
@pytest.mark.slow
def test_a_busy_run_is_not_charged_with_others_shared_memory(jailed, mode, make, work):
    if make == MAPPED_AND_CLOSED and mode.jail == "landlock":
        pytest.skip("under Landlock alone, no file can be longer than the disk limit")
    code = BESIDE_NEIGHBOURS.format(make=make, work=work)
    result = jailed.execute(code, memory_mb=64, callbacks={"grow": fill_others_shared_memory})
    assert verdict(result) == ("ok", None)


@pytest.mark.slow
def test_a_mapping_that_was_found_empty_counts_once_it_is_filled(jailed):
    fill = """
print("empty", flush=True)
for _ in range(320):
    buffer.write(b"x" * 2**20)
    buffer.madvise(mmap.MADV_DONTNEED)
time.sleep(10)
"""
    code = BESIDE_NEIGHBOURS.format(make=MAPPED, work=ALLOCATING) + fill
    result = jailed.execute(code, memory_mb=64, callbacks={"grow": fill_others_shared_memory})
    assert (verdict(result), result.stdout) == (("memory", "MemoryLimit"), "empty\n")


@pytest.mark.slow
def test_a_memory_file_is_freed_once_its_run_has_done_with_it(jailed):
    name = f"wg-{os.urandom(8).hex()}"
    code = f"""
import ctypes, os, time
for _ in range(4):
    os.write(fd := ctypes.CDLL(None).memfd_create(b"{name}", 0), b"x" * 20 * 2**20)
    time.sleep(0.1)
    os.close(fd)
ctypes.CDLL(None).memfd_create(b"{name}", 0)
time.sleep(0.1)
"""

    def holders():
        for process in jailed.service.descendants():
            for fd in procfs.names_in(f"/proc/{process.pid}/fd"):
                with suppress(OSError):
                    if name in os.readlink(f"/proc/{process.pid}/fd/{fd}"):
                        yield process

    assert verdict(jailed.execute(code, memory_mb=64)) == ("ok", None)
    wait_for(lambda: not any(holders()), "the memory file to be closed", within_s=10)


@pytest.mark.slow
def test_files_in_memory_count_if_the_run_wrote_them(jailed, mode):
    hold = "import time\nheld = b'x' * 16 * 2**20; time.sleep(0.3)"
    given = {"files": {"given": bytes(24 * MIB)}, "stdin": "x" * 20 * MIB}
    assert verdict(jailed.execute(hold, memory_mb=32, **given)) == ("ok", None)
    write = "for _ in range(24): open('own', 'ab', 0).write(b'x' * 2**20)\n"
    if mode.jail == "namespaces":
        code = f"{UNTIL_SAMPLED}{write}{hold}; until_sampled()"
        assert verdict(jailed.execute(code, memory_mb=32)) == ("memory", "MemoryLimit")


def test_runs_go_before_workspaces_when_the_host_is_out_of_memory(jailed, mode):
    score = "print(open('/proc/self/oom_score_adj').read().strip())"
    own = int(Path(f"/proc/{jailed.service.process.pid}/oom_score_adj").read_text())
    assert jailed.output(score) == "1000\n"
    with jailed.service.client.workspace() as workspace:
        assert int(workspace.execute(score).stdout) == (own + 1000) // 2
        if mode.jail == "namespaces":
            (branch,) = workspace.branch(1)
            assert int(branch.execute(score).stdout) == (own + 1000) // 2
            point = branch.info()["snapshot"]
            assert jailed.output(score, snapshot=point) == "1000\n"
            branch.close()


@pytest.mark.slow
def test_a_run_that_spreads_is_held_to_a_share_of_the_cpu(jailed, mode):
    code = """
import os, time
workers, end = [], time.monotonic() + 10
for _ in range(8):
    if not (pid := os.fork()):
        while time.monotonic() < end: pass
        os._exit(0)
    workers.append(pid)
def least_nice():
    return min(os.getpriority(os.PRIO_PROCESS, pid) for pid in workers)
while least_nice() < 10 and time.monotonic() < end - 10 + patience_s:
    time.sleep(0.02)
print(least_nice() >= 10, os.nice(0))
"""
    is_watched = mode.limits == "watchdog"
    said = jailed.output(code, inputs={"patience_s": 9 if is_watched else 0.2})
    assert said == f"{is_watched} {os.nice(0)}\n"


@pytest.mark.slow
def test_orphans_count_though_setup_made_the_parent_their_reaper(jailed):
    snapshot = jailed.snapshot("import ctypes; assert ctypes.CDLL(None).prctl(36, 1) == 0")
    code = """
import os, time
if not os.fork():
    if not os.fork():
        time.sleep(0.1)
        held = b"x" * 200 * 2**20
        time.sleep(10)
    os._exit(0)
time.sleep(10)
"""
    result = jailed.execute(code, snapshot=snapshot, memory_mb=64)
    assert verdict(result) == ("memory", "MemoryLimit")


@pytest.mark.slow
def test_a_workspace_outlives_a_call_whose_limit_the_kernel_cannot_meet(jailed, mode):
    with jailed.service.client.workspace() as workspace:
        assert workspace.execute("held = b'x' * 60 * 2**20").usage["peak_memory_bytes"] > 50 * MIB
        usage = workspace.execute("len(b'x' * 40 * 2**20)").usage
        assert usage["peak_memory_bytes"] > 90 * MIB
        if mode.limits == "cgroups":
            with pytest.raises(Refused, match="memory_mb"):
                workspace.execute("pass", memory_mb=32)
            assert workspace.execute("len(held) >> 20").result == "60"


@pytest.mark.slow
def test_the_memory_budget_is_on_top_of_preloaded_imports(jailed):
    assert jailed.execute("import pandas; bytearray(40 * 2**20)", memory_mb=128).ok


def test_the_memory_budget_is_on_top_of_what_setup_holds(jailed):
    snapshot = jailed.snapshot("held = b'x' * 150 * 2**20")
    code = "more = b'y' * 20 * 2**20; import time; time.sleep(0.1); print(held.count(b'y'))"
    result = jailed.execute(code, snapshot=snapshot, memory_mb=64)
    assert (result.status, result.stdout) == ("ok", "0\n")
    assert 15 * MIB < result.usage["peak_memory_bytes"] < 64 * MIB


def test_copies_of_a_snapshots_pages_count_however_slowly_they_are_made(jailed):
    snapshot = jailed.snapshot("held = bytearray(b'x') * 15 * 2**20")
    code = """
import time
for at in range(0, len(held), 4096):
    held[at] = 0
    if at % 2**20 == 0: time.sleep(0.02)
time.sleep(10)
"""
    assert verdict(jailed.execute(code, snapshot=snapshot, memory_mb=12))[0] == "memory"


def test_an_output_flood_is_truncated_and_does_not_grow_the_service(jailed):
    service = psutil.Process(jailed.service.process.pid)
    before = service.memory_info().rss
    code = "import time\nend = time.monotonic() + 20\nwhile time.monotonic() < end:\n"
    result = timed_out(
        lambda s: jailed.execute(code + "    print('y' * 99_999)", timeout_s=max(s, 1)),
        lambda result: result.truncated,
    )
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
    if mode.jail != "landlock":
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
    work = f"""{UNTIL_SAMPLED}
held = b'x' * 60 * 2**20
until_sampled()
while time.process_time() < 0.3: pass
"""
    code = f"import os\nif os.fork():\n    os.wait()\nelse:\n    exec({work!r})"
    usage = jailed.execute(code).usage
    assert usage["cpu_ms"] > 250
    assert usage["peak_memory_bytes"] > 50 * MIB
    for _ in range(6):
        usage = jailed.execute("pass").usage
        assert usage["cpu_ms"] < 250
        assert usage["peak_memory_bytes"] < 30 * MIB
