"""What a client did that forkd does not survive reliably, noted even where it went well here."""

import threading
from contextlib import contextmanager

_CLASHES = {
    ("spawn", "spawn"): "two spawns overlapped",
    ("branch", "spawn"): "a spawn overlapped a branch",
    ("diff", "spawn"): "a spawn overlapped a branch",
    ("diff", "diff"): "two diff branches overlapped",
}


class Conduct:
    def __init__(self):
        self.violations = []
        self._under_way = []
        self._lock = threading.Lock()

    def note_if(self, condition, violation):
        if condition:
            self.violations.append(violation)

    @contextmanager
    def during(self, work):
        with self._lock:
            for other in sorted(set(self._under_way)):
                clash = _CLASHES.get(tuple(sorted((work, other))))
                self.note_if(clash, clash)
            self._under_way.append(work)
        try:
            yield
        finally:
            with self._lock:
                self._under_way.remove(work)
