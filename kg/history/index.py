"""The index: an on-disk store with the journal's runs, and a copy of the rest of the graph."""

import json
import os
import shutil
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import asdict
from itertools import islice
from pathlib import Path

from pyoxigraph import Quad, RdfFormat, Store

from ..core.terms import HISTORY, literal, term
from .journal import replace_file
from .reader import Extent, Progress, Reader
from .statements import snapshot_node

# Raise it when the quads for a line of the journal change. Older indexes are then built again.
VERSION = 3
# A bulk load takes half the CPU time for each quad, and writes a dozen files however few there are.
_BULK_BYTES = 1 << 19
_BULK_QUADS = 5_000


class Index:
    """One index, in a folder. One that is missing, outdated or copied from elsewhere starts empty.

    A copy is not trusted, because one that was taken of a store in use can lack quads and open.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        saved = read_checked_state(folder)
        if saved is None:
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            saved = {"first": "", "declared": {}, "progress": {}}
        self.first: str = saved["first"]
        """The oldest segment that it has read."""
        self._declared: dict[str, str] = saved["declared"]
        self.reader = Reader(Progress(**saved["progress"]))
        self.store = Store(folder / "store")

    def has_expired_runs(self, extents: Sequence[Extent]) -> bool:
        """Return whether it has read a segment that has since been deleted."""
        return bool(self.first) and (not extents or self.first < Path(extents[0][0]).stem)

    def unread_bytes(self, extents: Sequence[Extent]) -> int:
        """Return how much of the journal it has yet to read."""
        return sum(end - start for _, start, end in self.reader.unread(extents))

    def advance(
        self, extents: Sequence[Extent], running: Collection[str], declared: Mapping[str, str]
    ) -> bool:
        """Read about one segment more. Return whether the whole journal has now been read."""
        self._follow(declared)
        unread = self.reader.unread(extents)
        texts: list[str] = []
        while unread and sum(map(len, texts)) < 16 * _BULK_BYTES:
            path, start, end = unread.pop(0)
            self.first = self.first or path.stem
            texts.append(self.reader.read(path, start, end, declared))
        if not unread:
            texts.append(self.reader.interrupted(running, declared))
        text = "".join(texts)
        if len(text) > _BULK_BYTES:
            self.store.bulk_load(text, RdfFormat.N_QUADS, lenient=True)
        elif text:
            self.store.load(text, RdfFormat.N_QUADS)
        if text:
            self.save()
        return not unread

    def live_quads(self) -> Iterator[Quad]:
        """Yield its copy of all graphs but the history."""
        for graph in list(self.store.named_graphs()):
            if graph != HISTORY:
                yield from self.store.quads_for_pattern(None, None, None, graph)

    def set_live_quads(self, quads: set[Quad]) -> None:
        """Make these its copy of all graphs but the history, writing only what differs."""
        old = set(self.live_quads())
        for quad in old - quads:
            self.store.remove(quad)
        if len(new := quads - old) > _BULK_QUADS:
            self.store.bulk_extend(new)
        else:
            self.store.extend(new)

    def size(self) -> int:
        """Return the bytes that it takes on disk."""
        total = 0
        for entry in os.scandir(self.folder / "store"):
            try:
                total += entry.stat().st_size
            except FileNotFoundError:  # a compaction has replaced it
                continue
        return total

    def save(self) -> None:
        """Record how far it has read, once the disk has the quads."""
        self.store.flush()
        state = {
            "first": self.first,
            "declared": self._declared,
            "progress": asdict(self.reader.progress),
        }
        write_state(self.folder, state)

    def _follow(self, declared: Mapping[str, str]) -> None:
        """Point each run's prov:used to the IRI that its snapshot has now.

        An edit can give a declared snapshot's IRI to one with other packages, which the old runs
        must not seem to have used.
        """
        ids = {*declared, *self._declared}
        moved = [id for id in ids if declared.get(id) != self._declared.get(id)]
        if not moved:
            return
        self._declared |= dict.fromkeys(moved, "")  # so that after a crash, it is done again
        self.save()
        used = term("prov:used")
        for id in moved:
            runs = self.store.quads_for_pattern(None, term(":snapshotId"), literal(id), HISTORY)
            snapshot = snapshot_node(id, declared)
            while subjects := [quad.subject for quad in islice(runs, _BULK_QUADS)]:
                for run in subjects:
                    for quad in list(self.store.quads_for_pattern(run, used, None, HISTORY)):
                        self.store.remove(quad)
                self.store.extend(Quad(run, used, snapshot, HISTORY) for run in subjects)
        self._declared = dict(declared)
        self.save()


def read_checked_state(folder: Path) -> dict | None:
    """Return what an index saved of itself, or None unless this release saved it in this folder."""
    try:
        saved = json.loads((folder / "state.json").read_bytes())
        return saved if saved["identity"] == _identity(folder) else None
    except (OSError, ValueError, KeyError, TypeError):
        return None


def write_state(folder: Path, state: dict) -> None:
    """Save an index's state, marked as belonging to this folder."""
    replace_file(folder / "state.json", json.dumps(state | {"identity": _identity(folder)}))


def _identity(folder: Path) -> list[int]:
    """Return numbers that differ for a copy. The store writes IDENTITY once, when it is made."""
    status = (folder / "store" / "IDENTITY").stat()
    return [VERSION, status.st_ino, status.st_ctime_ns]
