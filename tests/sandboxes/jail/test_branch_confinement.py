"""What a branch inherits, and the capabilities that it keeps, do not lead to its branch point."""

from support import attempts
from support.attempts import managed
from support.jails import CONFINED, in_modes

pytestmark = in_modes([mode for mode in CONFINED if mode.jail != "landlock"])

WITH_CAPABILITIES = [
    "c('umount2', b'/sandbox', 2)",
    "c('mount', b'none', b'/tmp', b'tmpfs', 0, None)",
    "c('unshare', 0x20000)",
    "os.chroot('/tmp')",
    "opened('/proc/1/ns/mnt', os.O_RDONLY)",
    "fd = pidfd(1)\ntry: c('setns', fd, 0x20000)\nfinally: os.close(fd)",
    "os.listdir('/proc/1/fd')",
    "read('/proc/1/environ')",
    *(attempt.format(pid=1) for attempt in attempts.TRACING),
]


def test_a_workspaces_capabilities_reach_neither_its_warden_nor_its_mounts(host):
    space = host.open()
    assert managed(space, "snippet", WITH_CAPABILITIES, {}) == []
    assert managed(space.branch()[1], "snippet", WITH_CAPABILITIES, {}) == []


def test_a_run_on_a_branch_point_has_no_capability(host):
    point, _ = host.open().branch()
    status = host.value("open('/proc/self/status').read()", snapshot=point)
    assert f"CapPrm:\t{0:016}" in status


def test_no_descriptor_that_a_branch_inherits_leads_to_its_branch_point(host):
    space = host.open()
    space.value("""import os
open('a', 'w').write('old')
folder, top, path = os.open('.', 0), os.open('/', 0), os.open('a', os.O_PATH)""")
    point, branch = space.branch()
    branch.value("""
for name, at in (('a', folder), ('sandbox/work/a', top), (f'/proc/self/fd/{path}', None)):
    os.write(os.open(name, os.O_WRONLY | os.O_APPEND, dir_fd=at), b'!')""")
    look = "open('a').read()"
    assert branch.value(look) == "old!!!"
    assert host.value(look, snapshot=point) == space.value(look) == "old"


def test_a_process_started_while_a_workspace_is_frozen_does_not_stay_in_the_branch_point(host):
    space = host.open()
    space.value("""import io, subprocess
class Late(io.RawIOBase):
    def writable(self): return True
    def flush(self): self.child = subprocess.Popen(['sleep', '40'])
late, file = Late(), open('a', 'w')""")
    assert "process" in space.try_branch().json()["detail"]
