"""Starts this package's programs, each as a process group that can be ended whole."""

from __future__ import annotations

import os
import signal
import subprocess
import sys
from contextlib import suppress
from typing import Any

from ..guest.system import folders
from ..host import orphans

# Enough to find the same packages as the service does, and none of its secrets.
_PASSED_ON = ("HOME", "LD_LIBRARY_PATH", "PYTHONHOME", "PYTHONPATH", "PYTHONUSERBASE")


def start(module: str, *arguments: str, **streams: Any) -> subprocess.Popen[bytes]:
    """Start one of this package's modules as the leader of a new process group."""
    started: subprocess.Popen[Any] = subprocess.Popen(
        [sys.executable, "-P", "-m", f"{__package__}.{module}", *arguments],
        env={name: os.environ[name] for name in _PASSED_ON if name in os.environ} | orphans.label(),
        cwd="/",
        start_new_session=True,
        **streams,
    )
    return started


def kill(leader: subprocess.Popen[bytes]) -> None:
    """Kill a leader's group, unless it has been waited for and its id may be another's."""
    if leader.returncode is None:
        with suppress(OSError):
            os.killpg(leader.pid, signal.SIGKILL)


def wait_and_remove(leader: subprocess.Popen[bytes], directory: str) -> None:
    """Wait for a killed leader, and remove its directory. This blocks."""
    leader.wait()
    with suppress(OSError):
        folders.remove_path(directory)
