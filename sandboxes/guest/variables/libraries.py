"""What calls have changed in libraries: the ontology's :ProcessSetting, and modules' attributes."""

from __future__ import annotations

import sys
from _blake2 import blake2b
from contextlib import suppress
from importlib import import_module
from types import ModuleType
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
    for attribute, value in saved["constants"].items():
        is_text = type(value) is str  # and so perhaps a path, in a cell that has moved
        attributes[attribute] = value.replace(f"{saved['cell']}/", f"{cell}/") if is_text else value
    lost = [each for each in saved["patched"] if not is_defined_by_program(attributes.get(each))]
    lost += [each for each in saved["others"] if type(getattr(module, each, None)) in _CONSTANTS]
    return {f"{name}.{each}": _NOT_KEPT for each in lost}


def _version(attributes: dict[str, Any]) -> str:
    """Return a text that differs for another release of a module, whose constants may differ."""
    package = attributes_of(sys.modules.get(attributes["__name__"].partition(".")[0]))
    digest = blake2b(digest_size=8)
    for name in ("__version__", "VERSION", "version"):
        if isinstance(package.get(name), (str, tuple)):
            digest.update(ascii(package[name]).encode())
    if str(path := attributes.get("__file__")).endswith(".py"):
        with suppress(OSError), open(str(path), "rb") as file:
            digest.update(file.read())
    return digest.hexdigest()
