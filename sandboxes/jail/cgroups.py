"""A cell's control groups (version 1): exact limits on memory and processes, and a share of CPU."""

from __future__ import annotations

import os
from contextlib import suppress

CONTROLLERS = ("memory", "pids", "cpuacct", "cpu")


def own_directories() -> dict[str, str]:
    """Return each controller's directory for new groups, or {} if one is not writable."""
    try:
        with open("/proc/self/cgroup") as file:
            memberships = [line.rstrip("\n").split(":", 2) for line in file]
    except OSError:
        return {}
    found = {
        controller: os.path.realpath(f"/sys/fs/cgroup/{controller}{path}")
        for _, names, path in memberships
        for controller in names.split(",")
        if controller in CONTROLLERS
    }
    usable = len(found) == len(CONTROLLERS) and all(os.access(d, os.W_OK) for d in found.values())
    return found if usable else {}


def open_tree(directories: dict[str, str]) -> dict[str, int]:
    """Open each controller's directory, since a warden in namespaces loses the host's paths."""
    fds = {path: os.open(path, os.O_RDONLY) for path in set(directories.values())}
    return {controller: fds[path] for controller, path in directories.items()}


def remove(directory: str) -> None:
    """Remove a tree's group and those of its cells, as far as they are empty."""
    for path, _, _ in os.walk(directory, topdown=False):
        with suppress(OSError):
            os.rmdir(path)


class Group:
    """One cell's control group. Guests reuse it, because making one costs more than a run."""

    def __init__(self, tree: dict[str, int]) -> None:
        self._tree = tree
        self._name = os.urandom(6).hex()
        self._files: dict[str, int] = {}
        self._limits: dict[str, int] = {}
        self.tasks: list[int] = []
        for fd in set(tree.values()):
            os.mkdir(self._name, dir_fd=fd)
            # A thread that moves itself through `tasks` avoids a lock that stalls every fork.
            self.tasks.append(os.open(f"{self._name}/tasks", os.O_WRONLY, dir_fd=fd))
        self._write("memory.swappiness", 0)

    def limit(self, memory_bytes: int, processes: int) -> None:
        """Set the limits on memory and on the number of processes."""
        for name, value in (("memory.limit_in_bytes", memory_bytes), ("pids.max", processes)):
            if self._limits.get(name) != value:
                self._write(name, value)
                self._limits[name] = value

    def allow_at_least(self, memory_bytes: int) -> None:
        """Raise the memory limit to `memory_bytes`, if a lower one is set."""
        if self._limits.get("memory.limit_in_bytes", memory_bytes) < memory_bytes:
            self.limit(memory_bytes, self._limits["pids.max"])

    def reset_peak(self) -> None:
        """Start measuring the peak of memory afresh."""
        self._write("memory.max_usage_in_bytes", 0)

    def peak_bytes(self) -> int:
        """Return the most memory in use since `reset_peak`."""
        return int(self._read("memory.max_usage_in_bytes"))

    def usage_bytes(self) -> int:
        """Return the memory in use now."""
        return int(self._read("memory.usage_in_bytes"))

    def cpu_s(self) -> float:
        """Return the CPU seconds that all of the group's guests have used so far."""
        return int(self._read("cpuacct.usage")) / 1e9

    def oom_kills(self) -> int:
        """Return how many processes the kernel has killed for passing the memory limit."""
        return int(self._read("memory.oom_control").split()[5])

    def close(self) -> None:
        """Close the group's open files, and leave the group in place."""
        for fd in (*self.tasks, *self._files.values()):
            os.close(fd)

    def remove(self) -> None:
        """Remove the group from each hierarchy, if it is empty."""
        for fd in set(self._tree.values()):
            with suppress(OSError):
                os.rmdir(self._name, dir_fd=fd)

    def _file(self, name: str) -> int:
        """Return the descriptor of a control file, which is opened on first use."""
        if name not in self._files:
            hierarchy = self._tree[name.partition(".")[0]]
            access = os.O_RDONLY if name == "memory.usage_in_bytes" else os.O_RDWR
            self._files[name] = os.open(f"{self._name}/{name}", access, dir_fd=hierarchy)
        return self._files[name]

    def _read(self, name: str) -> bytes:
        return os.pread(self._file(name), 256, 0)

    def _write(self, name: str, value: int) -> None:
        os.write(self._file(name), b"%d" % value)
