"""Writes every variable that can be pickled, and says which cannot."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Callable, Iterator
from functools import partial
from time import monotonic
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any, BinaryIO

from . import snapshot_values
from .loading import is_definition
from .pickler import VariablePickler, measure
from .sections import Abandoned, describe, write_piece
from .snapshot_values import SCRIPT_NAMES

_SMALL_TEXT = 1024
# Two copies of one of these cannot be told from one, or it is pickled by its name.
_NOT_SHARED = (int, float, bool, type(None), tuple, CodeType, ModuleType, BuiltinFunctionType)
_CONTAINERS = (dict, list, set)


class Saving:
    """One save of `namespace`. `inherited` is the namespace as the snapshot left it.

    Besides variables, it saves entries whose key has a colon: the attributes of the snapshot's
    classes and of the program's own modules, and the agent's `extras`.
    """

    def __init__(
        self, namespace: dict[str, Any], inherited: dict[str, Any], announce: Callable[[str], None]
    ) -> None:
        self._namespace = namespace
        self._inherited = inherited
        self._announce = announce
        self._references = snapshot_values.base_references(namespace, inherited)
        self._variables = {
            name: value
            for name, value in namespace.items()
            if isinstance(name, str) and name not in SCRIPT_NAMES
        }
        self._entries = dict(self._variables)
        self._views = _array_views(self._variables)
        self._unchanged: dict[str, str] = {}
        self._kept_alive: list[Any] = []  # so that no other object takes an id that is in use
        self._dropped: dict[str, str] = {}

    def write(
        self, stream: BinaryIO, order: dict[str, Any], header: dict[str, Any], extras: Any
    ) -> dict[str, str]:
        """Write the save. Returns the variables that are left out, each with the reason."""
        deadline = monotonic() + order["limits"]["timeout_s"] / 2
        self._refer_to_unchanged(order["digests"])
        self._refer_to_imported(header["work"])
        self._entries |= dict(_class_attributes(self._inherited))
        self._entries |= {f"extra:{name}": value for name, value in extras.items()}
        groups = self._groups(order["most_bytes"], deadline)
        as_inherited = [name for name in self._dropped if self._is_inherited(name)]
        header = header | {
            "names": list(self._variables),
            "as_inherited": as_inherited,
            "unchanged": self._unchanged,
            "submodules": _submodules(self._variables),
            "groups": groups,
        }
        write_piece(stream, json.dumps(header).encode())
        write_piece(stream, b"")
        for keys in groups:
            self._announce(keys[0])
            pickler = VariablePickler(partial(write_piece, stream), self._references, self._views)
            try:
                for key in keys:
                    pickler.dump_in_time(self._entries[key])
            except BaseException as error:  # the section is left unfinished, and will not load
                self._dropped |= dict.fromkeys(keys, describe(error))
            write_piece(stream, b"")
        return {name: why for name, why in self._dropped.items() if name in self._variables}

    def _is_inherited(self, name: str) -> bool:
        return name in self._inherited and self._inherited[name] is self._variables.get(name)

    def _refer_to_unchanged(self, digests: dict[str, str]) -> None:
        """Refer to the snapshot's large values that no call has changed, and to their parts."""
        for name, digest in digests.items():
            self._announce(name)
            parts = snapshot_values.parts_if_same(name, digest, self._namespace, self._inherited)
            if parts is not None:
                self._unchanged[name] = digest
                self._kept_alive.append(parts)
                for place, part in enumerate(parts):
                    if place == 0 or _may_be_shared(part):
                        self._references.setdefault(id(part), ("part", name, place))

    def _refer_to_imported(self, work: str) -> None:
        """Keep what `from module import name` gave as the module's own object, and not a copy."""
        names = {name for name, value in self._variables.items() if _may_be_shared(value)}
        for module_name, module in list(sys.modules.items()):
            if type(module) is not ModuleType or vars(module) is self._namespace:
                continue
            attributes = vars(module)
            is_own = str(attributes.get("__file__")).startswith(work + os.sep)
            for name in attributes.keys() & names:
                value = self._variables[name]
                if value is not attributes[name] or _is_defined_by_program(value):
                    continue
                if is_own and (isinstance(value, _CONTAINERS) or not callable(value)):
                    self._entries[f"module:{module_name}:{name}"] = value  # with what it now holds
                elif not name.startswith("__"):
                    self._references.setdefault(id(value), ("attribute", module_name, name))

    def _groups(self, most_bytes: float, deadline: float) -> list[list[str]]:
        """Try each entry. Return the keys of those that can be pickled, in groups that share.

        The groups are a union-find: `leaders` leads from each key towards its group's first.
        """
        leaders: dict[str, str] = {}
        holders: dict[int, str] = {}

        def leader_of(key: str) -> str:
            while leaders[key] != key:
                leaders[key] = leaders[leaders[key]]  # which shortens the next search
                key = leaders[key]
            return key

        for key, value in self._entries.items():
            self._announce(key)
            try:
                if monotonic() > deadline:
                    raise Abandoned("the time for saving ran out before its turn")
                size, _, parts = measure(value, self._references, self._views, most_bytes)
            except BaseException as error:
                self._dropped[key] = describe(error)
                continue
            leaders[key] = key
            if id(value) not in holders:
                most_bytes -= size
            shared = [part for part in parts if _may_be_shared(part)]
            self._kept_alive.append(shared)
            for holder in {holders.setdefault(id(part), key) for part in shared}:
                leaders[leader_of(key)] = leader_of(holder)
        groups: dict[str, list[str]] = {}
        for key in sorted(leaders, key=self._is_data):
            groups.setdefault(leader_of(key), []).append(key)
        return sorted(groups.values(), key=lambda keys: self._is_data(keys[-1]))

    def _is_data(self, key: str) -> bool:
        return not is_definition(self._entries[key])


def _may_be_shared(value: object) -> bool:
    """Return whether two pickles of an object would give two objects where one is wanted."""
    kind = type(value)
    if kind is str or kind is bytes:
        return len(value) > _SMALL_TEXT  # pyright: ignore[reportArgumentType]
    if kind is FunctionType or issubclass(kind, type):
        return _is_defined_by_program(value) or "<" in getattr(value, "__qualname__", "")
    if kind is BuiltinFunctionType:  # such as `random.random`, which is a generator's method
        return not isinstance(getattr(value, "__self__", None), (ModuleType, type, type(None)))
    return kind not in _NOT_SHARED


def _is_defined_by_program(value: object) -> bool:
    """Return whether a function or class, or any other value's class, is of `__main__`."""
    is_code = type(value) is FunctionType or issubclass(type(value), type)
    return getattr(value if is_code else type(value), "__module__", "") == "__main__"


def _class_attributes(inherited: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yield the data that the snapshot's classes hold, which calls may have changed."""
    for class_name, each in snapshot_values.classes_of(inherited).items():
        for name, value in vars(each).items():
            is_data = not (hasattr(type(value), "__get__") or isinstance(value, each))
            if is_data and not name.startswith("__") and not name.endswith("_"):
                yield f"class:{class_name}:{name}", value


def _submodules(variables: dict[str, Any]) -> list[str]:
    """Return the imported submodules of the packages in variables, as of `import xml.dom`."""
    modules = [value for value in variables.values() if isinstance(value, ModuleType)]
    prefixes = tuple(f"{vars(module).get('__name__')}." for module in modules)
    names = [name for name in list(sys.modules) if isinstance(name, str)]
    return [name for name in names if name.startswith(prefixes) and "._" not in name]


def _array_views(variables: dict[str, Any]) -> dict[int, Any]:
    """Return the owner of each NumPy view, by its id, that shares memory with another variable."""
    array = getattr(sys.modules.get("numpy"), "ndarray", None)
    by_owner: dict[int, tuple[Any, dict[int, Any]]] = {}
    for value in variables.values():
        if type(value) is array and not value.dtype.hasobject:
            owner = value.base if type(value.base) is array else value
            by_owner.setdefault(id(owner), (owner, {}))[1][id(value)] = value
    return {
        key: owner
        for owner, sharers in by_owner.values()
        if len(sharers) > 1 and owner.flags.forc
        for key in sharers
        if key != id(owner)
    }
