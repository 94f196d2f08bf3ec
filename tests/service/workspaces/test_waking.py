"""What can happen around the moment of waking, and must cost no file and give no stale answer."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
from support.agents import DISK_BYTES, Host, Space, refused, taken
from support.jails import MIB, running, unique_sleep
from support.services import RunningService, wait_for


def pause(space):
    taken(space.host.http.post(f"{space.path}/pause"))


def test_revocation_while_it_wakes_costs_no_file(host):
    snapshot = host.snapshot("revoked = 'while it wakes'")
    space, sleep = host.open(snapshot=snapshot), unique_sleep()
    space.value(
        "import subprocess\nopen('a', 'w').write('kept')\n"
        "def load():\n"
        f"    subprocess.run({sleep})\n"
        "class Slow:\n    def __reduce__(self): return load, ()\nslow = Slow()"
    )
    pause(space)

    def end_sleep():
        for pid in wait_for(lambda: running(sleep), "the load"):
            os.kill(pid, signal.SIGKILL)

    with ThreadPoolExecutor() as pool:
        waking = pool.submit(space.post, "1")
        wait_for(lambda: running(sleep), "the load")
        host.service.client.revoke(snapshot)
        for pid in running(sleep):
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        refused(waking.result(), 410, "snapshot_revoked")
        host.service.client.reinstate(snapshot)
        waking = pool.submit(space.value, "open('a').read()")
        end_sleep()
        assert waking.result() == "kept"


def test_disk_limit_holds_after_waking(host):
    space = host.open()
    space.value("open('a', 'w').write('kept')")
    pause(space)
    flood = f"open('big', 'wb').write(bytes({DISK_BYTES + MIB}))"
    assert "No space left" in space.run(flood)["stderr"]


@pytest.mark.slow
def test_kill_9_just_after_a_call_does_not_bring_back_the_variables_of_the_last_pause():
    with RunningService() as service:
        space = Host(service).open()
        space.value("x = 1")
        pause(space)
        space.value("x = 2")
        service.process.kill()
        reply = Space(Host(service.restart(signal.SIGKILL)), space.id).run("'x' in dir()")
        assert (reply["result"], reply["state_lost"]) == ("False", True)


def test_code_that_runs_while_a_value_loads_sees_modules_functions_and_classes(host):
    space = host.open()
    space.value("""
class Cache:
    def __init__(self): self.hits = 3; self.lock = threading.Lock()
    def __getstate__(self): return {"hits": self.hits}
    def __setstate__(self, state): vars(self).update(state, lock=new_lock(), size=SIZE)
class Key:
    def __hash__(self): return hash(Key.__name__)
import threading
def new_lock(): return threading.Lock()
SIZE = 8
cache = Cache(); table = {Key(): cache}""")
    pause(space)
    reply = space.run("cache.hits, cache.size, cache.lock.locked(), [*table.values()][0] is cache")
    assert (reply["result"], reply["dropped"]) == ("(3, 8, False, True)", [])
