"""The values that a snapshot's setup code made, which a new interpreter has already."""

from __future__ import annotations

from contextlib import suppress
from typing import TYPE_CHECKING, Any

from . import own_modules, sharing

if TYPE_CHECKING:
    from .pickler import Measure, Reference

_LARGE_BYTES = 1 << 20
# What the agent sets in `__main__`, and what Python keeps there for itself.
SCRIPT_NAMES = frozenset(
    {"__builtins__", "__cached__", "__file__", "__loader__", "__name__", "__package__", "__spec__"}
    | {"__warningregistry__"}
)


def classes_of(inherited: dict[str, Any]) -> dict[str, type]:
    """Return the classes that setup code defined, by the names of their variables."""
    classes = {name: value for name, value in inherited.items() if isinstance(value, type)}
    return {name: each for name, each in classes.items() if each.__module__ == "__main__"}


def base_references(namespace: dict[str, Any], inherited: dict[str, Any]) -> dict[int, Reference]:
    """Return the references to the namespace itself, and to the snapshot's classes."""
    references: dict[int, Reference] = {
        id(each): ("inherited", name) for name, each in classes_of(inherited).items()
    }
    references[id(namespace)] = ("namespace",)
    return references


class SnapshotValues:
    """The snapshot's variables, and the data that own modules hold now, by their keys in a save."""

    def __init__(self, namespace: dict[str, Any], inherited: dict[str, Any], work: str) -> None:
        self.modules = own_modules.find(work)
        self._values = inherited | own_modules.values_in(self.modules)
        self._references = base_references(namespace, inherited)
        self._module_references = self._references
        if self.modules:
            self._module_references = self._references | sharing.module_references(self.modules, {})

    def digests(self) -> dict[str, str]:
        """Return a digest of each large value. Small ones are simply saved again."""
        found = {}
        for key in self._values.keys() - SCRIPT_NAMES:
            with suppress(BaseException):
                size, digest, _ = self._measure(key)
                if size >= _LARGE_BYTES:
                    found[key] = digest
        return found

    def parts_if_same(self, key: str, digest: str) -> list[Any] | None:
        """Return a value and then the objects in it, or None if its digest is another.

        The same digest means the same objects in the same order, so a save can name one by its
        place.
        """
        with suppress(BaseException):
            if (found := self._measure(key)).digest == digest:
                return [self._values[key], *found.parts]
        return None

    def _measure(self, key: str) -> Measure:
        # Only now, so that a load that needs no cloudpickle does not import it.
        from .pickler import measure

        is_own = key.startswith(own_modules.PREFIX)
        references = self._module_references if is_own else self._references
        return measure(self._values[key], references, with_digest=True)
