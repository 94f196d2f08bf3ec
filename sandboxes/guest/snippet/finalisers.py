"""Which objects do something when they are freed, among a run's own and those that it inherits."""

from __future__ import annotations

from contextlib import suppress
from gc import get_referents
from io import IOBase
from sys import modules
from types import FunctionType, GeneratorType, MethodDescriptorType, ModuleType
from typing import Any
from weakref import ref

FileBase = IOBase.__mro__[1]  # the C class beneath every file object


class FrozenObjects:
    """The objects that setup code or a workspace made, which the collector no longer lists."""

    def __init__(self) -> None:
        self.spared: list[object] = []
        self.agents_own: list[object] = []
        self._mortals: list[ref[Any]] = []
        self._data_ids: frozenset[int] = frozenset()
        self._is_only_data = True

    def add(self, objects: list[Any]) -> None:
        """In a parent, before these are frozen."""
        values, exempt = _globals(), set(map(id, self.agents_own))
        mortals = [each for each in acting_when_freed(objects) if id(each) not in exempt]
        for each in mortals:
            with suppress(TypeError):
                self._mortals.append(ref(each))
        if self._is_only_data and mortals:  # those of a library, which most have, do not count
            self._is_only_data = _out_of_reach(values, objects).issuperset(map(id, mortals))
        self._data_ids = frozenset(map(id, values) if self._is_only_data else ())

    def spare_data(self) -> None:
        """Freeing it would copy every page of it, and no one could tell."""
        if self._data_ids:
            self.spared = [each for each in _globals() if id(each) in self._data_ids]

    def mortals(self) -> list[Any]:
        return [each for reference in self._mortals if (each := reference()) is not None]


def _globals() -> list[Any]:
    return list(getattr(modules.get("__main__"), "__dict__", {}).values())


def _out_of_reach(values: list[Any], objects: list[Any]) -> set[int]:
    """The ids of those `objects` that `values` do not hold, or hold only through code."""
    unseen = set(map(id, objects))
    while values:
        level = {id(each): each for each in values if id(each) in unseen}
        unseen.difference_update(level)
        code = (ModuleType, FunctionType, type)
        values = get_referents(*(v for v in level.values() if not issubclass(type(v), code)))
    return unseen


def acting_when_freed(objects: list[Any]) -> list[Any]:
    """Some that are written in C, such as an SQLite connection, close with no finaliser."""
    kinds = {
        kind
        for kind in set(map(type, objects))
        if has_finaliser(kind)
        or any(type(vars(base).get("close")) is MethodDescriptorType for base in kind.__mro__)
    }
    return [each for each in objects if type(each) in kinds and not is_idle(each)]


def has_finaliser(kind: type) -> bool:
    return any("__del__" in vars(base) for base in kind.__mro__)


def is_idle(each: object) -> bool:
    """Whether its finaliser is to be left out."""
    if type(each) is GeneratorType:
        return each.gi_running or each.gi_frame is None  # the agent's own, or one that has ended
    # Closing a file that is only read shows nowhere, and a figure may yet need its font.
    return isinstance(each, FileBase) and type(each).__module__ == "_io" and not is_written(each)


def is_written(file: Any) -> bool:
    try:
        return file.writable()
    except Exception:  # closed
        return False
