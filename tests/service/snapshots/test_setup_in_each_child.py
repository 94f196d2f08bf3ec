"""A snapshot whose setup cannot be forked has each waiting child do that setup."""

import pytest
from support.agents import MODES, refused
from support.jails import in_modes

WORKER = """
from concurrent.futures import ThreadPoolExecutor
print('from setup')
log = open('log', 'a'); log.write(open('given').read()); log.flush()
pool = ThreadPoolExecutor(1); pool.submit(int).result()
"""


def create(host, setup, **fields):
    return host.service.client.create_snapshot(setup=setup, **fields)


@in_modes(MODES)
def test_each_run_has_setups_thread_and_one_copy_of_its_effects(host):
    snapshot = create(host, WORKER, files={"given": "x"})
    assert snapshot["setup_in_each_child"]
    code = "print(pool.submit(input).result(), open('log').read()); log.write('y'); log.flush()"
    for _ in range(4):
        assert host.run(code, snapshot=snapshot["id"], stdin="in")["stdout"] == "in x\n"


@pytest.mark.parametrize(
    ("setup", "use"),
    [
        ("import os; r, w = os.pipe(); os.write(w, b'1')", "os.read(r, 9)"),
        ("import mmap; m = mmap.mmap(-1, 1); m[0] = 48", "m[0] += 1; m[:]"),
        (
            "from subprocess import *; p = Popen('cat', stdin=PIPE, stdout=PIPE)",
            "p.communicate(b'1')[0]",
        ),
    ],
    ids=["pipe", "shared memory", "process"],
)
def test_runs_share_nothing_that_setup_left(host, setup, use):
    snapshot = host.snapshot(setup)
    assert [host.value(use, snapshot=snapshot) for _ in range(3)] == [b"1"] * 3


def test_setup_that_can_be_forked_is_done_once(host):
    snapshot = create(host, "import os; drawn = os.urandom(8)")
    assert not snapshot["setup_in_each_child"]
    assert len({host.value("drawn", snapshot=snapshot["id"]) for _ in range(3)}) == 1


def test_snapshots_and_workspaces_can_derive_from_one(host):
    base = create(host, WORKER, files={"given": "x"})["id"]
    derived = create(host, "more = pool.submit(abs, -2).result()", parent=base)
    code = "pool.submit(abs, more).result(), open('log').read()"
    assert derived["setup_in_each_child"] and host.value(code, snapshot=derived["id"]) == (2, "x")
    space = host.open(snapshot=derived["id"])
    assert space.value(code) == (2, "x")
    space.value("pool.shutdown()")
    assert space.branch()[1].value("more, open('log').read()") == (2, "x")
    problem = refused(
        host.http.post("/snapshots", json={"parent": base, "setup": "1 / 0"}), 422, "setup_failed"
    )
    assert "division by zero" in problem["detail"]


@in_modes(MODES[:2], quick=[])
def test_setups_memory_and_time_do_not_count_against_a_run(host):
    setup = """import os, time; ends = os.pipe(); held = b'x' * (96 << 20)
while time.process_time() < 0.6: pass"""
    code = "len(b'y' * (16 << 20))"
    snapshot = host.snapshot(setup)
    assert host.value(code, snapshot=snapshot, memory_mb=64, cpu_limit_s=0.5) == 16 << 20
    assert host.run("b'y' * (200 << 20)", snapshot=snapshot, memory_mb=64)["status"] == "memory"


@pytest.mark.slow
def test_a_workspace_on_one_keeps_its_files_through_a_crash_and_a_pause(host):
    space = host.open(snapshot=create(host, WORKER, files={"given": "x"})["id"])
    space.value("log.write('y'); log.flush()")
    assert space.run("import os; os.kill(os.getpid(), 9)")["state_lost"]
    code = "pool.submit(abs, -2).result(), open('log').read()"
    assert space.value(f"kept = 1; {code}") == (2, "xy")
    assert host.http.post(f"{space.path}/pause").is_success
    assert space.value(f"kept, ({code})") == (1, (2, "xy"))
