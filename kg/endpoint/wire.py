"""Frames between the service and its query worker: a JSON header, then bytes."""

import json
import struct
from typing import Any

LENGTHS = struct.Struct("!IQ")


def head(header: dict[str, Any], body_length: int = 0) -> bytes:
    """All of a frame but its body, which may be too large to copy for nothing."""
    encoded = json.dumps(header).encode()
    return LENGTHS.pack(len(encoded), body_length) + encoded
