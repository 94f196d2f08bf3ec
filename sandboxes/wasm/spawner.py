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

from ..guest.system.frames import Message
from ..guest.system.sockets import Wire
from ..guest.warden.child_process import PATIENCE_S
from .cache import Damaged
from .engine import STACK_BYTES, Engine
from .warden import Warden
from .work_directory import Room


def serve(service: Wire) -> None:
    order, _ = service.receive(take_fds=True)
    signal.signal(signal.SIGALRM, lambda *_: os.killpg(0, signal.SIGKILL))
    signal.setitimer(signal.ITIMER_REAL, order["max_age_s"])
    try:
        _make_stack_room()
        engine = Engine(Path(order["component"]))
    except Exception as cause:
        op = "damaged" if isinstance(cause, Damaged) else "fault"
        return service.send({"op": op, "message": str(cause)})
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


def _become_warden(service: Wire, link: Wire, engine: Engine, order: Message, number: int) -> None:
    try:
        for inherited in (signal.SIGCHLD, signal.SIGALRM):
            signal.signal(inherited, signal.SIG_DFL)
        service.close()
        for fd in service.take_fds():
            os.close(fd)
        link.limit_waiting(PATIENCE_S)
        room = Room(f"{order['directory']}/{number}", order["disk_bytes"])
        Warden(link, engine, room, order["shown"]).live()
    except OSError as cause:
        link.send({"op": "fault", "message": str(cause), "errno": cause.errno})
    finally:
        os._exit(1)


def _make_stack_room() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_STACK)
    if 0 <= soft < (wanted := STACK_BYTES + (2 << 20)):
        resource.setrlimit(resource.RLIMIT_STACK, (wanted, hard))


def main() -> None:
    """The service keeps the link open for as long as it wants any of the workers."""
    try:
        serve(Wire(int(sys.argv[1])))
    except (EOFError, ConnectionError):
        os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    main()
