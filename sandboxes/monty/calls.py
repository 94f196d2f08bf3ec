"""Answers what a run asks of the host: callbacks and FINAL_VAR, with a native guest's bounds."""

from __future__ import annotations

import asyncio
import builtins
from typing import TYPE_CHECKING, Any, cast

from ..agent.callbacks import LONGEST_MESSAGE, MOST_BYTES, TOO_MANY_BYTES, as_answer, as_host_error
from ..guest.system.frames import encode, from_json
from ..protocol import Channel, HostError, Job, SandboxResult
from .subset.allowed import EXCEPTIONS

if TYPE_CHECKING:
    from pydantic_monty import ExternalResult

_ASLEEP_AFTER_S = 0.03


class HostCalls:
    """Serves one run's callbacks, and keeps its FINAL_VAR values."""

    def __init__(self, job: Job, channel: Channel, result: SandboxResult) -> None:
        self._job = job
        self._channel = channel
        self._result = result
        self.has_called = False
        # The last callback's error, and the name under which Monty, which lacks many, raised it.
        self.last_error: tuple[str, BaseException] | None = None
        self._count = self._bytes = 0
        self._var_sizes: dict[str, int] = {}
        self._var_room = job.limits.output_bytes
        self._is_asleep = False

    def keep(self, name: str, text: str) -> None:
        """Keep a FINAL_VAR value if the whole of it fits. Only a name's last value counts."""
        size = len(encode({"op": "var", "name": name})) + len(text)
        self._var_room += self._var_sizes.pop(name, 0)
        self._result.vars.pop(name, None)
        if size > self._var_room:
            self._result.truncated = True
        else:
            self._result.vars[name] = from_json(text)
            self._var_sizes[name] = size
            self._var_room -= size

    async def answer(self, name: str, text: str) -> ExternalResult:
        """Make a callback, and return its value or exception as Monty takes them."""
        sleep_timer = asyncio.get_running_loop().call_later(_ASLEEP_AFTER_S, self._set_asleep, True)
        try:
            return {"return_value": await self._call(name, text)}
        except BaseException as cause:  # a helper's SystemExit must not stop the service
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            return self._error_result(as_host_error(cause))
        finally:
            sleep_timer.cancel()
            self._set_asleep(False)

    def _set_asleep(self, is_asleep: bool) -> None:
        """Tell the channel when the run stops using a core, or starts again."""
        if is_asleep != self._is_asleep:
            self._is_asleep = is_asleep
            self._channel.sleeping(is_asleep)

    async def _call(self, name: str, text: str) -> Any:
        """Check a callback against the run's limits, make it, and return its value."""
        self._count += 1
        if self._count > (most := self._job.limits.calls):
            raise HostError("", f"a run may make at most {most} calls to the host")
        if name not in self._job.callbacks:
            raise HostError("", f"this request does not name {name} in `callbacks`")
        self._count_bytes(text)
        args, kwargs = from_json(text)
        self.has_called = True
        value = await self._channel.call(name, args, kwargs)
        text = as_answer(name, value)
        self._count_bytes(text)
        return from_json(text)

    def _count_bytes(self, text: str) -> None:
        """Add to the bytes that the run's calls have carried, and refuse more than the limit."""
        self._bytes += len(text)
        if self._bytes > MOST_BYTES:
            raise HostError("", TOO_MANY_BYTES)

    def _error_result(self, failure: HostError) -> ExternalResult:
        """Return a callback's failure as the nearest exception that code on Monty can name."""
        text = str(failure)[:LONGEST_MESSAGE].encode(errors="backslashreplace").decode()
        error = _exception_for(failure.kind[:200], text)
        kind = next(c.__name__ for c in type(error).__mro__ if c.__name__ in EXCEPTIONS)
        self.last_error = kind, error
        message = text if kind == "KeyError" else str(error)
        return cast("ExternalResult", {"exc_type": kind, "message": message})


# Only its name is used: it is what a native guest raises for a failure that is not built in.
_CallbackFailure = type("CallbackError", (RuntimeError,), {})


def _exception_for(name: str, text: str) -> Exception:
    """Return the built-in exception of this name, or else a CallbackError."""
    kind = getattr(builtins, name, None)
    if isinstance(kind, type) and issubclass(kind, Exception):
        try:
            return kind(text)
        except TypeError:  # such as UnicodeDecodeError, which takes more than a message
            pass
    return _CallbackFailure(f"{name}: {text}" if name else text)
