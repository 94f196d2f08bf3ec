"""The types of requests' fields, each with the check that a value must pass."""

import json
import keyword
from base64 import b64decode
from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    GetPydanticSchema,
)

from ...kg import is_plain_requirement
from .text import check_system_text, check_text, to_bytes

_LONGEST_NAME = 255
# The kernel refuses to start a program with a longer variable.
_LONGEST_VARIABLE = 128 * 1024 - 1


def _check_module_name(name: str) -> str:
    if len(name) > _LONGEST_NAME or not all(part.isidentifier() for part in name.split(".")):
        raise ValueError(f"{name[:200]!r} is not a module's name, such as scipy.stats")
    return name


def _check_callback_name(name: str) -> str:
    is_identifier = name.isidentifier() and name.isascii() and not keyword.iskeyword(name)
    if not is_identifier or name.startswith("__"):
        raise ValueError(f"{name[:200]!r} cannot be a function's name. Use one such as search")
    return name


def _check_requirement(text: str) -> str:
    if len(text) > _LONGEST_NAME or not is_plain_requirement(text.strip(), extras=True):
        raise ValueError(
            f"{text[:200]!r} is not a name with version specifiers, such as tabulate>=0.9. "
            "URLs, paths and options are not taken"
        )
    return text.strip()


def _check_environment(env: dict[str, str]) -> dict[str, str]:
    for name, value in env.items():
        if not name or "=" in name:
            raise ValueError(f"{name[:200]!r} cannot be the name of a variable")
        if len(f"{name}={value}".encode()) > _LONGEST_VARIABLE:
            raise ValueError(f"{name[:200]} is over 128 KiB. Send it in stdin, inputs or files")
    return env


def _check_arguments(args: list[str]) -> list[str]:
    if any("\0" in each for each in args):
        raise ValueError("one has a NUL character")
    if sum(len(to_bytes(each)) for each in args) > _LONGEST_VARIABLE:
        raise ValueError("they are over 128 KiB. Send more in stdin, inputs or files")
    return args


def _check_json_depth(values: dict[str, Any]) -> dict[str, Any]:
    """Refuse values that are too deep to be written once a frame's few levels are around them."""
    try:
        json.dumps([[[[values]]]], allow_nan=False)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    return values


def decode_base64(text: str) -> bytes:
    """Decode base64 that may have white space in it, or raise ValueError."""
    try:
        return b64decode("".join(text.split()), validate=True)
    except ValueError:
        raise ValueError("it is not base64") from None


def _check_base64(text: str) -> str:
    decode_base64(text)
    return text


def at_most(entries: int) -> BeforeValidator:
    """Return a validator that limits a mapping's size before its entries are checked.

    pydantic would otherwise check every entry first, and keep an error for each.
    """

    def count(given: object) -> object:
        if isinstance(given, dict) and len(given) > entries:
            raise ValueError(f"it has {len(given)} entries, and the limit is {entries}")
        return given

    return BeforeValidator(count)


def read_as(kind: Any) -> GetPydanticSchema:
    """Mark a field that is checked as `kind`, and may hold another type once it is compacted."""
    return GetPydanticSchema(lambda _, handler: handler(kind))


Text = Annotated[str, AfterValidator(check_text)]
Base64 = Annotated[str | bytes, read_as(str), AfterValidator(_check_base64)]
Inputs = Annotated[Mapping[str, Any], read_as(dict[str, Any]), AfterValidator(_check_json_depth)]
Name = Annotated[str, Field(max_length=1000)]
Variable = Annotated[str, AfterValidator(check_system_text)]
Environment = Annotated[dict[Variable, Variable], at_most(1000), AfterValidator(_check_environment)]
Imports = Annotated[list[Annotated[str, AfterValidator(_check_module_name)]], Field(max_length=200)]
Packages = Annotated[
    list[Annotated[str, AfterValidator(_check_requirement)]], Field(max_length=200)
]
Arguments = Annotated[list[str], Field(max_length=10_000), AfterValidator(_check_arguments)]
Callback = Annotated[Name, AfterValidator(_check_callback_name)]
Labels = Annotated[dict[Name, Name], at_most(32)]
MemoryMb = Annotated[int, Field(ge=8, description="On top of what the snapshot holds.")]
