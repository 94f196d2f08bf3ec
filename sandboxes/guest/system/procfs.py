"""What /proc says of a process. One that has gone, or a host with no /proc, reads as empty."""

from __future__ import annotations

import os

# Places in /proc/PID/stat, counted from the field after the command's name.
_STATE, _PARENT, _GROUP, _CHILD_FAULTS, _THREADS = 0, 1, 2, 8, 17
_OWN_TIMES, _CHILD_TIMES = slice(11, 13), slice(13, 15)
_TICK_S = 1 / os.sysconf("SC_CLK_TCK")


def read(path: str) -> bytes:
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
    """The same for every process on one kernel, in whatever namespace."""
    return read("/proc/sys/kernel/random/boot_id").decode().strip()


def names_in(path: str) -> list[str]:
    try:
        return os.listdir(path)
    except OSError:
        return []


class Stat:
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
    return Stat(pid).alive


def group_of(pid: int) -> int:
    return Stat(pid).group


def pids() -> list[int]:
    return [int(name) for name in names_in("/proc") if name.isdigit()]


def children_of(parent: int) -> list[int]:
    return [pid for pid in pids() if Stat(pid).parent == parent]


def has_had_children(pid: int) -> bool:
    stat = Stat(pid)
    if stat.has_reaped or stat.threads != 1:
        return True
    children = f"/proc/{pid}/task/{pid}/children"
    return bool(read(children)) or not os.path.exists(children)


def sizes(pid: int, file: str, *names: bytes) -> list[int]:
    """Figures from a file of `Name: 12 kB` lines, in bytes."""
    text = read(f"/proc/{pid}/{file}")
    rests = [text.partition(b"\n" + name + b":")[2] for name in names]
    return [int(rest.split(None, 1)[0]) * 1024 if rest else 0 for rest in rests]


def umask_of(pid: int) -> int:
    return int(read(f"/proc/{pid}/status").partition(b"Umask:")[2][:5] or b"077", 8)


def descriptor_flags(pid: int, fd: int) -> int:
    return int(read(f"/proc/{pid}/fdinfo/{fd}").partition(b"flags:")[2][:16].split(b"\n")[0], 8)
