"""Which objects have to stay one object in a save, and which belong to a module."""

from __future__ import annotations

import sys
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .own_modules import OwnModule
    from .pickler import Reference

_SMALL_TEXT = 1024
# Two copies of one of these cannot be told from one, or it is pickled by its name.
_NOT_SHARED = (int, float, bool, type(None), tuple, CodeType, ModuleType, BuiltinFunctionType)


def may_be_shared(value: object) -> bool:
    """Return whether two pickles of an object would give two objects where one is wanted."""
    kind = type(value)
    if kind is str or kind is bytes:
        return len(value) > _SMALL_TEXT  # pyright: ignore[reportArgumentType]
    if kind is FunctionType or issubclass(kind, type):
        return is_defined_by_program(value) or "<" in getattr(value, "__qualname__", "")
    if kind is BuiltinFunctionType:  # such as `random.random`, which is a generator's method
        return not isinstance(getattr(value, "__self__", None), (ModuleType, type, type(None)))
    return kind not in _NOT_SHARED


def is_defined_by_program(value: object) -> bool:
    """Return whether a function or class, or any other value's class, was defined in `__main__`."""
    if type(value) is FunctionType and value.__globals__.get("__name__") == "__main__":
        return True
    is_code = type(value) is FunctionType or issubclass(type(value), type)
    return getattr(value if is_code else type(value), "__module__", "") == "__main__"


def string_constants(places: dict[str, Any]) -> list[str]:
    """Return the short strings in own modules' places, which their code may compare with `is`."""
    return [each for each in places.values() if type(each) is str and len(each) <= _SMALL_TEXT]


def string_references(places: dict[str, Any]) -> dict[int, Reference]:
    """Return the references by which `string_constants` stay their modules' own objects.

    Each is the string's encoding, since a reference that held the string would refer to itself.
    """
    references: dict[int, Reference] = {
        id(each): each.encode(errors="surrogatepass") for each in string_constants(places)
    }
    if marker := getattr(sys.modules.get("argparse"), "SUPPRESS", None):  # every parser holds it
        references[id(marker)] = "attribute", "argparse", "SUPPRESS"
    return references


def module_references(own: dict[str, OwnModule], variables: dict[str, Any]) -> dict[int, Reference]:
    """Return the references to own modules' globals, and to what was imported from libraries.

    What `from library import name` gave thus stays the library's own object, and is not copied.
    So does a library's object that an own module holds under any name, as in `env = os.environ`.
    """
    references: dict[int, Reference] = {}
    ids_by_name: dict[str, set[int]] = {}
    under_any_name = set()  # the ids of the objects to look for under every public name
    for holder in (variables, *(each.attributes for each in own.values())):
        for name, value in list(holder.items()):
            if may_be_shared(value) and not is_defined_by_program(value):
                ids_by_name.setdefault(name, set()).add(id(value))
                is_plain = type(value) in (dict, list, set, str, bytes)
                if holder is not variables and not is_plain and type(value).__module__ not in own:
                    under_any_name.add(id(value))
    for module_name, module in list(sys.modules.items()):
        if module_name in own:
            references[id(own[module_name].attributes)] = "globals", module_name
        elif type(module) is ModuleType and module.__dict__.get("__name__") != "__main__":
            attributes = vars(module)
            for name in list(attributes) if under_any_name else attributes.keys() & ids_by_name:
                key = id(attributes.get(name))
                is_imported = key in ids_by_name.get(name, ()) and not name.startswith("__")
                is_renamed = key in under_any_name and not name.startswith(("_", "last_"))
                if is_imported or is_renamed:
                    references.setdefault(key, ("attribute", module_name, name))
    return references
