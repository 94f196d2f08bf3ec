"""The functions that a snippet can call without importing them."""

from __future__ import annotations

import builtins
import json
from _thread import allocate_lock
from os import getpid
from typing import Any

from .frames import GUEST_LIMIT, Message, encode
from .wire import Wire

_LARGEST_VALUE = GUEST_LIMIT // 2


def _plain(value: Any) -> Any:
    if hasattr(value, "tolist"):  # numpy's arrays and scalars
        return value.tolist()
    raise TypeError(f"a {type(value).__name__} is not JSON. Convert it to plain data first")


_to_json = json.JSONEncoder(allow_nan=False, default=_plain).encode


class Bridge:
    """The run's way to its warden. Safe from any thread, and silent in a forked copy."""

    def __init__(self, channel: Wire) -> None:
        self.channel = channel
        self._pid = getpid()
        self._lock = allocate_lock()
        builtins.__dict__["FINAL_VAR"] = self.final_var

    def send(self, message: Message, blob: bytes = b"") -> bool:
        return self.send_encoded(encode(message, blob))

    def send_encoded(self, frame: bytes) -> bool:
        if getpid() != self._pid:
            return False
        try:
            with self._lock:
                self.channel.socket.sendall(frame)
        except OSError:  # the snippet has closed our descriptor
            return False
        return True

    def final_var(self, name: str, value: Any) -> None:
        """Return `value`, which must be JSON, as `vars[name]` of the reply. The code goes on."""
        if not isinstance(name, str):
            raise TypeError(f"FINAL_VAR takes a name and a value, and {name!r} is not a name")
        text = _to_json(value).encode("ascii")
        if len(text) + len(name) > _LARGEST_VALUE:
            raise ValueError(f"FINAL_VAR takes at most {_LARGEST_VALUE} bytes. Write a file")
        self.send({"op": "var", "name": name}, text)
