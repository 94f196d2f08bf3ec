"""Fresh seeds in each instance, for the generators that baked packages seeded from the system."""

from __future__ import annotations

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_system_seeded: dict[int, random.Random] = {}


@contextmanager
def noting_seeds() -> Iterator[None]:
    """Note which generators the block leaves seeded from the system. They keep no sign of it."""
    kind: Any = random.Random
    seed, setstate = kind.seed, kind.setstate

    def seed_and_note(self: random.Random, a: Any = None, version: int = 2) -> None:
        seed(self, a, version)
        if a is None:
            _system_seeded[id(self)] = self
        else:
            _system_seeded.pop(id(self), None)

    def setstate_and_note(self: random.Random, state: tuple[Any, ...]) -> None:
        setstate(self, state)
        _system_seeded.pop(id(self), None)

    kind.seed, kind.setstate = seed_and_note, setstate_and_note
    try:
        yield
    finally:
        kind.seed, kind.setstate = seed, setstate


def reseed() -> None:
    """Seed each noted generator from the system again."""
    for generator in _system_seeded.values():
        generator.seed()
