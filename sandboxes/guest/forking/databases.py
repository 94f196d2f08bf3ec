"""Reconnects open SQLite databases to a child's own copies of their files.

A child reopens each descriptor on its copy. SQLite remembers the inode of each database, and would
refuse to write to one that "has moved". So that number is put right, which keeps all else that a
connection has: its transaction, cursors, functions, pragmas and temporary tables.
"""

from __future__ import annotations

import ctypes
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import count, takewhile
from typing import Any

from ..cpython import sqlite_handle

_FILE_POINTER, _VFS_NAME = 7, 12  # SQLITE_FCNTL_FILE_POINTER and SQLITE_FCNTL_VFSNAME


class _FileId(ctypes.Structure):
    """The start of SQLite's `unixInodeInfo`."""

    _fields_ = (("device", ctypes.c_uint64), ("inode", ctypes.c_uint64))


class _UnixFile(ctypes.Structure):
    """The start of SQLite's `unixFile`."""

    _fields_ = (
        ("methods", ctypes.c_void_p),
        ("vfs", ctypes.c_void_p),
        ("id", ctypes.POINTER(_FileId)),
        ("fd", ctypes.c_int),
    )


class OpenDatabases:
    """The database files that the `sqlite3` module has open, by descriptor."""

    def __init__(self) -> None:
        self.ids: dict[int, _FileId] = {}
        self._connections: list[Any] = []  # held, so that `ids` points at nothing that is freed

    def find(self, instances: Callable[[type], list[Any]]) -> None:
        """Record each file whose structure is as expected: it has its own descriptor's inode."""
        self.forget()
        module: Any = sys.modules.get("_sqlite3")
        with suppress(AttributeError, OSError):  # it is not loaded, or hides SQLite's functions
            self._connections = instances(module.Connection)
            sqlite = ctypes.CDLL(getattr(module, "__file__", None))
            for connection in self._connections:
                for file in _files_of(sqlite, sqlite_handle(connection)):
                    status, known = os.fstat(file.fd), file.id.contents
                    if (known.device, known.inode) == (status.st_dev, status.st_ino):
                        self.ids[file.fd] = known

    def reconnect(self) -> None:
        """Tell SQLite the inodes that its descriptors now have."""
        for fd, known in self.ids.items():
            status = os.fstat(fd)
            known.device, known.inode = status.st_dev, status.st_ino
        self.forget()

    def forget(self) -> None:
        """Let go of the connections, so that a program's last reference closes each."""
        self.ids = {}
        self._connections = []


def _files_of(sqlite: ctypes.CDLL, address: int | None) -> Iterator[_UnixFile]:
    """Yield the files of a connection's databases, but for those in memory."""
    if not address:  # it has been closed
        return
    handle = ctypes.c_void_p(address)
    for schema in _schemas(sqlite, handle):
        vfs, file = ctypes.c_char_p(), ctypes.POINTER(_UnixFile)()
        sqlite.sqlite3_file_control(handle, schema, _VFS_NAME, ctypes.byref(vfs))
        sqlite.sqlite3_file_control(handle, schema, _FILE_POINTER, ctypes.byref(file))
        if vfs.value == b"unix" and file and file.contents.methods and file.contents.id:
            yield file.contents
        sqlite.sqlite3_free(vfs)


def _schemas(sqlite: ctypes.CDLL, handle: ctypes.c_void_p) -> list[bytes]:
    """Return the names of a connection's databases. Before 3.39, SQLite lists no attached one."""
    if not hasattr(sqlite, "sqlite3_db_name"):
        return [b"main"]
    sqlite.sqlite3_db_name.restype = ctypes.c_char_p
    return list(takewhile(bool, (sqlite.sqlite3_db_name(handle, number) for number in count())))
