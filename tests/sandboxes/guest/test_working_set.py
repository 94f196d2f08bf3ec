"""What a warden learns of one child's pages, and what that spares the next."""

import json
import os
import subprocess
import sys

from warmgraph.sandboxes.guest.forking import working_set

# In a process of its own, since it forks. Each child writes to every eighth page of 32 MiB.
PROGRAM = """
import hashlib, json, mmap, os, resource
from warmgraph.sandboxes.guest.forking import working_set
working_set._has_idle_core = lambda: True
data = mmap.mmap(-1, 32 << 20, flags=mmap.MAP_PRIVATE)
data.madvise(mmap.MADV_NOHUGEPAGE)
data.write(bytes(range(256)) * (1 << 17))
learnt = working_set.WorkingSet()
for n in range(4):
    plan, copied_bytes = learnt.next_plan()
    (answer, answered), (order, ordered) = os.pipe(), os.pipe()
    if not (pid := os.fork()):
        working_set.touch(plan)
        os.read(order, 1)
        own = b"x" * (8 << 20)
        digest = hashlib.sha256(data).hexdigest()
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        for at in range(0, len(data), 8 * mmap.PAGESIZE):
            data[at : at + 6] = b"secret"
        faults = resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before
        os.write(answered, json.dumps([faults, digest, copied_bytes, b"secret" in plan]).encode())
        os.read(os.pipe()[0], 1)
    learnt.arrived(pid)
    os.write(ordered, b"!")
    print(os.read(answer, 999).decode(), flush=True)
    learnt.note(pid)
    os.kill(pid, 9)
    os.wait()
"""


def test_a_later_child_has_the_pages_that_one_wrote_and_none_of_what_it_wrote():
    said = subprocess.check_output([sys.executable, "-c", PROGRAM], text=True, timeout=60)
    faults, digests, copied, leaks = zip(*map(json.loads, said.splitlines()), strict=True)
    assert min(faults[:2]) >= 256 and max(faults[2:]) < min(faults[:2]) / 10
    assert len(set(digests)) == 1 and not any(leaks)
    assert copied[:2] == (0, 0) and all(4 << 20 <= each <= 8 << 20 for each in copied[2:])


def test_a_runs_own_large_data_is_left_out():
    small, large = (0, 4096), (1 << 30, (1 << 30) + (64 << 20))
    assert working_set._within([large, small], 16 << 20) == [small]


def test_nothing_is_done_ahead_while_every_core_is_busy(monkeypatch):
    learnt = working_set.WorkingSet()
    monkeypatch.setattr(working_set, "_has_idle_core", lambda: True)
    for _ in range(2):
        learnt.arrived(os.getpid())
        learnt.note(os.getpid())
    assert learnt.next_plan()[0]
    monkeypatch.setattr(working_set, "_has_idle_core", lambda: False)
    assert learnt.next_plan() == (b"", 0)
