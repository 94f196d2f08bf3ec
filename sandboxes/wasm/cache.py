"""Compiled components on disk, as `KEY.CHECKSUM.cwasm`. They are native code, and are run as is."""

from __future__ import annotations

import logging
import os
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

log = logging.getLogger(__name__)

MOST_BYTES = 1 << 30
_LEFTOVER_AFTER_S = 24 * 3600


class Damaged(Exception):
    """A component is gone, or is not what was written."""


def directory(cache: Path | None, scratch: Path) -> Path:
    """Return the folder for components: in the shared cache if that is safe, or else in scratch."""
    if cache:
        with suppress(OSError):
            cache.mkdir(0o700, parents=True, exist_ok=True)
            (folder := cache / "wasm").mkdir(0o700, exist_ok=True)
            if _is_ours_alone(folder.stat()) and os.access(folder, os.W_OK | os.X_OK):
                return folder
        log.warning("%s/wasm cannot be written, or others can: builds will not be kept", cache)
    (folder := scratch / "wasm-cache").mkdir(0o700, exist_ok=True)
    return folder


def find(folder: Path, key: str) -> Path | None:
    """Return the file of the component with this key, if there is one."""
    return next(folder.glob(f"{key}.*.cwasm"), None)


def store(folder: Path, key: str, content: bytes | bytearray) -> Path:
    """Write a component whole, and return its path. The caller holds the key's lock."""
    draft = folder / f"{key}.draft"
    try:
        with open(draft, "wb", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        return draft.replace(folder / f"{key}.{zlib.crc32(content):08x}.cwasm")
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def checked(path: Path) -> Iterator[str]:
    """Check a component's owner and checksum, and yield a path to that very open file."""
    try:
        file = path.open("rb")
    except OSError as cause:
        raise Damaged(f"{path} cannot be read: {cause.strerror}") from None
    with file:
        if not _is_ours_alone(os.fstat(file.fileno())):
            raise Damaged(f"{path} can be written by others")
        checksum = 0
        while chunk := file.read(1 << 20):
            checksum = zlib.crc32(chunk, checksum)
        if not path.name.endswith(f".{checksum:08x}.cwasm"):
            raise Damaged(f"{path} does not match its checksum")
        with suppress(OSError):
            os.utime(file.fileno())  # which `prune` goes by
        yield f"/dev/fd/{file.fileno()}"


def prune(folder: Path, keep: set[str], most_bytes: int = MOST_BYTES) -> None:
    """Remove the least recently loaded components beyond `most_bytes`, and old leftovers."""
    found = []
    for path in folder.iterdir():
        with suppress(OSError):
            found.append((path.name.partition(".")[0] in keep, path.stat(), path))
    held = 0
    for is_kept, status, path in sorted(found, key=lambda f: (f[0], f[1].st_mtime), reverse=True):
        if path.suffix == ".cwasm":
            held += status.st_size
            is_surplus = held > most_bytes
        else:
            is_surplus = time.time() - status.st_mtime > _LEFTOVER_AFTER_S
        if is_surplus and not is_kept:
            with suppress(OSError):
                path.unlink()


def _is_ours_alone(status: os.stat_result) -> bool:
    """Return whether only this user can write the file."""
    return status.st_uid == os.geteuid() and not status.st_mode & 0o022
