"""Takes a run's page faults ahead of it, in a child that is waiting anyway.

Most of a small snippet's time goes on copying the parent's pages that it writes, and on mapping
those of libraries that it reads. A warden notes where its guests did that, and has the next one do
it before it is ready. Only addresses are learnt, from /proc/PID/pagemap, and never any content.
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
    """One warden's, of the runs on its parent."""

    def __init__(self) -> None:
        self._samples: deque[tuple[Spans, Spans]] = deque(maxlen=_SAMPLES_KEPT)
        self._plan, self._copied_bytes = b"", 0
        self._until_sample = 1  # a warden that serves only once has no use for one
        self._mappings: list[tuple[int, int, bool]] = []

    def next_plan(self) -> tuple[bytes, int]:
        """For `touch` in the next guest, and how much memory that will take. It may be empty."""
        is_wanted = self._plan and self._until_sample > 0 and _has_idle_core()
        return (self._plan, self._copied_bytes) if is_wanted else (b"", 0)

    def arrived(self, pid: int) -> None:
        """What it has mapped now is its parent's. What its run maps, no other child will have."""
        self._mappings = []
        if self._until_sample <= 0 and _CAN_POPULATE and _has_idle_core():
            with suppress(OSError, ValueError):
                self._mappings = _mappings(pid)

    def note(self, pid: int) -> None:
        """Of a guest whose answer has been sent, and which has yet to be ended."""
        self._until_sample -= 1
        if not self._mappings:
            return
        self._until_sample = _SAMPLE_EVERY
        with suppress(OSError, ValueError):
            self._samples.append(_sample(pid, self._mappings))
            copied, mapped = (_merged(kind) for kind in zip(*self._samples, strict=True))
            copied, mapped = _within(copied, _MOST_COPIED), _within(mapped, _MOST_MAPPED)
            self._copied_bytes = sum(end - start for start, end in copied)
            self._plan = b"".join(
                _SPAN.pack(start, end - start, advice)
                for spans, advice in ((copied, _POPULATE_WRITE), (mapped, _POPULATE_READ))
                for start, end in spans[:_MOST_SPANS]
            )


def touch(plan: bytes) -> None:
    """It changes no byte."""
    for span in _SPAN.iter_unpack(plan):
        pages.advise(*span)


def _has_idle_core() -> bool:
    with suppress(IndexError, ValueError):
        return int(procfs.read("/proc/loadavg").split()[3].partition(b"/")[0]) <= _CORES
    return False


def _mappings(pid: int) -> list[tuple[int, int, bool]]:
    """Each one's start and end, and whether it can be written."""
    found, room = [], _MOST_SCANNED
    for start, end, rights in pages.mappings(pid):
        if rights[:1] == b"r" and end - start <= min(_LARGEST_MAPPING, room):
            room -= end - start
            found.append((start, end, b"w" in rights))
    return found


def _sample(pid: int, mappings: list[tuple[int, int, bool]]) -> tuple[Spans, Spans]:
    copied: Spans = []
    mapped: Spans = []
    with open(f"/proc/{pid}/pagemap", "rb", 0) as table:
        for start, end, is_writable in mappings:
            states = pages.states(table.fileno(), start, end)
            for spans, kind in ((copied, _COPIED), (mapped, _MAPPED))[not is_writable :]:
                spans += [
                    (start + run.start() * PAGESIZE, start + run.end() * PAGESIZE)
                    for run in kind.finditer(states)
                ]
    return copied, mapped


def _merged(samples: tuple[Spans, ...]) -> Spans:
    merged: Spans = []
    for start, end in sorted(span for spans in samples for span in spans):
        if merged and start <= merged[-1][1]:
            merged[-1] = merged[-1][0], max(end, merged[-1][1])
        else:
            merged.append((start, end))
    return merged


def _within(spans: Spans, room: int) -> Spans:
    """The short ones first. A long one is a run's own data, and tells nothing of the next."""
    kept = []
    for start, end in sorted(spans, key=lambda span: span[1] - span[0]):
        if (room := room - (end - start)) < 0:
            break
        kept.append((start, end))
    return sorted(kept)
