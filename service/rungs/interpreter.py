"""What the guests' interpreter can import, and noticing when that changes."""

import logging
from functools import lru_cache

from ...sandboxes.host import interpreter
from ...sandboxes.protocol import SetupError

log = logging.getLogger(__name__)


class GuestPython:
    """The guests' interpreter as last inspected, with a cached `has_module`."""

    def __init__(self, python: str) -> None:
        self._python = python
        self._inspect()

    def has_changed(self) -> bool:
        """Return True once for each change of the interpreter or its packages."""
        stamp = self.interpreter.stamp()
        if stamp == self._stamp:
            return False
        self._stamp = stamp
        self.has_module.cache_clear()
        if self.interpreter.fingerprint() == self._fingerprint:
            return False
        interpreter.inspect.cache_clear()
        try:
            self._inspect()
        except SetupError as fault:  # perhaps it is being replaced, which changes the stamp again
            log.error("%s", fault)
            return False
        return True

    def _inspect(self) -> None:
        self.interpreter = interpreter.inspect(self._python)
        self._stamp = self.interpreter.stamp()
        self._fingerprint = self.interpreter.fingerprint()
        self.has_module = lru_cache(maxsize=20_000)(self.interpreter.has_module)
