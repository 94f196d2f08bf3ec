"""The CPU time that a service and its guests use while nobody calls."""

import time
from contextlib import suppress

import psutil

from .census import when_idle
from .launch import Service, execute, running_service
from .snippets import SNIPPETS
from .turns import checked

_SNIPPET = SNIPPETS["pandas"]

LEGEND = """\
Idle: user and system time of the service and every process under it, in the kernel's ticks, once
  it has run the pandas snippet and wound down. It must answer again afterwards."""


def cpu_seconds(duration_s: float) -> dict[str, float]:
    with running_service() as service, service.connect() as client:
        call = checked(
            "warmgraph", lambda: execute(client, _SNIPPET.code)["stdout"], _SNIPPET.output
        )
        call()
        when_idle(service)
        began, before = time.monotonic(), _used(service)
        time.sleep(duration_s)
        elapsed, used = time.monotonic() - began, _used(service) - before
        call()
    return {
        "CPU time, one whole core": elapsed,
        "CPU time, idle service and guests": round(used, 6),
    }


def _used(service: Service) -> float:
    """With that of reaped children, so that a process which ends meanwhile still counts."""
    root, total = psutil.Process(service.pid), 0.0
    for process in (root, *root.children(recursive=True)):
        with suppress(psutil.NoSuchProcess):
            times = process.cpu_times()
            total += times.user + times.system + times.children_user + times.children_system
    return total
