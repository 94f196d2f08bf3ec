"""A service's run-time directory. Its lock tells a live service's from a dead one's."""

from __future__ import annotations

import fcntl
import os
import re
import tempfile
from contextlib import suppress
from pathlib import Path

from ..guest.system import folders
from ..jail import cgroups
from ..protocol import SetupError

_NAME = re.compile(r"warmgraph-[0-9a-f]{8}")
# Lists the directories in which the service makes control groups, named like its directory.
_LOCK = "warmgraph.lock"


class Scratch:
    """A temporary directory for guests' files, locked for as long as this service lives."""

    def __init__(self) -> None:
        draft = None
        try:
            # Locked before it has its name, so that no sweep can find it unowned.
            draft = Path(tempfile.mkdtemp(prefix="warmgraph.")).resolve()
            self._lock = os.open(draft / _LOCK, os.O_WRONLY | os.O_CREAT, 0o600)
            fcntl.flock(self._lock, fcntl.LOCK_EX)
            os.write(self._lock, "\n".join(set(cgroups.own_directories().values())).encode())
            self.path = draft.rename(draft.with_name(f"warmgraph-{os.urandom(4).hex()}"))
        except OSError as cause:
            if draft:
                _remove(draft)
            raise SetupError(
                f"Cannot make a directory for guests' files: {cause}.",
                "Free some space, or set TMPDIR to another place.",
            ) from None

    def close(self) -> None:
        """Remove the directory and release its lock."""
        _remove(self.path)
        os.close(self._lock)

    def sweep(self) -> list[Path]:
        """Remove and return the scratch directories that killed services left beside this one."""
        removed = []
        for path in self.path.parent.iterdir():
            if not _NAME.fullmatch(path.name):
                continue
            with suppress(OSError):
                if path.lstat().st_uid == os.geteuid() and not path.is_symlink():
                    with open(path / _LOCK) as lock:
                        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                        _remove(path)
                    removed.append(path)
        return removed


def _remove(path: Path) -> None:
    """Remove a scratch directory, and the control groups that are named after it."""
    with suppress(OSError):
        for hierarchy in (path / _LOCK).read_text().splitlines():
            for group in Path(hierarchy).glob(f"{path.name}-*"):
                cgroups.remove(str(group))
    with suppress(OSError):
        folders.remove_path(str(path))
