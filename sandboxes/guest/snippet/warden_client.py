"""A child's frames to its warden, and the builtins FINAL_VAR, display and the callbacks."""

from __future__ import annotations

import builtins
from _thread import allocate_lock
from collections.abc import Callable
from os import getpid
from typing import TYPE_CHECKING, Any

from ..system.frames import GUEST_LIMIT, encode
from ..system.sockets import Wire
from . import interrupts, rich_output
from .callbacks import CallbackClient, CallbackError
from .outcome import describe_value
from .values import to_json

if TYPE_CHECKING:
    from ..system.messages.child import FromChild

_BUILTINS = builtins.__dict__


class WardenClient:
    """Sends a child's frames to its warden. Safe from any thread, and silent in a forked copy."""

    def __init__(self, channel: Wire) -> None:
        self.channel = channel
        self._pid = 0
        self._lock = allocate_lock()
        self._callbacks: CallbackClient | None = None
        self._shadowed: dict[str, Any] = {}
        self._builtins = {"FINAL_VAR": self.final_var, "display": self.display}
        rich_output.show = self.show

    def begin_job(self, callbacks: dict[str, bool], fd: int | None) -> None:
        """Install a job's builtins. `callbacks` says, for each name, whether it is awaited."""
        self._pid = getpid()
        self.install_builtins()
        if fd is not None:
            self._callbacks = CallbackClient(fd)
            self._shadowed = {name: _BUILTINS.get(name) for name in callbacks}
            _BUILTINS.setdefault("CallbackError", CallbackError)
            for name, is_async in callbacks.items():
                _BUILTINS[name] = self._callback_function(name, is_async)

    def install_builtins(self) -> None:
        """Add FINAL_VAR and display to the builtins, unless code has defined its own."""
        for name, function in self._builtins.items():
            _BUILTINS.setdefault(name, function)

    def end_job(self) -> None:
        """Remove the job's callbacks from the builtins, and close their socket."""
        for name, before in self._shadowed.items():
            _BUILTINS.pop(name, None)
            if before is not None:
                _BUILTINS[name] = before
        self._shadowed = {}
        if self._callbacks:
            self._callbacks.close()
            self._callbacks = None

    def send(self, message: FromChild, blob: bytes = b"") -> bool:
        """Send a frame as `send_encoded` does, and then raise any interrupt that it delayed."""
        is_sent = self.send_encoded(encode(message, blob))
        interrupts.raise_delayed()
        return is_sent

    @interrupts.delaying  # after half a frame, the warden could read no more
    def send_encoded(self, frame: bytes) -> bool:
        """Send an encoded frame. Returns False in a forked copy, or if the channel is closed."""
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
            rich_output.display(value, describe_value(value))

    def show(self, bundle: dict[str, Any]) -> None:
        """Add one MIME bundle to `outputs` of the reply."""
        self.send({"op": "output"}, to_json(bundle, "display", GUEST_LIMIT - 1000))

    def _callback_function(self, name: str, is_async: bool) -> Callable[..., Any]:
        """Return the builtin that calls the callback `name`.

        A workspace may keep it in a variable, so it looks up the current job's socket each time.
        """

        def current() -> CallbackClient:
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
