"""Reads and restores libraries' state: each :ProcessSetting, and modules' public constants."""

from __future__ import annotations

import os
import sys
from _blake2 import blake2b
from contextlib import suppress
from importlib import import_module
from itertools import pairwise
from types import CodeType, ModuleType
from typing import Any

from .own_modules import attributes_of
from .sharing import is_defined_by_program

SETTING, ATTRIBUTES = "setting:", "library:"  # how their keys in a save begin
_CONSTANTS = (type(None), bool, int, float, str)
_NOT_KEPT = "it was set in a library, which has been imported again"


def read_setting(setting: dict[str, str]) -> tuple[str, str, Any]:
    """Return what `write_setting` needs to give a new interpreter this one's setting."""
    value = eval(setting["read"], {"module": sys.modules[setting["module"]]})
    return setting["module"], setting["write"], value


def write_setting(saved: tuple[str, str, Any], own_modules: set[str]) -> None:
    """Run a saved setting's :writeWith."""
    module, write, value = saved
    exec(write, {"module": import_module(module), "value": value, "own_modules": own_modules})


def read_attributes(module: ModuleType, cell: str) -> dict[str, Any]:
    """Return what `write_attributes` needs to know of a module's public attributes.

    Only constants are kept. The others are named, so that a loss can be reported. Those of the
    standard library are left out, since they describe the interpreter and the machine.
    """
    attributes = attributes_of(module)
    is_standard = attributes["__name__"].partition(".")[0] in sys.stdlib_module_names
    saved: dict[str, Any] = {"version": _version(attributes), "cell": cell}
    saved |= {"prefix": sys.prefix, "pid": os.getpid()}
    saved |= {"constants": {}, "patched": [], "others": []}
    for name, value in list(attributes.items()):
        if type(name) is not str or name.startswith(("_", "last_")):
            continue
        if is_defined_by_program(value):
            saved["patched"].append(name)
        elif is_standard or issubclass(type(value), ModuleType):
            continue
        elif type(value) in _CONSTANTS:
            saved["constants"][name] = value
        else:
            saved["others"].append(name)
    return saved


def write_attributes(name: str, saved: dict[str, Any], cell: str) -> dict[str, str]:
    """Set a module's constants. Returns the attributes that it lacks, each with the reason."""
    if not (attributes := attributes_of(module := sys.modules.get(name))):
        return {}  # the variable that held it has been dropped
    if saved["version"] != _version(attributes):
        return {f"{name}.*": "another version of it is installed now, and has been imported"}
    changed = {
        each: value
        for each, value in saved["constants"].items()
        if each not in attributes or not _is_as_imported(value, attributes[each], saved)
    }
    reset = [each for each in saved["others"] if type(getattr(module, each, None)) in _CONSTANTS]
    computed = _computed_globals(attributes) if changed or reset else set()
    for attribute, value in changed.items():
        if type(value) is str:  # and so perhaps a path, in a cell that has moved
            attributes[attribute] = value.replace(f"{saved['cell']}/", f"{cell}/")
        elif value is None or attribute not in computed:
            attributes[attribute] = value
    lost = [each for each in saved["patched"] if not is_defined_by_program(attributes.get(each))]
    lost += [each for each in reset if each not in computed]
    return {f"{name}.{each}": _NOT_KEPT for each in lost}


def _is_as_imported(old: object, new: object, saved: dict[str, Any]) -> bool:
    """Return whether two constants are equal, but for the process id and `sys.prefix`."""
    if type(old) is not type(new):
        return False
    if type(old) is str:
        return new in (old, old.replace(saved["prefix"], sys.prefix))
    return old == new or (old, new) == (saved["pid"], os.getpid())


def _computed_globals(attributes: dict[str, Any]) -> set[str]:
    """Return the globals that a module's functions set to anything but one of their arguments.

    Such a flag, counter or descriptor describes the old process. Given `initialized = True`, a
    library would skip setting itself up in the new one.
    """
    if b"global " not in (source := _source(attributes)):
        return set()
    import dis  # only now, since few loads need it

    names = set()
    pending = list(compile(source, "<library>", "exec", dont_inherit=True).co_consts)
    while pending:
        if type(code := pending.pop()) is not CodeType:
            continue
        pending += code.co_consts
        arguments = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        steps = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
        for before, step in pairwise(steps):
            is_setter = before.opname.startswith("LOAD_FAST") and before.argval in arguments
            if step.opname == "STORE_GLOBAL" and not is_setter:
                names.add(step.argval)
    return names


def _version(attributes: dict[str, Any]) -> str:
    """Return a text that differs for another release of a module, whose constants may differ."""
    package = attributes_of(sys.modules.get(attributes["__name__"].partition(".")[0]))
    digest = blake2b(digest_size=8)
    for name in ("__version__", "VERSION", "version"):
        if isinstance(package.get(name), (str, tuple)):
            digest.update(ascii(package[name]).encode())
    digest.update(_source(attributes))
    return digest.hexdigest()


def _source(attributes: dict[str, Any]) -> bytes:
    """Return the contents of a module's `.py` file, or nothing if it has none."""
    if (path := str(attributes.get("__file__"))).endswith(".py"):
        with suppress(OSError), open(path, "rb") as file:
            return file.read()
    return b""
