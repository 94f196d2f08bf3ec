"""sandlock's fork mode: for each call, a confined template of this process and one clone of it."""

import os
import sys
import tempfile
from collections.abc import Sequence
from functools import partial

import sandlock

from . import in_rotation, serve
from .bare_fork import warm
from .visible import PYTHON, SYSTEM


def main(codes: Sequence[str], preload: Sequence[str]) -> None:
    """Preload, and then time `codes` whenever the harness asks."""
    _held = warm(preload)
    with tempfile.TemporaryDirectory(prefix="wg-sandlock-") as folder:
        serve(in_rotation(partial(_clone_and_run, folder), codes))


def probe() -> None:
    """Exit with the reason if it cannot run a snippet here."""
    found, needed = sandlock.landlock_abi_version(), sandlock.min_landlock_abi()
    if found < needed:
        sys.exit(f"it needs Landlock version {needed}, and this kernel has {max(found, 0)}.")
    with tempfile.TemporaryDirectory(prefix="wg-sandlock-") as folder:
        if _clone_and_run(folder, "print(1)") != "1\n":
            sys.exit("its clone gave no answer.")


def _clone_and_run(folder: str, code: str) -> str:
    path = os.path.join(folder, "stdout")

    def work(clone_id: int) -> None:
        with open(path, "w") as sys.stdout:
            exec(code, {"__name__": "__main__"})
        sys.stdout = sys.__stdout__  # which sandlock flushes

    sandbox = sandlock.Sandbox(
        fs_readable=[*SYSTEM, *PYTHON, "/proc", "/dev"],
        fs_writable=[folder],
        init_fn=lambda: None,
        work_fn=work,
    )
    # It returns when the template has ended, and the template waits for its clones.
    if not sandbox.fork(1).pids:
        sys.exit("sandlock made no clone.")
    with open(path) as printed:
        os.unlink(path)  # or a clone that failed would seem to give this answer again
        return printed.read()
