"""Extension modules: what their C code may read, and loading one a second time."""

from __future__ import annotations

import _imp
import os
import re
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from os import mkdir, rmdir, unlink, urandom
from os.path import basename, dirname
from shutil import copyfileobj
from typing import Any

from ..snippet import script
from . import internals

_ELF_64 = b"\x7fELF\x02\x01"
_SECTION_TABLE = struct.Struct("<40xQ10xHHH")  # offset, entry size, entries, entry of the names
_SECTION = struct.Struct("<I20xQQ")  # name, offset, size
_find_names = re.compile(rb"[A-Z][A-Z0-9_]{2,}\0").findall


def loaded_libraries() -> set[bytes]:
    """Return the paths of the files whose code is mapped into this process."""
    with suppress(OSError), open("/proc/self/maps", "rb") as maps:
        lines = (line.rstrip().split(None, 5) for line in maps)
        return {fields[5] for fields in lines if len(fields) == 6 and b"x" in fields[1]}
    return set()


def variable_names(library: bytes) -> bytes:
    """Return the constants in a library that could name a variable, between zero bytes.

    C code reads the environment unseen, but it must have `getenv` and the variable's name.
    """
    names = set(_find_names(_constants_if_it_calls(library, b"getenv\0")))
    return b"\0" + b"".join(names) if names else b""


def may_read_arguments(library: bytes) -> bool:
    """Return whether a library has both the function and the name that fetch `sys.argv`."""
    return b"argv\0" in _constants_if_it_calls(library, b"PySys_Get")


def _constants_if_it_calls(library: bytes, function: bytes) -> bytes:
    """Return a library's constants if it links a function with that in its name, or else none."""
    with suppress(OSError, KeyError, struct.error), open(library, "rb") as file:
        sections = _sections(file.fileno())
        if function in os.pread(file.fileno(), *sections[b".dynstr"]):
            return os.pread(file.fileno(), *sections[b".rodata"])
    return b""


def _sections(fd: int) -> dict[bytes, tuple[int, int]]:
    """Return the size and offset of each section of an ELF file, by name."""
    header = os.pread(fd, _SECTION_TABLE.size, 0)
    if not header.startswith(_ELF_64):
        return {}
    start, step, entries, names_entry = _SECTION_TABLE.unpack(header)
    table = os.pread(fd, step * entries, start)
    _, offset, size = _SECTION.unpack_from(table, step * names_entry)
    names = os.pread(fd, size, offset)
    found = (_SECTION.unpack_from(table, step * entry) for entry in range(entries))
    return {names[at : names.index(0, at)]: (size, offset) for at, offset, size in found}


def load_from_copy(name: str) -> Callable[[], None]:
    """Have the extension module `name` loaded from a copy of its file, until the result is called.

    The copy has static variables of its own, so it starts as if it had never been imported.
    """
    create = _imp.create_dynamic

    def create_from_copy(spec: Any, *args: Any) -> Any:
        if spec.name != name:
            return create(spec, *args)
        origin = spec.origin
        with _temporary_copy(origin) as copy:
            spec.origin = copy
            try:
                module = create(spec, *args)
            finally:
                spec.origin = origin
        if hasattr(module, "__file__"):
            module.__file__ = origin
        return module

    internals.forget_binding_registries()
    _imp.create_dynamic = create_from_copy
    return partial(setattr, _imp, "create_dynamic", create)


@contextmanager
def _temporary_copy(path: str) -> Iterator[str]:
    """Yield the path of a copy of a file, in the cell's home directory.

    The program may have changed `HOME`, or patched `os`, so neither is consulted.
    """
    folder = f"{dirname(script.work_directory())}/home/.{urandom(8).hex()}"
    copy = f"{folder}/{basename(path)}"
    mkdir(folder)
    try:
        with open(path, "rb") as source, open(copy, "wb") as target:
            copyfileobj(source, target)
        yield copy
    finally:
        with suppress(FileNotFoundError):
            unlink(copy)
        rmdir(folder)
