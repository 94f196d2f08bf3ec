"""What /proc says of a process. One that has gone, or a host with no /proc, reads as empty."""

from __future__ import annotations

import os
from collections.abc import Iterable
from contextlib import suppress
from mmap import PAGESIZE

# Places in /proc/PID/stat, counted from the field after the command's name.
_STATE, _PARENT, _GROUP, _CHILD_FAULTS, _THREADS = 0, 1, 2, 8, 17
_SESSION, _FAULTS, _NICE, _STARTED, _VIRTUAL_SIZE, _RESIDENT = 3, 7, 16, 19, 20, 21
_ALL_FAULTS, _OWN_TIMES, _CHILD_TIMES = slice(7, 11), slice(11, 13), slice(13, 15)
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


def read_all(path: str) -> bytes:
    """Return the whole of a file, or nothing if it cannot be read."""
    try:
        with open(path, "rb", 0) as file:
            return file.read()
    except OSError:
        return b""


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
    """The fields of /proc/PID/stat that the agent uses, for a process or for one of its threads."""

    def __init__(self, pid: int, thread: int = 0) -> None:
        text = read(f"/proc/{pid}/task/{thread}/stat" if thread else f"/proc/{pid}/stat")
        self._fields = fields = text.rpartition(b")")[2].split() or [b"X"] + [b"0"] * _RESIDENT
        self.threads = int(fields[_THREADS])
        # A leader that has exited is a zombie while its other threads still run.
        self.alive = fields[_STATE] not in b"ZX" or self.threads > 1
        self.runnable = fields[_STATE] == b"R"
        self.parent = int(fields[_PARENT])
        self.group = int(fields[_GROUP])
        self.has_reaped = fields[_CHILD_FAULTS] != b"0"
        self.own_cpu_s = sum(map(int, fields[_OWN_TIMES])) * _TICK_S
        self.reaped_cpu_s = sum(map(int, fields[_CHILD_TIMES])) * _TICK_S

    @property
    def session(self) -> int:
        """The id of its session."""
        return int(self._fields[_SESSION])

    @property
    def started(self) -> int:
        """When it started, in clock ticks since the boot."""
        return int(self._fields[_STARTED])

    @property
    def nice(self) -> int:
        """Its nice value."""
        return int(self._fields[_NICE])

    @property
    def faults(self) -> int:
        """Its page faults, with those of the children that it has waited for."""
        return sum(map(int, self._fields[_ALL_FAULTS]))

    @property
    def memory_activity(self) -> tuple[int, ...]:
        """Figures of which at least one changes whenever it maps, touches or frees memory."""
        return tuple(int(self._fields[place]) for place in (_FAULTS, _VIRTUAL_SIZE, _RESIDENT))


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


def threads_of(pid: int) -> list[int]:
    """Return the ids of a process's threads."""
    return [int(name) for name in names_in(f"/proc/{pid}/task")]


def listed_children(pid: int) -> list[int]:
    """Return a process's children from the kernel's own list, with no look at other processes.

    Some kernels have no such list, and it may skip a child while another is being reaped.
    """
    lists = [read_all(f"/proc/{pid}/task/{thread}/children") for thread in threads_of(pid)]
    return [int(child) for child in b" ".join(lists).split()]


def descendants_of(pid: int) -> list[int]:
    """Return a process's children, theirs, and so on, as `listed_children` finds them."""
    found = listed_children(pid)
    for each in found:  # which grows
        found += listed_children(each)
    return found


def has_had_children(pid: int) -> bool:
    """Return False only if it is sure that a process has never forked and has one thread."""
    stat = Stat(pid)
    if stat.has_reaped or stat.threads != 1:
        return True
    children = f"/proc/{pid}/task/{pid}/children"
    return bool(read(children)) or not os.path.exists(children)


def sizes(pid: int, file: str, *names: bytes) -> list[int]:
    """Return the named figures, in bytes, from a /proc/PID file of `Name: 12 kB` lines."""
    return _sizes_in(read(f"/proc/{pid}/{file}"), *names)


def mapped_and_resident_bytes(pid: int) -> tuple[int, int, int]:
    """Return a process's VmSize, VmRSS and RssAnon, from a file far shorter than `status`."""
    figures = read(f"/proc/{pid}/statm").split()
    mapped, resident, of_files = map(int, figures[:3]) if figures else (0, 0, 0)
    return mapped * PAGESIZE, resident * PAGESIZE, (resident - of_files) * PAGESIZE


def host_shared_bytes() -> tuple[int, int]:
    """Return the host's shared memory, with its files in memory, and the part in huge pages."""
    shared, huge = _sizes_in(read("/proc/meminfo"), b"Shmem", b"ShmemHugePages")
    return shared, huge


def newest_pid() -> int:
    """Return the id that this PID namespace last gave to a process or a thread."""
    return int(read("/proc/loadavg").rpartition(b" ")[2] or 0)


def host_oom_kills() -> int:
    """Return how many processes the kernel has killed for memory, for any limit."""
    return int(read_all("/proc/vmstat").partition(b"\noom_kill ")[2].partition(b"\n")[0] or 0)


def deleted_files(pids: Iterable[int], are_memfds: bool) -> list[tuple[str, os.stat_result]]:
    """Return the path in /proc and the status of each open memfd, or of each other deleted file."""
    found = []
    for pid in pids:
        for fd in names_in(f"/proc/{pid}/fd"):
            path = f"/proc/{pid}/fd/{fd}"
            with suppress(OSError):
                name = os.readlink(path)
                if name.endswith("(deleted)") and name.startswith("/memfd:") == are_memfds:
                    found.append((path, os.stat(path)))
    return found


def _sizes_in(text: bytes, *names: bytes) -> list[int]:
    rests = [text.partition(b"\n" + name + b":")[2] for name in names]
    return [int(rest.split(None, 1)[0]) * 1024 if rest else 0 for rest in rests]


def umask_of(pid: int) -> int:
    """Return a process's umask, or 0o077 if it cannot be read."""
    return int(read(f"/proc/{pid}/status").partition(b"Umask:")[2][:5] or b"077", 8)


def descriptor_flags(pid: int, fd: int) -> int:
    """Return the open flags of another process's descriptor."""
    return int(read(f"/proc/{pid}/fdinfo/{fd}").partition(b"flags:")[2][:16].split(b"\n")[0], 8)
