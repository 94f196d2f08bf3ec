"""The file system as a guest in namespaces sees it: read-only, but for its scratch space."""

from __future__ import annotations

import os
import struct
from functools import cache

from . import kernel
from .namespaces import GUEST_ID, HOSTNAME
from .plan import MAX_FILES, SCRATCH

HOME = "/sandbox"
DEVICES = ("/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom")
# What guests may read of /proc, besides their own processes.
PROC_FILES = ("cpuinfo", "meminfo", "stat", "loadavg", "uptime", "version", "vmstat", "filesystems")

_SCRATCH_AT = {"tmp": "/tmp", "shm": "/dev/shm"}
_PROC_LINKS = ("self", "thread-self", "mounts", "net")
_LINKS = {
    "/dev/fd": "/proc/self/fd",
    "/dev/stdin": "/proc/self/fd/0",
    "/dev/stdout": "/proc/self/fd/1",
    "/dev/stderr": "/proc/self/fd/2",
    "/var/tmp": "/tmp",
}
_WRITTEN = {
    "/etc/passwd": f"sandbox:x:{GUEST_ID}:{GUEST_ID}::{HOME}/home:/bin/sh\n",
    "/etc/group": f"sandbox:x:{GUEST_ID}:\n",
    "/etc/hosts": f"127.0.0.1 localhost {HOSTNAME}\n",
}
_EMPTY = "/var/empty"

_RDONLY, _NOSUID, _NODEV, _NOEXEC = 1, 2, 4, 8
_BIND, _MOVE, _RECURSIVE, _PRIVATE = 0x1000, 0x2000, 0x4000, 0x40000
_DETACH = 2
_AT_FDCWD, _AT_RECURSIVE = -100, 0x8000


def build(root: str, readable: list[str]) -> None:
    """Make `root` this mount namespace's root, with nothing of the host but `readable` in it."""
    _mount("none", "/", flags=_RECURSIVE | _PRIVATE)
    _mount("tmpfs", root, "tmpfs", _NOSUID | _NODEV, "mode=755")
    targets, links = resolved(readable)
    for directory in (HOME, "/proc", "/etc", _EMPTY, *_SCRATCH_AT.values()):
        os.makedirs(root + directory, exist_ok=True)
    for path, text in _WRITTEN.items():
        with open(root + path, "w") as file:
            file.write(text)
    _make_links(links_outside(_LINKS | links, targets), root)
    for path in targets:
        _bind(path, root + path)
        _add_mount_flags(root + path, _NOSUID | _NODEV)
    if "/etc" in targets:  # as a container image's is
        _cover_identity_files(root)
    for path in DEVICES:
        _bind(path, root + path)
    _mount_proc(root + "/proc", root)
    _add_mount_flags(root, _RDONLY)
    os.chdir(root)
    kernel.call("pivot_root", b".", b".", on=root)
    _unmount(".")
    os.chdir("/")


def _cover_identity_files(root: str) -> None:
    """Mount the files that name the guest over those of an /etc that has been mounted."""
    for path, text in _WRITTEN.items():
        if os.path.isfile(root + path):
            with open(f"{root}{HOME}/{os.path.basename(path)}", "w") as file:
                file.write(text)
            _bind(file.name, root + path)


def replace_proc() -> None:
    """Mount a nested cell's own /proc over its parent's. Call it before there is scratch space."""
    _mount_proc(HOME, "")
    _unmount("/proc")
    _mount(HOME, "/proc", flags=_MOVE)


def _mount_proc(proc: str, root: str) -> None:
    """Mount a /proc of this PID namespace alone, read-only since /proc/sys trusts a uid of 0.

    The kernel grants a new /proc only while an old one is still in sight.
    """
    _mount("proc", proc, "proc", _RDONLY | _NOSUID | _NODEV | _NOEXEC, "hidepid=ptraceable")
    for entry in list(os.scandir(proc)):
        if not entry.name.isdigit() and entry.name not in PROC_FILES + _PROC_LINKS:
            cover = _EMPTY if entry.is_dir() else "/dev/null"
            _mount(root + cover, entry.path, flags=_BIND)


class ScratchMount:
    """A cell's writable space: one sized tmpfs, replaced whole for each guest."""

    def __init__(self, readable: list[str], size: int) -> None:
        self._options = f"size={size},nr_inodes={MAX_FILES},mode=700"
        self._mounted = False
        # An interpreter or a mount that lives under /tmp has to be put back on top each time.
        targets, self._links = _beneath_scratch(*readable)
        self._covered = {path: os.open(path, os.O_PATH) for path in targets}

    def renew(self) -> None:
        """Mount an empty tmpfs in place of the last one, and bind /tmp and /dev/shm into it."""
        if self._mounted:
            drop_scratch()
        _mount("tmpfs", HOME, "tmpfs", _NOSUID | _NODEV, self._options)
        self._mounted = True
        for name in SCRATCH:
            os.mkdir(f"{HOME}/{name}")
        for name, place in _SCRATCH_AT.items():
            _mount(f"{HOME}/{name}", place, flags=_BIND)
        _make_links(self._links)
        for path, fd in self._covered.items():
            _bind(f"/proc/self/fd/{fd}", path)

    def close(self) -> None:
        """Close the descriptors of the readable paths that the scratch space covers."""
        for fd in self._covered.values():
            os.close(fd)


def drop_scratch() -> None:
    """Unmount the scratch space."""
    for place in (*_SCRATCH_AT.values(), HOME):
        _unmount(place)


def resolved(paths: list[str]) -> tuple[list[str], dict[str, str]]:
    """Return the fewest real paths that hold `paths`, and the symbolic links that lead there."""
    links: dict[str, str] = {}
    return outermost([_resolve(path, links) for path in paths]), links


def links_outside(links: dict[str, str], targets: list[str]) -> dict[str, str]:
    """Return the links that have to be made, because mounting `targets` does not bring them."""
    return {
        path: to
        for path, to in links.items()
        if not any(_is_within(path, each) or _is_within(each, path) for each in targets)
    }


def folders_above(path: str) -> list[str]:
    """Return the directories above an absolute path, outermost first and without the root."""
    parts = path.split("/")
    return ["/".join(parts[:end]) for end in range(2, len(parts))]


def outermost(paths: list[str]) -> list[str]:
    """Return those of `paths` that exist and lie within no other."""
    kept: list[str] = []
    for path in sorted(set(paths)):
        if os.path.exists(path) and not any(_is_within(path, outer) for outer in kept):
            kept.append(path)
    return kept


@cache  # for the wardens forked from this one: about 5% of the time to open a workspace
def _beneath_scratch(*readable: str) -> tuple[list[str], dict[str, str]]:
    """Return the readable paths and links that mounting the scratch space would hide."""
    targets, links = resolved(list(readable))
    return [*filter(_is_covered, targets)], {at: to for at, to in links.items() if _is_covered(at)}


def _is_covered(path: str) -> bool:
    """Return whether mounting the scratch space hides `path`."""
    return any(_is_within(path, place) for place in (HOME, *_SCRATCH_AT.values()))


def _make_links(links: dict[str, str], root: str = "") -> None:
    for path, target in links.items():
        os.makedirs(os.path.dirname(root + path), exist_ok=True)
        os.symlink(target, root + path)


def _is_within(path: str, directory: str) -> bool:
    return path == directory or path.startswith(directory.rstrip("/") + "/")


def _resolve(path: str, links: dict[str, str]) -> str:
    """Return the real path, and add each symbolic link on the way to `links`."""
    real = "/"
    for part in filter(None, path.split("/")):
        real = os.path.normpath(os.path.join(real, part))
        if os.path.islink(real) and os.path.exists(real):
            links[real] = os.readlink(real)
            real = _resolve(os.path.join(os.path.dirname(real), links[real]), links)
    return real


def _bind(source: str, target: str) -> None:
    """Bind-mount `source` on `target`, which is made if it is missing."""
    if os.path.isdir(source):
        os.makedirs(target, exist_ok=True)
    elif not os.path.exists(target):
        os.makedirs(os.path.dirname(target), exist_ok=True)
        os.mknod(target)
    _mount(source, target, flags=_BIND | _RECURSIVE)


def _add_mount_flags(path: str, flags: int) -> None:
    """Set `flags` on the mount at `path`, and on all the mounts beneath it."""
    # A remount would not reach those beneath. This call needs Linux 5.12.
    change = struct.pack("4Q", flags, 0, 0, 0)
    name = os.fsencode(path)
    kernel.call("mount_setattr", _AT_FDCWD, name, _AT_RECURSIVE, change, len(change), on=path)


def _mount(source: str, target: str, kind: str = "", flags: int = 0, options: str = "") -> None:
    names = os.fsencode(source), os.fsencode(target), kind.encode()
    kernel.call("mount", *names, flags, options.encode(), on=target)


def _unmount(target: str) -> None:
    kernel.call("umount2", os.fsencode(target), _DETACH, on=target)
