"""When a warden walks the files of a cell that is a directory of the host."""

import os
from pathlib import Path

from warmgraph.sandboxes.guest.warden.disk_use import DiskUse
from warmgraph.sandboxes.jail.cell import DirectoryCell
from warmgraph.sandboxes.jail.plan import Plan

LIMIT = 1 << 50  # so that what others write to the same disk calls for no walk


def test_an_upload_takes_a_walk_only_if_it_could_pass_the_limit(tmp_path):
    cell = DirectoryCell(Plan(False, 0, str(tmp_path), [], {}, LIMIT), {})
    cell.renew()
    disk = DiskUse(cell)
    walked = disk.measure()
    Path(cell.home, "work/new").write_bytes(os.urandom(1 << 20))
    assert disk.would_fit(1, 1) and disk.has_room(1)
    assert disk.used_bytes == walked
    assert not disk.would_fit(LIMIT - 1000, 1)
    assert disk.used_bytes >= walked + (1 << 20)
