"""A cell from the inside: the steps by which a new process locks itself in, in order."""

from __future__ import annotations

import os
import resource

from . import kernel, landlock, namespaces, seccomp, syscall_policy
from .plan import Plan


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
    return seccomp.install(syscall_policy.rules(plan))


def fork_next_into(fds: dict[str, int]) -> None:
    """Make this parent's next child start in the PID namespace of the cell that sent `fds`."""
    if "pid" in fds:
        namespaces.join(fds["pid"])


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
            for rule in landlock.rules_for(plan.landlock, ["/proc/self"], landlock.READ):
                rule.add_to(fds["landlock"])
                os.close(rule.fd)
        landlock.restrict(fds["landlock"])
