"""The record of imports that cannot be done ahead of a fork."""

from collections.abc import Mapping
from types import MappingProxyType

from pyoxigraph import Quad

from ..core.store import QuadStore
from ..core.terms import RUNTIME, TYPE, literal, minted, term

# Callers choose the names, so the record is bounded. One that is forgotten is only tried again.
KEPT_FOR_EACH_LAYER = 2_000


class Unpreloadable:
    """The modules that each child must import for itself, by package layer."""

    def __init__(self, store: QuadStore) -> None:
        self._store = store
        self._layers: dict[str, dict[str, str]] = {}

    def of(self, layer: str | None = None) -> Mapping[str, str]:
        """Return the modules marked for exactly this layer, each with the reason."""
        return MappingProxyType(self._layers.get(layer or "", {}))

    def mark(self, module: str, reason: str, layer: str | None = None) -> None:
        """Record that a module cannot be imported ahead of a fork, and why."""
        layer = layer or ""
        reasons = self._layers.setdefault(layer, {})
        reasons[module] = reason
        node = minted("unpreloadable", layer, module)
        facts = {":module": module, ":layer": layer, ":reason": reason}
        quads = [Quad(node, term(prop), literal(value), RUNTIME) for prop, value in facts.items()]
        self._store.put(node, [*quads, Quad(node, TYPE, term(":UnpreloadableImport"), RUNTIME)])
        if len(reasons) > KEPT_FOR_EACH_LAYER:
            oldest = next(iter(reasons))
            del reasons[oldest]
            self._store.put(minted("unpreloadable", layer, oldest), ())

    def clear(self) -> None:
        """Forget every mark, as when the interpreter's packages have changed."""
        for layer, reasons in self._layers.items():
            for module in reasons:
                self._store.put(minted("unpreloadable", layer, module), ())
        self._layers.clear()
