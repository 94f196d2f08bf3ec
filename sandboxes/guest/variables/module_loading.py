"""Imports the workspace's own modules in a new interpreter, and gives them their saved data."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

from . import own_modules, sharing
from .own_modules import OwnModule
from .sections import describe, time_limit

_IMPORT_S = 30
_EDITED = "its file had changed since it was imported, so it has been imported as the file is now"


class ModuleLoading:
    """Restores the own modules. `saved` has each one's `names` and `code`, in import order."""

    def __init__(self, saved: dict[str, Any], work: str) -> None:
        self._saved = saved
        self._work = work
        self._modules: dict[str, OwnModule] = {}
        self._values: dict[str, Any] = {}  # as importing gave them
        self._references: dict[int, Any] = {}
        self._left_alone: set[int] = set()  # the ids of those values that need no loading
        self._strings: dict[str, str] = {}  # each string constant, by its own text
        self.dropped: dict[str, str] = {}

    @contextmanager
    def imported(
        self, references: dict[int, Any], announce: Callable[[str], None]
    ) -> Iterator[None]:
        """Import the modules. In the block, one that has failed does not run a second time."""
        failed = []
        for name in self._saved:
            announce(name)
            try:
                with time_limit(_IMPORT_S, f"it took more than {_IMPORT_S} s to import"):
                    import_module(name)
            except BaseException as error:
                self.dropped[f"{name}.*"] = describe(error)
                sys.modules[name] = None  # pyright: ignore[reportArgumentType]
                failed.append(name)
        if self._saved:
            self._find_unedited_modules(references)
        try:
            yield
        finally:
            for name in failed:
                sys.modules.pop(name, None)

    def is_as_imported(self, keys: list[str], digest: str) -> bool:
        """Return whether importing has given a group of places the values that were saved.

        Those are then left alone, since a library or a thread may hold them too.
        """
        if not all(key in self._values for key in keys):
            return False
        values = [self._values[key] for key in keys]
        ids = {
            id(value) for value in values if sharing.may_be_shared(value)
        } - self._references.keys()
        if ids & self._left_alone:  # one object here, but two when they were saved
            return False
        from .pickler import digest_of  # only now, since it imports cloudpickle

        if digest_of(values, self._references, self._work) != digest:
            return False
        self._left_alone |= ids
        return True

    def string_constant(self, encoded: bytes) -> str:
        """Return the string that one of `sharing.string_references` stands for."""
        text = encoded.decode(errors="surrogatepass")
        return self._strings.setdefault(text, text)

    def assign(self, loaded: dict[str, Any], places: set[str]) -> None:
        """Set the `loaded` places, and delete what calls had deleted. `places` has all the keys."""
        for key, value in loaded.items():
            if module := self._modules.get(own_modules.module_of(key)):
                try:
                    module.put(key, value)
                except Exception as error:
                    self.dropped[key] = describe(error)
        for name, module in self._modules.items():
            saved, present = set(self._saved[name]["names"]), set(module.names())
            for attribute in present - saved:
                del module.attributes[attribute]
            for attribute in saved - present:
                if (key := f"{own_modules.PREFIX}{name}::{attribute}") not in places:
                    self.dropped[key] = "its file does not define it"

    def _find_unedited_modules(self, references: dict[int, Any]) -> None:
        """Note the modules whose code is as it was saved, and their values. Drop the others."""
        found = own_modules.find(self._work)
        for name, saved in self._saved.items():
            if name not in found:
                self.dropped.setdefault(f"{name}.*", "importing that name now gives another module")
            elif any(saved["code"].get(at, code) != code for at, code in found[name].code.items()):
                self.dropped[f"{name}.*"] = _EDITED
            else:
                self._modules[name] = found[name]
        self._values = own_modules.values_in(self._modules)
        self._strings = {each: each for each in sharing.string_constants(self._values)}
        self._references = references | sharing.module_references(found, {})
