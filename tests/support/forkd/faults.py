"""What a test has asked to go wrong. `StandIn.fault` says what each kind does."""

import math
import threading
import time

from .routes import ROUTES

_LENGTH_S = {"slow": 1.0, "hang": None, "late_ping": 0.3}
_ROUTES_OF = {
    **dict.fromkeys(("slow", "hang"), frozenset(ROUTES) | {"write"}),
    "dead": frozenset(ROUTES),
    "wrong_token": frozenset(ROUTES) - {"healthz"},
    "full": {"spawn", "branch", "suspend"},
    "late_ping": {"ping", "eval", "exec"},
}


class Faults:
    def __init__(self):
        self._faults = {}
        self._changed = threading.Condition()

    def add(self, kind, on, seconds):
        if kind not in _ROUTES_OF:
            raise ValueError(f"{kind!r} is no fault. There are {sorted(_ROUTES_OF)}.")
        if on is not None and on not in _ROUTES_OF[kind]:
            raise ValueError(f"{kind} cannot be on {on!r}, only on {sorted(_ROUTES_OF[kind])}.")
        if kind in _LENGTH_S:
            fault = (math.inf, _LENGTH_S[kind] if seconds is None else seconds)
        else:
            fault = (math.inf if seconds is None else time.monotonic() + seconds, None)
        with self._changed:
            self._faults = {**self._faults, (kind, on): fault}

    def heal(self):
        with self._changed:
            self._faults = {}
            self._changed.notify_all()

    def has(self, kind, route):
        return self._find(kind, route) is not None

    def delay(self, route):
        for kind in ("slow", "hang"):
            with self._changed:
                if fault := self._find(kind, route):
                    self._changed.wait(fault[1])

    def is_agent_late(self, route, age_s):
        fault = self._find("late_ping", route)
        return fault is not None and age_s < fault[1]

    def _find(self, kind, route):
        """When it ends, and how long it holds each request up."""
        faults, now = self._faults, time.monotonic()
        found = (faults.get((kind, on)) for on in (route, None))
        return next((fault for fault in found if fault and now < fault[0]), None)
