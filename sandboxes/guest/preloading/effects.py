"""The changes that an import makes outside its own module. Each can be undone and done again."""

from __future__ import annotations

import os
from collections.abc import Callable
from sys import modules
from typing import Any

from . import internals
from .attributes import ABSENT, AttributeTables

_environ = os.environ


class Effect:
    """One change."""

    def fits(self) -> bool:
        """Return whether the import would make this same change now."""
        return True

    def redo(self) -> None:
        """Make the change."""
        raise NotImplementedError

    def undo(self) -> None:
        """Take the change back."""


class Action(Effect):
    """A change that one call makes, and another takes back, as with an exit handler."""

    def __init__(
        self, redo: Callable[[], object], undo: Callable[[], object] = lambda: None
    ) -> None:
        self._redo = redo
        self._undo = undo

    def redo(self) -> None:
        self._redo()

    def undo(self) -> None:
        self._undo()


class Attribute(Effect):
    """A value set in, or deleted from, another module, a class or a registry."""

    def __init__(
        self, tables: AttributeTables, number: int, key: Any, before: Any, after: Any
    ) -> None:
        self._tables = tables
        self.number = number
        self._key = key
        self._before = before
        self._after = after
        self.follows_another = False  # whose value `before` is

    def fits(self) -> bool:
        now = self._tables.get(self.number, self._key)
        return now is self._before or now is self._after or self.follows_another

    def redo(self) -> None:
        self._tables.assign(self.number, self._key, self._after)

    def undo(self) -> None:
        self._tables.assign(self.number, self._key, self._before)


class Setting(Effect):
    """A new value for a setting of the process, such as the recursion limit."""

    def __init__(
        self, read: Callable[[], Any], write: Callable[[Any], object], before: Any
    ) -> None:
        self._read = read
        self._write = write
        self._before = before
        self._after = read()

    def fits(self) -> bool:
        return self._read() in (self._before, self._after)

    def redo(self) -> None:
        self._write(self._after)

    def undo(self) -> None:
        self._write(self._before)


class VariableChange(Effect):
    """An environment variable set, or with None removed."""

    def __init__(self, name: bytes, before: bytes | None, after: bytes | None) -> None:
        self.name = name
        self._before = before
        self.after = after

    def redo(self) -> None:
        self._set(self.after)

    def undo(self) -> None:
        self._set(self._before)

    def _set(self, value: bytes | None) -> None:
        if value is None:
            _environ.pop(os.fsdecode(self.name), None)
        else:
            _environ[os.fsdecode(self.name)] = os.fsdecode(value)


class ListItem(Effect):
    """An item put first or last in a list of `sys`, such as `meta_path`, or of `warnings`."""

    def __init__(self, module: str, name: str, item: Any, is_first: bool) -> None:
        self._module = module
        self._name = name
        self._item = item
        self._is_first = is_first

    def redo(self) -> None:
        if self._is_first:
            self.undo()
            self._list().insert(0, self._item)
        elif self._item not in self._list():
            self._list().append(self._item)
        if self._module == "warnings":
            internals.note_new_filters()

    def undo(self) -> None:
        if self._item in self._list():
            self._list().remove(self._item)

    def _list(self) -> list[Any]:
        """Return the list that is in use now, since `catch_warnings` swaps it for another."""
        return current_list(self._module, self._name)


class ClockReading(Effect):
    """A module variable that holds the time, the process id or the directory, as of the import."""

    def __init__(
        self, tables: AttributeTables, number: int, key: str, read: Callable[[], Any]
    ) -> None:
        self._tables = tables
        self._number = number
        self._key = key
        self._read = read

    def redo(self) -> None:
        if self._tables.get(self._number, self._key) is not ABSENT:
            self._tables.assign(self._number, self._key, self._read())


def current_list(module: str, name: str) -> list[Any]:
    """Return a module's list, or that of its C half until the module has taken that over."""
    found = getattr(modules.get(module), name, None)
    return getattr(modules[f"_{module}"], name) if found is None else found
