"""Sends back the files that a run asked for. Only regular files are read, and only up to a cap."""

from __future__ import annotations

import os
import stat
from fnmatch import fnmatchcase

from ..system import folders
from ..system.frames import CHUNK, MAIN
from ..system.sockets import Wire

NOT_A_FILE = "it is a link, a directory or a device, and only regular files are returned"
_MOST_FILES = 10_000
_MOST_REASONS = 100


def matches(pattern: list[str], parts: tuple[str, ...]) -> bool:
    """Return whether a path fits a glob. `*` stays within a name, and `**` spans any number."""
    reached = {0}
    for piece in pattern:
        if piece == "**":
            reached = set(range(min(reached), len(parts) + 1))
        else:
            reached = {n + 1 for n in reached if n < len(parts) and fnmatchcase(parts[n], piece)}
        if not reached:
            return False
    return len(parts) in reached


def send_files(work: int, globs: list[str], budget: int, link: Wire) -> dict[str, str]:
    """Send the files that match, up to `budget` bytes. Returns those left out, with the reasons."""
    patterns = [glob.split("/") for glob in globs]
    omitted: dict[str, str] = {}
    sent = 0
    for parts, folder, status in folders.walk(work):
        path = "/".join(parts)
        if (path == MAIN or stat.S_ISDIR(status.st_mode)) and path not in globs:
            continue
        if not any(matches(pattern, parts) for pattern in patterns):
            continue
        if not stat.S_ISREG(status.st_mode):
            if len(omitted) < _MOST_REASONS // 2:  # many links must not keep files from being sent
                omitted[path] = NOT_A_FILE
        elif sent == _MOST_FILES:
            omitted[path] = f"at most {_MOST_FILES} files are returned"
        elif status.st_size > budget:
            omitted[path] = f"it has {status.st_size} bytes, and there was room for {budget}"
        else:
            try:
                fd = folders.open_regular(parts[-1], folder)
            except OSError as cause:
                omitted[path] = f"it could not be read: {cause.strerror}"
            else:
                _send(fd, path, status.st_size, link)
                budget -= status.st_size
                sent += 1
        if len(omitted) == _MOST_REASONS:
            break
    return omitted


def _send(fd: int, path: str, size: int, link: Wire) -> None:
    """Send one open file in chunks, and close it."""
    try:
        for offset in range(0, size or 1, CHUNK):
            link.send({"op": "file", "path": path}, os.pread(fd, min(CHUNK, size - offset), offset))
    finally:
        os.close(fd)
