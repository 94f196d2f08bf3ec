"""Cgroup v2, in one boot of a guest. CONTRIBUTING.md says how to run whole suites there."""

import re
import shlex
import sys

import pytest
from support import cgroup2_guest
from support.needs import lacking
from warmgraph.sandboxes.protocol import Unavailable

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]

WHERE = """
from warmgraph.sandboxes.jail import cgroups
print(cgroups.own_directories().get("unified"), open("/proc/self/cgroup").read().strip())
"""
# The rung with no service round it, which would take half a minute to start here.
RUNG = """
import asyncio, sys, tempfile
from pathlib import Path
from warmgraph.sandboxes.forkserver import ForkserverSandbox
from warmgraph.sandboxes.protocol import Blueprint, Channel, Job, Limits, RungSettings
from warmgraph.sandboxes.registry import WarmParentRegistry
async def main():
    settings = RungSettings(sys.executable, Path(tempfile.mkdtemp()), jail="landlock")
    rung = ForkserverSandbox(settings, WarmParentRegistry(2, 1 << 30))
    print((await rung.probe()).detail.partition("; ")[2], end=" ")
    for code in (b"b'x' * (99 << 20)", b"pass"):
        job = Job(code, Blueprint("base"), limits=Limits(memory_bytes=32 << 20))
        print((await rung.execute(job, Channel())).status, end=" ")
    await rung.registry.drain()
    await rung.close()
    print(len(list(Path("/sys/fs/cgroup").glob("**/tmp*"))), "left")
asyncio.run(main())
"""
# As in a container that has its own writable group, with an init process beside the service.
CONTAINER = """unshare -Cm sh -c 'umount /sys/fs/cgroup; mount -t cgroup2 x /sys/fs/cgroup
    "$@"; true' sh"""
SHARED = """sh -c '"$@"; true' sh"""
ORDINARY = "setpriv --reuid 65534 --regid 65534 --clear-groups"
LEAF = "warmgraph-service"
# Each with the command that starts a program there, and what the program must print.
PLACES = {
    "root alone": ("in_group unit", RUNG, "limits by cgroups memory ok 0 left"),
    "the top": ("", WHERE, "/sys/fs/cgroup 0::/"),
    "a session": (f"in_group session {SHARED}", WHERE, "/sys/fs/cgroup 0::/session"),
    "a session with a limit": (f"in_group limited {SHARED}", WHERE, "None 0::/limited"),
    "a container": (f"in_group box {CONTAINER}", WHERE, f"/sys/fs/cgroup 0::/{LEAF}"),
    "delegated": (f"as_user scope {SHARED}", WHERE, f"/sys/fs/cgroup/scope 0::/scope/{LEAF}"),
    "not delegated": (f"in_group plain {ORDINARY}", WHERE, "None 0::/plain"),
}
LIMITS = "tests/sandboxes/guest/test_limits.py::test_{}[{}namespaces-cgroups]"
AS_A_USER = [
    LIMITS.format("the_cpu_limit_covers_the_whole_tree", ""),
    LIMITS.format("usage_counts_children_and_not_earlier_runs", ""),
    LIMITS.format("a_workspace_outlives_a_call_whose_limit_the_kernel_cannot_meet", ""),
    LIMITS.format("runs_go_before_workspaces_when_the_host_is_out_of_memory", ""),
    LIMITS.format("passing_the_memory_budget_ends_in_memory", "filled by workers-"),
    LIMITS.format("too_many_processes_are_refused_or_end_the_run", "processes-"),
]


@pytest.fixture(scope="module")
def output():
    lines = ["mkdir /sys/fs/cgroup/limited", "echo 1G >/sys/fs/cgroup/limited/memory.max"]
    for place, (starter, program, _) in PLACES.items():
        python = shlex.join([sys.executable, "-c", program])
        lines.append(f'echo "{place}: $({starter} {python})"')
    lines.append(f"as_user tests {cgroup2_guest.pytest_command(AS_A_USER)}")
    try:
        return cgroup2_guest.run("\n".join(lines), timeout_s=1100)[1]
    except Unavailable as cause:
        lacking(f"{cause}. {cause.fix}")


@pytest.mark.parametrize("place", PLACES)
def test_groups_are_made_only_where_they_are_ours_to_make(output, place):
    assert f"{place}: {PLACES[place][2]}" in output.splitlines(), output


def test_limits_hold_for_an_ordinary_user_with_a_delegated_group(output):
    assert re.search(rf"^{len(AS_A_USER)} passed in ", output, re.M), output
