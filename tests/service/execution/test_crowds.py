"""A program's verdict does not depend on how many others run beside it.

Each program spins until it has had a set amount of CPU time. That is its own time on any machine,
however slow or busy, so nothing here depends on speed.
"""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
from support.jails import CONTAINER, LIMITED, Jails, in_modes

OWN_S = 0.08
TIMEOUT_S = 2.5 * OWN_S
WATCHDOG, CGROUPS, *UNDER_LANDLOCK = LIMITED


def spin(seconds):
    return (
        "import time\n"
        f"def spin():\n    end = time.thread_time() + {seconds}\n"
        "    while time.thread_time() < end: pass\n"
    )


PROGRAM = f"{spin(OWN_S)}spin()"


@pytest.fixture(scope="module")
def jails():
    with Jails() as started:
        yield started


@pytest.fixture
def host(jails, mode):
    return jails[mode].service


def at_once(call, items):
    with ThreadPoolExecutor(len(items)) as pool:
        return list(pool.map(call, items))


@in_modes([WATCHDOG, CGROUPS], quick=[])
def test_64_copies_sent_at_once_all_pass(host):
    results = host.client.map([PROGRAM] * 64, timeout_s=TIMEOUT_S)
    assert [result.status for result in results] == ["ok"] * 64


@in_modes([WATCHDOG], quick=[])
def test_a_crowd_passes_through_run_code(host):
    body = {"code": PROGRAM, "run_timeout": TIMEOUT_S, "compile_timeout": 100}
    replies = at_once(lambda _: host.http.post("/run_code", json=body).json(), range(16))
    assert [reply["status"] for reply in replies] == ["Success"] * 16


@in_modes([WATCHDOG], quick=[])
def test_a_crowd_of_workspace_calls_passes(host):
    with ExitStack() as stack:
        spaces = [stack.enter_context(host.client.workspace()) for _ in range(12)]
        results = at_once(lambda space: space.execute(PROGRAM, timeout_s=TIMEOUT_S), spaces)
    assert [result.status for result in results] == ["ok"] * 12


@in_modes([*LIMITED, CONTAINER], quick=[])
def test_runs_that_are_kept_from_their_core_pass(host):
    """They all use one core, as if the queue had let too many in, and take three times as long."""
    start = "import os, threading\nos.sched_setaffinity(0, [min(os.sched_getaffinity(0))])\n"
    start += spin(0.3)
    programs = [
        f"{start}spin()",
        f"{start}threading.Thread(target=spin).start()",
        f"{start}if os.fork(): os.wait()\nelse: spin()",
    ]
    results = at_once(lambda code: host.execute(code, timeout_s=0.6), programs)
    assert [result.status for result in results] == ["ok"] * 3


@in_modes([WATCHDOG, CGROUPS], quick=[])
@pytest.mark.parametrize("code", ["import time; time.sleep(0.8)", f"{spin(0.8)}spin()"])
def test_a_sleeper_and_a_spinner_are_not_given_longer(host, code):
    assert host.execute(code, timeout_s=0.4).status == "timeout"
