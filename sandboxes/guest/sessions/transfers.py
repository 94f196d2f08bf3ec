"""A file worker's data on its way from and to the service, and the room that it may take."""

from __future__ import annotations

import errno
import io
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from ..system import folders
from ..system.frames import CHUNK
from ..system.sockets import Wire

# Asking for this much at once spares an archive a round trip for each small file.
_BYTES_AHEAD = 1 << 18
_BLOCK_BYTES = 4096


class IncomingData(io.RawIOBase):
    """The data that the service sends. Reading raises ConnectionError if it is cut short."""

    def __init__(self, service: Wire) -> None:
        self._service = service
        self._piece = memoryview(b"")
        self._has_ended = False

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not self._piece and not self._has_ended:
            self._service.send({"op": "more"})
            try:
                message, blob = self._service.receive()
            except EOFError:
                message, blob = {"op": "stop"}, b""
            if message["op"] == "stop":
                raise ConnectionAbortedError(errno.ECONNABORTED, "the upload was cut short")
            self._piece = memoryview(blob)
            self._has_ended = message["op"] == "end_of_data"
        size = min(len(buffer), len(self._piece))
        buffer[:size] = self._piece[:size]
        self._piece = self._piece[size:]
        return size


class OutgoingData(io.RawIOBase):
    """Data for the service. Each write waits until the service has taken it."""

    def __init__(self, service: Wire) -> None:
        self._service = service

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        piece = bytes(data[:CHUNK])
        self._service.send({"op": "piece"}, piece)
        self._service.receive()  # "more"
        return len(piece)


class DiskRoom:
    """Asks the warden for room before each write.

    Where no tmpfs limits the files, a workspace that passes its limit would be ended for it.
    """

    def __init__(self, warden: Wire) -> None:
        self._warden = warden
        self._granted_bytes = 0
        self._written_bytes = 0  # that the warden has not been told of

    def take(self, size: int) -> None:
        """Count bytes that are about to be written. Raises EFBIG if they would not fit."""
        if size > self._granted_bytes:
            if self._ask_for(with_spare := max(size, _BYTES_AHEAD)):
                self._granted_bytes = with_spare
            elif self._ask_for(size):
                self._granted_bytes = size
            else:
                raise OSError(errno.EFBIG, "the workspace's disk is full")
        self._granted_bytes -= size
        self._written_bytes += size

    def take_file(self) -> None:
        """Count a file or directory that is about to be made."""
        self.take(_BLOCK_BYTES)

    def settle(self) -> None:
        """Tell the warden of the last bytes, which it does not count as the guest's memory."""
        if self._written_bytes:
            self._ask_for(0)

    def _ask_for(self, size: int) -> bool:
        """Report what has been written, and return whether the warden grants this much more."""
        written, self._written_bytes = self._written_bytes, 0
        files = min(size, _BYTES_AHEAD) // _BLOCK_BYTES
        self._warden.send(
            {"op": "room", "written_bytes": written, "wanted_bytes": size, "wanted_files": files}
        )
        return self._warden.receive()[0]["op"] == "granted"


def copy_in(source: Any, target: int, room: DiskRoom) -> None:
    """Write all that `source` gives to a new file, and close that."""
    with open(target, "wb") as file:
        while data := source.read(CHUNK):
            room.take(len(data))
            file.write(data)
            file.flush()


def draft_name(directory: str) -> str:
    """Return an unused path in a directory, for what will be moved into place once it is whole."""
    return os.path.join(directory, f".{os.urandom(8).hex()}.part")


@contextmanager
def making_directories(path: str) -> Iterator[None]:
    """Make a directory and those above it. If the block fails, remove the ones that were made."""
    missing = []
    while path and not os.path.lexists(path):
        missing.append(path)
        path = os.path.dirname(path)
    made = []
    try:
        for directory in reversed(missing):
            with suppress(FileExistsError):
                os.mkdir(directory)
                made.append(directory)
        yield
    except BaseException:
        for directory in reversed(made):
            with suppress(OSError):
                os.rmdir(directory)
        raise


def require_removable(path: str) -> None:
    """Raise EACCES if a path's directory is read-only, before anything at the path is touched."""
    if not os.access(os.path.dirname(path), os.W_OK):
        raise OSError(errno.EACCES, "the directory that holds it is not writable")


def remove_tree(path: str) -> None:
    """Remove the file or tree at a path, with any read-only directories in it.

    `folders` changes a mode through /proc/self, which a file worker in namespaces does not have.
    """
    left = [path]
    while left:
        with suppress(OSError):  # the removal will say what is wrong
            mode = os.lstat(directory := left.pop()).st_mode
            if stat.S_ISDIR(mode):
                if mode & stat.S_IRWXU != stat.S_IRWXU:
                    os.chmod(directory, mode | stat.S_IRWXU)
                left += [each.path for each in os.scandir(directory) if each.is_dir()]
    folders.remove_path(path)


def remove_bytecode(path: str) -> None:
    """Remove the cached bytecode of a Python file that is being replaced.

    It would pass for the new file's, if that has the old one's size and second.
    """
    directory, name = os.path.split(path)
    if name.endswith(".py"):
        cache = os.path.join(directory, "__pycache__")
        with suppress(OSError):
            for each in os.listdir(cache):
                if each.startswith(name.removesuffix("py")):
                    os.unlink(os.path.join(cache, each))
