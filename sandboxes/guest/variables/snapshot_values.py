"""The values that a snapshot's setup code made, which a new interpreter has already."""

from __future__ import annotations

from contextlib import suppress
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .pickler import Reference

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
    return references | {id(namespace): ("namespace",)}


def digests(namespace: dict[str, Any], inherited: dict[str, Any]) -> dict[str, str]:
    """Return a digest of each large value. Small ones are simply saved again."""
    from .pickler import measure  # only now: a load that needs no cloudpickle does not import it

    found = {}
    references = base_references(namespace, inherited)
    for name in inherited.keys() - SCRIPT_NAMES:
        with suppress(BaseException):
            size, digest, _ = measure(inherited[name], references, with_digest=True)
            if size >= _LARGE_BYTES:
                found[name] = digest
    return found


def parts_if_same(
    name: str, digest: str, namespace: dict[str, Any], inherited: dict[str, Any]
) -> list[Any] | None:
    """Return a snapshot's value and then the objects in it, or None if its digest is another.

    The same digest means the same objects in the same order, so a save can name one by its place.
    """
    from .pickler import measure

    with suppress(BaseException):
        found = measure(inherited[name], base_references(namespace, inherited), with_digest=True)
        if found.digest == digest:
            return [inherited[name], *found.parts]
    return None
