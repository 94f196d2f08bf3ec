"""The record of imports that cannot be done ahead of a fork."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from math import inf
from time import monotonic

from pyoxigraph import NamedNode, Quad

from ..core.store import QuadStore
from ..core.terms import RUNTIME, TYPE, literal, minted, term

# Callers choose the names, so the record is bounded. One that is forgotten is only tried again.
KEPT_FOR_EACH_LAYER = 2_000
# A failure may pass, as when memory was short. Each one in a row doubles the wait for another try.
FIRST_WAIT_S = 60
LONGEST_WAIT_S = 3600


@dataclass
class _Mark:
    wait_s: float
    until: float | None  # None once it has lapsed
    skipped: set[str]


class Unpreloadable:
    """The modules that each child must for now import for itself, by rung and package layer."""

    def __init__(self, store: QuadStore) -> None:
        self._store = store
        self.clock: Callable[[], float] = monotonic
        self._marks: dict[tuple[str, str], dict[str, _Mark]] = {}
        self._next_lapse = inf

    def has(self, module: str, rung: str, layer: str | None = None) -> bool:
        """Return whether a module is marked for this rung and exactly this layer."""
        mark = self._marks.get((rung, layer or ""), {}).get(module)
        return mark is not None and mark.until is not None

    def on_any_rung(self, module: str) -> bool:
        """Return whether a module is marked on some rung, for code with no package layer."""
        return any(self.has(module, rung) for rung, layer in self._marks if not layer)

    def mark(
        self,
        module: str,
        reason: str,
        rung: str,
        layer: str | None = None,
        snapshots: Iterable[str] = (),
    ) -> None:
        """Record that an import has failed in a warm-up, and why.

        `snapshots` are the ids of those that cannot be warmed without it. The queries skip them.
        """
        layer = layer or ""
        marks = self._marks.setdefault((rung, layer), {})
        wait_s = FIRST_WAIT_S
        skipped = set(snapshots)
        if before := marks.pop(module, None):
            skipped |= before.skipped
            is_repeat = before.until is None  # and not another caller's news of the same failure
            wait_s = min(2 * before.wait_s, LONGEST_WAIT_S) if is_repeat else before.wait_s
        until = self.clock() + wait_s
        marks[module] = _Mark(wait_s, until, skipped)
        self._next_lapse = min(self._next_lapse, until)
        node = _node(rung, layer, module)
        facts = [(":module", module), (":layer", layer), (":reason", reason), (":rungName", rung)]
        facts += [(":skips", id) for id in skipped]
        quads = [Quad(node, term(prop), literal(value), RUNTIME) for prop, value in facts]
        self._store.put(node, [*quads, Quad(node, TYPE, term(":UnpreloadableImport"), RUNTIME)])
        if len(marks) > KEPT_FOR_EACH_LAYER:
            oldest = next(iter(marks))
            del marks[oldest]
            self._store.put(_node(rung, layer, oldest), ())

    def lapse(self) -> bool:
        """Lift the marks whose wait is over, and return whether there were any."""
        now = self.clock()
        if now < self._next_lapse:
            return False
        self._next_lapse = inf
        for (rung, layer), marks in self._marks.items():
            for module, mark in marks.items():
                if mark.until is not None and mark.until <= now:
                    mark.until = None
                    self._store.put(_node(rung, layer, module), ())
                elif mark.until is not None:
                    self._next_lapse = min(self._next_lapse, mark.until)
        return True

    def clear(self) -> None:
        """Forget every mark, as when the interpreter's packages have changed."""
        for (rung, layer), marks in self._marks.items():
            for module in marks:
                self._store.put(_node(rung, layer, module), ())
        self._marks.clear()


def _node(rung: str, layer: str, module: str) -> NamedNode:
    return minted("unpreloadable", rung, layer, module)
