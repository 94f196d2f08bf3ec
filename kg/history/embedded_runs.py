"""Notes of when embedded services ran code, whose records end with them.

A note is an empty file in the history's directory. Its name has an hour, and its time of change is
the start of that hour's latest run. So any number of services can write notes, with no lock.
"""

import os
import time
from contextlib import suppress
from pathlib import Path

from .records import Gap

_PREFIX = "embedded-"
_HOUR_S = 3600
_REASON = "an embedded service made runs then, and keeps no record"


def note(directory: Path) -> None:
    """Note that a run has just started, if the directory exists and can be written."""
    now = time.time()
    path = directory / f"{_PREFIX}{int(now // _HOUR_S)}"
    with suppress(OSError):
        path.touch(0o600)
        os.utime(path, (now, now))  # the file system's own clock lags


def gaps(directory: Path) -> list[Gap]:
    """Return the spans in which such runs started, oldest first. Adjacent hours are joined."""
    found: list[Gap] = []
    for start, path in _notes(directory):
        with suppress(OSError):  # it has just expired
            end = min(max(path.stat().st_mtime, start), start + _HOUR_S)
            if found and found[-1].end >= start - _HOUR_S:
                start = found.pop().start
            found.append(Gap(start, end, _REASON))
    return found


def expire(directory: Path, before: float) -> None:
    """Delete the notes of the hours that ended before this Unix time."""
    for start, path in _notes(directory):
        if start + _HOUR_S < before:
            with suppress(OSError):
                path.unlink()


def _notes(directory: Path) -> list[tuple[int, Path]]:
    """Return each note's path, after the Unix time at which its hour began, oldest first."""
    hours = {path.name.removeprefix(_PREFIX): path for path in directory.glob(f"{_PREFIX}*")}
    return sorted((int(hour) * _HOUR_S, path) for hour, path in hours.items() if hour.isdecimal())
