"""The journal: files of JSON lines, to which the service appends the record of every run.

A run only queues its record. `flush` writes the queue, a few times a second. Each file, a segment,
defines the shared parts that its runs refer to, so the oldest can be deleted and the rest read.
"""

import asyncio
import json
import logging
import os
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import astuple, dataclass
from pathlib import Path

from . import embedded_runs
from .records import Execution, Gap, SharedPart

log = logging.getLogger(__name__)

DAY_S = 86_400
_SEGMENT_BYTES = 2 << 20
_MOST_UNWRITTEN_BYTES = 4 << 20
_MOST_GAPS = 100
# Deleting a segment has the index built again, so it is done seldom, and to several at once.
_OVERDUE = 1.1
_SHRINK_TO = 0.75
# This file is there only while no service has the journal. It can be deleted even on a full disk.
_CLOSED = "closed"
_COVERAGE = "coverage.json"
_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


@dataclass(slots=True)
class Segment:
    """One file of the journal, which is named for the microsecond at which it was begun."""

    path: Path
    size: int
    written_at: float

    @property
    def begun_at(self) -> float:
        """The Unix time of its first line."""
        return int(self.path.stem) / 1e6


class Journal:
    """The service's end of the history: recording runs, deleting old ones, and knowing the gaps.

    With `inherited`, another service's history is read as the start of this one. All that is
    added to that history is a note of when this one had runs, which it then lists as a gap.
    `had_runs` says that the state directory was used before any history was kept.
    """

    def __init__(
        self,
        directory: Path,
        days: float = 90,
        most_bytes: int = 10 << 30,
        inherited: Path | None = None,
        had_runs: bool = False,
    ) -> None:
        self.directory = directory
        self.inherited = inherited
        self.under_way: dict[str, Execution] = {}
        self.unwritten = bytearray()
        """Lines that the disk has refused, which are tried again at each flush."""
        self.failure = ""
        """Why it refused them."""
        self.written_bytes = 0
        """Since the service started."""
        self._kept_s = days * DAY_S
        self._most_bytes = most_bytes
        self._queued: list[Execution] = []
        self._just_started: dict[str, Execution] = {}
        self._defined: set[str] = set()
        self._open: Segment | None = None
        self._unsynced: set[Path] = set()
        self.written_at = time.time()
        """When the disk last took any."""
        existing = inherited or directory
        self.segments = _segments_in(existing)
        self._begun_at, self._gaps = self._read_coverage(existing)
        self._is_coverage_saved = False
        if had_runs:
            self.add_gap(0, time.time(), "no history was kept then")
        elif (existing / _COVERAGE).exists() and not (existing / _CLOSED).exists():
            last = max((each.written_at for each in self.segments), default=self._begun_at)
            self.add_gap(last, time.time(), "the service was not shut down, or could not write")
        with suppress(OSError):  # the first write tries again, and reports it
            (directory / _CLOSED).unlink(missing_ok=True)
            self._save_coverage()

    def started(self, execution: Execution) -> None:
        """Note a run that is under way. Its start is written only if it outlasts the next flush."""
        self.under_way[execution.id] = self._just_started[execution.id] = execution
        if self.inherited:
            embedded_runs.note(self.inherited)

    def ended(self, execution: Execution) -> None:
        """Queue the record of a run that has ended. It must not be changed afterwards."""
        self.under_way.pop(execution.id, None)
        self._just_started.pop(execution.id, None)
        self._queued.append(execution)

    def flush(self, also: Iterable[SharedPart] = ()) -> None:
        """Write what is queued, and define `also`. If the disk refuses, keep it for next time."""
        executions = [*self._queued, *self._just_started.values()]
        self._queued.clear()
        self._just_started.clear()
        if executions and self._open and not self.unwritten and self._is_finished(self._open):
            self._leave_segment()
        lines = self._definitions(also)
        for execution in executions:
            lines += self._definitions(execution.parts)
            lines.append(_encode(execution.line()))
        if lines:
            self.unwritten += "\n".join([*lines, ""]).encode()
        if self.unwritten:
            self._write()

    async def write_queued(self) -> None:
        """Flush, as a chore. It is apart from `sync`, so that a slow disk does not delay it."""
        self.flush()

    async def sync(self) -> None:
        """Have the disk keep what has been written, even through a loss of power."""
        if paths := self._unsynced:
            self._unsynced = set()
            await asyncio.to_thread(_sync, paths)

    def close(self) -> None:
        """Write and sync all that is left, and mark the journal as closed in good order."""
        self.flush()
        _sync(self._unsynced)
        if not self.unwritten:
            with suppress(OSError):
                self._save_coverage()
                (self.directory / _CLOSED).touch()

    @property
    def size(self) -> int:
        """The bytes in all segments."""
        return sum(segment.size for segment in self.segments)

    def gaps(self) -> list[Gap]:
        """Return the spans from which runs are missing, or may be, oldest first."""
        noted = embedded_runs.gaps(self.inherited or self.directory)
        return sorted([*self._gaps, *noted], key=lambda gap: gap.end)

    def complete_since(self, gaps: Iterable[Gap]) -> float:
        """Return the Unix time since which every run is on record, given these gaps."""
        return max([self._begun_at, *(gap.end for gap in gaps)])

    def add_gap(self, start: float, end: float, reason: str) -> None:
        """Record that runs may be missing. It joins a gap with the same start and reason."""
        same = [gap for gap in self._gaps if (gap.start, gap.reason) == (start, reason)]
        if any(gap.end >= end for gap in same):
            return
        self._gaps = sorted((gap for gap in self._gaps if gap not in same), key=lambda gap: gap.end)
        if len(self._gaps) >= _MOST_GAPS:
            first, second = self._gaps[:2]
            self._gaps[:2] = [Gap(min(first.start, second.start), second.end, second.reason)]
        self._gaps.append(Gap(start, end, reason))
        self._is_coverage_saved = False

    def expire(self, now: float, index_bytes: int = 0) -> None:
        """Delete the oldest segments, if they are too old or the history is too large."""
        count = 0
        if self.segments and self.segments[0].written_at < now - self._kept_s * _OVERDUE:
            count = sum(each.written_at < now - self._kept_s for each in self.segments)
        size = self.size
        if size + index_bytes > self._most_bytes:
            allowed = size * _SHRINK_TO * self._most_bytes / (size + index_bytes)
            while sum(each.size for each in self.segments[count:]) > allowed:
                count += 1
        if not count:
            return
        self.flush()
        expired = self.segments[:count]
        if self._open in expired:
            if self.unwritten:  # its lines may refer to parts that this segment defines
                return
            self._leave_segment()
        end = max(each.written_at for each in expired)
        self._gaps = [gap for gap in self._gaps if gap.end > end]
        self.add_gap(0, end, "they have expired")
        embedded_runs.expire(self.directory, before=end)
        with suppress(OSError):  # on a full disk, the next write saves it in the room that is freed
            self._save_coverage()
        del self.segments[:count]
        for segment in expired:
            if segment.path.is_relative_to(self.directory):
                segment.path.unlink(missing_ok=True)
        with suppress(OSError):
            self._save_coverage()

    def _definitions(self, parts: Iterable[SharedPart]) -> list[str]:
        """Return the lines for those of these parts that the segment does not define yet."""
        lines = []
        for part in parts:
            if part.key not in self._defined:
                self._defined.add(part.key)
                lines.append(_encode(part.line()))
        return lines

    def _is_finished(self, segment: Segment) -> bool:
        """Return whether a segment is as large, or spans as long, as one may."""
        is_full = segment.size >= min(_SEGMENT_BYTES, self._most_bytes // 128)
        return is_full or time.time() - segment.begun_at > min(DAY_S, self._kept_s / 16)

    def _leave_segment(self) -> None:
        self._open = None
        self._defined.clear()

    def _write(self) -> None:
        """Append the unwritten lines. If too many have been refused, drop them as a gap."""
        try:
            self._save_coverage()
            self._append(self._open or self._begin_segment())
        except OSError as cause:
            if not self.failure:
                log.error("the history cannot be written to %s: %s", self.directory, cause)
            self.failure = cause.strerror or str(cause)
            if len(self.unwritten) > _MOST_UNWRITTEN_BYTES:
                self.add_gap(self.written_at, time.time(), f"writing failed: {self.failure}")
                self.unwritten.clear()
                self._defined.clear()
        else:
            self.failure = ""

    def _append(self, segment: Segment) -> None:
        """Write the unwritten lines at the end of a segment: all of them, or none."""
        with open(segment.path, "r+b", buffering=0) as file:
            try:
                file.seek(segment.size)
                done = 0
                while done < len(self.unwritten):
                    done += file.write(self.unwritten[done:])
            except OSError:
                file.truncate(segment.size)
                raise
        segment.size += done
        segment.written_at = self.written_at = time.time()
        self.written_bytes += done
        self._unsynced.add(segment.path)
        self.unwritten.clear()

    def _begin_segment(self) -> Segment:
        """Make an empty segment, whose name sorts last even if the clock has been set back."""
        number = max([time.time_ns() // 1000, *(int(s.path.stem) + 1 for s in self.segments[-1:])])
        path = self.directory / "journal" / f"{number:018}.jsonl"
        path.parent.mkdir(exist_ok=True)
        path.touch(0o600)
        self._unsynced |= {path.parent, self.directory}
        self._open = Segment(path, 0, time.time())
        self.segments.append(self._open)
        return self._open

    def _read_coverage(self, directory: Path) -> tuple[float, list[Gap]]:
        """Return when the history began, and its gaps."""
        try:
            saved = json.loads((directory / _COVERAGE).read_bytes())
            return float(saved["begun_at"]), [Gap(*gap) for gap in saved["gaps"]]
        except (OSError, ValueError, KeyError, TypeError):
            now = time.time()
            return now, [Gap(0, now, "the list of gaps was lost")] if self.segments else []

    def _save_coverage(self) -> None:
        if self._is_coverage_saved:
            return
        self.directory.mkdir(0o700, parents=True, exist_ok=True)
        saved = {"begun_at": self._begun_at, "gaps": list(map(astuple, self._gaps))}
        replace_file(self.directory / _COVERAGE, json.dumps(saved))
        self._is_coverage_saved = True


def replace_file(path: Path, text: str) -> None:
    """Write a file so that a crash leaves either the old content or the new."""
    draft = path.with_suffix(".draft")
    with open(draft, "w") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)


def _segments_in(directory: Path) -> list[Segment]:
    segments = []
    for path in sorted(directory.glob(f"journal/{'[0-9]' * 18}.jsonl")):
        with suppress(FileNotFoundError):
            status = path.stat()
            segments.append(Segment(path, status.st_size, status.st_mtime))
    return segments


def _sync(paths: Iterable[Path]) -> None:
    for path in paths:
        with suppress(OSError):  # it has expired, or the disk is failing, which a write reports
            descriptor = os.open(path, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)
