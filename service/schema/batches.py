"""A batch's body, held so that each item is parsed only when its turn comes."""

import json
from collections.abc import Iterator
from typing import NamedTuple

from .parsing import LARGE_BODY
from .reading import parse_json, read_json, validate
from .refusals import Refusal
from .requests import MAIN_IS_TAKEN, ONE_STDIN, PYTHON, BatchRequest, ExecuteRequest

_GROUP_ITEMS = 32
_GROUP_BYTES = 64 << 10


class Items(NamedTuple):
    """A batch's items, unchecked, as lines of JSON."""

    total: int
    lines: bytes

    def groups(self) -> Iterator[list[bytes]]:
        """Yield the items' JSON, several small ones at a time. A large one ends its group."""
        group: list[bytes] = []
        group_start = start = 0
        for _ in range(self.total):
            end = self.lines.index(b"\n", start)
            group.append(self.lines[start:end])
            start = end + 1
            if len(group) == _GROUP_ITEMS or start - group_start > _GROUP_BYTES:
                yield group
                group = []
                group_start = start
        if group:
            yield group


def read_batch(body: bytes) -> tuple[ExecuteRequest, Items]:
    """Return a batch's defaults, checked and encoded once for all its items, and the items."""
    batch = read_json(body, BatchRequest)
    lines = "".join(f"{json.dumps(item)}\n" for item in batch.items).encode()
    return _some_fields(batch.defaults).compacted(), Items(len(batch.items), lines)


def read_item(line: bytes) -> ExecuteRequest | str:
    """Return the fields that one item gives, for `complete_item`, or its code if that is all."""
    fields = parse_json(line, "The item")
    if len(fields) == 1 and isinstance(code := fields.get("code"), str) and len(line) < LARGE_BODY:
        return code
    return _some_fields(fields)


def complete_item(item: ExecuteRequest | str, defaults: ExecuteRequest) -> ExecuteRequest:
    """Return an item's whole request, or raise a Refusal if the two do not make one."""
    if isinstance(item, str):
        given = {"code": item}
    else:
        given = {name: getattr(item, name) for name in item.model_fields_set}
    request = defaults.model_copy(update=given)
    if "code" not in request.model_fields_set:
        raise Refusal("invalid_request", "code: Field required.", "Give it here or in `defaults`.")
    if request.stdin and request.stdin_base64 is not None:
        raise Refusal("invalid_request", f"The item: {ONE_STDIN}.", "Check `defaults` too.")
    if "main.py" in request.files and request.language == PYTHON:
        raise Refusal("invalid_request", f"The item: {MAIN_IS_TAKEN}.", "Check `defaults` too.")
    return request


def _some_fields(fields: dict[str, object]) -> ExecuteRequest:
    """Check some of a request's fields. Those that are not given, even `code`, count as unset."""
    # Whether a file may be main.py depends on the language, which only `complete_item` knows.
    request = validate({"code": "", "language": "unknown", **fields}, ExecuteRequest)
    if "language" not in fields:
        request.language = PYTHON
    request.model_fields_set.intersection_update(fields)
    return request
