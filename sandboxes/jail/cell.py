"""A cell from the outside: the place for one guest at a time, which a warden builds and empties."""

from __future__ import annotations

import os
import resource
import time
from contextlib import AbstractContextManager, nullcontext, suppress
from signal import SIGKILL

from ..guest.system import folders, procfs
from . import cgroups, landlock, marks, namespaces, view
from .plan import DIRECTORIES, SCRATCH, Plan
from .private import layers, scratch, terminals
from .private.loopback import Loopback


class Cell:
    """The base of both kinds of cell. `home` is its directory, by the name that its guest uses."""

    home: str
    directories: tuple[str, ...] = SCRATCH  # those in `home` that hold a guest's files

    def __init__(
        self, plan: Plan, tree_cgroups: dict[str, int], depth: int, readable: list[str]
    ) -> None:
        self.plan = plan
        self.depth = depth
        self.tree_cgroups = tree_cgroups
        self.cgroup = cgroups.new_group(tree_cgroups) if tree_cgroups else None
        self.folder = -1  # `home`, held open
        self.guest = 0  # its process id
        # In a tree's first cell: the session of the starter (`guest.sessions`), who is no member.
        self.starter_session = 0
        # What its guest holds before its job, beyond the limit: pages copied ahead, and any setup.
        self.touched_bytes = 0
        tasks = self.cgroup.tasks if self.cgroup else []
        # Descriptors for `entry.enter` that serve every guest.
        self.lasting_fds = {f"cgroup{index}": fd for index, fd in enumerate(tasks)}
        self._rules: list[landlock.Rule] = []
        if plan.landlock:
            self._rules += landlock.rules_for(plan.landlock, readable, landlock.READ)
            self._rules += landlock.rules_for(plan.landlock, view.DEVICES, landlock.DEVICE)

    def renew(self) -> None:
        """Replace the scratch directories with empty ones, and open them as `folder`."""
        raise NotImplementedError

    def has_parents_files(self) -> bool:
        """Return whether `renew` has put the parent's files in place, so that no copy is needed."""
        return False

    def share_files(self) -> None:
        """Decide how nested cells get this one's files. Call it once its guest is a parent."""

    def room_to_restore(self) -> AbstractContextManager[None]:
        """Return a block in which saved files may take more than the limit on the way."""
        return nullcontext()

    def guest_fds(self, sealed: bool) -> dict[str, int]:
        """Return new descriptors for one guest's `entry.enter`. The caller closes them."""
        raise NotImplementedError

    def admit(self, pid: int) -> None:
        """Record `pid` as the cell's guest."""
        self.guest = pid

    def admit_other(self, pid: int) -> None:
        """Make a member of a process that did not come from the guest, before it runs any code."""

    def members(self) -> list[int]:
        """Return the ids of the guest and every process that came from it, zombies included."""
        raise NotImplementedError

    def has_forked(self) -> bool:
        """Guess quickly whether the guest has started a process. `kill` does not rely on it."""
        raise NotImplementedError

    def scratch_bytes(self) -> int:
        """Return the memory that the guest's files take, which is none if they are on disk."""
        return 0

    def kill(self) -> None:
        """Send SIGKILL to every member."""
        raise NotImplementedError

    def kill_sparing_nested(self) -> None:
        """Kill a parent's own processes, but not its children or the parents derived from it."""
        self.kill()

    def fork_warden(self) -> int:
        """Fork the warden of a cell nested in this one. Returns as `os.fork` does."""
        return os.fork()

    def nested(self) -> Cell:
        """Leave this cell and return a new one inside it. Call it just after `fork_warden`."""
        raise NotImplementedError

    def strays(self) -> list[int]:
        """Return the ids of the running members other than the guest itself."""
        return [pid for pid in self.members() if pid != self.guest and procfs.is_running(pid)]

    def wait_for_strays(self) -> None:
        """Wait after `kill` until no member but the guest runs. Raises OSError after 5 s."""
        deadline = time.monotonic() + 5
        while self.strays():
            if time.monotonic() > deadline:
                raise OSError("a process of the run could not be ended")
            time.sleep(0.001)
            self.kill()

    def remove(self) -> None:
        """Remove the control group of a cell that is empty."""
        if self.cgroup:
            self.cgroup.remove()

    def _close_fds(self) -> None:
        for rule in self._rules:
            os.close(rule.fd)
        if self.cgroup:
            self.cgroup.close()
        self._set_folder(-1)

    def _set_folder(self, fd: int) -> None:
        """Close `folder`, and replace it with `fd`."""
        if self.folder >= 0:
            os.close(self.folder)
        self.folder = fd

    def _ruleset(self, readable: list[str], writable: list[str]) -> int:
        """Return a Landlock ruleset of the cell's own rules and directory, and these paths."""
        abi = self.plan.landlock
        extra = landlock.rules_for(abi, readable, landlock.READ)
        extra += landlock.rules_for(abi, writable, landlock.EVERYTHING)
        own = landlock.Rule(abi, self.folder, landlock.EVERYTHING)
        try:
            return landlock.ruleset(abi, [*self._rules, *extra, own], self.plan.namespaces)
        finally:
            for rule in extra:
                os.close(rule.fd)


class NamespaceCell(Cell):
    """A cell with namespaces of its own. Its warden is PID 1, so all in it die with the warden."""

    home = view.HOME
    directories = DIRECTORIES

    def __init__(
        self,
        plan: Plan,
        tree_cgroups: dict[str, int],
        depth: int = 0,
        below: layers.SharedFiles = layers.NO_LAYERS,
    ) -> None:
        namespaces.begin_cell()
        if depth == 0:
            view.build(plan.directory, plan.readable)
        else:
            scratch.unmount(plan.readable, keep_home=len(below.names) == 1)  # the only layer
            view.replace_proc()
        terminals.mount()
        super().__init__(plan, tree_cgroups, depth, readable=["/"])
        if plan.landlock:
            self._rules += landlock.rules_for(plan.landlock, terminals.DEVICES, landlock.DEVICE)
        self._guest_count = 0  # since the last renewal; a workspace's interpreter may be replaced
        self._load_average = os.open("/proc/loadavg", os.O_RDONLY)
        self._loopback = Loopback()
        self._namespaces = {kind: namespaces.open_own(kind) for kind in ("pid", *namespaces.JOINED)}
        self.lasting_fds |= self._namespaces
        if below.names:
            self._scratch = layers.LayeredScratch(plan.readable, plan.disk_bytes, below)
        else:
            self._scratch = scratch.ScratchMount(plan.readable, plan.disk_bytes)
        self._shared = layers.NO_LAYERS  # what nested cells get in place of a copy
        self._sealed_ruleset = -1  # which lasts as long as the tmpfs that it names

    def renew(self) -> None:
        """Leave nothing of the last guest in the scratch space or on the loopback."""
        self._guest_count = 0
        if self._loopback.has_been_used():
            self._replace_network()
        if not self._scratch.clean():
            self._forget_ruleset()
            self._set_folder(self._scratch.replace())

    def has_parents_files(self) -> bool:
        """Return whether the scratch space is an overlay of the parent's."""
        return self._scratch.has_parents_files

    def share_files(self) -> None:
        """Give nested cells an overlay of these files, if they are many or large."""
        self._shared = layers.to_share(self._scratch, self.plan)

    def room_to_restore(self) -> AbstractContextManager[None]:
        """Return a block in which the tmpfs is larger."""
        return self._scratch.room_to_restore()

    def guest_fds(self, sealed: bool) -> dict[str, int]:
        """Return a Landlock ruleset for a sealed guest, if the plan has Landlock."""
        # A parent gets no rules, since they could not name its children's scratch space.
        if not (sealed and self.plan.landlock):
            return {}
        if self._sealed_ruleset < 0:
            self._sealed_ruleset = self._ruleset([], list(self._scratch.places.values()))
        return {"landlock": os.dup(self._sealed_ruleset)}

    def admit(self, pid: int) -> None:
        """Record `pid` as the guest, and count it."""
        super().admit(pid)
        self._guest_count += 1

    def members(self) -> list[int]:
        """Return the ids of all processes in the PID namespace but the warden and the starter's."""
        pids = [pid for pid in procfs.pids() if pid != 1]
        if self.starter_session:
            return [pid for pid in pids if procfs.Stat(pid).session != self.starter_session]
        return pids

    def scratch_bytes(self) -> int:
        """Return the bytes in use in the cell's tmpfs."""
        space = os.fstatvfs(self.folder)
        return (space.f_blocks - space.f_bfree) * space.f_frsize

    def has_forked(self) -> bool:
        """Return whether the namespace has given out a process id since the guest's."""
        newest_pid = int(os.pread(self._load_average, 128, 0).split()[-1])
        return newest_pid != self.guest

    def wait_for_strays(self) -> None:
        """Wait as any cell does, unless the guest is the only process since the last renewal."""
        if self._guest_count != 1 or self.has_forked():
            super().wait_for_strays()

    def kill(self) -> None:
        """Kill every process in this PID namespace and in those nested in it, but the warden."""
        if os.getpid() != 1:
            raise OSError("only PID 1 of a cell may signal every process in sight")
        with suppress(ProcessLookupError):
            os.kill(-1, SIGKILL)

    def kill_sparing_nested(self) -> None:
        """Kill the processes of this PID namespace, and none in a nested one."""
        for pid in self.members():
            with suppress(OSError):
                if os.path.samefile(f"/proc/{pid}/ns/pid", "/proc/self/ns/pid"):
                    os.kill(pid, SIGKILL)

    def fork_warden(self) -> int:
        """Fork PID 1 of a nested PID namespace."""
        return namespaces.fork_as_init()

    def nested(self) -> Cell:
        """Close this cell's descriptors, and return a new cell in new namespaces."""
        self._close_fds()
        self._scratch.close()
        self._loopback.close()
        self._forget_ruleset()
        for fd in (*self._namespaces.values(), self._load_average):
            os.close(fd)
        return NamespaceCell(self.plan, self.tree_cgroups, self.depth + 1, self._shared)

    def _replace_network(self) -> None:
        """Move to a new network namespace, under the descriptor that guests are given."""
        self._loopback.close()
        namespaces.new_network()
        self._loopback = Loopback()
        fd = namespaces.open_own("net")
        os.dup2(fd, self._namespaces["net"], inheritable=False)
        os.close(fd)

    def _forget_ruleset(self) -> None:
        if self._sealed_ruleset >= 0:
            os.close(self._sealed_ruleset)
        self._sealed_ruleset = -1


class DirectoryCell(Cell):
    """A cell that is a directory of the host, under Landlock or with no jail at all.

    A child's directory lies inside its parent's, because its rights can only be a part of those.
    """

    def __init__(
        self, plan: Plan, tree_cgroups: dict[str, int], outer: DirectoryCell | None = None
    ) -> None:
        readable = plan.readable + [f"/proc/{name}" for name in view.PROC_FILES]
        super().__init__(plan, tree_cgroups, outer.depth + 1 if outer else 0, readable)
        # Short, because the path of a Unix socket in here has to fit in 107 bytes.
        self._name = f"{os.getpid():x}" if outer else "0"
        self._outer = os.dup(outer.folder) if outer else os.open(plan.directory, os.O_RDONLY)
        self.home = f"{outer.home if outer else plan.directory}/{self._name}"
        self._mark = 0
        self._has_others = False
        # Orphans go to the launcher, unless setup code has made a parent their reaper.
        self._adopters: list[int] = [outer.guest, *outer._adopters] if outer else [os.getppid()]
        self._proc_rules: list[landlock.Rule] = []

    def renew(self) -> None:
        """Remove the cell's directory, and make it again with empty scratch directories."""
        self._set_folder(-1)
        self._has_others = False
        self._hold_proc_entries([])
        folders.remove(self._name, self._outer)
        self.folder = folders.make(self._name, self._outer)
        for name in SCRATCH:
            os.mkdir(name, dir_fd=self.folder)

    def guest_fds(self, sealed: bool) -> dict[str, int]:
        """Return a Landlock ruleset for one guest, if the plan has Landlock."""
        if self.plan.landlock:
            # A parent needs all of /proc in order to hand each child its own part.
            return {"landlock": self._ruleset([] if sealed else ["/proc"], [])}
        return {}

    def admit(self, pid: int) -> None:
        """Record `pid` as the guest, give it a new mark, and limit the size of its files."""
        super().admit(pid)
        if self.plan.landlock:
            self._hold_proc_entries([f"/proc/{pid}"])
        if marks.SUPPORTED:
            if not self._has_others:  # which go on under the old one, beside a new interpreter
                self._mark = marks.new()
                os.symlink(self.home, marks.link_path(self.plan.directory, self._mark))
            self.admit_other(pid)

    def admit_other(self, pid: int) -> None:
        """Give a process the guest's mark, and limit the size of its files."""
        self._has_others |= pid != self.guest
        if marks.SUPPORTED:
            marks.put(pid, self._mark)
            size = self.plan.disk_bytes
            with suppress(PermissionError):  # the host's own limit is lower
                resource.prlimit(pid, resource.RLIMIT_FSIZE, (size, size))

    def members(self) -> list[int]:
        """Return the ids of the processes that carry the guest's mark."""
        return marks.descendants_with(self._mark, self.guest, self._adopters) if self._mark else []

    def has_forked(self) -> bool:
        """Return whether /proc shows that the guest has had a child, or others were admitted."""
        return self._has_others or procfs.has_had_children(self.guest)

    def kill(self) -> None:
        """Kill every marked process, with its process group."""
        self._has_others = False
        # Once the link is gone the broker lets no member leave its process group.
        with suppress(FileNotFoundError):
            os.unlink(marks.link_path(self.plan.directory, self._mark))
        if self.guest and not marks.SUPPORTED:
            marks.kill_with_group(self.guest)
        for pid in self.members():
            marks.kill_with_group(pid)

    def nested(self) -> Cell:
        """Close this cell's descriptors, and return a new cell in a subdirectory."""
        inner = DirectoryCell(self.plan, self.tree_cgroups, self)
        self._close_fds()
        self._hold_proc_entries([])
        os.close(self._outer)
        return inner

    def remove(self) -> None:
        """Remove the cell's directory and its control group."""
        folders.remove(self._name, self._outer)
        super().remove()

    def _hold_proc_entries(self, paths: list[str]) -> None:
        """Hold these paths of /proc open, in place of those held before.

        The guest's rule on its /proc/self would lapse if the kernel dropped that cached name.
        """
        for rule in self._proc_rules:
            os.close(rule.fd)
        self._proc_rules = landlock.rules_for(self.plan.landlock, paths, landlock.READ)


def first_cell(plan: Plan) -> Cell:
    """Return the outermost cell of a tree, of the kind that the plan asks for."""
    tree_cgroups = cgroups.open_tree(plan.cgroups)
    kind = NamespaceCell if plan.namespaces else DirectoryCell
    return kind(plan, tree_cgroups)
