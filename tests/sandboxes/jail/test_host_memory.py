"""A host that is short of memory. It is a control group of the test's own, round one service."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support.jails import UNTIL_SAMPLED
from support.needs import lacking
from support.services import WARMGRAPH, RunningService, wait_for
from warmgraph.sandboxes.jail import cgroups

pytestmark = pytest.mark.slow

HOST_MB = 640


def taking(megabytes):
    return f"import time; time.sleep(0.1); held = b'x' * ({megabytes} << 20); time.sleep(0.1)"


@pytest.fixture(scope="module", params=["cgroups", "watchdog"])
def small_host(request):
    if not (directories := cgroups.own_directories()):
        lacking("no control groups can be made here")
    is_unified = cgroups.UNIFIED in directories
    group = Path(directories[cgroups.UNIFIED if is_unified else "memory"], f"wg-{os.getpid()}")
    group.mkdir()
    try:
        (group / ("memory.max" if is_unified else "memory.limit_in_bytes")).write_text(
            f"{HOST_MB}M"
        )
        no_swap = group / ("memory.swap.max" if is_unified else "memory.swappiness")
        if no_swap.exists():
            no_swap.write_text("0")
        command = ("sh", "-c", 'echo 0 >"$0" && exec "$@"', group / "cgroup.procs", WARMGRAPH)
        # With so large a budget, no workspace is paused to make room.
        settings = {"cgroups": int(request.param == "cgroups"), "parents_memory_mb": 4 * HOST_MB}
        with RunningService(command=command, **settings) as service:
            assert f"limits by {request.param}" in str(service.client.query("rungs"))
            yield service
    finally:
        wait_for(lambda: cgroups.remove(str(group)) or not group.exists(), "the group to empty")


@pytest.fixture
def bystander(small_host):
    with small_host.client.workspace() as workspace:
        assert workspace.execute(taking(260)).ok
        yield workspace


def test_runs_that_would_not_fit_together_wait(small_host, bystander):
    with ThreadPoolExecutor(4) as pool:
        runs = [pool.submit(small_host.execute, taking(120), memory_mb=150) for _ in range(4)]
    assert [run.result().status for run in runs] == ["ok"] * 4
    assert bystander.execute("len(held) >> 20").result == "260"


def test_the_run_goes_before_a_larger_workspace_and_is_told_why(small_host, bystander):
    with small_host.client.workspace() as other:
        assert other.execute(taking(80)).ok
        # The watchdog counts the host's kills from its first sample on.
        result = small_host.execute(f"{UNTIL_SAMPLED}until_sampled()\n{taking(400)}", memory_mb=450)
        assert (result.status, result.error["type"]) == ("fault", "HostOutOfMemory")
        assert "the host ran out of memory" in result.error["message"]
        assert bystander.execute("len(held) >> 20").result == "260"
        assert small_host.execute(taking(100), memory_mb=50).status == "memory"
        killing_itself = "import os; os.kill(os.getpid(), 9)"
        assert small_host.execute(killing_itself).status == "killed"


def test_a_workspace_goes_before_the_service_and_is_told_why(small_host, bystander):
    with small_host.client.workspace() as first, small_host.client.workspace() as second:
        assert first.execute(taking(150)).ok
        assert second.execute(taking(180)).ok
        notices = wait_for(lambda: bystander.execute("").notices, "the largest to be killed")
        assert "the host ran out of memory" in notices[0]
    assert small_host.execute("print(1)").stdout == "1\n"
