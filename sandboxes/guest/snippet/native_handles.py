"""Closes, as a run ends, the native objects that close when freed but have no `__del__` to call.

Python frees them as it takes its modules apart. A database that is not closed keeps its last
changes in a journal, and so lacks them if its file is fetched alone.
"""

from __future__ import annotations

from contextlib import suppress
from sys import modules
from types import FunctionType
from typing import Any

from .. import cpython


def sqlite_objects(objects: list[Any], kinds: set[type]) -> list[Any]:
    """Return the SQLite cursors and connections among `objects`, whose types are `kinds`."""
    sqlite: Any = modules.get("_sqlite3")
    if sqlite is None:
        return []
    wanted = {kind for kind in kinds if issubclass(kind, (sqlite.Cursor, sqlite.Connection))}
    return [each for each in objects if type(each) in wanted]


def close_sqlite(objects: list[Any]) -> None:
    """Close cursors and then connections, since a cursor with unread rows keeps its own open."""
    if not objects:
        return
    sqlite: Any = modules["_sqlite3"]
    for kind in (sqlite.Cursor, sqlite.Connection):
        for each in objects:
            if issubclass(type(each), kind):
                cpython.call_finaliser(each)
                with suppress(sqlite.Error):  # closed already, or made in another thread
                    kind.close(each)


def drop_from(namespace: dict[str, Any]) -> bool:
    """Set to None each variable that holds a native object with a `close`. True if there was one.

    The others stay, since the final value's repr and the figures may yet need them.
    """
    kinds = set(filter(_is_native_handle, set(map(type, namespace.values()))))
    if kinds:
        namespace.update({name: None for name, each in namespace.items() if type(each) in kinds})
    return bool(kinds)


def _is_native_handle(kind: type) -> bool:
    """Return whether a class has a `close` that is not written in Python, and no `__del__`."""
    classes = [vars(base) for base in kind.__mro__]
    closes = [each["close"] for each in classes if "close" in each]
    if not closes or any("__del__" in each for each in classes):
        return False
    return callable(closes[-1]) and type(closes[-1]) is not FunctionType
