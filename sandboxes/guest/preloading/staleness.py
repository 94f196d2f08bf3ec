"""Decides whether importing a module now would give just what the parent's import gave."""

from __future__ import annotations

import sys
from contextlib import suppress
from importlib.machinery import PathFinder
from operator import is_
from os import F_OK, access, getcwd, listdir
from os.path import dirname, isdir
from typing import Any

from ..snippet import script
from . import arguments, internals, masks
from .attributes import ABSENT, is_own_state
from .catalogue import STREAMS, Catalogue
from .effects import current_list

# Python sets these itself. The streams are checked only for the modules that hold one.
_UNWATCHED_IN_SYS = {
    *STREAMS,
    *("last_type", "last_value", "last_traceback", "last_exc", "argv", "path", "meta_path"),
}
_NOTEBOOK_BUILTINS = ("_", "__", "___", "__magics__")
_AGENT = __name__.partition(".")[0]


def is_stale(catalogue: Catalogue, number: int) -> bool:
    """Return whether anything has changed that the import of a hidden module depends on."""
    new = catalogue.closures[number] & ~catalogue.given
    return bool(
        has_other_inputs(catalogue, number)
        or _has_other_search(catalogue, new)
        or _has_other_files(catalogue, new)
        or _has_other_arguments(catalogue, new)
        or _is_patched(catalogue, number, new)
        or (new & catalogue.warned and _would_warn(catalogue, number))
        or not all(effect.fits() for effect in catalogue.pending_effects(number))
    )


def has_other_inputs(catalogue: Catalogue, number: int) -> bool:
    """Return whether the import would meet other modules or other environment variables."""
    closure = catalogue.closures[number]
    new = closure & ~catalogue.given
    if new & catalogue.spoiled:
        return True
    if not catalogue.has_only_given() and _has_other_modules(catalogue, closure):
        return True
    changed = _changed_variables(catalogue, closure)
    if new & catalogue.unrepeatable:
        changed |= internals.put_variables() - catalogue.put_variables
    return any(_readers_of(catalogue, name) & new for name in changed)


def _has_other_modules(catalogue: Catalogue, closure: int) -> bool:
    """Return whether `sys.modules` has any of these names for another module than ours."""
    imported = closure & ~catalogue.by_products
    if not sys.modules.keys().isdisjoint(
        masks.select(catalogue.names, imported & ~catalogue.given)
    ):
        return True
    old = imported & catalogue.given
    present = map(sys.modules.get, masks.select(catalogue.names, old))
    return not all(map(is_, present, masks.select(catalogue.modules, old)))


def _readers_of(catalogue: Catalogue, variable: bytes) -> int:
    """Return the modules whose import may have read an environment variable."""
    readers = catalogue.all_variables | catalogue.variables.get(variable, 0)
    # A linker may keep a name as the end of a longer one. A single word is often that by chance.
    wanted = b"%b\0" % variable if b"_" in variable else b"\0%b\0" % variable
    for mask, words in catalogue.native_words:
        if wanted in words:
            readers |= mask
    return readers


def _changed_variables(catalogue: Catalogue, closure: int) -> set[bytes]:
    """Return the variables that have changed, other than by an import in `closure`."""
    now = internals.environment_table()
    if now == catalogue.environment:
        return set()
    changed = {name for name, _ in now.items() ^ catalogue.environment.items()}
    for author, effect in catalogue.variable_effects:
        if closure >> author & 1 and now.get(effect.name) == effect.after:
            changed.discard(effect.name)
    return changed


def _has_other_search(catalogue: Catalogue, new: int) -> bool:
    """Return whether the search for one of the modules could now end elsewhere."""
    names: list[str] | None = None
    is_asked_first = True
    for finder in (*sys.path_hooks, *sys.meta_path):
        if finder is PathFinder:
            is_asked_first = False
        elif finder not in catalogue.finders and not _is_the_agents(finder):
            if is_asked_first:
                return True
            names = names or masks.select(catalogue.names, new & ~catalogue.loaded)
            if any(_finds(finder, name) for name in names if "." not in name):
                return True
    if sys.path[1:] == catalogue.path:
        others = sys.path[:1]
    elif [entry for entry in sys.path if entry in catalogue.path] == catalogue.path:
        others = [entry for entry in sys.path if entry not in catalogue.path]
    else:
        return True
    return is_asked_first or any(_supplies(catalogue, entry, new) for entry in others)


def _finds(finder: Any, name: str) -> bool:
    """Return whether a finder has a top-level module, or fails when it is asked."""
    with suppress(Exception):
        return finder.find_spec(name, None) is not None
    return True


def _supplies(catalogue: Catalogue, entry: str, new: int) -> bool:
    """Return whether an entry of `sys.path` may hold something that the modules looked for."""
    try:
        files = listdir(entry or ".")
    except FileNotFoundError:
        return False
    except (OSError, TypeError, ValueError):  # such as a zip file
        return True
    for file in files:
        name, _, suffix = file.partition(".")
        if readers := catalogue.top_names.get(name, 0) & new:
            is_module = suffix.endswith(("py", "pyc", "so"))
            # A folder with no `__init__` counts only where there is no other module of its name.
            is_package = access(f"{entry or '.'}/{file}/__init__.py", F_OK)
            if is_module or is_package or (not suffix and readers & ~catalogue.loaded):
                return True
        if file.endswith("-info") and catalogue.distributions & new:
            return True
    return False


def _has_other_files(catalogue: Catalogue, new: int) -> bool:
    """Return whether the cell now has a file that one of the imports looked for."""
    if not new & catalogue.file_readers:
        return False
    if new & catalogue.directory:
        try:
            if getcwd() != script.work_directory():
                return True
        except OSError:  # it has been deleted
            return True
    for path, readers in catalogue.paths.items():
        if readers & new and access(_in_cell(path), F_OK):
            return True
    for path, readers in catalogue.listings.items():
        folder = _in_cell(path)
        if readers & new and isdir(folder) and set(listdir(folder)) - {script.MAIN}:
            return True
    return False


def _in_cell(path: str) -> str:
    """Return a recorded path with this child's own directory, which Landlock makes differ."""
    return path.replace("\0", dirname(script.work_directory()))


def _has_other_arguments(catalogue: Catalogue, new: int) -> bool:
    """Return whether the arguments have changed, and one of the imports may depend on them."""
    # An import may have kept the first list without looking into it.
    may_matter = new & catalogue.arguments or sys.argv is not arguments.ARGV
    return bool(may_matter) and sys.argv != catalogue.argv


def _is_patched(catalogue: Catalogue, number: int, new: int) -> bool:
    """Return whether the program has changed a module or class that the import would use."""
    for name, holders in catalogue.streams.items():
        if holders & new and getattr(sys, name, None) is not catalogue.stream_objects[name]:
            return True
    tables = catalogue.tables
    for table in tables.touched(catalogue.closure_tables[number] & catalogue.given_tables):
        holder = tables.holders[table]
        if type(holder) is dict:  # a registry, in which `Effect.fits` finds any clash
            continue
        if any(_is_patch(holder, *change) for change in tables.differences(table)):
            return True
    return False


def _is_patch(holder: Any, key: Any, before: Any, after: Any) -> bool:
    """Return whether a change to an attribute is more than ordinary use brings."""
    if is_own_state(key, before) or (holder is sys and key in _UNWATCHED_IN_SYS):
        return False
    if key in _NOTEBOOK_BUILTINS and holder is sys.modules.get("builtins") and not callable(after):
        return False  # but `gettext.install` makes `_` a function, which an import may call
    if key == "tempdir" and after is None and getattr(holder, "__name__", "") == "tempfile":
        return False  # each child forgets it, and works it out again from the same variables
    if key == "filters" and holder is sys.modules.get("warnings"):
        return False  # `catch_warnings` swaps the list, whose items `_would_warn` judges
    if internals.is_resolved_import(before, after):
        return False
    return not (
        (before is ABSENT and _is_from_submodule(holder, key, after)) or _is_the_agents(after)
    )


def _is_from_submodule(package: Any, key: Any, value: Any) -> bool:
    """Return whether a value is the package's submodule, or a class that it exports on demand."""
    prefix = f"{getattr(package, '__name__', '')}."
    if isinstance(value, type) and "__getattr__" in vars(package):
        return value.__name__ == key and str(value.__module__).startswith(prefix)
    return sys.modules.get(f"{prefix}{key}") is value


def _is_the_agents(value: Any) -> bool:
    """Return whether a function or class is ours, such as a callback among the builtins."""
    return callable(value) and str(getattr(value, "__module__", "")).startswith(_AGENT)


def _would_warn(catalogue: Catalogue, number: int) -> bool:
    """Return whether a warning that was ignored in the parent might now be shown or raised."""
    if catalogue.warned >> number & 1:  # Python shows those that the script itself causes
        return True
    filters = current_list("warnings", "filters")
    shown = [each for each in filters if each[0] != "ignore" and each not in catalogue.filters]
    ignoring = [each for each in catalogue.filters if each[0] == "ignore"]
    return bool(shown) or not all(each in filters for each in ignoring)
