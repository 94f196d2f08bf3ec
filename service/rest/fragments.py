"""Cuts a large WebSocket frame into fragments as it arrives.

The websockets library copies a whole frame several times in one step, which for 60 MiB holds up the
event loop. A message in fragments means the same (RFC 6455, 5.4), and is copied a piece at a time.
"""

import struct

_FRAGMENT = 1 << 20  # a multiple of 4, so that every fragment has the frame's own mask
_FINAL = _MASKED = 0x80
_LENGTH_BYTES = {126: 2, 127: 8}


class Fragmenter:
    """Rewrites the bytes that a client sends. What is malformed is left for the library."""

    def __init__(self) -> None:
        self._header = b""  # of the frame that is arriving
        self._unsent = 0  # of its payload, after the present fragment
        self._in_fragment = 0  # still to come

    def feed(self, data: bytes) -> bytes:
        """Return the next bytes for the library."""
        pieces = []
        at = 0
        while at < len(data):
            if self._in_fragment:
                pieces.append(piece := data[at : at + self._in_fragment])
                self._in_fragment -= len(piece)
                at += len(piece)
            elif self._unsent:
                pieces.append(self._begin_fragment(opcode=0))
            else:
                wanted = self._header_size() - len(self._header)
                if not wanted:  # it is the last frame's
                    self._header = b""
                    continue
                self._header += data[at : at + wanted]
                at += wanted
                if len(self._header) == self._header_size():
                    pieces.append(self._begin_frame())
        return b"".join(pieces)

    def _header_size(self) -> int:
        """Return the size of the header, as far as what has come of it tells."""
        if len(self._header) < 2:
            return 2
        second = self._header[1]
        return 2 + _LENGTH_BYTES.get(second & ~_MASKED, 0) + (4 if second & _MASKED else 0)

    def _begin_frame(self) -> bytes:
        """Return the header to pass on for a frame: its own, or its first fragment's."""
        first, second = self._header[:2]
        length = second & ~_MASKED
        if count := _LENGTH_BYTES.get(length):
            length = int.from_bytes(self._header[2 : 2 + count])
        if length <= _FRAGMENT:
            self._in_fragment = length
            return self._header
        self._unsent = length
        return self._begin_fragment(first & ~_FINAL)

    def _begin_fragment(self, opcode: int) -> bytes:
        self._in_fragment = min(self._unsent, _FRAGMENT)
        self._unsent -= self._in_fragment
        final = 0 if self._unsent else self._header[0] & _FINAL
        start = struct.pack("!BBQ", opcode | final, self._header[1], self._in_fragment)
        return start + self._header[10:]
