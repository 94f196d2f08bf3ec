"""Routing steers round a rung that fails, and only the rung's own faults count against it."""

import signal
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from support.answers import add_turtle, refusal
from support.manual import example
from support.rungs import install, require, state_of
from support.services import RunningService, is_alive, send_to_all, wait_for

# The forkserver again, at a rank that no reward can outweigh, with faults that files switch on.
FLAKY = """
import os
from pathlib import Path
from warmgraph.sandboxes.forkserver import ForkserverSandbox
from warmgraph.sandboxes.protocol import NotStarted, Probe, SandboxFatalError, Unfit
from warmgraph.service.rungs.health import Health

SWITCHES = Path(__file__).parent
# Or a busy machine that held the service up would keep the faults from counting.
stalled_since = Health._stalled_since
Health._stalled_since = lambda *given: (SWITCHES / "stalls").exists() and stalled_since(*given)

class Flaky(ForkserverSandbox):
    name = "flaky"

    async def probe(self):
        if (SWITCHES / "probe").exists():
            return Probe(False, detail="wedged")
        return await super().probe()

    async def execute(self, job, channel):
        if (SWITCHES / "start").exists():
            with open(SWITCHES / "start", "a") as tries:
                tries.write(".")
            raise NotStarted("wedged")
        result = await super().execute(job, channel)
        for kind in (SandboxFatalError, NotStarted, Unfit):
            if (SWITCHES / kind.__name__).exists():
                raise kind("wedged", result if kind is not NotStarted else None)
        return result
"""
DECLARED = ':flaky a :Rung ; :name "flaky" ; :rank 1 ; :hasCapability :Confined, :NativeRuntime, '


@pytest.fixture
def switches(tmp_path):
    return tmp_path


@pytest.fixture
def flaky(new_service, switches):
    service = new_service(env=install(switches, "flaky", FLAKY, "flaky = flaky:Flaky"))
    add_turtle(service, f"{DECLARED} :HostCallbacks .")
    assert service.execute("").rung == "flaky"
    return service


def counted(service, **fields):
    """The result of a run, and how many times its code was started."""
    starts = []
    result = service.execute("note()", callbacks={"note": lambda: starts.append(1)}, **fields)
    return result, len(starts)


def health(service, rung="flaky"):
    state = state_of(service, rung)
    return state["available"] == "true", float(state["reward"])


@pytest.mark.slow
def test_traffic_leaves_a_wedged_rung_within_three_failures_and_comes_back(flaky, switches):
    for name in ("start", "probe"):
        (switches / name).touch()
    for _ in range(10):
        result, starts = counted(flaky)
        assert (result.status, result.rung, starts) == ("ok", "forkserver", 1)
    assert 1 <= len((switches / "start").read_text()) <= 3
    assert health(flaky) < (False, 0.5)
    assert "wedged" in flaky.client.plan("")["rejected"][1]["reason"]
    pinned = refusal(flaky.execute, "", rung="flaky")
    assert (pinned.status, pinned.code, pinned.retry_after) == (503, "rung_sick", 5)

    for name in ("start", "probe"):
        (switches / name).unlink()
    wait_for(lambda: flaky.execute("").rung == "flaky", "its return")
    wait_for(lambda: flaky.execute("").ok and health(flaky) == (True, 1.0), "its reward")


@pytest.mark.slow
def test_a_rung_whose_probe_passes_is_still_set_aside_if_it_starts_nothing(flaky, switches):
    (switches / "start").touch()
    for _ in range(3):
        assert flaky.execute("").rung == "forkserver"
    assert "rung flaky is set aside after 3 failures" in flaky.log()


@pytest.mark.parametrize("kind", ["SandboxFatalError", "NotStarted", "Unfit"])
@pytest.mark.slow
def test_a_run_that_had_an_effect_is_not_run_again_whatever_the_rung_says(flaky, switches, kind):
    (switches / kind).touch()
    result, starts = counted(flaky)
    assert (result.rung, starts) == ("flaky", 1)
    assert result.status == ("ok" if kind == "Unfit" else "fault")


@pytest.mark.slow
def test_a_fault_under_a_run_counts_only_if_a_probe_fails_too(flaky, switches):
    (switches / "SandboxFatalError").touch()
    assert [flaky.execute("").status for _ in range(5)] == ["fault"] * 5
    assert health(flaky) == (True, 1.0)
    (switches / "probe").touch()
    wait_for(lambda: flaky.execute("").rung == "forkserver", "the failed probe")
    assert health(flaky) < (False, 1.0)


@pytest.mark.slow
def test_failures_while_the_service_itself_was_held_up_do_not_count(flaky, switches):
    (switches / "stalls").touch()
    flaky.process.send_signal(signal.SIGSTOP)
    time.sleep(2)
    (switches / "start").touch()
    flaky.process.send_signal(signal.SIGCONT)
    assert [flaky.execute("").rung for _ in range(4)] == ["forkserver"] * 4
    assert health(flaky) == (True, 1.0)


@pytest.mark.slow
def test_a_job_is_not_lost_to_stopped_wardens_and_they_end_if_they_go_on(new_service):
    service = new_service()
    assert service.execute("").ok
    (parent,) = service.client.snapshot("base")["parents"]
    stopped = set()
    wardens_and_children = psutil.Process(parent["pid"]).parent().children(recursive=True)
    try:
        while awake := set(service.descendants()) - stopped:  # one may just have forked another
            stopped |= awake
            send_to_all(awake, signal.SIGSTOP)
        result, starts = counted(service)
    finally:
        send_to_all(stopped, signal.SIGCONT)
    assert (result.status, starts) == ("ok", 1)
    wait_for(lambda: not any(map(is_alive, wardens_and_children)), "the old wardens to end")


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.xdist_group("wasm")
def test_a_hundred_snippets_that_time_out_or_crash_lower_no_reward():
    spin = "while True:\n    pass"
    hog = "kept = []\nfor i in range(30):\n    kept.append('x' * (8000000 + i))"
    bad = {
        "monty": [spin, hog, "1 // 0"],
        "wasm": [spin, hog, "import os; os.abort()"],
        "forkserver": [spin, hog, "import ctypes; ctypes.string_at(0)", "import os; os.kill(0, 9)"],
    }
    runs = [(rung, code) for rung, codes in bad.items() for code in codes] * 10

    def run(rung, code):
        limits = {"timeout_s": 0.2 if code == spin else 30, "memory_mb": 32}
        return service.execute(code, policy="light", rung=rung, **limits).status

    with RunningService() as service, ThreadPoolExecutor(4) as pool:
        require(service, *bad)
        statuses = list(pool.map(run, *zip(*runs, strict=True)))
        assert len(statuses) == 100
        assert not {"ok", "fault"} & set(statuses)
        assert {rung: health(service, rung) for rung in bad} == dict.fromkeys(bad, (True, 1.0))


@pytest.mark.slow
def test_the_manuals_rung_runs(new_service, tmp_path):
    entry_point = example("plain-rung-entry-point").splitlines()[1].replace('"', "")
    env = install(tmp_path, "plain_rung", example("plain-rung"), entry_point)
    service = new_service("--allow-unconfined", env=env)
    assert "plain" not in str(service.client.plan(""))
    add_turtle(service, example("plain-rung-triples"))
    result = service.execute("import csv; print(1)", policy="anywhere")
    assert (result.rung, result.stdout) == ("plain", "1\n")
    slow = service.execute(
        "import time; time.sleep(50)", policy="anywhere", rung="plain", timeout_s=1
    )
    assert slow.status == "timeout"
