"""Snapshots on disk: a Turtle file for each one made at run time, and their files by content."""

import asyncio
import gc
import hashlib
import logging
from collections import Counter
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress

from ...kg import KnowledgeGraph
from ..schema.refusals import Refusal
from ..state import Files, NotSaved, State

log = logging.getLogger(__name__)


class Archive:
    """Reads and writes snapshots and their files in the state directory."""

    def __init__(self, state: State, graph: KnowledgeGraph) -> None:
        self._state, self._graph = state, graph
        self._in_use: Counter[str] = Counter()
        self._has_damage = False

    def load(self) -> None:
        """Load the stored snapshots into the graph, logging and leaving out damaged ones."""
        texts = {}
        for path in self._state.listing("snapshots"):
            with suppress(FileNotFoundError, IsADirectoryError):
                texts[str(path)] = path.read_bytes()
        # Each full collection would walk all that has been loaded so far, none of it garbage.
        gc.disable()
        try:
            damaged = self._graph.tree.load_snapshots(texts)
        finally:
            gc.enable()
        for file, fault in damaged.items():
            self._has_damage = True
            log.error("%s is damaged, and its snapshot is left out: %s", file, fault)
        # What a crash left between storing a snapshot's files and storing the snapshot.
        self.drop_unused([path.name for path in self._state.listing("files")])

    def save(self, texts: Mapping[str, str | None]) -> None:
        """Write or delete snapshots' files, given by id, or raise NotSaved.

        No thread is used, so that changes reach the disk in order.
        """
        self._state.commit(_as_files(texts))

    def save_or_defer(self, texts: Mapping[str, str | None]) -> bool:
        """Save snapshots' files now, or else as soon as can be. Return whether it was now."""
        return self._state.commit_or_defer(_as_files(texts))

    def is_saved(self, id: str) -> bool:
        """Return whether no change to a snapshot is waiting to be saved."""
        return _file_of(id) not in self._state.unsaved()

    def path_of(self, digest: str, name: str) -> str:
        """Return the path of the stored file with this digest. `name` is for the refusal."""
        if found := self._state.find(f"files/{digest}"):
            return str(found)
        raise Refusal(
            "snapshot_file_missing",
            f"The content of the snapshot's file {name!r} is not in the state directory.",
            f"Copy files/{digest} from the service that made it, or make the snapshot again.",
        )

    @asynccontextmanager
    async def holding(self, files: Mapping[str, bytes]) -> AsyncIterator[dict[str, str]]:
        """Store files, and yield their digests. They stay only if a snapshot then has them."""
        digests = await asyncio.to_thread(_digests, files) if files else {}
        self._in_use.update(digests.values())
        try:
            for path, digest in digests.items():
                if not self._state.find(f"files/{digest}"):
                    await asyncio.to_thread(self._state.write, f"files/{digest}", files[path])
            yield digests
        finally:
            self._in_use -= Counter(digests.values())
            self.drop_unused(list(digests.values()))

    def drop_unused(self, digests: list[str]) -> None:
        """Delete those of these stored files that no snapshot has."""
        if digests and not self._has_damage:  # a damaged snapshot may yet be repaired
            used = {digest for each in self._graph.snapshots() for _, digest in each.recipe.files}
            for digest in set(digests) - used - self._in_use.keys():
                with suppress(NotSaved):  # the next start deletes it
                    self._state.delete(f"files/{digest}")


def _digests(files: Mapping[str, bytes]) -> dict[str, str]:
    return {path: hashlib.sha256(data).hexdigest() for path, data in files.items()}


def _file_of(id: str) -> str:
    return f"snapshots/{id}.ttl"


def _as_files(texts: Mapping[str, str | None]) -> Files:
    return {_file_of(id): None if text is None else text.encode() for id, text in texts.items()}
