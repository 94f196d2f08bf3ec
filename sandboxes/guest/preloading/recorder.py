"""Imports modules in a parent, and notes which modules each one loads and what it changes."""

from __future__ import annotations

import _signal  # pyright: ignore[reportMissingImports]
import atexit
import codecs
import gc
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from importlib.machinery import ExtensionFileLoader
from types import ModuleType
from typing import Any

from . import internals, masks, staleness
from .attributes import ABSENT, is_own_state
from .catalogue import STREAMS, Catalogue
from .effects import Action, Attribute, ListItem, Setting, VariableChange, current_list
from .inputs import EntropyWatch, InputRecorder
from .spies import Spies

_LISTS = (("sys", "path"), ("sys", "meta_path"), ("sys", "path_hooks"), ("warnings", "filters"))
_SETTINGS: list[tuple[Callable[[], Any], Callable[[Any], object]]] = [
    (sys.getrecursionlimit, sys.setrecursionlimit),
    (sys.getswitchinterval, sys.setswitchinterval),
    (gc.isenabled, lambda is_on: gc.enable() if is_on else gc.disable()),
]
# More than the holes that the allocator fills first, and than most imports need.
_BLANK_MODULES = 8192
_spies = Spies()


class ImportRecorder:
    """Records the imports of one warm-up."""

    def __init__(self, catalogue: Catalogue, entropy: EntropyWatch) -> None:
        self._catalogue = catalogue
        self._stack: list[int] = []
        self._inputs = InputRecorder(catalogue, self._stack, entropy)
        self._requests: dict[int, set[int]] = {}  # for each new module, those that it imported
        self._known_names: set[str] = set()
        self._lists: dict[tuple[str, str], list[Any]] = {}
        self._environment: dict[bytes, bytes] = {}
        self._settings: list[Any] = []
        self._assigned: set[tuple[int, Any]] = set()  # the attributes that have an effect
        self._stream_counts: list[int] = []
        self._first_effect = 0
        # Made together, they share a few pages, and a child that takes them copies only those.
        self._blank_modules = [ModuleType.__new__(ModuleType) for _ in range(_BLANK_MODULES)]

    @contextmanager
    def spying(self) -> Iterator[None]:
        """Watch the functions through which an import looks around it, or changes the process."""
        listeners = [
            *self._inputs.listeners(),
            (atexit, "register", partial(self._on_registration, atexit.unregister)),
            (codecs, "register", partial(self._on_registration, codecs.unregister)),
            (_signal, "signal", self._on_signal),
            (os, "register_at_fork", self._on_fork_handlers),
        ]
        with (
            _spies.installed(listeners),
            internals.reporting_imports(self.note_request),
            internals.making_modules_with(self._new_module),
        ):
            yield
        self._blank_modules.clear()
        self._catalogue.note_surroundings()
        self._catalogue.gather_names()

    @contextmanager
    def one_import(self) -> Iterator[None]:
        """Record the import that the block makes. Its modules are left in sight."""
        self._catalogue.note_surroundings()
        self._requests = {}
        self._assigned = set()
        self._first_effect = len(self._catalogue.effects)
        self._note_state()
        with self._inputs.watching():
            yield
        self._close_requests()

    def give(self, number: int) -> None:
        """Hand an earlier import's module to the import under way."""
        self._charge_changes()
        if self._stack and staleness.has_other_inputs(self._catalogue, number):
            self._catalogue.spoiled |= 1 << self._stack[-1]  # it configures what it imports
        self._catalogue.give(number)
        self._note_state()

    def note_request(self, name: str) -> None:
        """Record that the module being imported has asked for another."""
        number = self._catalogue.numbers.get(name)
        if self._stack and number is not None:
            self._requests[self._stack[-1]].add(number)

    def begin(self, name: str) -> None:
        """Start the record of a module that is about to be searched for and run."""
        self._charge_changes()
        catalogue = self._catalogue
        number = catalogue.numbers.get(name)
        if number is None or catalogue.modules[number] is not ABSENT:
            number = catalogue.add(name)
        catalogue.top_names[name.partition(".")[0]] |= 1 << number
        self._requests.setdefault(number, set())
        if not self._stack or catalogue.names[self._stack[0]].startswith(f"{name}."):
            catalogue.roots.append(number)
        self._stack.append(number)

    def end(self, name: str) -> None:
        """Finish the record of a module, whether or not its import has worked."""
        catalogue = self._catalogue
        number = self._stack[-1]
        self.note_request(name.rpartition(".")[0])
        self._charge_changes()
        module = sys.modules.get(name)
        if module is not None and not catalogue.given >> number & 1:
            if self._is_by_product(name, module):
                catalogue.by_products |= 1 << number
            catalogue.set_loaded(number, module)
            if isinstance(getattr(module, "__loader__", None), ExtensionFileLoader):
                self._note_extension(name, number, module)
        self._inputs.end(number)
        self._settings = [read() for read, _ in self._all_settings()]  # there may now be more
        self._stack.pop()

    def _is_by_product(self, name: str, module: Any) -> bool:
        """Return whether a submodule came with its package, as `collections.abc` does from 3.13."""
        catalogue = self._catalogue
        return any(
            catalogue.names[each] == name and catalogue.modules[each] is module
            for each in masks.members(catalogue.by_products & catalogue.given)
        )

    def _note_extension(self, name: str, number: int, module: Any) -> None:
        """Record an extension module, and the imports that its C code made unseen."""
        self._inputs.note_libraries()
        for value in list(vars(module).values()):
            if type(value) is ModuleType:
                self.note_request(value.__name__)
        imports_others = any(
            not self._catalogue.at_start_up >> each & 1 for each in self._requests[number]
        )
        if imports_others or name not in sys.stdlib_module_names:
            self._catalogue.unrepeatable |= 1 << number

    def _new_module(self, name: str) -> ModuleType:
        module = self._blank_modules.pop() if self._blank_modules else ModuleType(name)
        module.__init__(name)
        return module

    def _on_registration(self, unregister: Any, register: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = register(*args, **kwargs)
        if self._stack:
            effect = Action(partial(register, *args, **kwargs), partial(unregister, args[0]))
            self._catalogue.add_effect(self._stack[-1], effect)
        return result

    def _on_fork_handlers(self, register: Any, /, **handlers: Any) -> None:
        """Register an import's handlers of a fork, or leave that until a program has the module.

        Each one that a parent has costs every child some 40 page faults. `random` can wait because
        `Randomness` reseeds it too, but must then catch up with the program's own forks.
        """
        name = self._catalogue.names[self._stack[-1]] if self._stack else ""
        if name != "random" and name not in internals.NEED_NO_FORK_HANDLERS:
            return register(**handlers)
        steps = [partial(register, **handlers)]
        if name == "random":
            steps.append(handlers["after_in_child"])
        self._catalogue.add_effect(self._stack[-1], Action(partial(_do_unless_recording, steps)))

    def _on_signal(self, set_handler: Any, number: int, handler: Any) -> Any:
        before = set_handler(number, handler)
        if self._stack and before is not None:
            read, write = partial(_signal.getsignal, number), partial(set_handler, number)
            self._catalogue.add_effect(self._stack[-1], Setting(read, write, before))
        return before

    def _note_state(self) -> None:
        """Take the state against which `_charge_changes` compares."""
        self._known_names = set(sys.modules)
        self._lists = {key: current_list(*key)[:] for key in _LISTS}
        self._environment = dict(internals.environment_table())
        self._settings = [read() for read, _ in self._all_settings()]
        self._stream_counts = _count_stream_references()

    def _all_settings(self) -> list[tuple[Callable[[], Any], Callable[[Any], object]]]:
        """Return how to read and write each setting. Those of `logging` come once it is loaded."""
        number = self._catalogue.numbers.get("logging")
        if number is None or not self._catalogue.given >> number & 1:
            return _SETTINGS
        root = self._catalogue.modules[number].root
        set_handlers = partial(root.handlers.__setitem__, slice(None))
        level = partial(getattr, root, "level")
        return [*_SETTINGS, (root.handlers.copy, set_handlers), (level, root.setLevel)]

    def _charge_changes(self) -> None:
        """Record what has changed since the last look as the work of the running module."""
        if self._stack:
            author = self._stack[-1]
            self._charge_modules(author)
            self._charge_attributes(author)
            self._charge_lists(author)
            self._charge_process(author)
            self._inputs.charge_entropy()
        self._note_state()

    def _charge_modules(self, author: int) -> None:
        """Record the modules that have been put in `sys.modules` by other means than an import."""
        catalogue = self._catalogue
        under_way = {catalogue.names[number] for number in self._stack}
        for name in sys.modules.keys() - self._known_names - under_way:
            if sys.modules[name] is sys.modules["__main__"]:  # which each child has anew
                alias = Action(partial(_alias_main, name), partial(sys.modules.pop, name, None))
                catalogue.add_effect(author, alias)
                continue
            number = catalogue.add(name)
            catalogue.by_products |= 1 << number
            catalogue.set_loaded(number, sys.modules[name])
            self._requests[number] = set()
            self._requests[author].add(number)

    def _charge_attributes(self, author: int) -> None:
        tables = self._catalogue.tables
        for number in tables.touched():
            for key, before, after in tables.differences(number):
                if type(before) is bool or not is_own_state(key, before):
                    effect = Attribute(tables, number, key, before, after)
                    effect.follows_another = (number, key) in self._assigned
                    self._assigned.add((number, key))
                    self._catalogue.add_effect(author, effect)
            tables.accept(number)

    def _charge_lists(self, author: int) -> None:
        for key, before in self._lists.items():
            now = current_list(*key)
            # What is added inside `catch_warnings` is gone when that block ends.
            if now == before or (key[0] == "warnings" and now is not self._inputs.filters):
                continue
            added = [item for item in now if item not in before]
            middle = next((at for at, item in enumerate(now) if item in before), 0)
            first = [item for item in added if now.index(item) < middle]
            for item in (*reversed(first), *added[len(first) :]):
                self._catalogue.add_effect(author, ListItem(*key, item, item in first))
            if key[1] in ("meta_path", "path_hooks"):
                self._catalogue.finders += added

    def _charge_process(self, author: int) -> None:
        catalogue = self._catalogue
        now = internals.environment_table()
        for name in {name for name, _ in now.items() ^ self._environment.items()}:
            effect = VariableChange(name, self._environment.get(name), now.get(name))
            catalogue.add_effect(author, effect)
            catalogue.variable_effects.append((author, effect))
        for (read, write), before in zip(self._all_settings(), self._settings, strict=False):
            if read() != before:
                catalogue.add_effect(author, Setting(read, write, before))
        counts = zip(STREAMS, self._stream_counts, _count_stream_references(), strict=True)
        for name, before, after in counts:
            if after > before:
                catalogue.streams[name] |= 1 << author

    def _close_requests(self) -> None:
        """Give each new module all that its requests load, watch and change, at any remove."""
        catalogue = self._catalogue
        self._spread(catalogue.closures)
        self._drop_inner_effects()
        start_up_tables = 0
        for number in masks.members(catalogue.at_start_up):
            start_up_tables |= catalogue.closure_tables[number]
        for number in self._requests:
            catalogue.closure_tables[number] |= start_up_tables
        self._spread(catalogue.closure_tables)
        self._spread(catalogue.closure_effects)

    def _spread(self, values: list[int]) -> None:
        """Add to each new module's mask those of the modules that it requests."""
        has_grown = True
        while has_grown:
            has_grown = False
            for number, requested in reversed(self._requests.items()):
                before = values[number]
                for other in requested:
                    values[number] |= values[other]
                has_grown |= values[number] != before

    def _drop_inner_effects(self) -> None:
        """Forget the changes to a module that no program can get without their author."""
        catalogue = self._catalogue
        owners = {
            table: number
            for number in self._requests
            for table in masks.members(catalogue.own_tables[number])
        }
        for index in range(self._first_effect, len(catalogue.effects)):
            effect, author = catalogue.effects[index], catalogue.effect_authors[index]
            owner = owners.get(effect.number) if isinstance(effect, Attribute) else None
            if owner is not None and catalogue.closures[owner] >> author & 1:
                catalogue.closure_effects[author] &= ~(1 << index)
                catalogue.given_effects &= ~(1 << index)


def _do_unless_recording(steps: list[Any]) -> None:
    """Do steps that cannot be undone, unless the import that needs them is to be hidden again."""
    if not _spies.are_installed:
        for step in steps:
            step()


def _alias_main(name: str) -> None:
    sys.modules[name] = sys.modules.get("__main__")  # pyright: ignore[reportArgumentType]


def _count_stream_references() -> list[int]:
    """Return the reference counts of the standard streams, which rise if a module keeps one."""
    return [sys.getrefcount(getattr(sys, name, None)) for name in STREAMS]
