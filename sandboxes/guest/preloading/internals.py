"""Preloading's uses of CPython's private parts. As with `cpython`, check it on a new version."""

from __future__ import annotations

import builtins
import ctypes
import os
import sys
import types
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import count, takewhile
from sys import modules
from typing import Any

_IMPORTLIB = vars(modules["_frozen_importlib"])
_ENVIRON = vars(os.environ)
_C_ENVIRON = ctypes.POINTER(ctypes.c_char_p).in_dll(ctypes.pythonapi, "environ")
_LAZY_IMPORT = getattr(types, "LazyImportType", None)  # from 3.15
_dropped_registries: list[object] = []
# These modules' handlers of a fork only renew locks and forget other threads, so a fork that comes
# before their first use needs none. From 3.13 that of `threading` also notes the new thread's id.
NEED_NO_FORK_HANDLERS = {"logging", "concurrent.futures.thread"}
if sys.version_info < (3, 13):
    NEED_NO_FORK_HANDLERS.add("threading")


@contextmanager
def recording_environment_reads(report: Callable[[bytes | None], None]) -> Iterator[None]:
    """Report each variable that the block looks up, and None if it goes through them all."""

    def encode_and_report(encode: Callable[[Any], bytes], name: Any) -> bytes:
        encoded = encode(name)  # which refuses a name that is not text
        report(encoded)
        return encoded

    def decode_and_report(decode: Callable[[bytes], Any], name: bytes) -> Any:
        report(None)
        return decode(name)

    mappings: list[Any] = [os.environ, os.environb]
    saved = [(mapping, mapping.encodekey, mapping.decodekey) for mapping in mappings]
    for mapping, encode, decode in saved:
        mapping.encodekey = partial(encode_and_report, encode)
        mapping.decodekey = partial(decode_and_report, decode)
    try:
        yield
    finally:
        for mapping, encode, decode in saved:
            mapping.encodekey = encode
            mapping.decodekey = decode


@contextmanager
def with_class(value: object, subclass: type) -> Iterator[None]:
    """Make `value` an instance of a subclass that adds no slots, for the length of the block.

    Python lets no list be given another `__class__`. A stand-in would not do, since an import may
    keep what it is given.
    """
    last_word = id(value) + object.__basicsize__ - ctypes.sizeof(ctypes.c_void_p)
    class_pointer = ctypes.c_void_p.from_address(last_word)
    # The collector takes an instance to hold a reference to its class.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(subclass))
    usual, class_pointer.value = class_pointer.value, id(subclass)
    try:
        yield
    finally:
        class_pointer.value = usual
        ctypes.pythonapi.Py_DecRef(ctypes.py_object(subclass))


def environment_table() -> dict[bytes, bytes]:
    """Return the dict behind `os.environ`."""
    return _ENVIRON["_data"]


def put_variables() -> set[bytes]:
    """Return the variables that C code sees otherwise than `os.environ`, as after `os.putenv`."""
    entries = takewhile(bool, map(_C_ENVIRON.__getitem__, count()))
    pairs = {entry.partition(b"=")[::2] for entry in entries}
    return {name for name, _ in pairs ^ environment_table().items()}


def replace_module_locks(make_lock: Callable[[str], Any]) -> Callable[[str], Any]:
    """Have importlib call `make_lock` before it searches for a module. Returns the usual maker.

    Unlike a finder it is not seen in `sys.meta_path`, and unlike a wrapper it leaves no frame.
    """
    usual = _IMPORTLIB["_ModuleLockManager"]
    _IMPORTLIB["_ModuleLockManager"] = make_lock
    # From 3.15 a submodule's import takes this lock, which holds its packages' too.
    if with_packages := _IMPORTLIB.get("_HierarchicalLockManager"):
        _IMPORTLIB["_HierarchicalLockManager"] = make_lock
        return lambda name: with_packages(name) if "." in name else usual(name)
    return usual


@contextmanager
def making_modules_with(new_module: Callable[[str], Any]) -> Iterator[None]:
    """Have importlib get its empty modules from `new_module` during the block."""
    usual = _IMPORTLIB["_new_module"]
    _IMPORTLIB["_new_module"] = new_module
    try:
        yield
    finally:
        _IMPORTLIB["_new_module"] = usual


@contextmanager
def reporting_imports(report: Callable[[str], None]) -> Iterator[None]:
    """Report the name of each module that the block imports, even if it is loaded already."""
    usual_import, usual_load = builtins.__import__, _IMPORTLIB["_find_and_load"]

    def import_and_report(
        name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
    ) -> Any:
        module = usual_import(name, globals, locals, fromlist, level)
        if level:
            package = (globals.get("__package__") or "").rsplit(".", level - 1)[0]
            name = f"{package}.{name}" if name else package
        report(name)
        for each in fromlist or ():
            if f"{name}.{each}" in modules:
                report(f"{name}.{each}")
        return module

    def load_and_report(name: str, importer: Any, **options: Any) -> Any:
        try:
            return usual_load(name, importer, **options)
        finally:
            report(name)

    for function in (import_and_report, load_and_report):  # so that warnings pass over its frame
        function.__code__ = function.__code__.replace(co_filename="<frozen importlib._bootstrap>")
    builtins.__import__ = import_and_report
    _IMPORTLIB["_find_and_load"] = load_and_report
    try:
        yield
    finally:
        builtins.__import__ = usual_import
        _IMPORTLIB["_find_and_load"] = usual_load


def is_resolved_import(before: Any, after: Any) -> bool:
    """Return whether a variable held a `lazy import`, and now has what that names."""
    if type(before) is not _LAZY_IMPORT:
        return False
    name = repr(before).split("'")[1]  # `resolve` could run an import
    module, _, attribute = name.rpartition(".")
    members = getattr(modules.get(module), "__dict__", {})
    return modules.get(name, before) is after or members.get(attribute, before) is after


def _map_memory() -> memoryview | None:
    """Return all memory as words, or None where dicts have no `change_counter` (from 3.14)."""
    if sys.version_info >= (3, 14) or sys.maxsize < 2**62 or "t" in sys.abiflags:
        return None
    memory = (ctypes.c_uint64 * (1 << 54)).from_address(0)
    return memoryview(memory).cast("B").cast("Q")


_MEMORY = _map_memory()
read_word = None if _MEMORY is None else _MEMORY.__getitem__


def change_counter(table: dict[Any, Any]) -> int:
    """Return the place, in words, of the number that CPython raises at each change to a dict.

    Reading it copies no page, as a look at the dict's values would.
    """
    return (id(table) + object.__basicsize__) // 8 + 1  # `ma_version_tag`, after `ma_used`


def change_count(table: dict[Any, Any]) -> int | None:
    """Return the value of a dict's `change_counter`, or None if it has none."""
    return read_word(change_counter(table)) if read_word else None


def swap_items(one: dict[str, Any], other: dict[str, Any]) -> None:
    """Exchange the items of two ordinary dicts, which must have change counters.

    No reference count changes. That spares a child that imports pandas 150 page faults.
    """
    assert _MEMORY is not None
    first, second = change_counter(one) - 1, change_counter(other) - 1
    _MEMORY[first : first + 3], _MEMORY[second : second + 3] = (  # the size, counter and items
        memoryview(_MEMORY[second : second + 3].tobytes()).cast("Q"),
        memoryview(_MEMORY[first : first + 3].tobytes()).cast("Q"),
    )


def clear_attribute_cache() -> None:
    """Empty CPython's cache of classes' attributes.

    Replacing an entry changes the reference count of the name in it, wherever that lies. That costs
    a child that uses pandas 110 page faults.
    """
    names = vars(sys)
    (names.get("_clear_internal_caches") or names["_clear_type_cache"])()


def note_new_filters() -> None:
    """Tell `warnings` that its list of filters has changed."""
    names = vars(modules["_warnings"])
    if sys.version_info < (3, 14):
        names["_filters_mutated"]()
        return
    names["_acquire_lock"]()
    try:
        names["_filters_mutated_lock_held"]()
    finally:
        names["_release_lock"]()


def logging_levels(logging: Any) -> list[dict[Any, Any]]:
    """Return the dicts in which `logging` keeps the names of levels."""
    return [logging._levelToName, logging._nameToLevel]


def forget_binding_registries() -> None:
    """Drop the registries of pybind11 and nanobind, which refuse to define a class twice."""
    get_state = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyInterpreterState_Get", ctypes.pythonapi))
    get_dict = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)(
        ("PyInterpreterState_GetDict", ctypes.pythonapi)
    )
    state = ctypes.cast(get_dict(get_state()), ctypes.py_object).value
    if not _dropped_registries:  # later copies have to share the new ones
        keys = [key for key in state if str(key).startswith(("__pybind11", "__nb_internals"))]
        _dropped_registries.append([state.pop(key) for key in keys])
