"""A cell from the outside: the place for one guest at a time, as its warden keeps it."""

from __future__ import annotations

import os
import resource
import time
from contextlib import suppress
from signal import SIGKILL

from ..guest.system import folders, procfs
from . import cgroups, landlock, marks, namespaces, view
from .plan import SCRATCH, Plan


class Cell:
    """What both kinds share. `home` is the cell's directory, by the name that its guest uses."""

    home: str

    def __init__(
        self, plan: Plan, tree_cgroups: dict[str, int], depth: int, readable: list[str]
    ) -> None:
        self.plan = plan
        self.depth = depth
        self.tree_cgroups = tree_cgroups
        self.cgroup = cgroups.Group(tree_cgroups) if tree_cgroups else None
        self.folder = -1
        self.guest = 0
        self.touched_bytes = 0  # its guest's copies of the parent's pages, made ahead of the run
        tasks = self.cgroup.tasks if self.cgroup else []
        # Descriptors for `entry.enter` that serve every guest.
        self.lasting_fds = {f"cgroup{place}": fd for place, fd in enumerate(tasks)}
        self._rules: list[landlock.Rule] = []
        if plan.landlock:
            self._rules += landlock.rules_for(plan.landlock, readable, landlock.READ)
            self._rules += landlock.rules_for(plan.landlock, view.DEVICES, landlock.DEVICE)

    def renew(self) -> None:
        """Empty scratch directories, open as `folder`."""
        raise NotImplementedError

    def guest_fds(self, sealed: bool) -> dict[str, int]:
        """Descriptors for `entry.enter`, made for one guest. The caller closes them."""
        raise NotImplementedError

    def admit(self, pid: int) -> None:
        self.guest = pid

    def members(self) -> list[int]:
        """The guest and every process that came from it, zombies included."""
        raise NotImplementedError

    def has_forked(self) -> bool:
        """A quick guess. `kill` does not rely on it."""
        raise NotImplementedError

    def scratch_bytes(self) -> int:
        """The memory that the guest's files take."""
        return 0

    def kill(self) -> None:
        """Send the signal that ends every member."""
        raise NotImplementedError

    def kill_sparing_nested(self) -> None:
        """The same, for a parent whose children and derived parents are to live on."""
        self.kill()

    def fork_warden(self) -> int:
        return os.fork()

    def nested(self) -> Cell:
        """In a process from `fork_warden`: leave this cell, and make one for its guest's child."""
        raise NotImplementedError

    def strays(self) -> list[int]:
        return [pid for pid in self.members() if pid != self.guest and procfs.is_running(pid)]

    def wait_for_strays(self) -> None:
        """After `kill`: return once no member but the guest itself is running."""
        deadline = time.monotonic() + 5
        while self.strays():
            if time.monotonic() > deadline:
                raise OSError("a process of the run could not be ended")
            time.sleep(0.001)
            self.kill()

    def remove(self) -> None:
        if self.cgroup:
            self.cgroup.remove()

    def _forget(self) -> None:
        for rule in self._rules:
            os.close(rule.fd)
        if self.cgroup:
            self.cgroup.close()
        self._set_folder(-1)

    def _set_folder(self, fd: int) -> None:
        if self.folder >= 0:
            os.close(self.folder)
        self.folder = fd

    def _ruleset(self, readable: list[str], writable: list[str]) -> int:
        abi = self.plan.landlock
        extra = landlock.rules_for(abi, readable, landlock.READ)
        extra += landlock.rules_for(abi, writable, landlock.EVERYTHING)
        own = landlock.Rule(abi, self.folder, landlock.EVERYTHING)
        try:
            return landlock.ruleset(abi, [*self._rules, *extra, own])
        finally:
            for rule in extra:
                os.close(rule.fd)


class NamespaceCell(Cell):
    """Its warden is PID 1, so the guest is not, and all in it die with the warden."""

    home = view.HOME

    def __init__(self, plan: Plan, tree_cgroups: dict[str, int], depth: int = 0) -> None:
        namespaces.begin_cell()
        if depth == 0:
            view.build(plan.directory, plan.readable)
        else:
            view.drop_scratch()
            view.replace_proc()
        super().__init__(plan, tree_cgroups, depth, readable=["/"])
        self._namespaces = {kind: namespaces.open_own(kind) for kind in ("pid", *namespaces.JOINED)}
        self.lasting_fds |= self._namespaces
        self._scratch = view.Scratch(plan.readable, plan.disk_bytes)

    def renew(self) -> None:
        self._set_folder(-1)
        self._scratch.renew()
        self.folder = os.open(self.home, os.O_RDONLY)

    def guest_fds(self, sealed: bool) -> dict[str, int]:
        # A parent gets no rules, since they could not name its children's scratch space.
        if sealed and self.plan.landlock:
            return {"landlock": self._ruleset([], ["/tmp", "/dev/shm"])}
        return {}

    def members(self) -> list[int]:
        return [pid for pid in procfs.pids() if pid != 1]

    def strays(self) -> list[int]:
        try:
            os.kill(-1, 0)  # only asks whether anyone is in sight, and sooner than /proc would say
        except ProcessLookupError:
            return []
        return super().strays()

    def scratch_bytes(self) -> int:
        space = os.fstatvfs(self.folder)
        return (space.f_blocks - space.f_bfree) * space.f_frsize

    def has_forked(self) -> bool:
        newest_pid = int(procfs.read("/proc/loadavg").split()[-1])
        return newest_pid != self.guest

    def kill(self) -> None:
        if os.getpid() != 1:
            raise OSError("only PID 1 of a cell may signal every process in sight")
        with suppress(ProcessLookupError):
            os.kill(-1, SIGKILL)

    def kill_sparing_nested(self) -> None:
        for pid in self.members():
            with suppress(OSError):
                if os.path.samefile(f"/proc/{pid}/ns/pid", "/proc/self/ns/pid"):
                    os.kill(pid, SIGKILL)

    def fork_warden(self) -> int:
        return namespaces.fork_as_init()

    def nested(self) -> Cell:
        self._forget()
        self._scratch.close()
        for fd in self._namespaces.values():
            os.close(fd)
        return NamespaceCell(self.plan, self.tree_cgroups, self.depth + 1)


class DirectoryCell(Cell):
    """A directory of the host, under Landlock or with no jail at all.

    A child's directory lies inside its parent's, because its rights can only be a part of those.
    """

    def __init__(self, plan: Plan, tree_cgroups: dict[str, int], outer: Cell | None = None) -> None:
        readable = plan.readable + [f"/proc/{name}" for name in view.PROC_FILES]
        super().__init__(plan, tree_cgroups, outer.depth + 1 if outer else 0, readable)
        # Short, because the path of a Unix socket in here has to fit in 107 bytes.
        self._name = f"{os.getpid():x}" if outer else "0"
        self._outer = os.dup(outer.folder) if outer else os.open(plan.directory, os.O_RDONLY)
        self.home = f"{outer.home if outer else plan.directory}/{self._name}"
        self._mark = 0
        self._in_proc: list[landlock.Rule] = []

    def renew(self) -> None:
        self._set_folder(-1)
        self._pin([])
        folders.remove(self._name, self._outer)
        self.folder = folders.make(self._name, self._outer)
        for name in SCRATCH:
            os.mkdir(name, dir_fd=self.folder)

    def guest_fds(self, sealed: bool) -> dict[str, int]:
        if self.plan.landlock:
            # A parent needs all of /proc in order to hand each child its own part.
            return {"landlock": self._ruleset([] if sealed else ["/proc"], [])}
        return {}

    def admit(self, pid: int) -> None:
        super().admit(pid)
        if self.plan.landlock:
            self._pin([f"/proc/{pid}"])
        if marks.SUPPORTED:
            self._mark = marks.new()
            os.symlink(self.home, marks.link_path(self.plan.directory, self._mark))
            marks.put(pid, self._mark)
            size = self.plan.disk_bytes
            with suppress(PermissionError):  # the host's own limit is lower
                resource.prlimit(pid, resource.RLIMIT_FSIZE, (size, size))

    def members(self) -> list[int]:
        return marks.carriers(self._mark) if self._mark else []

    def has_forked(self) -> bool:
        return procfs.has_had_children(self.guest)

    def kill(self) -> None:
        # Once the link is gone the broker lets no member leave its process group.
        with suppress(FileNotFoundError):
            os.unlink(marks.link_path(self.plan.directory, self._mark))
        if self.guest and not marks.SUPPORTED:
            marks.kill_with_group(self.guest)
        for pid in self.members():
            marks.kill_with_group(pid)

    def nested(self) -> Cell:
        inner = DirectoryCell(self.plan, self.tree_cgroups, self)
        self._forget()
        self._pin([])
        os.close(self._outer)
        return inner

    def remove(self) -> None:
        folders.remove(self._name, self._outer)
        super().remove()

    def _pin(self, paths: list[str]) -> None:
        """The guest's rule on its /proc/self would lapse if the kernel dropped that cached name."""
        for rule in self._in_proc:
            os.close(rule.fd)
        self._in_proc = landlock.rules_for(self.plan.landlock, paths, landlock.READ)


def first_cell(plan: Plan) -> Cell:
    tree_cgroups = cgroups.open_tree(plan.cgroups)
    return (NamespaceCell if plan.namespaces else DirectoryCell)(plan, tree_cgroups)
