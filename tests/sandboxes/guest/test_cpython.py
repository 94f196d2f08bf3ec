"""The guest's uses of CPython's private parts, on each version of Python that is installed."""

import subprocess

import pytest
from support.differential import interpreters
from warmgraph.sandboxes.guest import cpython
from warmgraph.sandboxes.guest.preloading import internals

PATH = cpython.__file__
PROGRAMS = {
    "a finaliser runs once": """
class Noisy:
    def __del__(self): calls.append(1)
calls, noisy = [], Noisy()
cpython.call_finaliser(noisy)
assert calls == [1]
del noisy
assert calls == [1]
""",
    "threads are joined before exit handlers": """
import atexit, threading, time
order = []
atexit.register(order.append, "handler")
threading.Thread(target=lambda: (time.sleep(0.05), order.append("thread"))).start()
cpython.thread_joiner()()
cpython.run_exit_handlers()
assert order == ["thread", "handler"]
""",
    "StopIteration passes through yield from": """
def catch():
    try:
        yield from iter([1])
    except StopIteration:
        yield "caught"
cpython.let_stop_iteration_through(catch)
steps = catch()
next(steps)
assert steps.throw(StopIteration()) == "caught"
""",
    "a loop's tasks outlive its descriptors": """
import asyncio, os
before = len(os.listdir("/dev/fd"))
loop = asyncio.new_event_loop()
task = loop.create_task(asyncio.to_thread(abs, -1))
assert cpython.close_loop_descriptors(loop)
assert len(os.listdir("/dev/fd")) == before
cpython.reopen_loop_descriptors(loop)
assert loop.run_until_complete(task) == 1
""",
    "the resource tracker stops": """
import os
from multiprocessing import resource_tracker
resource_tracker.ensure_running()
assert os.waitpid(-1, os.WNOHANG) == (0, 0)
(stop,) = cpython.multiprocessing_helpers().values()
stop()
try:
    assert not os.waitpid(-1, os.WNOHANG)
except ChildProcessError:
    pass
""",
    "temporary names are forgotten": """
import tempfile
from multiprocessing import util
names, directory = tempfile._get_candidate_names(), util.get_temp_dir()
cpython.forget_temporary_names(lambda name: [__import__("sys").modules[name]])
assert tempfile._get_candidate_names() is not names and util.get_temp_dir() != directory
""",
    "a look-up in the environment is recorded, and a copy as one of all": """
import os
names = set()
with internals.recording_environment_reads(names.add):
    os.getenv("ONE"), "TWO" in os.environ
os.getenv("THREE")
assert names == {b"ONE", b"TWO"}, names
with internals.recording_environment_reads(names.add):
    os.environ.copy()
assert None in names
""",
    "a warning shows again once the filters have changed, without the module `warnings`": """
import _warnings, io, sys
sys.modules.pop("warnings", None)
internals.note_new_filters()
sys.stderr, registry = io.StringIO(), {}
for step in (int, int, internals.note_new_filters):
    step()
    _warnings.warn_explicit("again", UserWarning, "file", 1, registry=registry)
shown, sys.stderr = sys.stderr.getvalue(), sys.__stderr__
assert shown.count("again") == 2, shown
""",
    "the import of a package and of its submodule each ask for a lock": """
asked = []
usual = internals.replace_module_locks(lambda name: (asked.append(name), usual(name))[1])
import xml.parsers
assert {"xml", "xml.parsers"} <= set(asked), asked
""",
    "a lazy import that has been resolved is told from a patch": """
import sys
assert not internals.is_resolved_import(None, None)
if sys.version_info >= (3, 15):
    exec("lazy import wave; lazy from colorsys import rgb_to_hsv")
    before = dict(globals())
    for name, value in {"wave": wave, "rgb_to_hsv": rgb_to_hsv}.items():
        assert internals.is_resolved_import(before[name], value)
        assert not internals.is_resolved_import(before[name], print)
""",
    "a dict counts its changes, and can swap its items": """
one, other = {"a": 1}, dict.fromkeys("bcdefghijk")
if (before := internals.change_count(one)) is not None:
    assert one["a"] and internals.change_count(one) == before
    one["a"] = 2
    assert internals.change_count(one) != before
    internals.swap_items(one, other)
    assert (list(one), other) == (list("bcdefghijk"), {"a": 2})
""",
}
LOAD = f"""import runpy, types
cpython = types.SimpleNamespace(**runpy.run_path({PATH!r}))
internals = types.SimpleNamespace(**runpy.run_path({internals.__file__!r}))"""


@pytest.mark.parametrize("python", interpreters())
@pytest.mark.parametrize("name", PROGRAMS)
def test_a_private_part_behaves_as_the_guest_needs(python, name):
    command = [python, "-I", "-c", LOAD + PROGRAMS[name]]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (ended.returncode, ended.stderr) == (0, "")
