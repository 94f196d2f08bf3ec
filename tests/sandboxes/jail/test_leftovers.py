"""What a killed warden or launcher leaves goes at the next sweep, and nothing that is in use."""

from glob import glob
from pathlib import Path

import psutil
import pytest
from support.needs import lacking
from support.services import wait_for
from warmgraph.sandboxes.guest.system import procfs
from warmgraph.sandboxes.jail import cgroups


@pytest.mark.slow
def test_a_sweep_removes_the_groups_and_zombies_of_killed_processes(new_service):
    if not (directories := set(cgroups.own_directories().values())):
        lacking("no control groups can be made here")
    service = new_service(jail="landlock")
    (scratch,) = service.tmp_dir.glob("warmgraph-*")

    def cells():
        """Others, such as the probe's, may be removed as they are listed or read."""
        pattern = f"{scratch.name}-*/*/cgroup.procs"
        return {Path(path).parent for each in directories for path in glob(f"{each}/{pattern}")}

    def open_workspace():
        workspace = service.client.workspace()
        pid, cell = workspace.execute("import os; print(os.getpid(), os.getcwd())").stdout.split()
        members = {each: procfs.read(f"{each}/cgroup.procs").decode().split() for each in cells()}
        groups = {each for each, pids in members.items() if pid in pids}
        return workspace, psutil.Process(int(Path(cell).parent.name, 16)), groups

    def after_a_sweep(look):
        service.client.reap(idle_s=3600)
        return look()

    kept, _, kept_groups = open_workspace()
    _, warden, groups = open_workspace()
    assert groups
    launcher = warden.parent().parent()
    warden.kill()
    wait_for(lambda: not groups & after_a_sweep(cells), "the killed warden's groups to go")
    assert kept_groups <= cells()
    assert kept.execute("6 * 7").result == "42"
    launcher.kill()
    wait_for(lambda: not after_a_sweep(launcher.is_running), "the launcher to be reaped")
