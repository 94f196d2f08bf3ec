"""The import hook that gives a program a preloaded module, or lets it import one afresh."""

from __future__ import annotations

import _sre  # pyright: ignore[reportMissingImports]
import atexit
import linecache
import os
import sys
from _imp import acquire_lock, release_lock
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from sys import modules
from typing import Any

from ..snippet import script
from . import internals, masks, native, staleness
from .catalogue import Catalogue
from .effects import current_list
from .first_imports import FirstImports
from .inputs import EntropyWatch
from .recorder import ImportRecorder

_REHEARSALS = 10  # Python 3.11 specialises a function on its eighth call
_NO_LOCK = nullcontext()
_agents_modules: list[Any] = []


def keep_only(names: set[str]) -> None:
    """Leave only these in `sys.modules`. The agent's own imports stay as its private copies."""
    for name in modules.keys() - names:
        _agents_modules.append(modules.pop(name))


def _share_sources(module: Any) -> None:
    """Give the program's `linecache` the agent's cache, which has setup code and earlier calls."""
    if getattr(module, "__file__", None) == linecache.__file__:
        vars(module)["cache"] = linecache.cache


def _share_register(module: Any) -> None:
    """Give the program's `atexit` the agent's `register`, on which a recorder spies."""
    if module is not None:
        module.register = atexit.register


def _share_patterns(module: Any) -> None:
    """Have the program's `_sre` make patterns and templates of the same types as the agent's.

    From 3.12 the agent's `Pattern.sub` has the program's `re` compile its replacement text, and
    refuses a template from another copy of `_sre`.
    """
    if module is not None and hasattr(_sre, "template"):
        vars(module).update(compile=_sre.compile, template=vars(_sre)["template"])


class _FollowedLock:
    """An import's lock, with functions that are called once the import has ended."""

    def __init__(self, lock: Any, endings: list[Callable[[], object]]) -> None:
        self._lock = lock
        self._endings = endings

    def __enter__(self) -> None:
        self._lock.__enter__()

    def __exit__(self, *error: object) -> None:
        self._lock.__exit__(*error)
        for ending in self._endings:
            ending()


class Preloads:
    """The modules that this process holds out of its program's sight."""

    def __init__(self) -> None:
        self.catalogue = Catalogue()
        self.first_imports = FirstImports(self.catalogue)
        # Ends the run so that it starts again in a new interpreter. It returns if it cannot.
        self.start_again: Callable[[], None] | None = None
        # What the agent does to a module once it has been loaded, by the module's name.
        self.on_load: dict[str, Callable[[Any], None]] = {
            "linecache": _share_sources,
            "atexit": _share_register,
            "_sre": _share_patterns,
        }
        self._recorder: ImportRecorder | None = None
        self.has_run_code = False  # whether a caller's code has, which may have changed anything
        self._module_lock = internals.replace_module_locks(self._before_import)

    def set_own_variable(self, name: str, value: str) -> None:
        """Set an environment variable of the agent's, which makes no hidden module stale."""
        os.environ[name] = value
        self.catalogue.environment[name.encode()] = os.fsencode(value)

    def set_own_attribute(self, table: dict[str, Any], name: str, value: Any) -> None:
        """Set a value of the agent's in a module's dict, so that no import has to compare that."""
        self.catalogue.tables.assign_in(table, name, value)

    def when_loaded(self, name: str, patch: Callable[[Any], None]) -> None:
        """Patch a module: now if it is loaded, in the program's sight or not, and on any import."""
        self.on_load[name] = lambda module: module and patch(module)
        for module in self.catalogue.find(name):
            patch(module)

    @contextmanager
    def recording(self, entropy: EntropyWatch) -> Iterator[ImportRecorder]:
        """Record the imports that the block makes within `ImportRecorder.one_import`."""
        self._adopt_changes()
        recorder = ImportRecorder(self.catalogue, entropy)
        with recorder.spying():
            self._recorder = recorder
            try:
                yield recorder
            finally:
                self._recorder = None

    def settle(self) -> None:
        """Do once, in a process that is becoming a parent, what each child would have to do."""
        catalogue = self.catalogue
        catalogue.tables.settle()
        if not self.has_run_code:
            catalogue.prepare_for_children()
            self.first_imports.check()
            for number in catalogue.roots[-1:] * _REHEARSALS:
                staleness.is_stale(catalogue, number)

    def consulted(self) -> list[str]:
        """Return the environment variables that the hidden modules may have read."""
        catalogue = self.catalogue
        hidden = ~catalogue.given
        names = [name for name, readers in catalogue.variables.items() if readers & hidden]
        for readers, words in catalogue.native_words:
            if readers & hidden:
                names += [word for word in words.split(b"\0") if b"_" in word]
        return sorted({name.decode(errors="replace") for name in names})

    def hidden_names(self) -> list[str]:
        """Return the names of the modules that wait to be imported."""
        catalogue = self.catalogue
        return masks.select(catalogue.names, catalogue.loaded & ~catalogue.given)

    def _adopt_changes(self) -> None:
        """Make the process as it is now the surroundings of further imports.

        Setup code may have run. The hidden modules that it has made stale then stay so.
        """
        catalogue = self.catalogue
        is_first = not catalogue.names
        if self.has_run_code:
            for number in masks.members(catalogue.loaded & ~catalogue.given):
                if staleness.is_stale(catalogue, number):
                    catalogue.spoiled |= 1 << number
        for name, module in list(modules.items()):
            number = catalogue.numbers.get(name)
            if name != "__main__" and (number is None or catalogue.modules[number] is not module):
                catalogue.set_loaded(catalogue.add(name), module)
        if is_first:
            catalogue.at_start_up = catalogue.given
            catalogue.filters = current_list("warnings", "filters")[:]
            catalogue.path = [entry for entry in sys.path if entry != script.work_directory()]

    def _before_import(self, name: str) -> AbstractContextManager[object]:
        """Hand over the module `name` if that is right, and return the lock for its import.

        importlib looks in `sys.modules` again once it has the lock, and only then searches.
        """
        number = self._hidden_number(name)
        if number is not None and self._hand_over(number):
            return _NO_LOCK
        lock = self._module_lock(name)
        if name in modules:
            return lock
        endings: list[Callable[[], object]] = []
        if on_load := self.on_load.get(name):
            endings.append(lambda: on_load(modules.get(name)))
        if self._recorder:
            self._recorder.begin(name)
            endings.append(partial(self._recorder.end, name))
        elif number is not None and self.catalogue.unrepeatable >> number & 1:
            endings.append(native.load_from_copy(name))
        return _FollowedLock(lock, endings) if endings else lock

    def _hidden_number(self, name: str) -> int | None:
        """Return the number of a module that has been preloaded and not yet imported."""
        catalogue = self.catalogue
        number = catalogue.numbers.get(name)
        if number is None or name in modules:
            return None
        hidden = catalogue.loaded & ~catalogue.given & ~catalogue.by_products
        return number if hidden >> number & 1 else None

    def _hand_over(self, number: int) -> bool:
        """Give the program a hidden module and return True, unless it is stale."""
        catalogue = self.catalogue
        if self._recorder:
            self._recorder.give(number)
            return True
        acquire_lock()  # against another thread's import
        try:
            if catalogue.given >> number & 1 or not staleness.is_stale(catalogue, number):
                catalogue.give(number)
                return True
        finally:
            release_lock()
        if self.start_again and catalogue.unrepeatable >> number & 1:
            self.start_again()
        return False
