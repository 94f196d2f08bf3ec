"""What /proc says of a process. One that has gone, or a host with no /proc, reads as empty."""

from __future__ import annotations

import os

# Places in /proc/PID/stat, counted from the field after the command's name.
_STATE, _PARENT, _GROUP, _CHILD_FAULTS, _THREADS = 0, 1, 2, 8, 17
_OWN_TIMES, _CHILD_TIMES = slice(11, 13), slice(13, 15)
_TICK_S = 1 / os.sysconf("SC_CLK_TCK")


def read(path: str) -> bytes:
    """Return the first 8 KiB of a file, or nothing if it cannot be read."""
    try:
        fd = os.open(path, os.O_RDONLY)
    except OSError:
        return b""
    try:
        return os.read(fd, 8192)
    except OSError:
        return b""
    finally:
        os.close(fd)


def boot_id() -> str:
    """Return the kernel's boot id, which is the same in every namespace."""
    return read("/proc/sys/kernel/random/boot_id").decode().strip()


def names_in(path: str) -> list[str]:
    """Return the names in a directory, or none if it cannot be listed."""
    try:
        return os.listdir(path)
    except OSError:
        return []


class Stat:
    """The fields of /proc/PID/stat that the agent uses."""

    def __init__(self, pid: int) -> None:
        fields = read(f"/proc/{pid}/stat").rpartition(b")")[2].split() or [b"X"] + [b"0"] * 20
        self.threads = int(fields[_THREADS])
        # A leader that has exited is a zombie while its other threads still run.
        self.alive = fields[_STATE] not in b"ZX" or self.threads > 1
        self.runnable = fields[_STATE] == b"R"
        self.parent = int(fields[_PARENT])
        self.group = int(fields[_GROUP])
        self.has_reaped = fields[_CHILD_FAULTS] != b"0"
        self.own_cpu_s = sum(map(int, fields[_OWN_TIMES])) * _TICK_S
        self.reaped_cpu_s = sum(map(int, fields[_CHILD_TIMES])) * _TICK_S


def is_running(pid: int) -> bool:
    """Return whether a process exists and is not a zombie."""
    return Stat(pid).alive


def group_of(pid: int) -> int:
    """Return the id of a process's group."""
    return Stat(pid).group


def pids() -> list[int]:
    """Return the ids of all processes in sight."""
    return [int(name) for name in names_in("/proc") if name.isdigit()]


def children_of(parent: int) -> list[int]:
    """Return the ids of a process's children."""
    return [pid for pid in pids() if Stat(pid).parent == parent]


def has_had_children(pid: int) -> bool:
    """Return False only if it is sure that a process has never forked and has one thread."""
    stat = Stat(pid)
    if stat.has_reaped or stat.threads != 1:
        return True
    children = f"/proc/{pid}/task/{pid}/children"
    return bool(read(children)) or not os.path.exists(children)


def sizes(pid: int, file: str, *names: bytes) -> list[int]:
    """Return the named figures, in bytes, from a /proc/PID file of `Name: 12 kB` lines."""
    text = read(f"/proc/{pid}/{file}")
    rests = [text.partition(b"\n" + name + b":")[2] for name in names]
    return [int(rest.split(None, 1)[0]) * 1024 if rest else 0 for rest in rests]


def umask_of(pid: int) -> int:
    """Return a process's umask, or 0o077 if it cannot be read."""
    return int(read(f"/proc/{pid}/status").partition(b"Umask:")[2][:5] or b"077", 8)


def descriptor_flags(pid: int, fd: int) -> int:
    """Return the open flags of another process's descriptor."""
    return int(read(f"/proc/{pid}/fdinfo/{fd}").partition(b"flags:")[2][:16].split(b"\n")[0], 8)
