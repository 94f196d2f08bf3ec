"""What the jailed peers are shown, how each is used, and whether it can work on this machine."""

import os
import shutil
import subprocess
import sys
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

from .visible import PYTHON, SYSTEM

BUBBLEWRAP_USAGE = """\
bubblewrap: it has no warm mode, so each call is the cold python -S under bwrap, with flags from its
  README and demo: read-only binds, --unshare-all, --new-session, --die-with-parent. No seccomp."""
SANDLOCK_USAGE = """\
sandlock: its fork mode, with the quick start's policy and Python readable. A template serves one
  fork(n), whose work is fixed beforehand, so each call is Sandbox(init_fn, work_fn).fork(1). Two
  things spare it time: the caller holds the imports, which init_fn would repeat for each call, and
  the clone prints to a file, where reduce() would start a second sandbox. No HTTP."""

_TIMEOUT_S = 60


def bubblewrap() -> list[str]:
    """Return the command to put before the interpreter's."""
    command = ["bwrap", "--unshare-all", "--new-session", "--die-with-parent"]
    command += ["--proc", "/proc", "--dev", "/dev", "--dir", "/tmp", "--chdir", "/tmp"]
    for path in SYSTEM:
        is_link = os.path.islink(path)
        command += ["--symlink", os.readlink(path), path] if is_link else ["--ro-bind", path, path]
    for path in PYTHON:
        command += ["--ro-bind", path, path]
    return command


def bubblewrap_obstacle() -> str | None:
    """Return why bubblewrap cannot be measured here, or None if it can."""
    if not shutil.which("bwrap"):
        return "bwrap is not installed (on Debian and Ubuntu: apt install bubblewrap)."
    return _failure([*bubblewrap(), sys.executable, "-S", "-c", ""])


def sandlock_obstacle() -> str | None:
    """Return why sandlock cannot be measured here, or None if it can."""
    if not find_spec("sandlock"):
        return "it is not installed (on Linux: pip install sandlock)."
    return _failure(
        [sys.executable, "-c", f"from {__package__}.sandlock_fork import probe; probe()"]
    )


def _failure(command: Sequence[str]) -> str | None:
    """Run a trial command, and return why it failed, or None."""
    root = Path(__file__).parents[2]
    try:
        trial = subprocess.run(
            command, cwd=root, capture_output=True, text=True, timeout=_TIMEOUT_S
        )
    except subprocess.TimeoutExpired:
        return f"a trial took over {_TIMEOUT_S} s."
    if trial.returncode == 0:
        return None
    return trial.stderr.strip().rpartition("\n")[2] or f"a trial exited with {trial.returncode}."
