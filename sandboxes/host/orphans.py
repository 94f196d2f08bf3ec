"""Finds and ends leftover processes, by a label in the environment of each that we start."""

from __future__ import annotations

import os
import time
from contextlib import suppress

import psutil

from ..guest.system import procfs
from ..guest.system.command import OWNER

# Left to run, one whose service has died ends by itself, with its children and its files.
_GRACE_S = 2
_START_TIME = 19  # the field of /proc/PID/stat, counted from the one after the name


def label(max_age_s: float = 0) -> dict[str, str]:
    """Return the environment variable that marks a process as this service's.

    With no `max_age_s` the process may last as long as the service, as a tree of many parents does.
    """
    pid = os.getpid()
    return {OWNER: f"{_pid_namespace()} {pid} {_started(pid)} {max_age_s:g}"}


def sweep() -> list[str]:
    """Kill and name the labelled processes whose service is gone or whose time is up. Blocks."""
    stale = [process for process in psutil.process_iter() if _is_stale(process)]
    for process in stale:
        with suppress(psutil.Error):
            process.resume()
    deadline = time.monotonic() + _GRACE_S
    while time.monotonic() < deadline and any(procfs.is_running(each.pid) for each in stale):
        time.sleep(0.05)
    ended = []
    for process in stale:
        with suppress(psutil.Error):  # which also tells a number that has been used again
            if procfs.is_running(process.pid):
                for each in (*process.children(recursive=True), process):
                    with suppress(psutil.Error):
                        each.kill()
                ended.append(f"process {process.pid}")
    return ended


def _is_stale(process: psutil.Process) -> bool:
    """Say whether a process has our label, and has outlived its service or its age limit."""
    with suppress(psutil.Error, OSError, KeyError, ValueError):
        if process.uids().real == os.getuid():
            namespace, pid, started, max_age_s = process.environ()[OWNER].split()
            if 0 < float(max_age_s) < time.time() - process.create_time():
                return True
            # Of a service in a container, the number means nothing here.
            return namespace == _pid_namespace() and _started(int(pid)) != started
    return False


def _started(pid: int) -> str:
    """Return when a process started, or "0" if it is not running.

    The unit is ticks since the boot, which no change of the clock moves.
    """
    fields = procfs.read(f"/proc/{pid}/stat").rpartition(b")")[2].split()
    return fields[_START_TIME].decode() if fields and procfs.is_running(pid) else "0"


def _pid_namespace() -> str:
    with suppress(OSError):
        return str(os.stat("/proc/self/ns/pid").st_ino)
    return "0"
