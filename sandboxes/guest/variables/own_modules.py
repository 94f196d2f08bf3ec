"""The modules that come from the workspace's own files, and the places where they hold data.

A new interpreter imports such a module again, and is then given the data. A *holder* is the module,
or a class, function or closure cell that its code defines. A *place* is one attribute of a holder,
and its key in a save is `own:MODULE:HOLDER:NAME`.
"""

from __future__ import annotations

import os
import sys
from _blake2 import blake2b
from abc import ABCMeta
from collections.abc import Mapping
from contextlib import suppress
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

PREFIX = "own:"


def find(work: str) -> dict[str, OwnModule]:
    """Return the imported modules whose source is a file of the cell's that no installer wrote."""
    modules = _own_modules(work)
    own_globals = {id(vars(each)) for each in modules.values()}
    return {name: OwnModule(each, own_globals) for name, each in modules.items()}


def attributes_of(module: object) -> dict[str, Any]:
    """Return a module's `vars` without making a lazy one load, or nothing for any other object."""
    is_module = issubclass(type(module), ModuleType)
    return object.__getattribute__(module, "__dict__") if is_module else {}


def values_in(modules: dict[str, OwnModule]) -> dict[str, Any]:
    """Return the value in each place of some modules, by its key."""
    return {key: value for each in modules.values() for key, value in each.values.items()}


def module_of(key: str) -> str:
    """Return the name of the module that a place is in."""
    return key.split(":")[1]


def is_cache(value: object) -> bool:
    """Return whether a value is an `lru_cache`, or a method of one, on a function of a module."""
    if type(value) is BuiltinFunctionType:
        value = value.__self__
    return _is_cache_wrapper(value) and not _is_from_call(vars(value).get("__wrapped__"))


class OwnModule:
    """One module's holders and data, as they are now."""

    def __init__(self, module: ModuleType, own_globals: set[int]) -> None:
        self._own_globals = own_globals  # the ids of all own modules' `vars`
        self.attributes = vars(module)
        self.values: dict[str, Any] = {}  # by key; what the module's code defines is not here
        self.code: dict[str, str] = {}  # a digest of each function's, by its path
        self._name = module.__name__
        self._holders: dict[str, Any] = {"": module}  # by path, such as `Class.method`
        for name, value in _named(self.attributes):
            if not _is_special(name) and not self._add_definition(name, value):
                self._add_place("", name, value)

    def names(self) -> list[str]:
        """Return the names of the module's attributes, but for Python's own and its submodules."""
        return [
            name
            for name, value in _named(self.attributes)
            if not _is_special(name) and value is not sys.modules.get(f"{self._name}.{name}", self)
        ]

    def put(self, key: str, value: Any) -> None:
        """Put a value in a place. Raises LookupError if its holder is gone."""
        _, _, path, name = key.split(":", 3)
        if path not in self._holders:
            raise LookupError(f"its file does not define {path}")
        if key not in self.values or self.values[key] is not value:
            setattr(self._holders[path], name, value)

    def _add_place(self, path: str, name: str, value: Any) -> None:
        if value is not sys.modules.get(f"{self._name}.{name}", self):
            self.values[f"{PREFIX}{self._name}:{path}:{name}"] = value

    def _add_definition(self, path: str, value: Any) -> bool:
        """Add a value's places, and return True, if the module's code defined it as `path`."""
        if type(value) in (staticmethod, classmethod):
            value = value.__func__
        if issubclass(type(value), type):
            is_defined = (value.__module__, value.__qualname__) == (self._name, path)
            if is_defined:
                self._add_class(path, value)
            return is_defined
        if type(value) is FunctionType:
            if _is_from_call(value):  # `functools.wraps` may have given it the module's name
                return False
            module, name = value.__module__, value.__qualname__
        elif _is_cache_wrapper(value):
            module, name = value.__module__, vars(value).get("__qualname__")
        else:
            return False
        if (module, name) != (self._name, path):
            return False
        self._add_function(path, value)
        return True

    def _add_class(self, path: str, kind: type) -> None:
        self._holders[path] = kind
        # An Enum or a library's model keeps its own records under private names.
        has_records = type(kind) not in (type, ABCMeta) and type(kind).__module__ != self._name
        for name, value in _named(vars(kind)):
            if self._add_definition(f"{path}.{name}", value):
                continue
            if hasattr(type(value), "__get__"):
                is_data = _is_from_call(value)
            else:
                is_record = name == "_abc_impl" or (has_records and name.startswith("_"))
                is_data = not is_record and not _is_special(name)
            if is_data:
                self._add_place(path, name, value)

    def _add_function(self, path: str, function: Any) -> None:
        self._holders[path] = function
        wrapped = vars(function).get("__wrapped__", self)
        if type(wrapped) is FunctionType and wrapped is not function:
            self._add_function(f"{path}.__wrapped__", wrapped)
        if type(function) is not FunctionType or id(function.__globals__) not in self._own_globals:
            return
        self.code[path] = blake2b(_text_of(function.__code__).encode(), digest_size=8).hexdigest()
        for name, value in _named(vars(function)):
            if not _is_special(name):
                self._add_place(path, name, value)
        for name in ("__defaults__", "__kwdefaults__"):
            if value := getattr(function, name):
                self._add_place(path, name, value)
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        for name, cell in cells:
            self._holders[f"{path}.<{name}>"] = cell
            with suppress(ValueError):  # it is empty
                if not _is_special(name) and cell.cell_contents is not wrapped:
                    self._add_place(f"{path}.<{name}>", "cell_contents", cell.cell_contents)


def _own_modules(work: str) -> dict[str, ModuleType]:
    found = {}
    installed: dict[str, set[str]] = {}
    for name, module in list(sys.modules.items()):
        attributes = attributes_of(module)
        path = attributes.get("__file__")
        if name == "__main__" or attributes.get("__name__") != name or type(path) is not str:
            continue
        if "@pytest_ar" in attributes:  # pytest rewrote this test file, and importing would not
            continue
        if path.endswith(".py") and _is_in_cell(path, work):
            depth = name.count(".") + 1 + path.endswith("/__init__.py")
            root = path.rsplit("/", depth)[0]
            if root not in installed:
                installed[root] = _installed_files(root)
            if path[len(root) + 1 :] not in installed[root]:
                found[name] = module
    return found


def _is_in_cell(path: str, work: str) -> bool:
    """Return whether a file is in the cell's directory, or in a private path such as /tmp."""
    if path.startswith(f"{os.path.dirname(work)}/"):
        return True
    if path.startswith((f"{sys.prefix}/", f"{sys.base_prefix}/")):
        return False
    with suppress(OSError):
        return os.stat(os.path.dirname(path)).st_dev == os.stat(work).st_dev
    return False


def _installed_files(root: str) -> set[str]:
    """Return the paths, from a directory of `sys.path`, of the files that were installed there."""
    paths = set()
    with suppress(OSError):
        for name in os.listdir(root):
            if name.endswith(".dist-info"):
                with suppress(OSError), open(f"{root}/{name}/RECORD", "rb") as record:
                    paths |= {os.fsdecode(line.partition(b",")[0]) for line in record}
    return paths


def _named(attributes: Mapping[Any, Any]) -> list[tuple[str, Any]]:
    return [(name, value) for name, value in list(attributes.items()) if type(name) is str]


def _is_special(name: str) -> bool:
    return name.startswith("__") and name.endswith("__")


def _is_cache_wrapper(value: object) -> bool:
    return type(value).__name__ == "_lru_cache_wrapper"


def _is_from_call(value: Any) -> bool:
    """Return whether a value is a function, method or property that a call's code defined."""
    if type(value) in (staticmethod, classmethod):
        value = value.__func__
    elif type(value) is property:
        value = value.fget
    return type(value) is FunctionType and value.__globals__ is vars(sys.modules["__main__"])


def _text_of(constant: Any) -> str:
    """Return code or one of its constants as text that is the same in every process."""
    if type(constant) is CodeType:
        return _text_of((constant.co_code, constant.co_names, constant.co_consts))
    if type(constant) is tuple:
        return repr([*map(_text_of, constant)])
    if type(constant) is frozenset:
        return repr(sorted(map(_text_of, constant)))
    return hex(constant) if type(constant) is int else ascii(constant)
