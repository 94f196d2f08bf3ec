"""The preloaded modules, with what each import loaded, consulted and changed.

Each module has a number, and a set of modules is a mask (`masks`).
"""

from __future__ import annotations

import sys
from collections import defaultdict
from contextlib import suppress
from types import ModuleType
from typing import Any

from .. import cpython
from . import internals, masks
from .attributes import ABSENT, AttributeTables
from .effects import Effect, VariableChange

STREAMS = ("stdin", "stdout", "stderr")
# Dicts of the standard library in which other modules register things.
_REGISTRIES = {
    "copyreg": lambda module: [module.dispatch_table],
    "logging": lambda module: [module.root.manager.loggerDict, *internals.logging_levels(module)],
}
_IMMUTABLE_TYPE = 1 << 8
# The copies of the earlier rounds fill the allocator's scattered holes.
_ROUNDS = 8
_LARGE_IMPORT = 50  # modules
_environment = internals.environment_table()


class Catalogue:
    """The records of all imports so far, and the surroundings in which they were made."""

    def __init__(self) -> None:
        self.numbers: dict[str, int] = {}
        self.names: list[str] = []
        self.modules: list[Any] = []  # ABSENT where the import failed
        self.closures: list[int] = []  # all that importing the module loads or looks for
        self.roots: list[int] = []  # the modules that a recipe named, and their packages
        self.tables = AttributeTables()
        self.own_tables: list[int] = []  # as a mask of tables
        self.closure_tables: list[int] = []  # the public ones of its closure
        self.effects: list[Effect] = []
        self.effect_authors: list[int] = []
        self.closure_effects: list[int] = []  # as a mask of effects

        self.at_start_up = 0
        self.loaded = 0
        self.by_products = 0  # put in `sys.modules` by another module's code
        self.unrepeatable = 0  # extension modules that a second import would not make anew
        self.warned = 0
        self.spoiled = 0  # always stale, such as those that have drawn random numbers
        self.given = 0  # those that the program can see
        self.given_tables = 0
        self.given_effects = 0

        # What was consulted, and by which modules.
        self.top_names: defaultdict[str, int] = defaultdict(int)  # looked for on `sys.path`
        self.variables: defaultdict[bytes, int] = defaultdict(int)
        self.all_variables = 0
        self.native_words: list[tuple[int, bytes]] = []  # see `native.variable_names`
        self.paths: defaultdict[str, int] = defaultdict(int)  # which did not exist
        self.listings: defaultdict[str, int] = defaultdict(int)  # which were empty
        self.distributions = 0  # looked for on `sys.path`
        self.directory = 0
        self.file_readers = 0  # those that are in `paths`, `listings` or `directory`
        self.arguments = 0
        self.streams = dict.fromkeys(STREAMS, 0)

        # The change count of `sys.modules` when it held just the given modules, if that is known.
        self._modules_count: int | None = None
        self._ready_tables: dict[int, dict[str, Any]] = {}  # `sys.modules` after a large import
        self._gathered = 0

        self.environment: dict[bytes, bytes] = {}
        self.variable_effects: list[tuple[int, VariableChange]] = []
        self.put_variables: set[bytes] = set()  # which C code has set
        self.path: list[str] = []
        self.filters: list[Any] = []
        self.argv: list[str] = []
        self.finders: list[Any] = []
        self.stream_objects: dict[str, Any] = {}

    def note_surroundings(self) -> None:
        """Take the process as it is now for the surroundings of every import."""
        self._modules_count = None
        self.environment = dict(_environment)
        self.put_variables = internals.put_variables()
        self.argv = sys.argv[:]
        finders = [*sys.meta_path, *sys.path_hooks]
        self.finders += [each for each in finders if each not in self.finders]
        self.stream_objects = {name: getattr(sys, name, None) for name in STREAMS}
        for number in self.tables.touched():
            self.tables.accept(number)

    def follow_home(self) -> None:
        """Expect the variables that name a new child's own directories."""
        for name in (b"HOME", b"TMPDIR"):
            if (value := _environment.get(name)) is not None:
                self.environment[name] = value

    def gather_names(self) -> None:
        """Replace the new names with copies that share a few pages."""
        new = self.names[self._gathered :]
        # Slicing a longer string is a way to get a new object with the same text.
        rounds = [[f"{name} "[:-1] for name in new] for _ in range(_ROUNDS)]
        self.names[self._gathered :] = rounds[-1]
        self._gathered = len(self.names)

    def prepare_for_children(self) -> None:
        """Do ahead the work of giving the `roots`. No caller's code may have run here."""
        self._modules_count = internals.change_count(sys.modules)
        self._ready_tables = {}
        for number in self.roots:
            new = self.closures[number] & self.loaded & ~self.given
            if self._modules_count is not None and new.bit_count() >= _LARGE_IMPORT:
                names, found = masks.select(self.names, new), masks.select(self.modules, new)
                table = sys.modules | dict(zip(names, found, strict=True))
                table["__main__"] = None  # or it would outlive the end of the run
                self._ready_tables[number] = table

    def has_only_given(self) -> bool:
        """Return True if `sys.modules` is known to hold the given modules and no others."""
        count = self._modules_count
        return count is not None and count == internals.change_count(sys.modules)

    def add(self, name: str) -> int:
        """Give a module the next number, and return it."""
        number = self.numbers[name] = len(self.names)
        self.names.append(name)
        self.modules.append(ABSENT)
        self.closures.append(1 << number | self.at_start_up)
        for each in (self.own_tables, self.closure_tables, self.closure_effects):
            each.append(0)
        return number

    def set_loaded(self, number: int, module: Any) -> None:
        """Record an imported module as one that the program can see, and watch its attributes."""
        self.modules[number] = module
        self.loaded |= 1 << number
        self.given |= 1 << number
        name = self.names[number]
        is_lazy = type(module).__module__ == "importlib.util"  # a look at it would load it
        if issubclass(type(module), ModuleType) and not (is_lazy or self.by_products >> number & 1):
            for holder in _holders(name, module):
                self.own_tables[number] |= self.tables.add(holder)
        if not name.startswith("_") and "._" not in name:
            self.closure_tables[number] = self.own_tables[number]
        self.given_tables |= self.own_tables[number]

    def add_effect(self, author: int, effect: Effect) -> None:
        """Record a change that a module's import has just made."""
        self.closure_effects[author] |= 1 << len(self.effects)
        self.given_effects |= 1 << len(self.effects)
        self.effects.append(effect)
        self.effect_authors.append(author)

    def give(self, number: int) -> None:
        """Put a module and its dependencies in `sys.modules`, and redo their changes."""
        new = self.closures[number] & self.loaded & ~self.given
        has_only_given = self.has_only_given()
        table = self._ready_tables.get(number)
        is_superset = not self.given & ~self.closures[number]
        # Another thread could run between the two halves of a swap.
        if table is not None and has_only_given and is_superset and not cpython.other_threads():
            table["__main__"] = sys.modules["__main__"]
            internals.swap_items(sys.modules, table)
            table["__main__"] = None
        else:
            self._add_to_sys_modules(new)
        self._modules_count = internals.change_count(sys.modules) if has_only_given else None
        for effect in self.pending_effects(number):
            effect.redo()
        self.given |= new
        self.given_tables |= self.closure_tables[number]
        self.given_effects |= self.closure_effects[number]

    def _add_to_sys_modules(self, new: int) -> None:
        plain = new & ~self.by_products
        names, found = masks.select(self.names, plain), masks.select(self.modules, plain)
        sys.modules.update(zip(names, found, strict=True))
        if new & self.by_products:
            for each in masks.members(new & self.by_products):
                sys.modules.setdefault(self.names[each], self.modules[each])

    def pending_effects(self, number: int) -> list[Effect]:
        """Return the changes that giving a module would redo, in the order of the imports."""
        return masks.select(self.effects, self.closure_effects[number] & ~self.given_effects)

    def state(self) -> tuple[int, int, int]:
        """Return what the program can see now, for `hide_since`."""
        return self.given, self.given_tables, self.given_effects

    def hide_since(self, state: tuple[int, int, int]) -> None:
        """Take back every module and change that the program has got since `state`."""
        given, _, given_effects = state
        for effect in reversed(masks.select(self.effects, self.given_effects & ~given_effects)):
            effect.undo()
        for number in masks.members(self.given & ~given):
            if sys.modules.get(self.names[number]) is self.modules[number]:
                del sys.modules[self.names[number]]
        self.given, self.given_tables, self.given_effects = state

    def find(self, name: str) -> list[Any]:
        """Return the modules of this name: the one in `sys.modules`, and the preloaded one."""
        found = [sys.modules[name]] if sys.modules.get(name) is not None else []
        preloaded = self.modules[self.numbers[name]] if name in self.numbers else ABSENT
        return found if preloaded is ABSENT or preloaded in found else [*found, preloaded]


def _holders(name: str, module: ModuleType) -> list[Any]:
    """Return a module, and those of its classes and registries that programs are apt to change."""
    package = name.partition(".")[0]
    holders: list[Any] = [module]
    if name == package or package in sys.stdlib_module_names:
        holders += [
            value
            for key, value in vars(module).items()
            if issubclass(type(value), type)
            and not key.startswith("_")
            and not value.__flags__ & _IMMUTABLE_TYPE
            and str(value.__module__).partition(".")[0] == package
        ]
    if name in _REGISTRIES:
        with suppress(AttributeError):  # a program's own module of that name
            holders += _REGISTRIES[name](module)
    return holders
