"""Large JSON values that are carried to a guest as text.

Parsing or writing 60 MiB of JSON stops every other thread for seconds, so the service has another
process do that once, and passes on the bytes.
"""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any, NamedTuple

_MOST_NAMES = 1000
_LONGEST_NAME = 1000


class EncodedInputs(Mapping[str, Any]):
    """A job's inputs, as the JSON string that a frame has for them.

    It is parsed only for a rung that asks for a value, or for the names of very many.
    """

    def __init__(self, values: Mapping[str, Any]) -> None:
        text = json.dumps(values)
        self.size = len(text)
        self.quoted = json.dumps(text).encode()
        self._count = len(values)
        self._names = frozenset(values) if _are_few(values) else None

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[str]:
        return iter(self._values if self._names is None else self._names)

    def __contains__(self, name: object) -> bool:
        return name in (self._values if self._names is None else self._names)

    def __getitem__(self, name: str) -> Any:
        return self._values[name]

    @property
    def has_names_at_hand(self) -> bool:
        """Whether the names can be listed without parsing the values."""
        return self._names is not None

    @cached_property
    def _values(self) -> dict[str, Any]:
        return json.loads(json.loads(self.quoted))


class EncodedAnswer(NamedTuple):
    """A callback's value as JSON. `text` is empty if its `size` is more than a guest takes."""

    text: str
    size: int


def _are_few(names: Mapping[str, Any]) -> bool:
    return len(names) <= _MOST_NAMES and all(len(name) <= _LONGEST_NAME for name in names)
