"""The file system as a guest in namespaces sees it: read-only, but for its scratch space."""

from __future__ import annotations

import os
import struct

from . import kernel
from .namespaces import GUEST_ID, HOSTNAME
from .plan import PRIVATE_PATHS

HOME = "/sandbox"
DEVICES = ("/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom")
TERMINALS = "/dev/pts"
OWN_TERMINAL = "/dev/tty"  # whichever controls the process that opens it: at first, none
# What guests may read of /proc, besides their own processes.
PROC_FILES = ("cpuinfo", "meminfo", "stat", "loadavg", "uptime", "version", "vmstat", "filesystems")

_PROC_LINKS = ("self", "thread-self", "mounts", "net")
_LINKS = {
    "/dev/fd": "/proc/self/fd",
    "/dev/stdin": "/proc/self/fd/0",
    "/dev/stdout": "/proc/self/fd/1",
    "/dev/stderr": "/proc/self/fd/2",
    "/dev/ptmx": "pts/ptmx",
}
_WRITTEN = {
    "/etc/passwd": f"sandbox:x:{GUEST_ID}:{GUEST_ID}::{HOME}/home:/bin/sh\n",
    "/etc/group": f"sandbox:x:{GUEST_ID}:\n",
    "/etc/hosts": f"127.0.0.1 localhost {HOSTNAME}\n::1 ip6-localhost ip6-loopback\n",
    # With no name server to ask, the look-up of any other name fails at once.
    "/etc/nsswitch.conf": "passwd: files\ngroup: files\nhosts: files\n",
}
_EMPTY = "/var/empty"

RDONLY, NOSUID, NODEV, NOEXEC = 1, 2, 4, 8
REMOUNT, BIND, _MOVE, _RECURSIVE, _PRIVATE = 0x20, 0x1000, 0x2000, 0x4000, 0x40000
_DETACH = 2
_AT_FDCWD, _AT_RECURSIVE = -100, 0x8000


def build(root: str, readable: list[str]) -> None:
    """Make `root` this mount namespace's root, with nothing of the host but `readable` in it."""
    mount("none", "/", flags=_RECURSIVE | _PRIVATE)
    mount("tmpfs", root, "tmpfs", NOSUID | NODEV, "mode=755")
    targets, links = resolved(readable)
    places = private_paths(targets, links).values()
    for directory in (HOME, "/proc", "/etc", _EMPTY, TERMINALS, *places):
        os.makedirs(root + directory, exist_ok=True)
    for path, text in _WRITTEN.items():
        with open(root + path, "w") as file:
            file.write(text)
    make_links(links_outside(_LINKS | links, targets), root)
    for path in targets:
        bind(path, root + path)
        _add_mount_flags(root + path, NOSUID | NODEV)
    if "/etc" in targets:  # as a container image's is
        _cover_identity_files(root)
    for path in (*DEVICES, *filter(os.path.exists, [OWN_TERMINAL])):
        bind(path, root + path)
    _mount_proc(root + "/proc", root)
    _add_mount_flags(root, RDONLY)
    os.chdir(root)
    kernel.call("pivot_root", b".", b".", on=root)
    unmount(".")
    os.chdir("/")


def _cover_identity_files(root: str) -> None:
    """Mount the files that name the guest over those of an /etc that has been mounted."""
    for path, text in _WRITTEN.items():
        if os.path.isfile(root + path):
            with open(f"{root}{HOME}/{os.path.basename(path)}", "w") as file:
                file.write(text)
            bind(file.name, root + path)


def replace_proc() -> None:
    """Mount a nested cell's own /proc over its parent's. Call it before there is scratch space."""
    _mount_proc(HOME, "")
    unmount("/proc")
    mount(HOME, "/proc", flags=_MOVE)


def _mount_proc(proc: str, root: str) -> None:
    """Mount a /proc of this PID namespace alone, read-only since /proc/sys trusts a uid of 0.

    The kernel grants a new /proc only while an old one is still in sight.
    """
    mount("proc", proc, "proc", RDONLY | NOSUID | NODEV | NOEXEC, "hidepid=ptraceable")
    for entry in list(os.scandir(proc)):
        if not entry.name.isdigit() and entry.name not in PROC_FILES + _PROC_LINKS:
            cover = _EMPTY if entry.is_dir() else "/dev/null"
            mount(root + cover, entry.path, flags=BIND)


def private_paths(targets: list[str], links: dict[str, str]) -> dict[str, str]:
    """Return where to mount each scratch directory, given the real paths and links to be shown.

    What the operator shows at /mnt/data, or at a directory above it, keeps that place.
    """
    return {
        name: place
        for name, place in PRIVATE_PATHS.items()
        if name in ("tmp", "shm") or not any(is_within(place, each) for each in (*targets, *links))
    }


def resolved(paths: list[str]) -> tuple[list[str], dict[str, str]]:
    """Return the fewest real paths that hold `paths`, and the symbolic links that lead there."""
    links: dict[str, str] = {}
    return outermost([_resolve(path, links) for path in paths]), links


def links_outside(links: dict[str, str], targets: list[str]) -> dict[str, str]:
    """Return the links that have to be made, because mounting `targets` does not bring them."""
    return {
        path: to
        for path, to in links.items()
        if not any(is_within(path, each) or is_within(each, path) for each in targets)
    }


def folders_above(path: str) -> list[str]:
    """Return the directories above an absolute path, outermost first and without the root."""
    parts = path.split("/")
    return ["/".join(parts[:end]) for end in range(2, len(parts))]


def outermost(paths: list[str]) -> list[str]:
    """Return those of `paths` that exist and lie within no other."""
    kept: list[str] = []
    for path in sorted(set(paths)):
        if os.path.exists(path) and not any(is_within(path, outer) for outer in kept):
            kept.append(path)
    return kept


def make_links(links: dict[str, str], root: str = "") -> None:
    """Make symbolic links under `root`, and the directories above them."""
    for path, target in links.items():
        os.makedirs(os.path.dirname(root + path), exist_ok=True)
        os.symlink(target, root + path)


def is_within(path: str, directory: str) -> bool:
    """Return whether `path` is `directory`, or lies beneath it."""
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


def bind(source: str, target: str) -> None:
    """Bind-mount `source` on `target`, which is made if it is missing."""
    if os.path.isdir(source):
        os.makedirs(target, exist_ok=True)
    elif not os.path.exists(target):
        os.makedirs(os.path.dirname(target), exist_ok=True)
        os.mknod(target)
    mount(source, target, flags=BIND | _RECURSIVE)


def _add_mount_flags(path: str, flags: int) -> None:
    """Set `flags` on the mount at `path`, and on all the mounts beneath it."""
    # A remount would not reach those beneath. This call needs Linux 5.12.
    change = struct.pack("4Q", flags, 0, 0, 0)
    name = os.fsencode(path)
    kernel.call("mount_setattr", _AT_FDCWD, name, _AT_RECURSIVE, change, len(change), on=path)


def mount(source: str, target: str, kind: str = "", flags: int = 0, options: str = "") -> None:
    """Call mount(2)."""
    names = os.fsencode(source), os.fsencode(target), kind.encode()
    kernel.call("mount", *names, flags, options.encode(), on=target)


def unmount(target: str) -> None:
    """Detach the mount at `target`, with all that are beneath it."""
    kernel.call("umount2", os.fsencode(target), _DETACH, on=target)
