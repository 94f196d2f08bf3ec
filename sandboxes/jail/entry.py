"""A cell from the inside: the steps by which a new process locks itself in, in order."""

from __future__ import annotations

import errno
import os
import resource

from ..guest.system import procfs
from . import kernel, landlock, namespaces, seccomp, syscall_policy
from .plan import Plan

_CGROUPS = "/sys/fs/cgroup"
# By the controller whose hierarchy has them. Version 2 has one hierarchy, with no name.
_LIMIT_FILES = {
    "": ("cpu.max", "memory.max"),
    "cpu": ("cpu.cfs_quota_us", "cpu.cfs_period_us"),
    "memory": ("memory.limit_in_bytes",),
}
LISTENER_TAKEN = "the service runs under another program's seccomp listener"


def begin_tree(plan: Plan) -> None:
    """Turn off core dumps, and enter a user namespace or drop capabilities. For the launcher."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if plan.namespaces:
        namespaces.begin_tree()
    elif plan.confined:
        kernel.keep_capabilities()


def lock_first_guest(plan: Plan) -> int | None:
    """Install the seccomp filter that all later guests inherit. Returns the broker's listener."""
    os.setpgid(0, 0)  # now, since the broker would refuse it to a process that has no mark yet
    if not plan.confined:
        return None
    kernel.prctl(kernel.PR_SET_NO_NEW_PRIVS, 1)
    if plan.namespaces:
        # Joining a mount namespace takes both. The filter leaves them no other use.
        kernel.keep_capabilities(kernel.CAP_SYS_ADMIN, kernel.CAP_SYS_CHROOT)
        if plan.landlock >= landlock.ABI_UNIX_SOCKETS:
            landlock.deny_outside_sockets()
    rules = syscall_policy.rules(plan)
    try:
        return seccomp.install(rules)
    except kernel.JailError as refusal:
        if refusal.errno != errno.EBUSY:
            raise
        if not plan.namespaces:
            raise kernel.JailError(errno.EBUSY, LISTENER_TAKEN) from None
    # A process can have one listener. In namespaces only `connect` needs it, so that is given up.
    return seccomp.install(rules | {"connect": seccomp.fail(errno.EACCES)})


def enter(plan: Plan, fds: dict[str, int], sealed: bool) -> None:
    """Join a cell's control group and namespaces, and take on its Landlock rules.

    A *sealed* guest only runs code, and gives up the capabilities that a parent would need.
    """
    for name, fd in fds.items():
        if name.startswith("cgroup"):
            os.write(fd, b"0")
        elif name in namespaces.JOINED:
            namespaces.join(fd)
    if os.getpgrp() != os.getpid():
        os.setpgid(0, 0)
    if sealed and plan.namespaces:
        kernel.keep_capabilities()
    if "landlock" in fds:
        if not plan.namespaces:
            rules = landlock.rules_for(plan.landlock, ["/proc/self"], landlock.READ)
            # A parent needs the files of every control group in order to hand each child its own.
            # It must not open their directories: a lock on one would stall another tree's wardens.
            limits = _limit_files() if sealed else [_CGROUPS]
            rules += landlock.rules_for(plan.landlock, limits, landlock.READ_FILES)
            for rule in rules:
                rule.add_to(fds["landlock"])
                os.close(rule.fd)
        landlock.restrict(fds["landlock"])


def _limit_files() -> list[str]:
    """Return the files in which libraries look up this process's limits on CPU and memory.

    Landlock cannot hide a file, and DuckDB and joblib fail on one that exists and cannot be read.
    """
    paths = []
    for line in procfs.read("/proc/self/cgroup").decode().splitlines():
        _, controllers, group = line.split(":", 2)
        for controller in controllers.split(","):
            top = f"{_CGROUPS}/{controller}"
            for name in _LIMIT_FILES.get(controller, ()):
                paths += [f"{top}/{name}", f"{top}{group}/{name}"]
    return paths
