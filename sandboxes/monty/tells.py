"""Signs, in what a run wrote, of the differences that no reading of its code could foresee."""

from __future__ import annotations

import re

# Monty words these otherwise: a function, a container that holds itself or is very deep, and a
# slice of a range.
_REPRS = re.compile(rb"<function |\[\.\.\.\]|\{\.\.\.\}|\(\.\.\.\)|range\(-?\d+, -?\d+, -?\d+\)")
_LONG_FLOAT = re.compile(rb"(?<![\d.])(?=[\d.]{17})\d{1,16}\.\d{1,21}(?:e[-+]\d\d)?(?!\d)")


def doubt_about(text: bytes | bytearray) -> str | None:
    if found := _REPRS.search(text):
        return f"it shows {found[0].decode().strip()!r}"
    if with_floats_mended(text) != text:
        return "it shows a float that Monty rounds the other way"
    return None


def with_floats_mended(text: bytes | bytearray) -> bytes:
    return _LONG_FLOAT.sub(_mended, text)


def _mended(found: re.Match[bytes]) -> bytes:
    """Between two shortest texts that are equally near, Monty takes the higher, not the even."""
    digits, mark, exponent = found[0].partition(b"e")
    if digits[-1] in b"13579":
        lower = digits[:-1] + bytes([digits[-1] - 1]) + mark + exponent
        value = float(found[0])
        exact = f"{value:.40e}".partition("e")[0].replace(".", "").rstrip("0")
        is_tie = exact == digits[:-1].decode().replace(".", "").lstrip("0") + f"{digits[-1] - 49}5"
        if is_tie and repr(value).encode() == lower:
            return lower
    return found[0]
