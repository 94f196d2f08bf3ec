"""Roots and templates on disk, shared by every service of this user. Each is a folder, by key.

A template's folder has its device `state`, the `pages` in which its RAM differs from its parent's,
and a manifest with their checksums and the edge to that parent. Only `root` is asynchronous.
"""

from __future__ import annotations

import asyncio
import hashlib
import json
import logging
import os
import shutil
import tempfile
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from ..guest.system.frames import Message
from . import ram

log = logging.getLogger(__name__)

_MANIFEST = "manifest.json"
_DRAFT = ".draft-"
_UNUSED_S = 7 * 86400
_DRAFT_S = 3600
MOST_BYTES = 4 << 30


@dataclass
class SavedMachine:
    """A template's data: its RAM, its devices' state, and its parent's warm-up report."""

    ram: IO[bytes]
    state: bytes
    warmed: Message
    key: str
    checksum: str = ""  # of the whole chain, once it is stored


class _Unusable(Exception):
    """A folder that is damaged or stale. The message says which, and how."""


class TemplateStore:
    """The cache of root images and templates. Whatever is damaged or stale is made again."""

    def __init__(self, folder: Path, scratch: Path) -> None:
        self._folder, self._scratch = folder, scratch
        self._own_root = ""

    async def root(
        self, key: str, build: Callable[[Path], Awaitable[None]]
    ) -> tuple[IO[bytes], str]:
        """Return the root image for `key`, built if need be, and a stamp of this build of it.

        The key is `SOURCE-CONTENT`. A new root replaces the older ones of the same source.
        """
        self._own_root = f"root-{key}"
        for _ in range(2):
            with _Reading(self._folder / f"root-{key}") as (folder, manifest):
                image = (folder / "image").open("rb")
                if _stamp(os.fstat(image.fileno())) != manifest["stamp"]:
                    image.close()
                    raise _Unusable("damaged: its image has changed since it was made")
                return image, f"{key} {manifest['stamp']}"
            for outdated in self._folder.glob(f"root-{key.partition('-')[0]}-*"):
                if outdated.name != self._own_root:
                    await asyncio.to_thread(shutil.rmtree, outdated, ignore_errors=True)
            with self._drafting(f"root-{key}") as (draft, manifest):
                await build(draft / "image")
                manifest["stamp"] = _stamp((draft / "image").stat())
            await asyncio.to_thread(self.sweep)
        raise OSError(f"what is written to {self._folder} does not stay there")

    def load(self, key: str, base: SavedMachine | None, size: int) -> SavedMachine | None:
        """Return a stored template with its RAM assembled, or None if it has to be built."""
        with _Reading(self._folder / key) as (folder, manifest):
            if (manifest["key"], manifest["parent"]) != (key, _parent_link(base)):
                raise _Unusable("stale: it was made for another machine, or from another parent")
            state = (folder / "state").read_bytes()
            warmed = manifest["warmed"]
            with (folder / "pages").open("rb") as pages:
                checksum = _checksum(hashlib.file_digest(pages, "sha256"), state, warmed, base)
                if checksum != manifest["checksum"]:
                    raise _Unusable("damaged: its checksum is wrong")
                pages.seek(0)
                file = ram.copy(base.ram, self._scratch) if base else ram.new(self._scratch, size)
                ram.apply(pages, file)
            return SavedMachine(file, state, warmed, key, checksum)
        return None

    def keep(self, saved: SavedMachine, base: SavedMachine | None) -> None:
        """Store a template as its difference from `base`. A failure is only logged."""
        try:
            with self._drafting(saved.key) as (draft, manifest):
                (draft / "state").write_bytes(saved.state)
                digest = hashlib.sha256()
                with (draft / "pages").open("wb") as pages:
                    for run in ram.difference(saved.ram, base and base.ram):
                        digest.update(run)
                        pages.write(run)
                saved.checksum = _checksum(digest, saved.state, saved.warmed, base)
                manifest |= {"key": saved.key, "parent": _parent_link(base), "warmed": saved.warmed}
                manifest["checksum"] = saved.checksum
        except OSError as cause:
            log.warning("qemu: template %s serves, but could not be stored: %s", saved.key, cause)
        self.sweep()

    def sweep(self, most_bytes: int = MOST_BYTES) -> list[str]:
        """Remove and name what has gone unused, and the least recently used past `most_bytes`.

        This service's own root always stays, and counts.
        """
        removed = []
        room = most_bytes
        ages = {}
        with suppress(OSError):  # there is none yet, or it is another user's
            for path in self._folder.iterdir():
                with suppress(OSError):
                    if path.name == self._own_root:
                        os.utime(path)  # or another service would take it for unused
                        room -= _size(path)
                    else:
                        ages[path] = time.time() - path.stat().st_mtime
        for path in sorted(ages, key=ages.__getitem__):
            with suppress(OSError):
                if path.name.startswith(_DRAFT):
                    is_surplus = ages[path] > _DRAFT_S
                else:
                    size = _size(path)
                    is_surplus = ages[path] > _UNUSED_S or size > room
                    room -= 0 if is_surplus else size
                if is_surplus:
                    shutil.rmtree(path)
                    removed.append(f"directory {path}")
        return removed

    @contextmanager
    def _drafting(self, name: str) -> Iterator[tuple[Path, dict[str, Any]]]:
        """Yield a new folder and a manifest to fill, and name the folder once it is whole.

        If another service was first, its folder stays.
        """
        self._folder.mkdir(0o700, parents=True, exist_ok=True)
        draft = Path(tempfile.mkdtemp(prefix=_DRAFT, dir=self._folder))
        manifest = {}
        try:
            yield draft, manifest
            (draft / _MANIFEST).write_text(json.dumps(manifest))
            with suppress(OSError):
                draft.rename(self._folder / name)
        finally:
            shutil.rmtree(draft, ignore_errors=True)


class _Reading:
    """Gives a `with` block a stored folder and its manifest.

    If the folder is absent or unusable, the block's error is swallowed and the folder is removed.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def __enter__(self) -> tuple[Path, dict[str, Any]]:
        with suppress(OSError, ValueError):
            os.utime(self._folder)
            return self._folder, json.loads((self._folder / _MANIFEST).read_bytes())
        return self._folder, {}

    def __exit__(self, kind: object, error: BaseException | None, _: object) -> bool:
        if not isinstance(error, (_Unusable, FileNotFoundError, KeyError, TypeError)):
            return False
        if self._folder.exists():
            why = error if isinstance(error, _Unusable) else "damaged: a part of it is missing"
            log.warning("qemu: %s is %s. It is being made again.", self._folder, why)
            shutil.rmtree(self._folder, ignore_errors=True)
        return True


def _size(folder: Path) -> int:
    return sum(each.stat().st_size for each in folder.iterdir())


def _stamp(status: os.stat_result) -> list[int]:
    return [status.st_size, status.st_mtime_ns]


def _parent_link(base: SavedMachine | None) -> list[str] | None:
    """Return what a manifest records about the template that its own was derived from."""
    return [base.key, base.checksum] if base else None


def _checksum(pages: Any, state: bytes, warmed: Message, base: SavedMachine | None) -> str:
    """Return a template's checksum, given the running hash of its pages."""
    pages.update(state + json.dumps([warmed, _parent_link(base)]).encode())
    return pages.hexdigest()
