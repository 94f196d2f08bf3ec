"""The self-growing tree on a Zipf mix of import sets, against no tree and against no sharing."""

import random
import sys
import time
from statistics import fmean

from ..harness.census import TRIM_S, guests_pss, separate_pss
from ..harness.launch import execute, serving
from ..harness.light_client import LightClient
from ..harness.report import figure, render
from .state import state_directory

_MODULES = (
    *("numpy", "pandas", "matplotlib.pyplot"),
    *(f"scipy.{name}" for name in ("stats", "optimize", "linalg", "sparse", "signal")),
    *(f"sklearn.{name}" for name in ("linear_model", "ensemble", "cluster", "metrics")),
)

LEGEND = """\
Each set is 1 to 3 of {modules} modules of numpy, pandas, scipy, scikit-learn and matplotlib. The
nth set is called 1/n as often as the first. A call only imports. One client, no pause, seed {seed}.
Both services start with `base` as their only snapshot. The tree grows during {calls} calls, and is
then measured on {calls} new ones. The bare root, with growth off, is timed once on each set, and
weighted as those calls are. The tree's memory is that of all its processes, spawners and waiting
children included. A separate parent is a plain interpreter that has imported just one set."""


def growth(sets: int, calls: int, seed: int) -> str:
    """Measure a bare root, a growing tree and separate parents, and return the table."""
    chance = random.Random(seed)
    snippets = _snippets(chance, sets)
    weights = [1 / rank for rank in range(1, sets + 1)]
    training, trial = (chance.choices(snippets, weights, k=calls) for _ in range(2))

    print("growth: a bare root", file=sys.stderr)
    with (
        state_directory(bare=True) as state,
        serving(state, grow="false") as service,
        service.connect() as client,
    ):
        execute(client, f"import {', '.join(_MODULES)}")  # untimed, to fill the page cache
        cold = {code: _latency_ms(client, code) for code in set(trial)}
    bare_ms = fmean(cold[code] for code in trial)

    print("growth: the tree", file=sys.stderr)
    with state_directory(bare=True) as state, serving(state) as service:
        with service.connect() as client:
            growing_ms = fmean(_latency_ms(client, code) for code in training)
            grown_ms = fmean(_latency_ms(client, code) for code in trial)
            time.sleep(TRIM_S)
            parents = sum(each["live"] for each in client.get("/snapshots").body)
        tree_mib = guests_pss(service) / 2**20

    print("growth: separate parents", file=sys.stderr)
    separate_mib = separate_pss(snippets) / 2**20
    rows = [
        ["bare root", figure(bare_ms), figure(1), "1", "", ""],
        ["tree, while it grows", figure(growing_ms), figure(bare_ms / growing_ms), "", "", ""],
        [
            "tree, grown",
            *(figure(grown_ms), figure(bare_ms / grown_ms), str(parents)),
            *(figure(tree_mib), figure(tree_mib / separate_mib)),
        ],
        ["a parent for each set", "", "", str(sets), figure(separate_mib), figure(1)],
    ]
    table = render(("", "mean ms", "times faster", "parents", "PSS MiB", "x separate"), rows)
    return f"{table}\n\n{LEGEND.format(modules=len(_MODULES), seed=seed, calls=calls)}"


def _snippets(chance: random.Random, count: int) -> list[str]:
    """Return `count` different import statements, each of one to three modules."""
    found: dict[str, None] = {}
    while len(found) < count:
        found[f"import {', '.join(sorted(chance.sample(_MODULES, chance.randint(1, 3))))}"] = None
    return list(found)


def _latency_ms(client: LightClient, code: str) -> float:
    began = time.perf_counter()
    execute(client, code)
    return 1000 * (time.perf_counter() - began)
