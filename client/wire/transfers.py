"""The local end of a file that is streamed to or from a workspace."""

import os
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

LocalFile = str | os.PathLike[str] | IO[bytes]
"""A path, or a file that is open in binary mode."""

_CHUNK = 1 << 20


@contextmanager
def reading(source: LocalFile) -> Iterator[IO[bytes]]:
    """Yield `source` as a binary file, and open it first if it is a path."""
    if isinstance(source, str | os.PathLike):
        with open(source, "rb") as file:
            yield file
    elif isinstance(source.read(0), str):
        raise TypeError("The file is open as text. Open it with mode 'rb'.")
    else:
        yield source


@contextmanager
def writing(target: LocalFile) -> Iterator[IO[bytes]]:
    """Yield `target` as a binary file. A regular file at a path is replaced whole or not at all."""
    if not isinstance(target, str | os.PathLike):
        yield target
    elif os.path.exists(target) and not os.path.isfile(target):  # a pipe or a device
        with open(target, "wb") as file:
            yield file
    else:
        path = Path(target).resolve()
        draft = path.with_name(f".{os.urandom(8).hex()}.part")
        try:
            with open(draft, "xb") as file:
                if path.exists():
                    draft.chmod(path.stat().st_mode)
                yield file
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)


def chunks(file: IO[bytes]) -> Iterator[bytes]:
    """Yield a file's content in chunks."""
    while chunk := file.read(_CHUNK):
        yield chunk


async def async_chunks(file: IO[bytes]) -> AsyncIterator[bytes]:
    """Yield a file's content in chunks, each read in a thread."""
    from asyncio import to_thread

    while chunk := await to_thread(file.read, _CHUNK):
        yield chunk
