"""A machine's RAM as a sparse file with no name, and as the pages that differ from another's.

Every function here blocks.
"""

from __future__ import annotations

import os
import struct
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO

_PAGE = 4096
_STEP = 256 * _PAGE
_RUN = struct.Struct("!QI")  # the offset and the length of the pages that follow
_ZEROS = bytes(_STEP)


def new(folder: Path, size: int) -> IO[bytes]:
    """Return a sparse file of `size` zero bytes in `folder`."""
    file = tempfile.TemporaryFile(dir=folder, buffering=0)  # noqa: SIM115
    file.truncate(size)
    return file


def copy(source: IO[bytes], folder: Path) -> IO[bytes]:
    """Return a sparse copy of `source` in `folder`."""
    file = new(folder, os.fstat(source.fileno()).st_size)
    try:
        for offset, data in _differing_runs(source, None):
            _write(file, offset, data)
    except OSError:
        file.close()
        raise
    return file


def held_bytes(file: IO[bytes]) -> int:
    """Return how much storage a sparse file takes."""
    return os.fstat(file.fileno()).st_blocks * 512


def difference(file: IO[bytes], base: IO[bytes] | None) -> Iterator[bytes]:
    """Yield records of the pages in which `file` differs from `base`, or from zeros."""
    for offset, data in _differing_runs(file, base):
        yield _RUN.pack(offset, len(data)) + data


def apply(changes: IO[bytes], file: IO[bytes]) -> None:
    """Write the records that `difference` made into `file`."""
    while head := changes.read(_RUN.size):
        offset, size = _RUN.unpack(head)
        _write(file, offset, changes.read(size))


def _write(file: IO[bytes], offset: int, data: bytes) -> None:
    while data:
        count = os.pwrite(file.fileno(), data, offset)
        offset, data = offset + count, data[count:]


def _differing_runs(file: IO[bytes], base: IO[bytes] | None) -> Iterator[tuple[int, bytes]]:
    """Yield the offset and content of each run of pages that differs from `base`, or from zeros."""
    for start in sorted({*_steps_with_data(file), *(_steps_with_data(base) if base else ())}):
        now = os.pread(file.fileno(), _STEP, start)
        before = os.pread(base.fileno(), _STEP, start) if base else _ZEROS
        if now == before:
            continue
        first = None
        for at in range(0, len(now) + _PAGE, _PAGE):
            differs = at < len(now) and now[at : at + _PAGE] != before[at : at + _PAGE]
            if differs and first is None:
                first = at
            elif not differs and first is not None:
                yield start + first, now[first:at]
                first = None


def _steps_with_data(file: IO[bytes]) -> Iterator[int]:
    """Yield the offset of each block of `_STEP` bytes that is not all a hole."""
    offset = 0
    with suppress(OSError):  # there is no more data
        while True:
            offset = os.lseek(file.fileno(), offset, os.SEEK_DATA) // _STEP * _STEP
            yield offset
            offset += _STEP
