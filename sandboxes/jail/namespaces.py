"""Namespaces. A tree has one user namespace; each of its cells has its own of the others."""

from __future__ import annotations

import os

from . import kernel

_NEW_MOUNT, _NEW_UTS, _NEW_IPC = 0x20000, 0x4000000, 0x8000000
_NEW_USER, _NEW_PID, _NEW_NET = 0x10000000, 0x20000000, 0x40000000
KINDS_MADE = _NEW_MOUNT | _NEW_UTS | _NEW_IPC | _NEW_USER | _NEW_PID | _NEW_NET

# Not 0, so that an exec inside gives no capabilities.
GUEST_ID = 1000
HOSTNAME = "sandbox"
# A new process joins these itself. It has to be born into its PID namespace.
JOINED = ("mnt", "net", "ipc")


def begin_tree() -> None:
    """Enter a new user namespace, with every capability. The next fork is PID 1 of the tree."""
    uid, gid = os.geteuid(), os.getegid()
    kernel.call("unshare", _NEW_USER | _NEW_PID | _NEW_UTS, on="user namespace")
    # An unprivileged process may map its own group only after giving up setgroups.
    for name, text in (
        ("setgroups", "deny"),
        ("uid_map", f"{GUEST_ID} {uid} 1"),
        ("gid_map", f"{GUEST_ID} {gid} 1"),
    ):
        with open(f"/proc/self/{name}", "w") as file:
            file.write(text)
    kernel.call("sethostname", HOSTNAME.encode(), len(HOSTNAME))


def begin_cell() -> None:
    """Enter new mount, network and IPC namespaces."""
    kernel.call("unshare", _NEW_MOUNT | _NEW_NET | _NEW_IPC, on="mount, network and IPC namespaces")


def new_network() -> None:
    """Enter a new network namespace, in which not even the loopback is up."""
    kernel.call("unshare", _NEW_NET, on="network namespace")


def fork_as_init() -> int:
    """Fork PID 1 of a namespace nested in this one."""
    own = open_own("pid")
    pid = -1
    try:
        kernel.call("unshare", _NEW_PID, on="PID namespace")
        pid = kernel.fork_without_handlers()
    finally:
        if pid != 0:
            join(own)
        os.close(own)
    return pid


def open_own(kind: str) -> int:
    """Return a descriptor of this process's namespace of one kind, such as "pid"."""
    return os.open(f"/proc/self/ns/{kind}", os.O_RDONLY)


def join(fd: int) -> None:
    """Enter the namespace behind `fd`. For a PID namespace, only later children enter it."""
    kernel.call("setns", fd, 0)
