"""Which system calls a guest may make. One filter serves a whole tree, parents included."""

from __future__ import annotations

import os
import socket
from errno import EACCES, ENODEV, ENOTSUP, ENOTTY, EPERM

from . import kernel, landlock, marks
from .plan import Plan
from .seccomp import (
    ALLOW,
    ASK_BROKER,
    DO_NOTHING,
    NEW_LISTENER,
    Instructions,
    fail,
    if_among,
    if_any_bit,
    if_called_from,
)

# These act on the caller alone, on its descriptors, or on paths that the view or Landlock governs.
# Absent on purpose: mounts, tracing, System V IPC, keyrings, io_uring, BPF, and clone3 and openat2,
# whose flags a filter cannot read (the C library falls back to clone and openat).
_HARMLESS = """
    read write readv writev pread64 pwrite64 preadv pwritev preadv2 pwritev2 lseek close close_range
    dup dup2 dup3 pipe pipe2 sendfile splice tee copy_file_range memfd_create flock fsync fdatasync
    sync_file_range ftruncate fallocate fadvise64 readahead
    stat fstat lstat newfstatat statx statfs fstatfs access faccessat faccessat2 getdents getdents64
    readlink readlinkat getxattr lgetxattr fgetxattr listxattr llistxattr flistxattr
    getcwd chdir fchdir umask creat mkdir mkdirat rmdir mknod mknodat symlink symlinkat
    rename renameat renameat2
    poll ppoll select pselect6 epoll_create epoll_create1 epoll_ctl epoll_wait epoll_pwait
    epoll_pwait2 eventfd eventfd2 signalfd signalfd4 timerfd_create timerfd_settime timerfd_gettime
    brk mmap mprotect munmap mremap madvise msync mincore mlock mlock2 munlock mlockall munlockall
    membarrier mbind get_mempolicy set_mempolicy
    rt_sigaction rt_sigprocmask rt_sigreturn rt_sigpending rt_sigtimedwait rt_sigsuspend sigaltstack
    pause restart_syscall alarm getitimer setitimer timer_create timer_settime timer_gettime
    timer_getoverrun timer_delete nanosleep clock_nanosleep clock_gettime clock_getres gettimeofday
    time times
    fork vfork execve execveat exit exit_group wait4 waitid pidfd_open futex futex_waitv
    set_tid_address set_robust_list rseq arch_prctl
    getpid gettid getppid getpgrp getpgid getsid getuid geteuid getresuid getgid getegid getresgid
    getgroups setuid setreuid setresuid setgid setregid setresgid setgroups capget capset
    sched_yield sched_getaffinity sched_getparam sched_getscheduler sched_getattr
    sched_get_priority_max sched_get_priority_min sched_rr_get_interval getcpu getpriority
    getrlimit getrusage getrandom uname sysinfo
    bind accept accept4 shutdown getsockname getpeername getsockopt setsockopt
    sendto sendmsg sendmmsg recvfrom recvmsg recvmmsg
    landlock_create_ruleset landlock_add_rule landlock_restrict_self
"""
# The read-only view governs these. Landlock does not, so without namespaces the broker does.
_METADATA = "chmod fchmod fchmodat fchmodat2 chown lchown fchown fchownat utimensat"
_ATTRIBUTES = "setxattr lsetxattr fsetxattr removexattr lremovexattr fremovexattr"
_WATCHES = "inotify_init inotify_init1 inotify_add_watch inotify_rm_watch"
# These take a process id first.
SIGNALS = "kill tkill tgkill rt_sigqueueinfo rt_tgsigqueueinfo"
TUNING = "sched_setaffinity sched_setparam sched_setscheduler sched_setattr"

_CLONE_PARENT = 0x8000
CLONE_NEW_ANYTHING = 0x7E020000
# TCGETS, TCGETS2, TIOCGPGRP, TIOCGWINSZ, FIONREAD, FIONBIO, FIONCLEX, FIOCLEX. Others can change
# the flags of a file that is only open for reading.
_IOCTLS = (0x5401, 0x802C542A, 0x540F, 0x5413, 0x541B, 0x5421, 0x5450, 0x5451)
# These make a pseudo-terminal, and set its modes, size and foreground group. Absent on purpose:
# TIOCSTI, which types into one, and TIOCSETD, which loads a line discipline.
_TERMINAL_IOCTLS = (
    *(0x80045430, 0x40045431, 0x5441),  # TIOCGPTN, TIOCSPTLCK, TIOCGPTPEER
    *(0x5402, 0x5403, 0x5404, 0x402C542B, 0x402C542C, 0x402C542D),  # TCSETS, TCSETS2 and their kin
    *(0x5409, 0x540A, 0x540B, 0x5411),  # TCSBRK, TCXONC, TCFLSH, TIOCOUTQ
    *(0x540E, 0x5422, 0x5410, 0x5429),  # TIOCSCTTY, TIOCNOTTY, TIOCSPGRP, TIOCGSID
    *(0x5414, 0x5420),  # TIOCSWINSZ, TIOCPKT
)
# SIOCATMARK; and SIOCGIF with NAME, CONF, FLAGS, ADDR, BRDADDR, NETMASK, MTU, HWADDR and INDEX.
_NETWORK_IOCTLS = (0x8905, 0x8910, 0x8912, 0x8913, 0x8915, 0x8919, 0x891B, 0x8921, 0x8927, 0x8933)
_ETHTOOL = 0x8946
_AF_NETLINK, _NETLINK_ROUTE = 16, 0
_F_SETOWN, _F_SETOWN_EX, _F_SETLEASE, _F_NOTIFY = 8, 15, 1024, 1026
# Each sets something that outlasts the process, and that a cell's renewal would not notice: a
# number in an inode, and a label in the network namespace.
_F_SET_RW_HINT, _IPV6_FLOWLABEL_MGR = 1036, 32
_REFUSED_FCNTLS = (_F_SETLEASE, _F_NOTIFY, _F_SET_RW_HINT)
# The kernel reports on a multicast group some milliseconds after it is joined or left, which can be
# in the cell's next run. IP_ADD_MEMBERSHIP and IP_ADD_SOURCE_MEMBERSHIP; IPV6_JOIN_GROUP; and for
# both, MCAST_JOIN_GROUP and MCAST_JOIN_SOURCE_GROUP.
_IPV4_JOINS, _IPV6_JOINS = (35, 39, 42, 46), (20, 42, 46)
_AT_FDCWD = -100
_WARDEN = 1
# Python opens a file for reading with O_CLOEXEC alone of these. Most other programs do without it.
_READING_MASK = os.O_CLOEXEC | os.O_WRONLY | os.O_RDWR | os.O_CREAT

_REFUSE = fail(EPERM)


def rules(plan: Plan) -> dict[str, Instructions]:
    """Return the filter's rule for each system call that a guest under `plan` may attempt."""
    shared = {
        **_each(_HARMLESS, ALLOW),
        **_each("sync syncfs", DO_NOTHING),
        **_each("socket socketpair", _unix_stream_or(fail(EACCES))),
        # Even a read-only mount lets a process connect to a socket in it.
        "connect": ALLOW if plan.landlock >= landlock.ABI_UNIX_SOCKETS else ASK_BROKER,
        "clone": if_any_bit(0, CLONE_NEW_ANYTHING | _CLONE_PARENT, _REFUSE, ALLOW),
        "ioctl": if_among(1, _IOCTLS, ALLOW, fail(ENOTTY)),
        # A guest stays readable to its warden and to the broker.
        "prctl": if_among(0, [kernel.PR_SET_DUMPABLE], DO_NOTHING, ALLOW),
        # With a listener of its own, a guest could answer in the broker's place.
        "seccomp": if_any_bit(1, NEW_LISTENER, _REFUSE, ALLOW),
    }
    return shared | (_in_namespaces() if plan.namespaces else _under_landlock(plan.landlock))


def _unix_stream_or(otherwise: Instructions) -> Instructions:
    """Return a rule for `socket` that allows Unix streams, and leaves other families to another."""
    # A datagram socket can send to a path without connecting, which would pass the broker by.
    connected = (socket.SOCK_STREAM, socket.SOCK_SEQPACKET)
    only_connected = if_among(1, connected, ALLOW, fail(EACCES), mask=0xF)
    return if_among(0, [socket.AF_UNIX], only_connected, otherwise)


def _loopback_sockets() -> Instructions:
    """Return a rule for `socket` that allows TCP, UDP, and asking which interfaces there are."""
    denied = fail(EACCES)
    by_protocol = if_among(2, [0, socket.IPPROTO_TCP, socket.IPPROTO_UDP], ALLOW, denied)
    by_type = if_among(1, [socket.SOCK_STREAM, socket.SOCK_DGRAM], by_protocol, denied, mask=0xF)
    netlink = if_among(0, [_AF_NETLINK], if_among(2, [_NETLINK_ROUTE], ALLOW, denied), denied)
    return if_among(0, [socket.AF_INET, socket.AF_INET6], by_type, netlink)


def _socket_options() -> Instructions:
    """Return a rule for `setsockopt` that refuses the options whose effects outlast a run."""
    no_multicast = fail(ENODEV)  # as where no interface has it
    ipv4 = if_among(2, _IPV4_JOINS, no_multicast, ALLOW)
    ipv6 = if_among(2, _IPV6_JOINS, no_multicast, ALLOW)
    ipv6 = if_among(2, [_IPV6_FLOWLABEL_MGR], _REFUSE, ipv6)
    return if_among(1, [socket.IPPROTO_IP], ipv4, if_among(1, [socket.IPPROTO_IPV6], ipv6, ALLOW))


def _in_namespaces() -> dict[str, Instructions]:
    """Return the rules that namespaces add. They hide others' files, processes and ports."""
    # As for a device that has no such settings, which psutil expects.
    other_ioctls = if_among(1, [_ETHTOOL], fail(ENOTSUP), fail(ENOTTY))
    paths = "open openat truncate link linkat unlink unlinkat"
    processes = "setsid setpgid setpriority setrlimit pidfd_send_signal"
    return {
        **_each(f"{paths} {processes} {_METADATA} {_ATTRIBUTES} {_WATCHES}", ALLOW),
        "listen": ALLOW,
        "socket": _unix_stream_or(_loopback_sockets()),
        "setsockopt": _socket_options(),
        "ioctl": if_among(1, _IOCTLS + _TERMINAL_IOCTLS + _NETWORK_IOCTLS, ALLOW, other_ioctls),
        # A parent moves its children into their cells. A child has no capability to use this.
        "setns": ALLOW,
        # The warden is the one process in sight that is not the guest's own.
        **_each(f"{SIGNALS} {TUNING} prlimit64", if_among(0, [_WARDEN], _REFUSE, ALLOW)),
        "fcntl": if_among(1, _REFUSED_FCNTLS, _REFUSE, ALLOW),
    }


def _under_landlock(abi: int) -> dict[str, Instructions]:
    """Return the rules for a jail with no namespaces. The broker judges what Landlock cannot."""
    scoped = abi >= landlock.ABI_SCOPES
    truncates = abi >= landlock.ABI_TRUNCATE
    itself_or_ask = if_among(0, [0], ALLOW, ASK_BROKER)
    refused_commands = [*_REFUSED_FCNTLS, *([] if scoped else [_F_SETOWN, _F_SETOWN_EX])]

    # Landlock lets only a cell's first process read its own part of /proc, so the broker opens
    # that for the programs that it starts. They have their C library at another address.
    in_a_new_program = ASK_BROKER
    for code in _c_library_code():
        in_a_new_program = if_called_from(code, ALLOW, in_a_new_program)

    def opening(flags: int) -> Instructions:
        """Return the rule for open or openat, whose flags are argument number `flags`."""
        rule = if_among(flags, [os.O_CLOEXEC], in_a_new_program, ALLOW, mask=_READING_MASK)
        # The C library opens semaphores and shared memory in /dev/shm with one of these flags.
        rule = if_any_bit(flags, os.O_EXCL | os.O_NOFOLLOW, ASK_BROKER, rule)
        rule = if_any_bit(flags, os.O_DIRECTORY, ALLOW, rule)
        if truncates:
            return rule
        without_write = [os.O_TRUNC, os.O_TRUNC | os.O_ACCMODE]
        return if_among(flags, without_write, fail(EACCES), rule, mask=os.O_TRUNC | os.O_ACCMODE)

    return {
        **_each(f"{_METADATA} link linkat unlink setsid setpgid setpriority listen", ASK_BROKER),
        **_each(_ATTRIBUTES, fail(ENOTSUP)),
        **_each(SIGNALS, ALLOW if scoped else ASK_BROKER),
        **_each(TUNING, itself_or_ask),
        "pidfd_send_signal": ALLOW if scoped else _REFUSE,
        "open": opening(1),
        "openat": opening(2),
        "unlinkat": if_among(0, [_AT_FDCWD], ASK_BROKER, ALLOW),
        "truncate": ALLOW if truncates else fail(EACCES),
        "fcntl": if_among(1, refused_commands, _REFUSE, ALLOW),
        "setrlimit": if_among(0, [marks.RLIMIT], _REFUSE, ALLOW),
        "prlimit64": if_among(1, [marks.RLIMIT], _REFUSE, itself_or_ask),
    }


def _c_library_code() -> list[range]:
    """Return the addresses of the code of this process's C library and dynamic loader."""
    found = []
    with open("/proc/self/maps") as maps:
        for line in maps:
            span, permissions, *_, path = line.split()
            if "x" in permissions and os.path.basename(path).startswith(("libc.", "libc-", "ld-")):
                start, end = span.split("-")
                found.append(range(int(start, 16), int(end, 16)))
    return found


def _each(names: str, rule: Instructions) -> dict[str, Instructions]:
    """Return the same rule for each of the space-separated `names`."""
    return dict.fromkeys(names.split(), rule)
