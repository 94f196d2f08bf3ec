"""A state directory that is filled before its service starts."""

import itertools
import random
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from warmgraph import kg  # pyright: ignore  # it cannot follow the mapping of folders to packages

_DEEPEST = 6
_MODULES = (
    *("abc", "argparse", "array", "ast", "base64", "calendar", "cmath", "configparser", "csv"),
    *("difflib", "fnmatch", "glob", "graphlib", "gzip", "hmac", "html", "ipaddress", "logging"),
    *("numbers", "pickle", "pprint", "queue", "shlex", "shutil", "struct", "tarfile", "uuid"),
)


@contextmanager
def state_directory(snapshots: int = 0, bare: bool = False) -> Iterator[Path]:
    """Yield a state directory with a seeded random tree of snapshots.

    A `bare` one declares only the root.
    """
    text = kg.shipped_text()
    if bare:
        text = text[: text.index(":numpy a ")] + text[text.index("# ---- Capabilities") :]
    with tempfile.TemporaryDirectory(prefix="wg-bench-") as scratch:
        state = Path(scratch, "state")
        (state / "snapshots").mkdir(parents=True)
        (state / "ontology_capability.ttl").write_text(text)
        if snapshots:
            _plant(state, kg.KnowledgeGraph(kg.Ontology.parse(text)), snapshots)
        yield state


def _plant(state: Path, graph: kg.KnowledgeGraph, count: int) -> None:
    """Write snapshots as the service would. Through its routes, each would also be warmed."""
    chance, parents = random.Random(0), [graph.snapshot("base").id]
    for number in itertools.count():
        if len(graph.tree.views) >= count:
            return
        recipe = kg.Recipe(tuple(chance.sample(_MODULES, 2)))
        snapshot = graph.add_snapshot(chance.choice(parents), recipe, f"s{number}")
        (state / "snapshots" / f"{snapshot.id}.ttl").write_text(
            graph.tree.snapshot_turtle(snapshot.id)
        )
        if snapshot.depth < _DEEPEST:
            parents.append(snapshot.id)
