"""Control groups, of version 1 or 2: exact limits on memory and processes, and a share of CPU.

Each tree of processes has a group in the directory that `own_directories` finds, and each of its
cells has a group in that. Version 1 has such a directory for each controller; version 2 has one.
"""

from __future__ import annotations

import errno
import fcntl
import os
from contextlib import suppress

from ..guest.system import procfs

CONTROLLERS = ("memory", "pids", "cpuacct", "cpu")
UNIFIED = "unified"  # in place of a controller's name, for version 2

_ROOT = "/sys/fs/cgroup"
_NEEDED = {"memory", "pids"}
_WANTED = {*_NEEDED, "cpu"}  # systemd before 252 does not give `cpu` to a user's session
# A version 2 group that passes controllers on can hold no process, so the service moves here.
_LEAF = "warmgraph-service"
# The kernel kills for a group's own limit only when not even a few pages fit under it.
_NEAR_LIMIT_BYTES = 1 << 20


def own_directories() -> dict[str, str]:
    """Return each controller's directory for new groups, or {} if none can be made.

    On version 2 this may move the processes of our own group into a group beneath it.
    """
    memberships = [line.split(":", 2) for line in _text("/proc/self/cgroup").splitlines()]
    paths = {controller: path for _, names, path in memberships for controller in names.split(",")}
    if "memory" not in paths and "" in paths:
        with suppress(OSError):
            return {UNIFIED: _unified_directory(os.path.normpath(_ROOT + paths[""]))}
    found = {
        controller: os.path.realpath(f"{_ROOT}/{controller}{paths[controller]}")
        for controller in CONTROLLERS
        if controller in paths
    }
    usable = len(found) == len(CONTROLLERS) and all(os.access(d, os.W_OK) for d in found.values())
    return found if usable else {}


def _unified_directory(own: str) -> str:
    """Return the version 2 group in which we may make others. Raises OSError if there is none."""
    if not os.path.exists(f"{own}/cgroup.type"):  # the host's root, which may hold processes
        _pass_controllers_on(own)
        return own
    if os.path.basename(own) != _LEAF and _is_ours(own):
        _move_processes_to_leaf(own)
        return own
    # A login session, say. Its processes are not ours to move, so our groups go beside it.
    above = os.path.dirname(own)
    if not set(_text(f"{above}/cgroup.subtree_control").split()) >= _NEEDED:
        raise OSError("the group above ours does not pass on the memory and pids controllers")
    if not os.access(f"{above}/cgroup.procs", os.W_OK):
        raise OSError("the group above ours is not writable")
    if any(_text(f"{own}/{name}")[:1].isdigit() for name in ("memory.max", "cpu.max")):
        raise OSError("a group beside ours would escape our own limits")
    return above


def _is_ours(group: str) -> bool:
    """Return whether a writable group is a container's, is delegated, or holds only us."""
    if not os.access(f"{group}/cgroup.procs", os.W_OK):
        return False
    if not set(_text(f"{group}/cgroup.controllers").split()) >= _NEEDED:
        return False
    if group == _ROOT or {"user.delegate", "trusted.delegate"} & set(os.listxattr(group)):
        return True
    pids = map(int, _text(f"{group}/cgroup.procs").split())
    return all(os.getpid() in (pid, procfs.Stat(pid).parent) for pid in pids)


def _move_processes_to_leaf(group: str) -> None:
    """Move a group's processes into a group beneath it, so that it can pass controllers on."""
    os.makedirs(f"{group}/{_LEAF}", exist_ok=True)
    for _ in range(10):  # one may fork meanwhile
        for pid in _text(f"{group}/cgroup.procs").split():
            with suppress(ProcessLookupError):
                _put(f"{group}/{_LEAF}/cgroup.procs", pid)
    _pass_controllers_on(group)


def _pass_controllers_on(group: str) -> None:
    """Give the groups beneath this one the controllers that cells use."""
    offered = _WANTED.intersection(_text(f"{group}/cgroup.controllers").split())
    if not offered >= _NEEDED:
        raise OSError(f"{group} lacks the memory or the pids controller")
    _put(f"{group}/cgroup.subtree_control", " ".join(f"+{name}" for name in offered))


def make_tree(directories: dict[str, str]) -> None:
    """Make the groups that will hold those of one tree's cells."""
    for directory in set(directories.values()):
        os.mkdir(directory)
    if UNIFIED in directories:
        _pass_controllers_on(directories[UNIFIED])


def open_tree(directories: dict[str, str]) -> dict[str, int]:
    """Open each controller's directory, since a warden in namespaces loses the host's paths."""
    fds = {path: os.open(path, os.O_RDONLY) for path in set(directories.values())}
    return {controller: fds[path] for controller, path in directories.items()}


def remove(directory: str) -> None:
    """Remove a tree's group and those of its cells, as far as they are empty."""
    for path, _, _ in os.walk(directory, topdown=False):
        with suppress(OSError):
            os.rmdir(path)


def remove_abandoned(directory: str) -> list[str]:
    """Remove and return the groups of a tree's cells whose wardens were killed."""
    removed = []
    with suppress(OSError):
        tree = _locked(directory, fcntl.LOCK_EX | fcntl.LOCK_NB)
        try:
            for path in [entry.path for entry in os.scandir(directory) if entry.is_dir()]:
                with suppress(OSError):
                    os.close(_locked(path, fcntl.LOCK_EX | fcntl.LOCK_NB))
                    os.rmdir(path)
                    removed.append(path)
        finally:
            os.close(tree)
    return removed


def new_group(tree: dict[str, int]) -> Group:
    """Make a group for a cell, of the tree's version."""
    return _GroupV2(tree) if UNIFIED in tree else _GroupV1(tree)


class Group:
    """One cell's control group. Guests reuse it, because making one costs more than a run."""

    shares_cpu = True  # whether it gets one share of CPU, however many processes it has
    has_exact_peak = True  # whether `peak_bytes` is the kernel's own figure
    _JOINING_FILE: str

    def __init__(self, tree: dict[str, int]) -> None:
        self._tree = tree
        self._name = os.urandom(6).hex()
        self._files: dict[tuple[str, int], int] = {}
        self._memory_limit = 0
        self._process_limit = 0
        self._locks: list[int] = []  # by which `remove_abandoned` knows that the warden lives
        self.tasks: list[int] = []  # a process joins the group by writing 0 to each
        for fd in set(tree.values()):
            making = _locked(".", fcntl.LOCK_SH, fd)
            os.mkdir(self._name, dir_fd=fd)
            self._locks.append(_locked(self._name, fcntl.LOCK_SH, fd))
            os.close(making)
            self.tasks.append(os.open(f"{self._name}/{self._JOINING_FILE}", os.O_WRONLY, dir_fd=fd))

    def limit(self, memory_bytes: int, processes: int) -> None:
        """Set the limits on memory and processes. Raises EBUSY if it holds more memory already."""
        if memory_bytes != self._memory_limit:
            self._limit_memory(memory_bytes)
            self._memory_limit = memory_bytes
        if processes != self._process_limit:
            self._write("pids.max", processes)
            self._process_limit = processes

    def allow_at_least(self, memory_bytes: int) -> None:
        """Raise the memory limit to `memory_bytes`, if a lower one is set."""
        if 0 < self._memory_limit < memory_bytes:
            self.limit(memory_bytes, self._process_limit)

    def reset_peak(self) -> int:
        """Start measuring the peak of memory afresh, and return the memory in use."""
        raise NotImplementedError

    def peak_bytes(self) -> int:
        """Return the most memory in use since `reset_peak`."""
        raise NotImplementedError

    def usage_bytes(self) -> int:
        """Return the memory in use now."""
        raise NotImplementedError

    def cpu_s(self) -> float:
        """Return the CPU seconds that all of the group's guests have used so far."""
        raise NotImplementedError

    def oom_kills(self) -> int:
        """Return how many of its processes the kernel has killed for memory, its own or any."""
        raise NotImplementedError

    def reached_memory_limit(self) -> bool:
        """Return whether the group's own limit, and no other, explains the latest such kill."""
        raise NotImplementedError

    def close(self) -> None:
        """Close the group's open files, and leave the group in place."""
        for fd in (*self.tasks, *self._locks, *self._files.values()):
            os.close(fd)

    def remove(self) -> None:
        """Remove the group from each hierarchy, if it is empty."""
        for fd in set(self._tree.values()):
            with suppress(OSError):
                os.rmdir(self._name, dir_fd=fd)

    def _limit_memory(self, memory_bytes: int) -> None:
        raise NotImplementedError

    def _file(self, name: str, access: int) -> int:
        """Return the descriptor of a control file, which is opened on first use."""
        if (name, access) not in self._files:
            hierarchy = self._tree[UNIFIED if UNIFIED in self._tree else name.partition(".")[0]]
            self._files[name, access] = os.open(f"{self._name}/{name}", access, dir_fd=hierarchy)
        return self._files[name, access]

    def _read(self, name: str) -> bytes:
        return os.pread(self._file(name, os.O_RDONLY), 4096, 0)

    def _field(self, name: str, key: bytes) -> int:
        """Return one figure from a control file of `key figure` lines."""
        words = self._read(name).split()
        return int(words[words.index(key) + 1])

    def _write(self, name: str, value: int) -> None:
        os.write(self._file(name, os.O_WRONLY), b"%d" % value)


class _GroupV1(Group):
    # A thread that moves itself through `tasks` avoids a lock that stalls every fork.
    _JOINING_FILE = "tasks"

    def __init__(self, tree: dict[str, int]) -> None:
        super().__init__(tree)
        self._write("memory.swappiness", 0)

    def reset_peak(self) -> int:
        self._write("memory.max_usage_in_bytes", 0)
        return self.peak_bytes()

    def peak_bytes(self) -> int:
        return int(self._read("memory.max_usage_in_bytes"))

    def usage_bytes(self) -> int:
        return int(self._read("memory.usage_in_bytes"))

    def cpu_s(self) -> float:
        return int(self._read("cpuacct.usage")) / 1e9

    def oom_kills(self) -> int:
        return self._field("memory.oom_control", b"oom_kill")

    def reached_memory_limit(self) -> bool:
        return self.peak_bytes() + _NEAR_LIMIT_BYTES >= self._memory_limit

    def _limit_memory(self, memory_bytes: int) -> None:
        self._write("memory.limit_in_bytes", memory_bytes)


class _GroupV2(Group):
    """Its peak is the kernel's only when it is the group's highest yet, and is otherwise sampled.

    `memory.peak` came with Linux 5.19, and cannot be reset before 6.12.
    """

    _JOINING_FILE = "cgroup.procs"
    has_exact_peak = False

    def __init__(self, tree: dict[str, int]) -> None:
        super().__init__(tree)
        self.shares_cpu = self._has("cpu.weight")
        self._keeps_peak = self._has("memory.peak")
        if self._has("memory.swap.max"):
            self._write("memory.swap.max", 0)
        self._peak = self._earlier_peak = 0
        self._times_at_limit = 0

    def reset_peak(self) -> int:
        self._earlier_peak = self._highest_ever()
        self._times_at_limit = self._field("memory.events", b"oom")
        self._peak = self.usage_bytes()
        return self._peak

    def peak_bytes(self) -> int:
        highest = self._highest_ever()
        if highest > self._earlier_peak:
            return highest
        if self.reached_memory_limit():
            return self._memory_limit
        self._peak = max(self._peak, self.usage_bytes())
        return self._peak

    def usage_bytes(self) -> int:
        return int(self._read("memory.current"))

    def cpu_s(self) -> float:
        return self._field("cpu.stat", b"usage_usec") / 1e6

    def oom_kills(self) -> int:
        return self._field("memory.events", b"oom_kill")

    def reached_memory_limit(self) -> bool:
        return self._field("memory.events", b"oom") > self._times_at_limit

    def _limit_memory(self, memory_bytes: int) -> None:
        # Version 1 refuses a limit below what the group holds. Version 2 would kill to meet it.
        if self.usage_bytes() > memory_bytes:
            held = sum(self._field("memory.stat", kind) for kind in (b"anon", b"shmem"))
            if held + _NEAR_LIMIT_BYTES > memory_bytes:
                raise OSError(errno.EBUSY, os.strerror(errno.EBUSY))
        self._write("memory.max", memory_bytes)

    def _highest_ever(self) -> int:
        return int(self._read("memory.peak")) if self._keeps_peak else 0

    def _has(self, name: str) -> bool:
        return os.access(f"{self._name}/{name}", os.F_OK, dir_fd=self._tree[UNIFIED])


def _locked(path: str, kind: int, within: int | None = None) -> int:
    """Open a directory, and take a lock on it that lasts until the descriptor is closed."""
    fd = os.open(path, os.O_RDONLY, dir_fd=within)
    try:
        fcntl.flock(fd, kind)
    except OSError:
        os.close(fd)
        raise
    return fd


def _text(path: str) -> str:
    return os.fsdecode(procfs.read_all(path))


def _put(path: str, text: str) -> None:
    with open(path, "w") as file:
        file.write(text)
