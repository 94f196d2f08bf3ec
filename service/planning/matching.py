"""Which snapshot serves a set of imports, and where a new one for them belongs in the tree.

`root` is where the search starts: `base`, or the package layer that the request asked for.
"""

import sys
from collections.abc import Sequence

from ...kg import KnowledgeGraph, Match, Snapshot


def best_match(graph: KnowledgeGraph, needs: Sequence[str], rung: str, root: Snapshot) -> Match:
    """The smallest live superset. Failing that, the live or declared one that leaves least."""
    live = graph.superset(needs, rung, root.layer)
    if live and not live.missing:
        return live
    candidates = [live, graph.declared_cover(needs, root.layer), on_top_of(root, needs)]
    # The queries count modules, but one library outweighs many of the standard ones.
    libraries = [module for module in needs if _top(module) not in sys.stdlib_module_names]
    standard = tuple(module for module in needs if module not in libraries)
    if libraries and standard:
        found = (
            graph.superset(libraries, rung, root.layer),
            graph.declared_cover(libraries, root.layer),
        )
        candidates += [Match(each.snapshot_id, each.missing + standard) for each in found if each]
    return min(
        filter(None, candidates),
        key=lambda each: (sum(module in libraries for module in each.missing), len(each.missing)),
    )


def base_for(graph: KnowledgeGraph, wanted: Sequence[str], rung: str, root: Snapshot) -> Match:
    """The snapshot that has most of `wanted` and nothing foreign to it."""
    live = graph.derivation_base(wanted, rung, root.layer)
    if declared := graph.declared_cover(wanted, root.layer):
        imports = graph.snapshot(declared.snapshot_id).recipe.imports
        if not set(map(_top, imports)) <= set(map(_top, wanted)):
            declared = None
    candidates = filter(None, (live, declared, on_top_of(root, wanted)))
    return min(candidates, key=lambda each: len(each.missing))


def on_top_of(snapshot: Snapshot, needs: Sequence[str]) -> Match:
    return Match(snapshot.id, tuple(module for module in needs if module not in snapshot.provides))


def _top(module: str) -> str:
    return module.partition(".")[0]
