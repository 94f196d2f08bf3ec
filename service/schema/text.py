"""Checks a caller's text, and turns it into the bytes that a guest gets."""

import codecs
import re
from contextlib import suppress

# These codecs are for host names, and take time that grows with the square of the text.
_SLOW_CODECS = ("punycode", "idna")
_CODING_LINE = re.compile(r"(?:[ \t\f]*(?:#.*)?\r?\n)??[ \t\f]*#.*?coding[:=][ \t]*([-\w.]+)", re.A)


def to_bytes(text: str, encoding: str = "utf-8") -> bytes:
    """Encode text, with U+DC80 to U+DCFF standing for single bytes as in Python's file names."""
    try:
        return text.encode(encoding, "surrogateescape")
    except (ValueError, LookupError):
        return text.encode("utf-8", "surrogatepass")


def source_bytes(code: str) -> bytes:
    """Return the bytes of `main.py` for this code, in the encoding that its coding line names."""
    with suppress(UnicodeEncodeError):  # text of ASCII and escaped bytes is a file already
        return code.encode("ascii", "surrogateescape")
    if declared := _CODING_LINE.match(code[:1000]):
        with suppress(LookupError):
            if codecs.lookup(declared[1]).name not in _SLOW_CODECS:
                return to_bytes(code, declared[1])
    return to_bytes(code)


def check_text(value: str) -> str:
    """Return the text, or raise ValueError if it cannot be encoded as UTF-8."""
    if not value.isascii() and value != value.encode(errors="replace").decode():
        raise ValueError("it has a lone surrogate, so it is not text")
    return value


def check_system_text(value: str) -> str:
    """Return the text, or raise ValueError if it cannot be a path or a variable."""
    if "\0" in value:
        raise ValueError("it has a NUL character")
    return check_text(value)
