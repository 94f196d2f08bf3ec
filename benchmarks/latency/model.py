"""One embedding from a snapshot that holds the model, against a cold interpreter that loads it."""

import argparse
import json
import math
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from .. import BenchmarkError
from ..harness.launch import execute, fair_environment, running_service
from ..harness.light_client import LightClient
from ..harness.measure import PAUSE_S
from ..harness.report import figure, machine, render
from ..harness.turns import in_turns, timed

_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
_DOWNLOAD = """\
import sys
from sentence_transformers import SentenceTransformer
SentenceTransformer(sys.argv[1], device="cpu").save(sys.argv[2])
"""
_LOAD = """\
from sentence_transformers import SentenceTransformer
model = SentenceTransformer({folder!r}, device="cpu", local_files_only=True)
"""
_EMBED = "print(model.encode('A warm snapshot answers sooner than a cold start.').tolist())\n"
_TOLERANCE = 1e-4
_WARM_CALLS = 10
_COLD, _WARM = "cold python", "warmgraph snapshot"

LEGEND = f"""\
Medians of one sentence through {_MODEL}, on one CPU thread.
The rows take turns: one cold start, then {_WARM_CALLS} calls, {PAUSE_S * 1000:.0f} ms apart.
The first round is not timed.
Both use the same interpreter and folder. The snapshot's setup loads the model and embeds nothing.
The cold row is timed until it prints, not until it exits. Every vector must be of unit length, and
within {_TOLERANCE} of the first cold one. Making the snapshot took {{setup_s}} s, once."""


def main(parser: argparse.ArgumentParser) -> None:
    """Fetch the model if need be, time both rows, and print the table."""
    options = _options(parser)
    with tempfile.TemporaryDirectory(prefix="wg-model-") as scratch:
        folder = (options.folder or Path(scratch, "model")).resolve()
        if not (folder / "modules.json").exists():
            print(f"downloading {_MODEL}", file=sys.stderr)
            _download(options.python, folder)
        medians, setup_s = _measure(options.python, folder, 1 if options.quick else 5)
    rows = [[name, figure(ms), figure(medians[_COLD] / ms)] for name, ms in medians.items()]
    table = render(("", "p50 ms", "times faster"), rows)
    print(table, LEGEND.format(setup_s=figure(setup_s)), machine(), sep="\n\n")


def _download(python: str, folder: Path) -> None:
    if subprocess.run([python, "-c", _DOWNLOAD, _MODEL, folder], env=fair_environment()).returncode:
        raise BenchmarkError(f"{python} could not fetch the model. Has it sentence-transformers?")


def _measure(python: str, folder: Path, rounds: int) -> tuple[dict[str, float], float]:
    """Return each row's median in milliseconds, and the seconds that making the snapshot took."""
    load = _LOAD.format(folder=str(folder))
    outputs: list[str] = []

    def cold() -> list[float]:
        began = time.perf_counter()
        command = [python, "-u", "-c", load + _EMBED]
        with subprocess.Popen(
            command, env=fair_environment(), stdout=subprocess.PIPE, text=True
        ) as process:
            assert process.stdout
            outputs.append(process.stdout.readline())
            took = time.perf_counter() - began
        if process.returncode:
            raise BenchmarkError(f"The cold interpreter exited with {process.returncode}.")
        return [took]

    def warm() -> list[float]:
        call = timed(lambda: outputs.append(_embed(client)))
        samples: list[float] = []
        for _ in range(_WARM_CALLS):
            time.sleep(PAUSE_S)
            samples += call()
        return samples

    with running_service(python=python, mount=str(folder)) as service, service.connect() as client:
        print("making the snapshot", file=sys.stderr)
        (setup_s,) = timed(lambda: _make_snapshot(client, load))()
        print("timing", file=sys.stderr)
        medians = in_turns(rounds, {_COLD: cold, _WARM: warm})
    _check([json.loads(output) for output in outputs])
    return medians, setup_s


def _make_snapshot(client: LightClient, setup: str) -> None:
    status, _, reply = client.post("/snapshots", {"name": "model", "setup": setup})
    if status != 201:
        raise BenchmarkError(f"The snapshot was refused with HTTP {status}: {reply}")


def _embed(client: LightClient) -> str:
    reply = execute(client, _EMBED, snapshot="model")
    if (reply["rung"], reply["warm"]) != ("forkserver", True):
        raise BenchmarkError(f"Not a warm run on the forkserver rung: {reply}")
    return reply["stdout"]


def _check(vectors: list[list[float]]) -> None:
    """Raise unless every embedding has unit length and matches the first."""
    for vector in vectors:
        errors = abs(math.hypot(*vector) - 1), math.dist(vector, vectors[0])
        if not all(error < _TOLERANCE for error in errors):
            raise BenchmarkError(f"An embedding's length and place are off by {errors}.")


def _options(parser: argparse.ArgumentParser) -> argparse.Namespace:
    parser.add_argument(
        "--python", required=True, help="of an environment that has sentence-transformers"
    )
    parser.add_argument(
        "--folder", type=Path, help="keeps the model between runs; by default a temporary one"
    )
    parser.add_argument("--quick", action="store_true", help="one round, to see that it works")
    options = parser.parse_args()
    if not (found := shutil.which(options.python)):
        parser.error(f"--python: there is no program {options.python}")
    options.python = os.path.abspath(found)  # Following its link would leave a virtual environment.
    return options
