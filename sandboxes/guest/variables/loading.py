"""Reads a save into a new interpreter, and says which variables could not be made again."""

from __future__ import annotations

import io
import json
import os
import pickle
import sys
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

from . import libraries, own_modules
from .module_loading import ModuleLoading
from .sections import SectionReader, describe, report, time_limit
from .snapshot_values import SCRIPT_NAMES, SnapshotValues, base_references

_GROUP_S = 30
_DEFINITIONS = (ModuleType, type, FunctionType, BuiltinFunctionType, int, float, str, type(None))


def is_definition(value: object) -> bool:
    """Return whether a value is a module, a class, a function or a constant.

    These are loaded first and set at once, since a `__setstate__` or `__hash__` may name them.
    Data is not, or such code could change what has been loaded.
    """
    return issubclass(type(value), _DEFINITIONS)


def is_module_state(key: str) -> bool:
    """Return whether an entry is an own module's data, or something that is kept of a library."""
    return key.startswith((own_modules.PREFIX, libraries.SETTING, libraries.ATTRIBUTES))


def read_header(stream: io.BufferedReader) -> dict[str, Any]:
    """Return the first section of a save."""
    return json.loads(SectionReader(stream).readall())


class Loading:
    """One load into `namespace`. `inherited` is the namespace as the snapshot left it."""

    def __init__(
        self, namespace: dict[str, Any], inherited: dict[str, Any], announce: Callable[[str], None]
    ) -> None:
        self._namespace = namespace
        self._inherited = inherited
        self._announce = announce
        self._digests: dict[str, str] = {}
        self._parts: dict[str, list[Any] | None] = {}
        self._loaded: dict[str, Any] = {}
        self._dropped: dict[str, str] = {}
        self.extras: dict[str, Any] = {}

    def read(self, stream: io.BufferedReader, header: dict[str, Any], work: str) -> dict[str, str]:
        """Set the variables. Returns what could not be loaded, each with the reason."""
        namespace, builtins = self._namespace, self._namespace["__builtins__"]
        self._digests = header["unchanged"]
        if self._digests:  # before anything that is loaded can change them
            snapshot = SnapshotValues(namespace, self._inherited, work)
            for name, digest in self._digests.items():
                self._announce(name)
                self._parts[name] = snapshot.parts_if_same(name, digest)
        modules = ModuleLoading(header["modules"], work)
        digests = header["module_digests"]
        with modules.imported(base_references(namespace, self._inherited), self._announce):
            for keys in header["groups"]:
                self._announce(keys[0])
                section = SectionReader(stream)
                buffered = io.BufferedReader(section)
                if not (digest := digests.get(keys[0])) or not modules.is_as_imported(keys, digest):
                    self._read_group(_Unpickler(buffered, self._resolve, modules), keys)
                section.skip_rest()
        for name in header["submodules"]:
            if name not in sys.modules and name.partition(".")[0] in sys.modules:
                with suppress(Exception):
                    import_module(name)
        state = {key: self._loaded.pop(key) for key in list(self._loaded) if is_module_state(key)}
        self._assign(header, self._loaded, self._dropped)
        namespace["__builtins__"] = builtins  # cloudpickle sets its own with each function
        own_data = {
            key: value for key, value in state.items() if key.startswith(own_modules.PREFIX)
        }
        modules.assign(own_data, set(header["places"]))
        self._restore_libraries(state, set(header["modules"]), os.path.dirname(work))
        return report(self._dropped | modules.dropped, set(header["names"]))

    def _read_group(self, unpickler: pickle.Unpickler, keys: list[str]) -> None:
        """Load a group's values. Each is a pickle, which may refer to those before it.

        Modules' state comes last, and its failure costs no variable.
        """
        values = {}
        try:
            with time_limit(_GROUP_S, f"it took more than {_GROUP_S} s to load"):
                for key in keys:
                    values[key] = unpickler.load()
                    if is_definition(values[key]) and not is_module_state(key):
                        self._namespace[key] = values[key]
        except BaseException as error:
            if not all(is_module_state(key) for key in keys if key not in values):
                values = {}
            self._dropped |= {key: describe(error) for key in keys if key not in values}
        self._loaded |= values

    def _restore_libraries(self, state: dict[str, Any], own: set[str], cell: str) -> None:
        for key, saved in state.items():
            if key.startswith(own_modules.PREFIX):
                continue
            self._announce(key)
            try:
                with time_limit(_GROUP_S, f"it took more than {_GROUP_S} s to set"):
                    if key.startswith(libraries.SETTING):
                        libraries.write_setting(saved, own)
                    else:
                        self._dropped |= libraries.write_attributes(
                            key.partition(":")[2], saved, cell
                        )
            except BaseException as error:
                self._dropped[key] = describe(error)

    def _assign(
        self, header: dict[str, Any], loaded: dict[str, Any], dropped: dict[str, str]
    ) -> None:
        """Replace the namespace's variables, in their old order, and set the other entries."""
        namespace = self._namespace
        for name in namespace.keys() - SCRIPT_NAMES:
            del namespace[name]
        as_inherited = {*header["as_inherited"], *(dropped.keys() & self._digests.keys())}
        for name in header["names"]:
            if name in loaded:
                namespace[name] = loaded.pop(name)
            elif name in as_inherited and name in self._inherited:
                namespace[name] = self._inherited[name]
        for key, value in loaded.items():
            kind, *holder, name = key.split(":")
            with suppress(Exception):
                if kind == "extra":
                    self.extras[name] = value
                elif kind == "class":
                    setattr(self._inherited[holder[0]], name, value)

    def _resolve(self, kind: str, name: str = "", which: Any = None) -> Any:
        """Return the object that a save refers to, and does not hold."""
        if kind == "namespace":
            return self._namespace
        if kind == "inherited":
            return self._inherited[name]
        if kind == "globals":
            return vars(import_module(name))
        if kind == "attribute":
            return getattr(import_module(name), which)
        if (parts := self._parts[name]) is None:
            raise LookupError(f"the snapshot's setup has run again, and gave another {name}")
        return parts[which]


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: Any, resolve: Callable[..., Any], modules: ModuleLoading) -> None:
        super().__init__(file)
        self._resolve = resolve
        self._modules = modules

    def persistent_load(self, pid: Any) -> Any:
        return self._modules.string_constant(pid) if type(pid) is bytes else self._resolve(*pid)
