"""A workspace's session server: it enters the cell's jail, and forks a process for each session.

All of a workspace's commands descend from it, so they share a Landlock domain and can signal each
other. It stays outside the cell's PID namespace and control group, as file workers do. So a guest
cannot kill them, and an upload does not count as the guest's memory.
"""

from __future__ import annotations

import gc
import os
import signal
import socket
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple, NoReturn

from ...jail import entry, kernel, namespaces
from ...jail.plan import Plan
from ..system.frames import encode
from ..system.sockets import Wire
from . import descriptors, file_worker
from .place import Place
from .supervisor import CommandSupervisor

if TYPE_CHECKING:
    from ..system.messages.sessions import EnterCellFrame

COMMAND, FILES = b"c", b"f"


class _PidNamespaces(NamedTuple):
    """The descriptors of the two PID namespaces into which the server forks."""

    own: int
    cell: int


def serve(plan: Plan, warden: Wire) -> NoReturn:
    """Enter the cell that the warden describes, and serve sessions until it closes its socket."""
    try:
        place, pid_namespaces = _enter(plan, warden)
        signal.signal(signal.SIGCHLD, _reap_and_resume)
        gc.freeze()  # or a collection in a session would copy most of its pages
        while True:
            kind, fds, _, _ = socket.recv_fds(warden.socket, 1, 2)  # type: ignore[arg-type]
            if len(fds) != 2:
                break
            if pid_namespaces:
                namespaces.join(pid_namespaces.cell if kind == COMMAND else pid_namespaces.own)
            if descriptors.fork_or_fail(fds[0]) == 0:
                warden.close()
                for fd in pid_namespaces or ():
                    os.close(fd)
                _serve_session(kind, place, *fds)
            for fd in fds:
                os.close(fd)
    except Exception as cause:
        descriptors.send_failure(warden.fd, cause)
    finally:
        os._exit(0)


def _enter(plan: Plan, warden: Wire) -> tuple[Place, _PidNamespaces | None]:
    """Say `hello`, wait to be admitted to the cell, and enter its jail."""
    own_fds = []
    with suppress(OSError):
        own_fds.append(kernel.pidfd_open(os.getpid()))
    warden.send({"op": "hello", "pid": os.getpid()}, fds=own_fds)
    for fd in own_fds:
        os.close(fd)
    order: EnterCellFrame = warden.receive(take_fds=True)[0]
    fds = dict(zip(order["fds"], warden.take_fds(), strict=True))
    for fd in fds.values():
        os.set_inheritable(fd, False)
    groups = [fds.pop(name) for name in list(fds) if name.startswith("cgroup")]
    place = Place(plan, order["home"], groups, fds.pop("proc", -1))
    pid_namespaces = None
    if "pid" in fds:
        pid_namespaces = _PidNamespaces(namespaces.open_own("pid"), fds.pop("pid"))
    # It keeps its capabilities in namespaces, where it needs one to fork into the cell.
    entry.enter(plan, fds, sealed=not plan.namespaces)
    for fd in fds.values():
        os.close(fd)
    warden.send({"op": "ready"})
    return place, pid_namespaces


def _reap_and_resume(*_: object) -> None:
    """Collect ended sessions, and resume a supervisor that a command has stopped with its group."""
    with suppress(OSError):
        while (changed := os.waitpid(-1, os.WNOHANG | os.WUNTRACED))[0]:
            if os.WIFSTOPPED(changed[1]):
                os.kill(changed[0], signal.SIGCONT)


def _serve_session(kind: bytes, place: Place, service: int, warden: int) -> NoReturn:
    """Serve one session, in the process that has just been forked for it."""
    try:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        os.set_inheritable(service, False)
        os.set_inheritable(warden, False)
        # Each is held until the exit, or its socket would close before a failure was sent.
        to_service, to_warden = Wire(service), Wire(warden)
        if kind == COMMAND:
            CommandSupervisor(place, to_service, to_warden).run()
        else:
            file_worker.serve(place, to_service, to_warden)
    except Exception as cause:
        descriptors.send_failure(service, cause)
    finally:
        if kind == COMMAND:
            with suppress(OSError):
                os.write(warden, encode({"op": "leaving"}))
        os._exit(0)
