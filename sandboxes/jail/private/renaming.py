"""Lets Python rename a directory that lies in a layer of an overlay.

An overlay that an ordinary user has mounted refuses that, with EXDEV. It does rename files, and
directories that are new, so the directory is first made anew where it is.
"""

from __future__ import annotations

import errno
import os
import stat
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

from ...guest.system import folders

_rename = os.rename


def rename(function: Callable[..., None], /, *args: Any, **keywords: Any) -> None:
    """Call `os.rename` or `os.replace`, and again if the source first has to be made anew."""
    try:
        return function(*args, **keywords)
    except OSError as error:
        source = args[0] if args else keywords["src"]
        if error.errno != errno.EXDEV or not _make_anew(source, keywords.get("src_dir_fd")):
            raise
    return function(*args, **keywords)


def _make_anew(path: Any, start: int | None) -> bool:
    """Replace a directory with a new one that has its entries. False if it is not a directory."""
    above, name = os.path.split(os.fsdecode(path).rstrip("/"))
    with ExitStack() as stack:
        stack.callback(os.close, parent := os.open(above or ".", os.O_RDONLY, dir_fd=start))
        if not stat.S_ISDIR(os.lstat(name, dir_fd=parent).st_mode):
            return False
        with suppress(FileNotFoundError):
            stack.callback(os.chdir, os.getcwd())  # which may be among those that are replaced
        _rebuild(name, parent)
    return True


def _rebuild(name: str, parent: int) -> None:
    """Move a directory's entries into a new one, which takes its name. A failure moves all back."""
    status = os.lstat(name, dir_fd=parent)
    spare = f".{os.urandom(8).hex()}"
    with ExitStack() as opened, ExitStack() as undo:
        opened.callback(os.close, old := folders.enter(name, parent, 0o700))
        opened.callback(os.close, new := folders.make(spare, parent))
        undo.callback(os.rmdir, spare, dir_fd=parent)
        for entry in os.listdir(old):
            if stat.S_ISDIR(os.lstat(entry, dir_fd=old).st_mode):
                _rebuild(entry, old)
            _rename(entry, entry, src_dir_fd=old, dst_dir_fd=new)
            undo.callback(_rename, entry, entry, src_dir_fd=new, dst_dir_fd=old)
        _rename(spare, name, src_dir_fd=parent, dst_dir_fd=parent)
        undo.pop_all()
        os.utime(new, ns=(status.st_atime_ns, status.st_mtime_ns))
        os.fchmod(new, stat.S_IMODE(status.st_mode))
