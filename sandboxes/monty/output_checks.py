"""Finds, in a run's output, differences from CPython that its code did not show."""

from __future__ import annotations

import re

# A function, a container that holds itself or is very deep, a slice of a range, and a NaN.
# Each starts with a literal, and is searched for on its own, since that is many times quicker.
_SIGNS = [
    re.compile(sign)
    for sign in (
        rb"<function ",
        rb"\.\.\.(?<=[\[{(]\.\.\.)[\]})]",
        rb"range\(-?\d+, -?\d+, -?\d+\)",
        rb"nan(?<!\wnan)\b",
        rb"NaN",
    )
]
_AS_ZEROS = bytes.maketrans(b"123456789.", b"0" * 10)
_LONG_FLOAT = re.compile(rb"(?<![\d.])(?=[\d.]{17})\d{1,16}\.\d{0,20}3(?:e-\d\d)?(?![\de])")


def doubt_about(text: bytes | bytearray) -> str | None:
    """Return why the output may not be CPython's, or None."""
    for sign in _SIGNS:
        if found := sign.search(text):
            return f"it shows {found[0].decode().strip()!r}"
    if with_floats_mended(text) != text:
        return "it shows a float that Monty rounds the other way"
    return None


def with_floats_mended(text: bytes | bytearray) -> bytes:
    """Return the output with the last digit of each long float as CPython writes it."""
    if b"0" * 17 not in text.translate(_AS_ZEROS):
        return bytes(text)
    return b"\n".join(_LONG_FLOAT.sub(_mended, line) for line in text.split(b"\n"))


def _mended(found: re.Match[bytes]) -> bytes:
    """Correct one float: where it ends in 25 and a digit must go, Monty writes 3 and CPython 2."""
    digits, mark, exponent = found[0].decode().partition("e")
    value, lower = float(found[0]), f"{digits[:-1]}2{mark}{exponent}"
    if repr(value) != lower:
        return found[0]
    exact = f"{value:.40e}".partition("e")[0].replace(".", "").rstrip("0")
    return lower.encode() if exact == digits[:-1].replace(".", "").lstrip("0") + "25" else found[0]
