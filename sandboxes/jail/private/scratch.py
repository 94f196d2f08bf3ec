"""A cell's writable space: one sized tmpfs, whose directories are mounted at the private paths."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

from ...guest.system import folders
from ...guest.system.frames import MAIN
from .. import view
from ..plan import DIRECTORIES, MAX_FILES

# With more files than this, replacing the tmpfs is quicker than removing them.
_MOST_FILES_TO_REMOVE = 32


class ScratchMount:
    """The tmpfs at `view.HOME`. `places` says where each of its directories is mounted."""

    def __init__(self, readable: list[str], size: int) -> None:
        self.places, targets, self._links = _layout(*readable)
        self._readable = readable
        self._size = size
        self._options = f"size={size},nr_inodes={MAX_FILES},mode=700"
        # An interpreter or a mount that lives under /tmp has to be put back on top each time.
        self._covered = {path: os.open(path, os.O_PATH) for path in targets}
        self._folder = -1
        self._entries: list[str] = []  # all that a new tmpfs has, but the work directory
        self._free_inodes = 0
        self._when_new: list[object] = []

    @property
    def own_files(self) -> int:
        """The open directory of the tmpfs that holds what the guest has written."""
        return self._folder

    @property
    def has_parents_files(self) -> bool:
        """Whether it starts with its parent's files, and so needs no copy of them."""
        return False

    def own_directories(self) -> set[str]:
        """Return the directories that it makes itself, by their paths from its top."""
        found = set(DIRECTORIES)
        for path in (*self._covered, *self._links):
            for name, place in self.places.items():
                steps = (*view.folders_above(path), path)
                found |= {name + at[len(place) :] for at in steps if view.is_within(at, place)}
        return found

    def replace(self) -> int:
        """Mount an empty tmpfs in place of any earlier one, and bind the private paths into it.

        Returns its directory, which the caller keeps open until the next `replace`.
        """
        if self._folder >= 0:
            unmount(self._readable)
        view.mount("tmpfs", view.HOME, "tmpfs", view.NOSUID | view.NODEV, self._options)
        self._folder = os.open(view.HOME, os.O_RDONLY)
        for name in DIRECTORIES:
            os.mkdir(name, dir_fd=self._folder)
        for name, place in self.places.items():
            view.mount(f"{view.HOME}/{name}", place, flags=view.BIND)
        view.make_links(self._links)
        for path, fd in self._covered.items():
            view.bind(f"/proc/self/fd/{fd}", path)
        paths = ("/".join(parts) for parts, _, _ in folders.walk(self._folder))
        self._entries = [f"{view.HOME}/{path}" for path in paths if path != "work"]
        self._free_inodes = os.fstatvfs(self._folder).f_ffree
        self._when_new = self._describe()
        return self._folder

    def clean(self) -> bool:
        """Replace the work directory, and return whether the tmpfs is then as good as new.

        Most runs touch nothing else, and this spares them fourteen calls to mount and unmount.
        """
        if self._folder < 0:
            return False
        if self._free_inodes - os.fstatvfs(self._folder).f_ffree > _MOST_FILES_TO_REMOVE:
            return False
        try:
            self._remove_work()
            os.mkdir("work", dir_fd=self._folder)
            return self._describe() == self._when_new
        except OSError:
            return False

    @contextmanager
    def room_to_restore(self) -> Iterator[None]:
        """Double the limits while saved files are put back, which may take more than they end with.

        A limit that the files have passed by the block's end is set to what they take.
        """
        self._resize(2 * self._size, 2 * MAX_FILES)
        try:
            yield
        finally:
            self._resize(*map(max, self._limits(), in_use(self.own_files)))

    def close(self) -> None:
        """Close the descriptors of the readable paths that the scratch space covers."""
        for fd in self._covered.values():
            os.close(fd)

    def _limits(self) -> tuple[int, int]:
        """Return the bytes and the files that the guest's own tmpfs may hold."""
        return self._size, MAX_FILES

    def _resize(self, size: int, files: int) -> None:
        """Set the limits of the guest's own tmpfs."""
        resize(self._folder, size, files)

    def _remove_work(self) -> None:
        """Remove the work directory, in four calls if it holds only the code, as most do."""
        try:
            work = os.open("work", folders.DIRECTORY, dir_fd=self._folder)
            try:
                os.unlink(MAIN, dir_fd=work)
            finally:
                os.close(work)
            os.rmdir("work", dir_fd=self._folder)
        except OSError:
            folders.remove("work", self._folder)

    def _describe(self) -> list[object]:
        """Return all that a guest could have changed outside the work directory.

        The time of the last change would not do alone, since the kernel's clock for it is coarse.
        """
        space, top = os.fstatvfs(self._folder), os.fstat(self._folder)
        facts: list[object] = [space.f_bfree, space.f_ffree, top.st_mode, top.st_atime_ns]
        facts.append(os.listxattr(self._folder))
        for path in self._entries:
            entry = os.lstat(path)
            facts += (entry, entry.st_atime_ns, entry.st_mtime_ns, entry.st_ctime_ns)
            facts.append(os.listxattr(path, follow_symlinks=False))
        return facts


def in_use(folder: int | str) -> tuple[int, int]:
    """Return the bytes and the files that a tmpfs holds."""
    space = os.statvfs(folder)
    return (space.f_blocks - space.f_bfree) * space.f_frsize, space.f_files - space.f_ffree


def resize(top: int, size: int, files: int) -> None:
    """Set the limits of the tmpfs whose top directory is open, even under another mount."""
    flags = view.REMOUNT | view.NOSUID | view.NODEV
    view.mount("tmpfs", f"/proc/self/fd/{top}", "tmpfs", flags, f"size={size},nr_inodes={files}")


def unmount(readable: list[str], keep_home: bool = False) -> None:
    """Unmount the scratch space of a cell that shows `readable`, or only its private paths."""
    places, _, _ = _layout(*readable)
    for place in places.values():
        view.unmount(place)
    if not keep_home:
        view.unmount(view.HOME)


@cache  # for the wardens forked from this one: about 5% of the time to open a workspace
def _layout(*readable: str) -> tuple[dict[str, str], list[str], dict[str, str]]:
    """Return the private paths, and the readable paths and links that mounting them would hide."""
    targets, links = view.resolved(list(readable))
    places = view.private_paths(targets, links)

    def is_hidden(path: str) -> bool:
        return any(view.is_within(path, place) for place in (view.HOME, *places.values()))

    hidden_links = {at: to for at, to in links.items() if is_hidden(at)}
    return places, [*filter(is_hidden, targets)], hidden_links
