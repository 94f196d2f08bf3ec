"""The functions that a snippet can call without importing them. They are builtins, not globals."""

from __future__ import annotations

import builtins
from _thread import allocate_lock
from collections.abc import Callable
from os import getpid
from typing import Any

from ..system.frames import GUEST_LIMIT, Message, encode
from ..system.sockets import Wire
from . import interrupts, rich_output
from .callbacks import CallbackError, Callbacks
from .outcome import describe_value
from .values import to_json

_BUILTINS = builtins.__dict__


class Bridge:
    """A guest's way to its warden. Safe from any thread, and silent in a forked copy."""

    def __init__(self, channel: Wire) -> None:
        self.channel = channel
        self._pid = 0
        self._lock = allocate_lock()
        self._callbacks: Callbacks | None = None
        self._shadowed: dict[str, Any] = {}
        self._builtins = {"FINAL_VAR": self.final_var, "display": self.display}
        rich_output.show = self.show

    def begin(self, callbacks: dict[str, bool], fd: int | None) -> None:
        """`callbacks` says, for each name, whether it is to be awaited."""
        self._pid = getpid()
        for name, function in self._builtins.items():
            _BUILTINS.setdefault(name, function)
        if fd is not None:
            self._callbacks = Callbacks(fd)
            self._shadowed = {name: _BUILTINS.get(name) for name in callbacks}
            _BUILTINS.setdefault("CallbackError", CallbackError)
            _BUILTINS.update({name: self._stand_in(name, kind) for name, kind in callbacks.items()})

    def end(self) -> None:
        """After a workspace's call. The next one names its own callbacks."""
        for name, before in self._shadowed.items():
            _BUILTINS.pop(name, None)
            if before is not None:
                _BUILTINS[name] = before
        self._shadowed = {}
        if self._callbacks:
            self._callbacks.close()
            self._callbacks = None

    def send(self, message: Message, blob: bytes = b"") -> bool:
        is_sent = self.send_encoded(encode(message, blob))
        interrupts.catch_up()
        return is_sent

    @interrupts.delaying  # after half a frame, the warden could read no more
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
        if not isinstance(name, str) or len(name) > 1000:
            raise TypeError("FINAL_VAR takes a name and a value, as in FINAL_VAR('answer', 42)")
        self.send({"op": "var", "name": name}, to_json(value, "FINAL_VAR"))

    final_var.__qualname__ = "FINAL_VAR"

    def display(self, *values: Any) -> None:
        """Add each value to `outputs` of the reply, in every form that it offers."""
        for value in values:
            self.show(rich_output.bundle_of(value, describe_value(value)))

    def show(self, bundle: dict[str, Any]) -> None:
        self.send({"op": "output"}, to_json(bundle, "display", GUEST_LIMIT - 1000))

    def _stand_in(self, name: str, is_async: bool) -> Callable[..., Any]:
        """A workspace may keep it in a variable, so it looks for the way out each time."""

        def current() -> Callbacks:
            if self._callbacks is None or name not in self._shadowed:
                raise CallbackError(f"this request does not name {name} in `callbacks`")
            return self._callbacks

        def call(*args: Any, **kwargs: Any) -> Any:
            return current().call(name, args, kwargs)

        async def call_async(*args: Any, **kwargs: Any) -> Any:
            return await current().call_async(name, args, kwargs)

        function = call_async if is_async else call
        function.__name__ = function.__qualname__ = name
        return function
