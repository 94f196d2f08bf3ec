"""Counts what a service holds while it is idle."""

import ctypes
import os
import subprocess
import sys
import time
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from typing import NamedTuple

import psutil

from .. import BenchmarkError
from .launch import Service, fair_environment

TRIM_S = 7.0  # The service lets its spare waiting children go after about five idle seconds.
_STEADY_S = 1.5
_TIMEOUT_S = 20.0
_PR_SET_CHILD_SUBREAPER = 36
_SEPARATE = "{}\nimport gc; gc.collect(); gc.freeze(); print(flush=True); input()"


class Census(NamedTuple):
    """How many descriptors, processes and directories a service holds."""

    descriptors: int
    processes: int
    directories: int


def adopt_orphans() -> None:
    """Have a process that slips out of the service's tree land in ours, where it is counted."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def when_idle(service: Service) -> Census:
    """Wait for the service to wind down, and return its census once two in a row agree."""
    time.sleep(TRIM_S)
    deadline = time.monotonic() + _TIMEOUT_S
    previous, current = None, _count(service)
    while current != previous and time.monotonic() < deadline:
        time.sleep(_STEADY_S)
        previous, current = current, _count(service)
    return current


def memory_bytes(service: Service) -> int:
    """Return the resident memory of the service's own process."""
    return psutil.Process(service.pid).memory_info().rss


def guests_pss(service: Service) -> int:
    """Return the proportional set size (PSS) of all processes under the service, in bytes."""
    return pss(psutil.Process(service.pid).children(recursive=True))


def separate_pss(codes: Iterable[str]) -> int:
    """Return the PSS of plain interpreters, all alive, each of which has run one of `codes`."""
    with ExitStack() as stack:
        interpreters = []
        for code in codes:
            process = subprocess.Popen(
                [sys.executable, "-c", _SEPARATE.format(code)],
                env=fair_environment(),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
            )
            stack.enter_context(process)
            stack.callback(process.kill)
            if not (process.stdout and process.stdout.readline()):
                raise BenchmarkError(f"{code!r} failed.")
            interpreters.append(psutil.Process(process.pid))
        return pss(interpreters)


def pss(processes: Iterable[psutil.Process]) -> int:
    """Return the total PSS of those processes that still exist, in bytes."""
    total = 0
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            total += process.memory_full_info().pss
    return total


def _count(service: Service) -> Census:
    return Census(
        descriptors=psutil.Process(service.pid).num_fds(),
        processes=sum(map(_is_held, psutil.Process().children(recursive=True))),
        directories=sum(len(folders) for _, folders, _ in os.walk(service.tmp_dir)),
    )


def _is_held(process: psutil.Process) -> bool:
    """Say whether a process counts. An ended orphan does not: init would have reaped it."""
    with suppress(psutil.NoSuchProcess):
        return not (process.status() == psutil.STATUS_ZOMBIE and process.ppid() == os.getpid())
    return False
