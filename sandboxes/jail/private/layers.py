"""Scratch space that starts as a parent's files without copying them: an overlay of those.

The parent's tmpfs becomes a read-only layer, and a new tmpfs takes what the guest changes. An
overlay cannot be stacked far, so a branch of a branch lists all the layers again. They are mounted
in the new tmpfs, which lies out of the guest's reach, under the overlay:

    /sandbox            the overlay, mounted over a tmpfs that has
        upper, work     what the guest has changed, and the overlay's own temporary files
        0, 1, ...       the layers, newest first

An overlay cannot rename a directory of a layer: the kernel gives EXDEV, and allows `redirect_dir`
only outside user namespaces. So files in a guest's directories are shared only if the plan asks.
"""

from __future__ import annotations

import os
from contextlib import ExitStack, suppress
from typing import NamedTuple

from ...guest.system import folders
from .. import view
from ..plan import MAX_FILES, SHARED_FROM_BYTES, SHARED_FROM_FILES, Plan
from .scratch import ScratchMount, in_use, resize, unmount

# Layers count against the limits even where their files have been removed. A copy frees that.
_MOST_OF_LIMIT = 7 / 8
_ADDED_PACKAGES = "home/.packages"  # which every workspace has, and nothing renames


class SharedFiles(NamedTuple):
    """A parent's files: directories in the tmpfs at `view.HOME`, and how much they hold."""

    names: tuple[str, ...]
    size: int
    files: int


NO_LAYERS = SharedFiles((), 0, 0)


def is_worth_sharing(folder: int | str) -> bool:
    """Return whether a tmpfs holds so much that its guest's children may get an overlay."""
    size, files = in_use(folder)
    return size >= SHARED_FROM_BYTES or files >= SHARED_FROM_FILES


def to_share(scratch: ScratchMount, plan: Plan) -> SharedFiles:
    """Return the layers that a parent's children get, or none if they are to get a copy."""
    below = scratch.layers if isinstance(scratch, LayeredScratch) else NO_LAYERS
    own = scratch.own_files
    size, files = in_use(own)
    size, files = size + below.size, files + below.files
    is_too_full = size > plan.disk_bytes * _MOST_OF_LIMIT or files > MAX_FILES * _MOST_OF_LIMIT
    if is_too_full or not (below.names or is_worth_sharing(own)):
        return NO_LAYERS
    with suppress(OSError, RecursionError):
        if not plan.shares_directories and _has_guests_directory(own, scratch.own_directories()):
            return NO_LAYERS
        # An overlay would give one name of such a file its own content when it is first written.
        if not _has_hard_links(own, set()):
            names = ("upper", *map(str, range(len(below.names)))) if below.names else (".",)
            return SharedFiles(names, size, files)
    return NO_LAYERS


class LayeredScratch(ScratchMount):
    """An overlay at `view.HOME`, or an empty tmpfs where the kernel will not make one."""

    def __init__(self, readable: list[str], size: int, layers: SharedFiles) -> None:
        """Take hold of the layers. The tmpfs that has them must be the top mount at `view.HOME`."""
        super().__init__(readable, size)
        self.layers = layers
        self._layer_fds = [os.open(f"{view.HOME}/{name}", os.O_PATH) for name in layers.names]
        self._tmpfs = self._upper = -1

    @property
    def own_files(self) -> int:
        return self._upper if self.layers.names else super().own_files

    @property
    def has_parents_files(self) -> bool:
        return bool(self.layers.names)

    def replace(self) -> int:
        if not self.layers.names:
            return super().replace()
        if self._folder >= 0:
            unmount(self._readable)
            view.unmount(view.HOME)
            os.close(self._upper)
            os.close(self._tmpfs)
        try:
            with ExitStack() as undo:
                self._mount_overlay(undo)
                self._mount_private_paths(undo)
                undo.pop_all()
        except OSError:
            self.layers = NO_LAYERS
            self._folder = self._tmpfs = self._upper = -1
            return super().replace()
        return self._folder

    def clean(self) -> bool:
        return not self.layers.names and super().clean()

    def close(self) -> None:
        super().close()
        for fd in (*self._layer_fds, self._tmpfs, self._upper):
            if fd >= 0:
                os.close(fd)

    def _limits(self) -> tuple[int, int]:
        """Return the room that the layers leave. If it is short, only files in sight count.

        The save of a workspace that had a copy may have used the room of files that it removed.
        """
        size, files = self._size - self.layers.size, MAX_FILES - self.layers.files
        own_size, own_files = in_use(self.own_files)
        if not self.layers.names or (own_size <= size / 2 and own_files <= files / 2):
            return size, files
        seen = [status.st_blocks * 512 for _, _, status in folders.walk(self._folder)]
        free_size, free_files = self._size - sum(seen), MAX_FILES - len(seen)
        return max(size, own_size + free_size), max(files, own_files + free_files)

    def _resize(self, size: int, files: int) -> None:
        resize(self._tmpfs if self.layers.names else self._folder, size, files)

    def _mount_overlay(self, undo: ExitStack) -> None:
        """Mount a tmpfs with the room that the layers leave, and the overlay on top of it."""
        home, flags = view.HOME, view.NOSUID | view.NODEV
        room = f"size={self._size - self.layers.size},nr_inodes={MAX_FILES - self.layers.files}"
        view.mount("tmpfs", home, "tmpfs", flags, f"{room},mode=700")
        undo.callback(view.unmount, home)
        self._tmpfs = os.open(home, os.O_RDONLY)
        undo.callback(os.close, self._tmpfs)
        lower = [f"{home}/{number}" for number in range(len(self._layer_fds))]
        for path in (f"{home}/upper", f"{home}/work", *lower):
            os.mkdir(path, 0o700)
        # Before Linux 6.6 this fails. An overlay would mount, but fail to make a directory again.
        os.setxattr(f"{home}/work", "user.probe", b"")
        for fd, path in zip(self._layer_fds, lower, strict=True):
            view.mount(f"/proc/self/fd/{fd}", path, flags=view.BIND)
        self._upper = os.open(f"{home}/upper", os.O_RDONLY)
        undo.callback(os.close, self._upper)
        places = f"lowerdir={':'.join(lower)},upperdir={home}/upper,workdir={home}/work"
        view.mount("overlay", home, "overlay", flags, f"{places},userxattr,xino=on")
        undo.callback(view.unmount, home)
        self._folder = os.open(home, os.O_RDONLY)
        undo.callback(os.close, self._folder)

    def _mount_private_paths(self, undo: ExitStack) -> None:
        """Mount the private paths and what they cover. No link of a guest's is followed."""
        os.close(folders.make("work", self._folder))
        for name, place in self.places.items():
            with folders.opened([name], self._folder, create=True) as source:
                view.mount(f"/proc/self/fd/{source}", place, flags=view.BIND)
            undo.callback(view.unmount, place)
        for path, source in self._covered.items():
            *above, name = path.split("/")[1:]
            with ExitStack() as stack:
                stack.callback(os.close, root := os.open("/", os.O_RDONLY))
                folder = stack.enter_context(folders.opened(above, root))
                target = os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=folder)
                stack.callback(os.close, target)
                view.bind(f"/proc/self/fd/{source}", f"/proc/self/fd/{target}")


def _has_guests_directory(top: int, own_directories: set[str]) -> bool:
    """Return whether any of the cell's own directories holds a directory that is not one."""
    expected = {*own_directories, _ADDED_PACKAGES}
    for path in expected:
        with (
            suppress(FileNotFoundError, NotADirectoryError),
            folders.opened(path.split("/"), top) as folder,
            os.scandir(folder) as listing,
        ):
            names = (each.name for each in listing if each.is_dir(follow_symlinks=False))
            if any(f"{path}/{name}" not in expected for name in names):
                return True
    return False


def _has_hard_links(folder: int, seen: set[int]) -> bool:
    """Return whether two files in a tree are one. Listings tell, with no call for each file."""
    with os.scandir(folder) as listing:
        entries = list(listing)
    inodes = [each.inode() for each in entries if each.is_file(follow_symlinks=False)]
    expected = len(seen) + len(inodes)
    seen.update(inodes)
    if len(seen) < expected:
        return True
    device = os.fstat(folder).st_dev
    for each in entries:
        if each.is_dir(follow_symlinks=False):
            inner = os.open(each.name, os.O_RDONLY | os.O_NOFOLLOW | os.O_DIRECTORY, dir_fd=folder)
            try:
                if os.fstat(inner).st_dev == device and _has_hard_links(inner, seen):
                    return True
            finally:
                os.close(inner)
    return False
