"""Hands over the modules that a program's first statements import, with no check in the child.

Until a program has done anything but import, it cannot have made a module stale. So a parent in
which no caller's code has run does the check once, for each module of its recipe. That spares a
child 70 page faults, and one that imports pandas half a millisecond.
"""

from __future__ import annotations

import sys
from collections.abc import Iterable
from os import listdir
from sys import modules

from ..system.frames import MAIN
from . import internals, staleness
from .catalogue import Catalogue

_environment = internals.environment_table()


class FirstImports:
    """The modules that are known to be fresh for a run that has done nothing yet."""

    def __init__(self, catalogue: Catalogue) -> None:
        self._catalogue = catalogue
        self._fresh: dict[str, int] = {}  # their numbers, by name

    def check(self) -> None:
        """Find the modules that are fresh in this parent, and that a main.py would leave so."""
        catalogue = self._catalogue
        hidden = catalogue.loaded & ~catalogue.given & ~catalogue.by_products
        looking_for_main = catalogue.top_names.get(MAIN.removesuffix(".py"), 0)
        self._fresh = {
            name: number
            for number in catalogue.roots
            if hidden >> number & 1
            and catalogue.numbers[name := catalogue.names[number]] == number
            and not catalogue.closures[number] & looking_for_main
            and not staleness.is_stale(catalogue, number)
        }

    def give(self, imports: Iterable[tuple[str, list[str]]]) -> None:
        """Hand over modules in order, up to the first import that may do more than that.

        Each comes with the names that its statement takes from it. What is left is done by the
        program's own statements, as any import is.
        """
        catalogue = self._catalogue
        is_as_checked = (
            catalogue.has_only_given()
            and _environment == catalogue.environment
            and sys.argv == catalogue.argv
        )
        if not (self._fresh and is_as_checked and listdir() == [MAIN]):
            return
        for name, taken in imports:
            if name not in modules:
                number = self._fresh.get(name)
                # An earlier module's changes could matter, unless this import would make them too.
                if number is None or catalogue.given_effects & ~catalogue.closure_effects[number]:
                    return
                catalogue.give(number)
            for each in taken:
                if each not in getattr(modules[name], "__dict__", ()):
                    return
