"""The wire format: two big-endian lengths, a JSON object with an `op`, then raw bytes."""

from __future__ import annotations

import struct
from typing import TYPE_CHECKING, Any

from ..cpython import json_chunks, scan_json

if TYPE_CHECKING:
    from .messages import AnyMessage

Message = dict[str, Any]  # a JSON object whose fields nobody has checked
# The receiver annotates the message with the type from `messages` that its peer sends.
Frame = tuple[Any, bytes]

MAIN = "main.py"  # the file in the work directory that holds the code of a job
_HEADER = struct.Struct("!II")
CHUNK = 1 << 20
# What a guest may send in one frame. The service is trusted with any size.
GUEST_LIMIT = 8 << 20
NO_LIMIT = 1 << 33
LONGEST_TEXT = 100_000  # characters of a repr, an error's message or a traceback


class FrameError(ValueError):
    """The stream is not made of frames, and nothing after this point can be trusted."""


def from_json(text: str) -> Any:
    """Parse strict JSON, using no builtin that a snippet could have replaced."""
    text = text.strip(" \t\n\r")
    try:
        value, end = scan_json(text, 0)
    except StopIteration as stop:
        raise ValueError(f"no value at character {stop.value}") from None
    if end < len(text):
        raise ValueError(f"more than one value, at character {end}")
    return value


def header(text_size: int, blob_size: int) -> bytes:
    """Return the start of a frame, for a sender that has the rest in pieces."""
    return _HEADER.pack(text_size, blob_size)


def encode(message: AnyMessage, blob: bytes = b"") -> bytes:
    """Return a message and its blob as the bytes of one frame."""
    text = "".join(json_chunks(message, 0)).encode("ascii")
    return _HEADER.pack(len(text), len(blob)) + text + blob


def clip(text: str) -> str:
    """Return text cut in the middle to fit a frame, with lone surrogates escaped."""
    return _cut(_cut(text).encode(errors="backslashreplace").decode())


def _cut(text: str) -> str:
    half = LONGEST_TEXT // 2
    return f"{text[:half]} … {text[-half:]}" if len(text) > LONGEST_TEXT else text


def is_clipped(text: object) -> bool:
    """Return whether `clip` has cut this text. The mark of the cut puts it over the limit."""
    return isinstance(text, str) and len(text) > LONGEST_TEXT


class Decoder:
    """Splits a stream of bytes into frames of at most `limit` bytes."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._buffer = bytearray()

    def feed(self, data: bytes) -> None:
        """Add bytes that were read from the stream."""
        self._buffer += data

    def has_unread(self) -> bool:
        """Return whether any bytes are waiting, even part of a frame."""
        return bool(self._buffer)

    def pop(self) -> Frame | None:
        """Return the next whole frame, if it has come. One too large is refused at its header."""
        if len(self._buffer) < _HEADER.size:
            return None
        text_size, blob_size = _HEADER.unpack_from(self._buffer)
        if text_size + blob_size > self._limit:
            raise FrameError(f"a frame of {text_size + blob_size} bytes is over {self._limit}")
        split = _HEADER.size + text_size
        end = split + blob_size
        if len(self._buffer) < end:
            return None
        try:
            message = from_json(self._buffer[_HEADER.size : split].decode())
        except (ValueError, RecursionError) as cause:
            raise FrameError(f"a frame is not JSON: {cause}") from None
        if not isinstance(message, dict) or not isinstance(message.get("op"), str):
            raise FrameError("a frame is not an object with an op")
        blob = bytes(self._buffer[split:end])
        del self._buffer[:end]
        return message, blob
