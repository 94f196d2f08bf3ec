"""Evaluates the ontology's :RandomSource statements, which describe libraries' generators."""

from __future__ import annotations

from contextlib import suppress
from functools import cache
from itertools import islice
from types import CodeType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ..system.messages.orders import RandomSourceFields

SHORTEST_SEED_BYTES = 16
_MOST_SEEDS = 100_000
_LATEST_SEEDS = 16


class SystemSeeds:
    """The numbers that the system's entropy has given. Looking one up accounts for it."""

    def __init__(self) -> None:
        self.numbers: dict[int, None] = {}
        self.unexplained: set[int] = set()  # drawn by the import under way
        self.has_new = False

    def add(self, data: bytes) -> None:
        if len(data) >= SHORTEST_SEED_BYTES:
            self.numbers[int.from_bytes(data, "big")] = None
            self.has_new = True
            if len(self.numbers) > _MOST_SEEDS:
                del self.numbers[next(iter(self.numbers))]

    def latest(self) -> list[int]:
        """Return the last few numbers, newest first."""
        return list(islice(reversed(self.numbers), _LATEST_SEEDS))

    def __contains__(self, number: object) -> bool:
        if not isinstance(number, int):
            return False
        self.unexplained.discard(number)
        return number in self.numbers


class DescribedGenerator:
    """One generator of a :RandomSource, with the names that its expressions can use."""

    def __init__(self, source: RandomSourceFields, names: dict[str, Any]) -> None:
        self.source = source
        self.names = names
        self.was_system_seeded = self.is_system_seeded()
        self.state = evaluate(source["first_state"] or source["state"], names)

    def is_system_seeded(self) -> bool:
        return bool(evaluate(self.source["system_seeded"], self.names))

    def has_moved(self) -> bool:
        """Return whether its state has changed since it was made, or since the last call."""
        before, self.state = self.state, evaluate(self.source["state"], self.names)
        return self.was_system_seeded and before != self.state


@cache
def compile_text(text: str, mode: str = "eval") -> CodeType:
    """Return the code of an expression or a statement of the ontology, which may be empty."""
    return compile(text or "None", "<:RandomSource>", mode, dont_inherit=True)


def evaluate(expression: str, names: dict[str, Any]) -> Any:
    """Return the value of an expression of the ontology, or None if it does not fit the library."""
    with suppress(Exception):
        return eval(compile_text(expression), names)
    return None
