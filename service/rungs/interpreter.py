"""What the guests' interpreter can import, and noticing when that changes."""

import asyncio
import logging
from functools import lru_cache

from ...sandboxes.host import interpreter
from ...sandboxes.protocol import SetupError

log = logging.getLogger(__name__)


class GuestPython:
    """The guests' interpreter as last inspected, with a cached `has_module`."""

    def __init__(self, python: str) -> None:
        self._python = python
        self._take(*_inspect(python))

    async def has_changed(self) -> bool:
        """Return True once for each change of the interpreter or its packages."""
        stamp = self.interpreter.stamp()
        if stamp == self._stamp:
            return False
        self._stamp = stamp
        self.has_module.cache_clear()
        if await asyncio.to_thread(self.interpreter.fingerprint) == self._fingerprint:
            return False
        try:
            self._take(*await asyncio.to_thread(_inspect, self._python, afresh=True))
        except SetupError as fault:  # perhaps it is being replaced, which changes the stamp again
            log.error("%s", fault)
            return False
        return True

    def _take(self, found: interpreter.Interpreter, stamp: list[int], fingerprint: str) -> None:
        self.interpreter = found
        self._stamp = stamp
        self._fingerprint = fingerprint
        self.has_module = lru_cache(maxsize=20_000)(found.has_module)


def _inspect(python: str, afresh: bool = False) -> tuple[interpreter.Interpreter, list[int], str]:
    """Return an interpreter's description, stamp and fingerprint. This may run it, and wait."""
    found = interpreter.inspect(python, afresh)
    return found, found.stamp(), found.fingerprint()
