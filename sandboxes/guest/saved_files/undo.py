"""Puts back the restored files that loading a workspace's variables has changed or removed.

Loading imports modules again, and one that writes a file on import would overwrite later contents.
"""

from __future__ import annotations

import os
import stat
from contextlib import suppress

from ..programs.package_merging import PACKAGES
from ..system import folders
from ..system.frames import Message
from .changes import LoggedFiles, Names
from .replay import Replay

# Loading merges the packages that pip has delivered, which is meant to last.
_PACKAGES = ("home", PACKAGES)


class Undo(Replay):
    """Applies a log a second time, but only to the entries that have changed since the first.

    The others must be left alone: rewriting a library that is loaded would crash its process. New
    entries stay, since a module may need what it has made.
    """

    def __init__(self, known: LoggedFiles) -> None:
        super().__init__(known.copy())  # so that the next scan sees every change since the first
        self._first = known
        self._written: set[Names] = set()  # with the directories above them
        self._moved: set[Names] = set()  # directories whose entries may be old, and yet others

    def _is_wanted(self, path: Names, record: Message) -> bool:
        if path[: len(_PACKAGES)] == _PACKAGES or not super()._is_wanted(path, record):
            return False
        above = [path[:length] for length in range(1, len(path))]
        try:
            with folders.opened(path[:-1], self._known.root) as folder:
                status = os.lstat(path[-1], dir_fd=folder)
        except FileNotFoundError:
            pass
        except NotADirectoryError:  # a later record put a file or a link in its directory's place
            return False
        else:
            if record["op"] == "folder" and stat.S_ISDIR(status.st_mode):
                if status.st_ino != self._first.folders.get(path):
                    self._moved.add(path)
                return True  # for its mode and time, and to remove what earlier records wrote
            if status.st_ctime_ns < self._first.since_ns and self._moved.isdisjoint(above):
                return False
        self._written.update([*above, path])
        return True

    def _may_remove(self, path: Names) -> bool:
        return path in self._written

    def _make_special(self, name: str, record: Message, folder: int) -> None:
        # An old link's target may be a directory by now. A later record then replaces the link.
        with suppress(PermissionError, NotADirectoryError):
            super()._make_special(name, record, folder)
