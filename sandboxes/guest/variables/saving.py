"""Writes every variable that can be pickled, and says which cannot."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Callable, Iterator
from functools import partial
from time import monotonic
from types import FunctionType, ModuleType
from typing import Any, BinaryIO

from . import libraries, own_modules, sharing, snapshot_values
from .loading import is_definition, is_module_state
from .pickler import STALL_S, VariablePickler, digest_of, measure
from .sections import Abandoned, describe, report, time_limit, write_piece
from .sharing import may_be_shared
from .snapshot_values import SCRIPT_NAMES, SnapshotValues


class Saving:
    """One save of `namespace`. `inherited` is the namespace as the snapshot left it.

    Besides variables, it saves entries whose key has a colon: the attributes of the snapshot's
    classes, the agent's `extras`, the data of own modules, and what is kept of libraries.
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
        """Write the save. Returns what is left out, each with the reason."""
        deadline = monotonic() + order["limits"]["timeout_s"] / 2
        work = header["work"]
        snapshot = SnapshotValues(self._namespace, self._inherited, work)
        own = snapshot.modules
        self._refer_to_unchanged(snapshot, order["digests"])
        self._references = sharing.module_references(own, self._variables) | self._references
        self._entries |= dict(_class_attributes(self._inherited))
        self._entries |= {f"extra:{name}": value for name, value in extras.items()}
        self._add_libraries(order["settings"], own, os.path.dirname(work))
        own_values = own_modules.values_in(own)
        self._add_own_modules(own_values)
        groups = self._groups(order["most_bytes"], deadline)
        as_inherited = [name for name in self._dropped if self._is_inherited(name)]
        header = header | {
            "names": list(self._variables),
            "as_inherited": as_inherited,
            "unchanged": self._unchanged,
            "submodules": _submodules(self._variables),
            "groups": groups,
            "modules": {
                name: {"names": own[name].names(), "code": own[name].code}
                for name in _import_order(own, self._variables)
            },
            "places": list(own_values),
            "module_digests": {
                keys[0]: digest_of([self._entries[key] for key in keys], self._references, work)
                for keys in groups
                if all(key.startswith(own_modules.PREFIX) for key in keys)
                and monotonic() < deadline
            },
        }
        write_piece(stream, json.dumps(header).encode())
        write_piece(stream, b"")
        references = sharing.string_references(own_values) | self._references
        for keys in groups:
            self._announce(keys[0])
            pickler = VariablePickler(partial(write_piece, stream), references, self._views)
            try:
                for key in keys:
                    pickler.dump_in_time(self._entries[key])
            except BaseException as error:  # the section is left unfinished, and will not load
                self._dropped |= dict.fromkeys(keys, describe(error))
            write_piece(stream, b"")
        return report(self._losses(), self._variables)

    def _losses(self) -> dict[str, str]:
        """Return the dropped entries. An own module's value is named once, and a cache never."""
        losses = {}
        named = set()
        for key, why in self._dropped.items():
            if key.startswith(own_modules.PREFIX) and key in self._entries:
                value = self._entries[key]
                if own_modules.is_cache(value) or (may_be_shared(value) and id(value) in named):
                    continue
                named.add(id(value))
            losses[key] = why
        return losses

    def _is_inherited(self, name: str) -> bool:
        return name in self._inherited and self._inherited[name] is self._variables.get(name)

    def _refer_to_unchanged(self, snapshot: SnapshotValues, digests: dict[str, str]) -> None:
        """Refer to the snapshot's large values that no call has changed, and to their parts."""
        for name, digest in digests.items():
            self._announce(name)
            parts = snapshot.parts_if_same(name, digest)
            if parts is not None:
                self._unchanged[name] = digest
                self._kept_alive.append(parts)
                for place, part in enumerate(parts):
                    if place == 0 or may_be_shared(part):
                        self._references.setdefault(id(part), ("part", name, place))

    def _add_libraries(self, settings: list[dict[str, str]], own: Any, cell: str) -> None:
        """Add the settings, and the attributes of each library's module that a variable holds."""
        for setting in settings:
            if setting["module"] in own:  # such as the program's own csv.py
                continue
            key = libraries.SETTING + setting["name"]
            self._announce(key)
            try:
                with time_limit(STALL_S, f"reading it took more than {STALL_S} s"):
                    self._entries[key] = libraries.read_setting(setting)
            except BaseException as error:
                self._dropped[key] = describe(error)
        for value in self._variables.values():
            name = own_modules.attributes_of(value).get("__name__", "__main__")
            if name != "__main__" and name not in own and sys.modules.get(name) is value:
                self._entries[libraries.ATTRIBUTES + name] = libraries.read_attributes(value, cell)

    def _add_own_modules(self, own_values: dict[str, Any]) -> None:
        """Add the own modules' data.

        A variable that holds a module's unpicklable callable gets the one that importing makes.
        """
        held = {id(value) for value in self._variables.values() if callable(value)}
        for key, value in own_values.items():
            _, module, holder, name = key.split(":", 3)
            try:
                if id(value) in held and not holder and not sharing.is_defined_by_program(value):
                    self._announce(key)
                    measure(value, self._references)
            except BaseException as error:
                self._dropped[key] = describe(error)
                self._references[id(value)] = "attribute", module, name
            else:
                self._entries[key] = value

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
            if id(value) in holders:  # it has been tried already, in an earlier entry
                leaders[key] = leader_of(holders[id(value)])
                continue
            self._announce(key)
            try:
                if monotonic() > deadline:
                    raise Abandoned("the time for saving ran out before its turn")
                size, _, parts = measure(value, self._references, self._views, most_bytes)
            except BaseException as error:
                self._dropped[key] = describe(error)
                continue
            leaders[key] = key
            most_bytes -= size
            shared = [part for part in parts if may_be_shared(part)]
            self._kept_alive.append(shared)
            for holder in {holders.setdefault(id(part), key) for part in shared}:
                leaders[leader_of(key)] = leader_of(holder)
        groups: dict[str, list[str]] = {}
        for key in sorted(leaders, key=self._turn):
            groups.setdefault(leader_of(key), []).append(key)
        return sorted(groups.values(), key=self._turn_of_group)

    def _turn(self, key: str) -> int:
        """Return when an entry is loaded: definitions first, then data, then modules' state."""
        if is_module_state(key):
            return 2
        return 0 if is_definition(self._entries[key]) else 1

    def _turn_of_group(self, keys: list[str]) -> int:
        return max((self._turn(key) for key in keys if not is_module_state(key)), default=2)


def _import_order(own: dict[str, Any], variables: dict[str, Any]) -> list[str]:
    """Return the own modules, with those first that calls are likely to have imported themselves.

    A circular import may work from only one end. In `sys.modules`, a module follows its imports.
    """
    named = []
    for value in variables.values():
        is_code = type(value) is FunctionType or issubclass(type(value), type)
        name = getattr(value, "__module__", None) if is_code else None
        named.append(own_modules.attributes_of(value).get("__name__", name))
    ordered = [name for name in named if type(name) is str and name in own]
    return list(dict.fromkeys([*ordered, *reversed(own)]))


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
