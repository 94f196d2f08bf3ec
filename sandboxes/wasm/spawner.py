"""A program that loads one component, then forks a worker for each socket that it is sent."""

from __future__ import annotations

import gc
import itertools
import os
import resource
import signal
import sys
from contextlib import suppress
from pathlib import Path

from ..guest.system.messages.wasm import LoadFrame
from ..guest.system.sockets import Wire
from ..guest.warden.spawner import report
from .cache import Damaged
from .engine import STACK_BYTES, WasmEngine
from .warden import WasmWarden
from .work_directory import WasmCell


def serve(service: Wire) -> None:
    """Load the component that the service names, and fork a warden for each `cell` frame."""
    order: LoadFrame = service.receive(take_fds=True)[0]
    signal.signal(signal.SIGALRM, lambda *_: os.killpg(0, signal.SIGKILL))
    signal.setitimer(signal.ITIMER_REAL, order["max_age_s"])
    try:
        _raise_stack_limit()
        engine = WasmEngine(Path(order["component"]))
    except Damaged as cause:
        return service.send({"op": "damaged", "message": str(cause)})
    except Exception as cause:
        return report(service, cause)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    gc.freeze()
    service.send({"op": "loaded", "heap_bytes": engine.heap_bytes})
    for number in itertools.count():
        service.receive(take_fds=True)
        fd = service.fds.pop(0)
        with suppress(BlockingIOError):  # no more processes: the link's end tells the service
            if not os.fork():
                _become_warden(service, Wire(fd), engine, order, number)
        os.close(fd)


def _become_warden(
    service: Wire, link: Wire, engine: WasmEngine, order: LoadFrame, number: int
) -> None:
    """Drop the spawner's descriptors and signal handlers, and serve `link` as a warden."""
    try:
        for inherited in (signal.SIGCHLD, signal.SIGALRM):
            signal.signal(inherited, signal.SIG_DFL)
        service.close()
        service.close_fds()
        cell = WasmCell(f"{order['directory']}/{number}", order["disk_bytes"])
        WasmWarden(link, cell, engine, order).serve()
    except OSError as cause:
        report(link, cause)
    finally:
        os._exit(1)


def _raise_stack_limit() -> None:
    """Allow a stack that is larger than the one that wasm code is given."""
    soft, hard = resource.getrlimit(resource.RLIMIT_STACK)
    if 0 <= soft < (wanted := STACK_BYTES + (2 << 20)):
        resource.setrlimit(resource.RLIMIT_STACK, (wanted, hard))


def main() -> None:
    """Serve until the service closes the link, and then kill every worker."""
    try:
        serve(Wire(int(sys.argv[1])))
    except (EOFError, ConnectionError):
        os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    main()
