"""Finds the objects that do something when they are freed, among a run's own and inherited ones."""

from __future__ import annotations

from gc import get_referents
from sys import modules
from types import FunctionType, GeneratorType, MethodDescriptorType, ModuleType
from typing import Any
from weakref import ref

from ..cpython import FileBase
from .native_handles import sqlite_objects


class FrozenObjects:
    """The objects that setup code or a workspace made, which the collector no longer lists."""

    def __init__(self) -> None:
        self.spared: list[object] = []  # held, so that they are not freed at exit
        self.exempt: list[object] = []  # the agent's own, which are never finalised
        self._acting: list[ref[Any]] = []
        self._databases: list[Any] = []  # SQLite's connections take no weak reference
        self.has_main = False  # whether `__main__` is among them
        self._data_ids: frozenset[int] = frozenset()
        self._is_only_data = True

    def add(self, objects: list[Any]) -> None:
        """Record which of `objects` act when freed. A parent calls this before it freezes them."""
        values = _main_globals()
        exempt = set(map(id, self.exempt))
        acting = [each for each in acting_when_freed(objects) if id(each) not in exempt]
        for each in acting:
            try:
                self._acting.append(ref(each))
            except TypeError:
                self._databases += sqlite_objects([each], {type(each)})
        self.has_main = True
        if self._is_only_data and acting:  # those of a library, which most have, do not count
            self._is_only_data = _unreachable_ids(values, objects).issuperset(map(id, acting))
        self._data_ids = frozenset(map(id, values) if self._is_only_data else ())

    def spare_data(self) -> None:
        """Keep setup's globals from being freed at exit, if they hold only plain data.

        Freeing them would copy every page that they lie on, and no one could tell the difference.
        With a dict of a million strings, a call takes 3.5 ms in place of 95.
        """
        if self._data_ids:
            self.spared = [each for each in _main_globals() if id(each) in self._data_ids]

    def with_finalisers(self) -> list[Any]:
        """Return the recorded objects that act when freed, and are still alive."""
        alive = [each for reference in self._acting if (each := reference()) is not None]
        return alive + self._databases

    def main_globals(self) -> dict[str, Any]:
        """Return the namespace of a frozen `__main__`, which no collection will free."""
        return getattr(modules.get("__main__"), "__dict__", {})


def _main_globals() -> list[Any]:
    """Return the values of the variables of `__main__`."""
    return list(getattr(modules.get("__main__"), "__dict__", {}).values())


def _unreachable_ids(values: list[Any], objects: list[Any]) -> set[int]:
    """Return the ids of those `objects` that `values` do not hold, or hold only through code."""
    unseen = set(map(id, objects))
    while values:
        level = {id(each): each for each in values if id(each) in unseen}
        unseen.difference_update(level)
        code = (ModuleType, FunctionType, type)
        values = get_referents(*(v for v in level.values() if not issubclass(type(v), code)))
    return unseen


def acting_when_freed(objects: list[Any]) -> list[Any]:
    """Return those of `objects` with a finaliser or, as an SQLite connection has, a C `close`."""
    kinds = {
        kind
        for kind in set(map(type, objects))
        if has_finaliser(kind)
        or any(type(vars(base).get("close")) is MethodDescriptorType for base in kind.__mro__)
    }
    return [each for each in objects if type(each) in kinds and not can_skip_finaliser(each)]


def has_finaliser(kind: type) -> bool:
    """Return whether a class defines or inherits `__del__`."""
    return any("__del__" in vars(base) for base in kind.__mro__)


def can_skip_finaliser(each: object) -> bool:
    """Return whether an object is a running or ended generator, or a file that is only read."""
    if type(each) is GeneratorType:
        return each.gi_running or each.gi_frame is None  # the agent's own, or one that has ended
    # Closing a file that is only read shows nowhere, and a figure may yet need its font.
    return (
        isinstance(each, FileBase)
        and type(each).__module__ == "_io"
        and not is_open_for_writing(each)
    )


def is_open_for_writing(file: Any) -> bool:
    """Return whether a file object is open and writable."""
    try:
        return file.writable()
    except Exception:  # closed
        return False
