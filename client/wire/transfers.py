"""The local end of a file or directory that is streamed to or from a workspace."""

import os
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from ..errors import WarmgraphError

LocalFile = str | os.PathLike[str] | IO[bytes]
"""A path, or a file that is open in binary mode."""

LocalDirectory = str | os.PathLike[str]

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


def scratch_file() -> IO[bytes]:
    """Return a new file with no name, which is in memory while it is small."""
    from tempfile import SpooledTemporaryFile

    return SpooledTemporaryFile(8 * _CHUNK)


def packed(directory: LocalDirectory) -> IO[bytes]:
    """Return an open tar file of what is in a directory, without its FIFOs, sockets and devices."""
    import tarfile

    names = sorted(os.listdir(directory))
    file = scratch_file()
    try:
        with tarfile.open(fileobj=file, mode="w") as archive:
            for name in names:
                path = os.path.join(directory, name)
                archive.add(path, name, filter=lambda member: None if member.isdev() else member)
    except BaseException:
        file.close()
        raise
    file.seek(0)
    return file


def unpack(file: IO[bytes], directory: LocalDirectory) -> None:
    """Extract a workspace's tar file, which is not trusted, into a local directory."""
    import tarfile

    if not hasattr(tarfile, "data_filter"):
        detail = "This Python cannot extract an untrusted archive safely."
        raise WarmgraphError(detail, "Use Python 3.11.4 or later, or `download_archive`.")
    file.seek(0)
    try:
        with tarfile.open(fileobj=file, mode="r:") as archive:
            for member in archive.getmembers():  # first, so that a refusal writes nothing
                tarfile.data_filter(member, os.fspath(directory))
            os.makedirs(directory, exist_ok=True)
            archive.extractall(directory, filter="data")
    except tarfile.TarError as cause:
        detail = f"The directory was not saved whole: {cause}."
        raise WarmgraphError(detail, "Remove that, or take the directory as an archive.") from None
