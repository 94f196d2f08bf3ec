"""Checks of untrusted messages, made from the types in `guest.system.messages`.

Pydantic does not take the standard library's TypedDict before Python 3.12, and the agent can use
no other.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints, is_typeddict

Check = Callable[[Any], bool]

_LARGEST_FLOAT = 1e18  # 1e999 is JSON too, and cannot be written back


def is_valid(message: Any, kinds: Any) -> bool:
    """Return whether a decoded message fits `kinds`: a type of frame, or a union of them."""
    check = _checks_by_op(kinds).get(message["op"])
    return bool(check and check(message))


@cache
def ops_of(kind: Any) -> tuple[str, ...]:
    """Return the ops that a type of frame can have."""
    return get_args(get_type_hints(kind)["op"])


@cache
def _checks_by_op(kinds: Any) -> dict[str, Check]:
    return {op: _check_for(kind) for kind in get_args(kinds) or [kinds] for op in ops_of(kind)}


def _check_for(hint: Any) -> Check:
    """Return a function that says whether a JSON value has this type."""
    if hint is Any:
        return lambda _: True
    if hint is float:
        return lambda value: type(value) in (int, float) and abs(value) < _LARGEST_FLOAT
    if is_typeddict(hint):
        return _check_for_fields(get_type_hints(hint), hint.__required_keys__)
    origin = get_origin(hint)
    if origin is Literal:
        return get_args(hint).__contains__
    inner = [_check_for(each) for each in get_args(hint)]
    if origin in (Union, UnionType):
        return lambda value: any(check(value) for check in inner)
    if origin is list:
        return lambda value: type(value) is list and all(map(inner[0], value))
    if origin is dict:  # whose keys are always text in JSON
        return lambda value: type(value) is dict and all(map(inner[1], value.values()))
    return lambda value: type(value) is hint


def _check_for_fields(hints: dict[str, Any], required: frozenset[str]) -> Check:
    """Return a function that says whether a JSON value is an object with these fields."""
    checks = {name: _check_for(hint) for name, hint in hints.items()}
    # The types that a field may have whatever its value, which spares most fields a call.
    plain = {
        (name, kind)
        for name, hint in hints.items()
        for kind in (get_args(hint) if get_origin(hint) in (Union, UnionType) else [hint])
        if kind in (str, int, bool, NoneType)
    }

    def check(value: Any) -> bool:
        if type(value) is not dict or not value.keys() >= required:
            return False
        for name, item in value.items():
            if (name, type(item)) not in plain and not (name in checks and checks[name](item)):
                return False
        return True

    return check
