"""Asks the graph which snapshot serves a set of imports, and where a new one for them belongs.

`root` is `base`, or the package layer that the request asked for. It is the answer when a query
has none, as for a layer that is neither declared nor alive.
"""

from collections.abc import Sequence

from ...kg import KnowledgeGraph, Match, Snapshot


def best_match(graph: KnowledgeGraph, needs: Sequence[str], rung: str, root: Snapshot) -> Match:
    """Return the live or declared snapshot that superset.rq picks for `needs`."""
    found = graph.parents.superset(needs, rung, root.layer, declared=True)
    return found or on_top_of(root, needs)


def base_for(graph: KnowledgeGraph, wanted: Sequence[str], rung: str, root: Snapshot) -> Match:
    """Return the snapshot that derivation_base.rq picks as the parent of one with `wanted`."""
    found = graph.parents.derivation_base(wanted, rung, root.layer, declared=True)
    return found or on_top_of(root, wanted)


def on_top_of(snapshot: Snapshot, needs: Sequence[str]) -> Match:
    """Return the snapshot as a match, with those of `needs` that it does not provide."""
    return Match(snapshot.id, tuple(module for module in needs if module not in snapshot.provides))
