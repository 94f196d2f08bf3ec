"""Notices when an attribute of a module or a class has been set or deleted."""

from __future__ import annotations

import gc
from array import array
from collections.abc import Iterator
from itertools import compress, count
from operator import is_, ne
from types import WrapperDescriptorType
from typing import Any

from . import internals, masks
from .spies import unwrapped

ABSENT: Any = object()
_read_word = internals.read_word


class AttributeTables:
    """Numbered dicts, each with a copy of what it is expected to hold.

    A table is the dict of a module or a class, or a registry such as `copyreg.dispatch_table`.
    """

    def __init__(self) -> None:
        self.holders: list[Any] = []
        self._tables: list[dict[Any, Any]] = []
        self._copies: list[dict[Any, Any]] = []
        self._numbers: dict[int, int] = {}  # by the table's id
        # Where CPython counts the changes to each, and that count when it last matched its copy.
        self._counters = array("Q")
        self._counts = array("Q")

    def add(self, holder: Any) -> int:
        """Start watching a module, class or dict. Returns its mask, or 0 if it is watched."""
        table = holder if type(holder) is dict else vars(holder)
        if isinstance(holder, type):
            (table,) = gc.get_referents(table)  # the dict behind the read-only view
        if id(table) in self._numbers:
            return 0
        number = self._numbers[id(table)] = len(self._tables)
        self.holders.append(holder)
        self._tables.append(table)
        self._copies.append(table.copy())
        if _read_word:
            self._counters.append(internals.change_counter(table))
            self._counts.append(_read_word(self._counters[number]))
        return 1 << number

    def touched(self, mask: int | None = None) -> list[int]:
        """Return the numbers of the tables, of all or of those in `mask`, that may have changed."""
        if not _read_word:
            numbers = range(len(self._tables)) if mask is None else masks.members(mask)
            return [n for n in numbers if not _is_same(self._tables[n], self._copies[n])]
        if mask is None:
            return list(compress(count(), map(ne, map(_read_word, self._counters), self._counts)))
        flags = masks.flags(mask)
        now = map(_read_word, compress(self._counters, flags))
        differs = map(ne, now, compress(self._counts, flags))
        return list(compress(compress(count(), flags), differs))

    def differences(self, number: int) -> Iterator[tuple[Any, Any, Any]]:
        """Yield each key whose value has changed, with the old and the new one, or ABSENT."""
        table, copy = self._tables[number], self._copies[number]
        for key, value in list(table.items()):
            before = copy.get(key, ABSENT)
            if before is not value and unwrapped(before) is not unwrapped(value):
                yield key, unwrapped(before), unwrapped(value)
        for key in copy.keys() - table.keys():
            yield key, copy[key], ABSENT

    def accept(self, number: int) -> None:
        """Expect a table to hold what it holds now."""
        self._copies[number] = self._tables[number].copy()
        if _read_word:
            self._counts[number] = _read_word(self._counters[number])

    def settle(self) -> None:
        """Accept each table that has no change that matters, so that no child has to compare it."""
        for number in self.touched():
            if all(is_own_state(key, before) for key, before, _ in self.differences(number)):
                self.accept(number)

    def get(self, number: int, key: Any) -> Any:
        """Return a table's value for a key, or ABSENT."""
        return self._tables[number].get(key, ABSENT)

    def assign_in(self, table: dict[str, Any], key: str, value: Any) -> None:
        """Set a value in a module's dict, as an expected change if that is being watched."""
        if (number := self._numbers.get(id(table))) is None:
            table[key] = value
        else:
            self.assign(number, key, value)

    def assign(self, number: int, key: Any, value: Any) -> None:
        """Set a value, or with ABSENT delete it, as an expected change."""
        was_expected = _read_word and _read_word(self._counters[number]) == self._counts[number]
        holder = self.holders[number]
        if not isinstance(holder, type):
            _put(self._tables[number], key, value)
        elif value is not ABSENT:
            _native_method(holder, "__setattr__")(holder, key, value)
        elif key in self._tables[number]:
            _native_method(holder, "__delattr__")(holder, key)
        _put(self._copies[number], key, value)
        if was_expected and _read_word:
            self._counts[number] = _read_word(self._counters[number])


def is_own_state(key: Any, before: Any) -> bool:
    """Return whether a variable is one that its module sets itself, such as a cache or counter."""
    if before is None or key in ("__warningregistry__", "__slotnames__", "__annotations__"):
        return True
    is_private = isinstance(key, str) and key.startswith("_")
    return is_private and before is not ABSENT and not callable(before)


def _native_method(kind: type, name: str) -> Any:
    """Return a method of a class's metaclass, passing over any that is written in Python.

    That of `type` itself refuses a class whose metaclass is native, as nanobind's is.
    """
    metaclass: Any = type(kind)
    methods = (vars(base).get(name) for base in metaclass.__mro__)
    return next(each for each in methods if type(each) is WrapperDescriptorType)


def _put(table: dict[Any, Any], key: Any, value: Any) -> None:
    if value is ABSENT:
        table.pop(key, None)
    else:
        table[key] = value


def _is_same(table: dict[Any, Any], copy: dict[Any, Any]) -> bool:
    return len(table) == len(copy) and all(map(is_, table.values(), copy.values()))
