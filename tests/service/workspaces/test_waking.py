"""What can happen around the moment of waking, and must cost no file and give no stale answer."""

import signal

import pytest
from support.agents import DISK_BYTES, Host, Space, pause
from support.jails import MIB
from support.services import RunningService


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
