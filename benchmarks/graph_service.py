"""A service whose state directory is filled beforehand, and which can be started again on it."""

import itertools
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from warmgraph import kg  # pyright: ignore  # it cannot follow the mapping of folders to packages

from . import BenchmarkError
from .launch import Service, fair_environment
from .light_client import LightClient

_START_S = 300
_DEEPEST = 6
_MODULES = (
    *("abc", "argparse", "array", "ast", "base64", "calendar", "cmath", "configparser", "csv"),
    *("difflib", "fnmatch", "glob", "graphlib", "gzip", "hmac", "html", "ipaddress", "logging"),
    *("numbers", "pickle", "pprint", "queue", "shlex", "shutil", "struct", "tarfile", "uuid"),
)


@contextmanager
def state_directory(snapshots: int = 0, bare: bool = False) -> Iterator[Path]:
    """With this many snapshots in a seeded random tree. A `bare` one declares only the root."""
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
    """Written directly, as the service would: through its routes, each would also be warmed."""
    chance, parents = random.Random(0), [graph.snapshot("base").id]
    for number in itertools.count():
        if len(graph.tree.views) >= count:
            return
        recipe = kg.Recipe(tuple(chance.sample(_MODULES, 2)))
        snapshot = graph.add_snapshot(chance.choice(parents), recipe, f"s{number}")
        (state / "snapshots" / f"{snapshot.id}.ttl").write_text(graph.snapshot_turtle(snapshot.id))
        if snapshot.depth < _DEEPEST:
            parents.append(snapshot.id)


@contextmanager
def serving(state: Path, **settings: str) -> Iterator[Service]:
    """`grow="false"` is WARMGRAPH_GROW=false."""
    tmp_dir, log, announced = state.with_name("tmp"), state.with_name("log"), state / "url"
    tmp_dir.mkdir(exist_ok=True)
    variables = {f"WARMGRAPH_{name.upper()}": value for name, value in settings.items()}
    program = Path(sys.executable).with_name("warmgraph")
    with (
        log.open("wb") as output,
        subprocess.Popen(
            [program, "serve", "--port", "0", "--state-dir", state],
            env=fair_environment() | variables | {"TMPDIR": str(tmp_dir)},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
        ) as process,
    ):
        try:
            deadline = time.monotonic() + _START_S
            while not announced.exists():
                if process.poll() is not None or time.monotonic() > deadline:
                    raise BenchmarkError(f"The service did not start:\n{log.read_text()[-4000:]}")
                time.sleep(0.01)
            port = int(announced.read_text().rpartition(":")[2])
            yield Service(process.pid, port, (state / "token").read_text().strip(), tmp_dir)
        finally:
            process.terminate()


def execute(client: LightClient, code: str, **fields: object) -> dict[str, Any]:
    status, _, reply = client.post("/execute", {"code": code, **fields})
    if status != 200 or reply["status"] != "ok":
        raise BenchmarkError(f"{code!r} did not succeed: {reply}")
    return reply
