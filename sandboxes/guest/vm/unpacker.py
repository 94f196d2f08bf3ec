"""Unpacks a tar archive as its parts arrive, so that a machine need not have room for both."""

from __future__ import annotations

import os
import shutil
import tarfile
import tempfile
from threading import Thread

from ..system.frames import CHUNK


class Unpacker:
    """Unpacks one archive into a new directory. After a failure it drops the remaining parts."""

    def __init__(self) -> None:
        self._path = tempfile.mkdtemp(prefix="packages-")
        self._failure: Exception | None = None
        read_end, write_end = os.pipe()
        self._pipe = open(write_end, "wb")  # noqa: SIM115
        self._thread = Thread(target=self._extract, args=[read_end], daemon=True)
        self._thread.start()

    def write(self, part: bytes) -> None:
        """Take the next part of the archive."""
        self._pipe.write(part)

    def finish(self) -> str:
        """Return the directory once all is unpacked, or remove it and raise OSError."""
        self._pipe.close()
        self._thread.join()
        if self._failure:
            shutil.rmtree(self._path, ignore_errors=True)
            place = os.path.dirname(self._path)
            raise OSError(f"the packages could not be put in its {place}: {self._failure}")
        return self._path

    def _extract(self, fd: int) -> None:
        with open(fd, "rb") as pipe:
            try:
                with tarfile.open(fileobj=pipe, mode="r|", bufsize=1 << 16) as archive:
                    archive.extraction_filter = lambda member, _: member
                    archive.extractall(self._path)
            except Exception as cause:
                self._failure = cause
            while pipe.read(CHUNK):
                pass
