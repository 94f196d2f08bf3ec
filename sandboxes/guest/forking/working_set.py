"""Takes a run's page faults ahead of it, in a child that is waiting anyway.

Most of a small snippet's time goes on copying the parent's pages that it writes, and on mapping
those of libraries that it reads. A warden notes where its guests did that, and has the next one do
it before it is ready. Only addresses are learnt, from /proc/PID/pagemap, and never any content.

This halves the latency of a small pandas snippet, and takes a quarter off that of `print(1)`.
"""

from __future__ import annotations

import os
import re
import struct
from collections import deque
from contextlib import suppress
from mmap import PAGESIZE

from ..system import procfs
from . import pages

Spans = list[tuple[int, int]]

# A guest that has touched its pages ahead shows nothing new, so every so often one does not.
_SAMPLE_EVERY, _SAMPLES_KEPT = 48, 3
_MOST_COPIED, _MOST_MAPPED, _MOST_SPANS = 16 << 20, 64 << 20, 4000
_LARGEST_MAPPING, _MOST_SCANNED = 256 << 20, 2 << 30
_POPULATE_READ, _POPULATE_WRITE = 22, 23
_SPAN = struct.Struct("QQi")
_COPIED, _MAPPED = (re.compile(b"[%b]+" % states) for states in (pages.OWN, pages.OF_A_FILE))
_CORES = os.cpu_count() or 1
_CAN_POPULATE = pages.advise(0, 0, _POPULATE_WRITE) == 0  # from Linux 5.14


class WorkingSet:
    """The pages that one warden's recent runs have copied or mapped."""

    def __init__(self) -> None:
        self._samples: deque[tuple[Spans, Spans]] = deque(maxlen=_SAMPLES_KEPT)
        self._plan = b""
        self._copied_bytes = 0
        self._until_sample = 1  # a warden that serves only once has no use for one
        self._mappings: list[tuple[int, int, bool]] = []

    def next_plan(self) -> tuple[bytes, int]:
        """Return the next child's plan for `touch`, which may be empty, and its cost in bytes."""
        is_wanted = self._plan and self._until_sample > 0 and _has_idle_core()
        return (self._plan, self._copied_bytes) if is_wanted else (b"", 0)

    def arrived(self, pid: int) -> None:
        """Record a new child's mappings, which are its parent's, if its run is to be sampled."""
        self._mappings = []
        if self._until_sample <= 0 and _CAN_POPULATE and _has_idle_core():
            with suppress(OSError, ValueError):
                self._mappings = _mappings(pid)

    def note(self, pid: int) -> None:
        """Count a run that has answered and, if it is sampled, make a new plan from its pages."""
        self._until_sample -= 1
        if not self._mappings:
            return
        self._until_sample = _SAMPLE_EVERY
        with suppress(OSError, ValueError):
            self._samples.append(_sample(pid, self._mappings))
            copied_samples, mapped_samples = zip(*self._samples, strict=True)
            copied = _within(_merged(copied_samples), _MOST_COPIED)
            mapped = _within(_merged(mapped_samples), _MOST_MAPPED)
            self._copied_bytes = sum(end - start for start, end in copied)
            self._plan = b"".join(
                _SPAN.pack(start, end - start, advice)
                for spans, advice in ((copied, _POPULATE_WRITE), (mapped, _POPULATE_READ))
                for start, end in spans[:_MOST_SPANS]
            )


def touch(plan: bytes) -> None:
    """Take the page faults that `plan` lists, in this process. No content changes."""
    for span in _SPAN.iter_unpack(plan):
        pages.advise(*span)


def _has_idle_core() -> bool:
    """Return whether no more tasks are runnable than there are cores."""
    with suppress(IndexError, ValueError):
        return int(procfs.read("/proc/loadavg").split()[3].partition(b"/")[0]) <= _CORES
    return False


def _mappings(pid: int) -> list[tuple[int, int, bool]]:
    """Return the start and end of each mapping worth scanning, and whether it is writable."""
    found = []
    room = _MOST_SCANNED
    for start, end, permissions in pages.mappings(pid):
        if permissions[:1] == b"r" and end - start <= min(_LARGEST_MAPPING, room):
            room -= end - start
            found.append((start, end, b"w" in permissions))
    return found


def _sample(pid: int, mappings: list[tuple[int, int, bool]]) -> tuple[Spans, Spans]:
    """Return the pages that a process has copied, and those of files that it has mapped."""
    copied: Spans = []
    mapped: Spans = []
    with open(f"/proc/{pid}/pagemap", "rb", 0) as table:
        for start, end, is_writable in mappings:
            states = pages.states(table.fileno(), start, end)
            if is_writable:
                copied += _spans_matching(_COPIED, states, start)
            mapped += _spans_matching(_MAPPED, states, start)
    return copied, mapped


def _spans_matching(pattern: re.Pattern[bytes], states: bytes, start: int) -> Spans:
    """Return the addresses of the runs of pages, from `start` on, whose states match."""
    runs = pattern.finditer(states)
    return [(start + run.start() * PAGESIZE, start + run.end() * PAGESIZE) for run in runs]


def _merged(samples: tuple[Spans, ...]) -> Spans:
    """Return the union of the samples, as sorted spans that do not overlap."""
    merged: Spans = []
    for start, end in sorted(span for spans in samples for span in spans):
        if merged and start <= merged[-1][1]:
            merged[-1] = merged[-1][0], max(end, merged[-1][1])
        else:
            merged.append((start, end))
    return merged


def _within(spans: Spans, room: int) -> Spans:
    """Return the shortest spans that fit in `room` bytes. A long one is one run's own data."""
    kept = []
    for start, end in sorted(spans, key=lambda span: span[1] - span[0]):
        room -= end - start
        if room < 0:
            break
        kept.append((start, end))
    return sorted(kept)
