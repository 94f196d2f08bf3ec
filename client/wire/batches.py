"""A batch, without I/O: cut into requests that the service takes, and every item accounted for."""

import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from ..bodies import encode
from ..errors import ConnectionLost, Refused, own_problem
from ..results import RefusedItem, Result
from . import calls

Item = str | Mapping[str, Any]
Outcome = Result | RefusedItem

# Well under the usual limit on a request, since the service holds and parses each one whole.
_PART_BYTES = 16 << 20


class Part:
    """One request of a batch: encoded items, each with its index in the whole batch."""

    def __init__(self, defaults: bytes, items: list[tuple[int, bytes]]) -> None:
        self._defaults, self.items = defaults, items
        self._unanswered = {place: index for place, (index, _) in enumerate(items)}

    def call(self) -> calls.Call[None]:
        """Return the request."""
        items = b",".join(text for _, text in self.items)
        return calls.batch(b'{"defaults":%b,"items":[%b]}' % (self._defaults, items))

    def read(self, line: str) -> tuple[int, Outcome]:
        """Return the index and outcome in one line of the reply."""
        try:
            reply = json.loads(line)
            place = reply.pop("index")
            if reply["status"] == "refused":
                outcome = RefusedItem.from_problem(reply["problem"])
            else:
                outcome = Result.from_reply(reply)
            return self._unanswered.pop(place), outcome
        except (ValueError, TypeError, KeyError, AttributeError):
            raise self._cut_short() from None

    def finish(self) -> None:
        """Raise ConnectionLost if the reply has left any item unanswered."""
        if self._unanswered:
            raise self._cut_short()

    def _cut_short(self) -> ConnectionLost:
        return ConnectionLost(
            f"The reply to a batch broke off, with {len(self._unanswered)} of the "
            f"{len(self.items)} items of that request unanswered.",
            "They may have run, so they were not sent again. See the service's log.",
        )


class Batch:
    """An iterable of the parts to send, and of the items that are refused without being sent."""

    def __init__(self, items: Iterable[Item], defaults: Mapping[str, Any]) -> None:
        if isinstance(items, str | bytes | Mapping):
            raise TypeError("A batch takes a list of items, each code or a mapping of fields.")
        self._items = items
        self._defaults = encode(defaults)
        self._next: list[Part | tuple[int, RefusedItem]] = []
        self._has_tried_defaults = False

    def __iter__(self) -> Iterator[Part | tuple[int, RefusedItem]]:
        for step in self._cut():
            self._next.append(step)
            while self._next:
                yield self._next.pop()

    def retry_in_halves(self, part: Part, refusal: Refused) -> None:
        """Queue the halves of a part that was too large, or raise any other refusal.

        The operator's limit is known only by meeting it. None of the part's items has run.
        """
        items = part.items
        if refusal.code != "request_too_large" or not items:
            raise refusal
        if len(items) == 1:
            self._next.append((items[0][0], RefusedItem.from_problem(refusal.problem)))
        else:
            half = len(items) // 2
            self._next += Part(self._defaults, items[half:]), Part(self._defaults, items[:half])
        if not self._has_tried_defaults:  # if they are too large alone, halving is no use
            self._has_tried_defaults = True
            self._next.append(Part(self._defaults, []))

    def _cut(self) -> Iterator[Part | tuple[int, RefusedItem]]:
        """Encode the items, and group them into parts of at most `_PART_BYTES`."""
        gathered: list[tuple[int, bytes]] = []
        size = 0
        for index, item in enumerate(self._items):
            try:
                text = _encode_item(item)
            except (TypeError, ValueError, RecursionError) as cause:
                detail = f"The item cannot be sent: {str(cause).rstrip('.')}."
                problem = own_problem(422, "invalid_request", detail, "Correct it.")
                yield index, RefusedItem.from_problem(problem)
                continue
            if gathered and size + len(text) > _PART_BYTES:
                yield Part(self._defaults, gathered)
                gathered = []
                size = 0
            gathered.append((index, text))
            size += len(text) + 1
        if gathered:
            yield Part(self._defaults, gathered)


def in_order(outcomes: Iterable[tuple[int, Outcome]]) -> list[Outcome]:
    """Return the outcomes as a list, sorted by their indexes."""
    by_index = dict(outcomes)
    return [by_index[index] for index in range(len(by_index))]


def _encode_item(item: object) -> bytes:
    if not isinstance(item, str | Mapping):
        raise TypeError(f"it is of type {type(item).__name__}, not code or a mapping of fields")
    return encode({"code": item} if isinstance(item, str) else item)
